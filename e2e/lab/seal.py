"""Run a command in network, mount and PID namespaces of its own: `python -m e2e.lab.seal CMD...`.

No link leads out, the machine's rules are out of reach, and every process ends with the command.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
# On a tmpfs that only sealed processes see, so its presence proves the seal.
SCRATCH = Path("/run/kpx-lab")
_INIT = "--as-init"


class LabError(Exception):
    """The lab cannot do what was asked."""


def is_sealed() -> bool:
    return SCRATCH.is_dir()


def require_seal() -> None:
    if not is_sealed():
        raise LabError("the lab only runs sealed: put `python -m e2e.lab.seal` before the command")


def search_path() -> str:
    """PATH, with this interpreter's scripts first, and the fetched tools and sbin last."""
    first, fetched = Path(sys.executable).parent, ROOT / ".tools/bin"
    return os.pathsep.join([str(first), os.environ["PATH"], str(fetched), "/usr/sbin", "/sbin"])


def exec_sealed(command: list[str]) -> NoReturn:
    """Replace this process with the command, sealed."""
    os.environ["PATH"] = search_path()
    if is_sealed():
        os.execvp(command[0], command)
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    argv = [*_as_root(), *unshare, sys.executable, __file__, _INIT, *command]
    os.execvp(argv[0], argv)


def _as_root() -> list[str]:
    """The command prefix that gives root: none, sudo, or a user namespace."""
    if os.geteuid() == 0:
        return []
    # Real root comes first: a user namespace cannot load modules or enlarge netlink buffers.
    sudo = ["sudo", "-E", "env", f"PATH={os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE=1"]
    user_namespace = ["unshare", "--user", "--map-root-user"]
    has_sudo = shutil.which("sudo") is not None
    if has_sudo and _succeeds(["sudo", "-n", "true"]):
        return sudo
    if _succeeds([*user_namespace, "--net", "ip", "link", "set", "lo", "up"]):
        return user_namespace
    if has_sudo:
        return sudo
    sys.exit("the lab needs root, sudo or unprivileged user namespaces")


def _succeeds(command: list[str]) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def _init(command: list[str]) -> int:
    """Be PID 1: furnish the namespaces, run the command and reap orphans until it ends."""
    if os.getpid() != 1:
        sys.exit(f"{_INIT} is for the first process of a new PID namespace")
    subprocess.run(["mount", "-n", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    SCRATCH.mkdir()
    try:
        child = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    while True:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m e2e.lab.seal CMD...")
    if sys.argv[1] == _INIT:
        sys.exit(_init(sys.argv[2:]))
    exec_sealed(sys.argv[1:])
