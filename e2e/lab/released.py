"""The last release, from this repository's history, for tests of upgrades and rollbacks."""

import compileall
import subprocess
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from e2e.lab.seal import ROOT, SCRATCH, LabError

COMMIT = "72766a6beb962add3645f6f58fa2cfec8ac02743"  # 0.1.0


@cache
def released_source() -> Path:
    """With this directory as PYTHONPATH, `kpx` is the release."""
    git = ["git", "-c", f"safe.directory={ROOT}", "-C", str(ROOT)]
    archive = subprocess.run([*git, "archive", COMMIT, "kpx"], capture_output=True)
    if archive.returncode:
        raise LabError(f"commit {COMMIT} is missing: run `git fetch --unshallow`")
    directory = Path(mkdtemp(dir=SCRATCH, prefix="released-"))
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    compileall.compile_dir(directory, quiet=2)  # as an installation would be
    return directory
