"""Rules go through the official libnftables binding, in a child process.

The library aborts on some sets that other programs wrote, and that must not take the daemon down.
"""

import glob
import os
import signal
import subprocess
import sys

from kpx.dataplane.nftables import loader
from kpx.errors import KpxError

# The binding is pure Python, so the distribution's copy serves any interpreter and any venv.
_SYSTEM_DIRECTORIES = (
    "/usr/lib/python3/dist-packages",
    "/usr/lib*/python3*/site-packages",
    "/usr/local/lib*/python3*/*-packages",
)
_INSTALL = "Install the distribution's python3-nftables package"
_TIMEOUT = 120


class RulesRefused(KpxError):
    pass


def find_binding() -> str:
    """The directory that holds the `nftables` package."""
    system = [found for pattern in _SYSTEM_DIRECTORIES for found in sorted(glob.glob(pattern))]
    for directory in (*system, *filter(os.path.isabs, sys.path)):
        if os.path.isfile(os.path.join(directory, "nftables", "nftables.py")):
            return directory
    raise KpxError(f"the nftables Python binding is missing. {_INSTALL}")


def run(commands: str) -> None:
    """Commit the commands as one transaction."""
    # -I and -S keep the child's imports, and so its start, to a minimum.
    command = [sys.executable, "-I", "-S", loader.__file__, find_binding(), str(os.getpid())]
    try:
        child = subprocess.run(command, input=commands.encode(), capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KpxError(f"cannot run libnftables: {error}") from None
    said = " ".join(line.strip() for line in child.stderr.decode(errors="replace").splitlines()[:2])[:300]
    if child.returncode == loader.NO_LIBRARY:
        raise KpxError(f"libnftables cannot be loaded ({said}). {_INSTALL}")
    if child.returncode < 0:
        raise KpxError(
            f"libnftables crashed ({signal.strsignal(-child.returncode)}); the rules are unchanged. "
            "If a newer nft wrote other tables on this node, upgrade libnftables"
        )
    if child.returncode:
        raise RulesRefused(
            f"the kernel refused kpx's rules ({said}). kpx needs Linux 5.13 or later with nf_tables "
            "and its NAT, fib, numgen, hash and reject modules: see `kpx doctor`"
        )
