"""Runs a command in a cluster that `make cluster` keeps up, with this checkout's tests."""

import argparse
import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from e2e.kind import images
from e2e.kind.cluster import IMAGE, STATE, Cluster, run
from e2e.kind.create import import_images
from e2e.lab.seal import ROOT, is_sealed, search_path

# A full build is needed only when one of these files changes. Other changes are laid over it.
_INPUTS = b"".join((ROOT / name).read_bytes() for name in ("Dockerfile", "requirements.txt"))
_TAG = f"built-{hashlib.sha256(_INPUTS).hexdigest()[:12]}"
_BUILT, _IMPORTED = f"localhost/kpx:{_TAG}", STATE / _TAG
_DOCKERFILE = f"""FROM {_BUILT}
COPY kpx /tmp/kpx
COPY image-entrypoint.py /usr/local/bin/kpx
RUN cd /opt/kpx/lib/python3*/site-packages && rm -r kpx && mv /tmp/kpx . && python3 -m compileall -q kpx
"""


def find_cluster() -> str:
    """The PID of a process in the cluster's seal."""
    seals = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            arguments = (process / "cmdline").read_bytes().split(b"\0")
            if arguments[1:3] == [b"-m", b"e2e.kind.create"]:
                seals.append(process.name)
    if len(seals) != 1:
        sys.exit(f"found {len(seals)} clusters: this needs root, and exactly one `make cluster` running")
    return seals[0]


def reload() -> None:
    """Put this checkout's source on top of a full build."""
    if not _IMPORTED.exists():
        import_images({_BUILT: str(images.KPX_ARCHIVE)})
        _IMPORTED.touch()
    with tempfile.TemporaryDirectory(dir=STATE) as context:
        shutil.copytree(ROOT / "kpx", f"{context}/kpx", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "scripts/image-entrypoint.py", context)
        Path(context, "Dockerfile").write_text(_DOCKERFILE)
        run("env", "DOCKER_BUILDKIT=0", "docker", "build", "--network=none", f"--tag={IMAGE}", context)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e.kind.enter", description=__doc__)
    parser.add_argument("--reload", action="store_true", help="first put this checkout's kpx in the image")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="default: a shell")
    options = parser.parse_args()
    os.environ["PATH"] = search_path()
    if not is_sealed():
        pid = find_cluster()
        if options.reload and not Path(f"/proc/{pid}/root{_IMPORTED}").exists():
            images.build(_BUILT, images.KPX_ARCHIVE)
        enter = ["nsenter", f"--target={pid}", "--net", "--mount", "--pid", f"--wdns={Path.cwd()}"]
        os.execvp("nsenter", [*enter, sys.executable, "-m", "e2e.kind.enter", *sys.argv[1:]])
    os.environ["DOCKER_HOST"] = "unix:///run/docker.sock"
    cluster = Cluster()
    if options.reload:
        reload()
        cluster.load(IMAGE)
    command = options.command or ["bash"]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
