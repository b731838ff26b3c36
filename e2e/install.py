"""Installs kpx as users do and makes each copy program a kernel: `python -m e2e.install`.

It is no pytest module because installing needs the network, which the sealed lab lacks.
The git URL gives the last commit, and the wheel the work tree.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.lab.addresses import join
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.seal import ROOT, is_sealed

VIP = "10.96.9.1"
MANIFESTS = (service("web", VIP), endpoint_slice("web", ["10.244.1.2"]))


def run(*argv: str | Path, cwd: Path = ROOT) -> None:
    subprocess.run(argv, check=True, cwd=cwd)


def build_wheel(scratch: Path) -> str:
    """From a copy, so that the checkout gains no build directory."""
    source = scratch / "source"
    shutil.copytree(ROOT / "kpx", source / "kpx")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--wheel-dir", scratch, source)
    return str(next(scratch.glob("kpx-*.whl")))


def install(venv: Path, requirement: str) -> Path:
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python", "--disable-pip-version-check")
    run(*pip, "install", "-q", "--no-compile", requirement, cwd=venv)
    return venv / "bin/kpx"


def try_out(programs: list[str]) -> None:
    with Network() as net, Cluster(net) as cluster:
        cluster.apply(*MANIFESTS)
        for program in programs:
            kpx = ("env", "--chdir=/", "--unset=PYTHONPATH", program)
            for source in ("-f-", f"--kubeconfig={cluster.kubeconfig}"):
                stdin = json.dumps(MANIFESTS)
                net.node.run(*kpx, "sync", "--once", "--hostname-override=n1", source, stdin=stdin)
                outcome = probe(net.pod2, join(VIP, 80), timeout=10 * TIMEOUT)
                net.node.run(*kpx, "cleanup")
                if outcome.host != "pod1":
                    sys.exit(f"{program} {source}: the packet was {outcome}")
            print(f"{program} programs the kernel, from files and from a cluster")


def main() -> None:
    if is_sealed():
        return try_out(sys.argv[1:] or sys.exit("run this outside the lab: installing needs the network"))
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        scratch = Path(name)
        from_git = pool.submit(install, scratch / "git", f"git+{ROOT.as_uri()}")
        programs = [install(scratch / "wheel", build_wheel(scratch)), from_git.result()]
        # Run by root, Python would leave caches here that this user cannot remove.
        sealed = ("env", "PYTHONDONTWRITEBYTECODE=1", sys.executable, "-m", "e2e.install")
        run(sys.executable, "-m", "e2e.lab.seal", *sealed, *programs)


if __name__ == "__main__":
    main()
