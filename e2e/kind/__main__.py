"""`make e2e-kind`: for each back end, a new kind cluster with no kube-proxy, deploy/, and the checks."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from e2e.kind.checks import CHECKS, Site
from e2e.kind.manifests import render
from e2e.lab.api import Object
from e2e.lab.seal import ROOT, search_path

BACKEND = (ROOT / "e2e/lab/backend.py").read_text()
LOGS = ROOT / "build/kind-logs"
PODS = {"pod1": "worker", "pod3": "worker", "far1": "worker2"}


def run(*argv: str | Path) -> str:
    return subprocess.check_output(argv, text=True, timeout=1200).strip()


def backend(name: str) -> list[str]:
    return ["-c", BACKEND, name, "80", "8080"]


def pod(name: str, node: str, image: str) -> Object:
    container = {
        "name": "backend",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", *backend(name)],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
    }
    spec = {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 0}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def kpx(mode: str, api_server: str, image: str) -> list[Object]:
    settings = {
        "KPX_MASTER": f"https://{api_server}:6443",
        "KPX_CLUSTER_CIDR": "10.244.0.0/16",
        "KPX_CONNTRACK_MAX_PER_CORE": "0",  # the limit is the host's
    }
    return render(["ipvs"] * (mode == "ipvs"), settings, image)


def address_of(container: str) -> str:
    return run("docker", "inspect", "--format={{.NetworkSettings.Networks.kind.IPAddress}}", container)


@contextmanager
def cluster(name: str, node_image: str) -> Iterator[list[str]]:
    """Gives its kubectl command. The user's own kubeconfig is not touched."""
    with tempfile.TemporaryDirectory() as scratch:
        kubeconfig = f"--kubeconfig={scratch}/kubeconfig"
        options = [f"--name={name}", kubeconfig, f"--config={Path(__file__).with_name('cluster.yaml')}"]
        try:
            run(
                "kind",
                "create",
                "cluster",
                "--retain",
                *options,
                *[f"--image={node_image}"] * bool(node_image),
            )
            yield ["kubectl", kubeconfig]
        except Exception:
            subprocess.run(["kind", "export", "logs", f"--name={name}", LOGS / name], check=False)
            raise
        finally:
            subprocess.run(["kind", "delete", "cluster", f"--name={name}", kubeconfig], check=False)


def furnish(name: str, kubectl: list[str], mode: str, options: argparse.Namespace, stack: ExitStack) -> Site:
    def rolled_out(what: str = "daemonset/kpx") -> None:
        run(*kubectl, "-n", "kube-system", "rollout", "status", what, "--timeout=300s")

    def restart() -> None:
        run(*kubectl, "-n", "kube-system", "rollout", "restart", "daemonset/kpx")
        rolled_out()

    test_image = options.test_image or options.image
    addresses = {"node": address_of(f"{name}-worker")}
    for host in ("client", "db1"):
        container = ["--name", f"{name}-{host}", "--network=kind", "--entrypoint=python3", test_image]
        run("docker", "run", "--detach", *container, *backend(host))
        stack.callback(run, "docker", "rm", "--force", f"{name}-{host}")
        addresses[host] = address_of(f"{name}-{host}")
    for image in {options.image, test_image}:
        run("kind", "load", "docker-image", f"--name={name}", image)

    nodes = {each: f"{name}-{node}" for each, node in PODS.items()}
    python = {each: [*kubectl, "exec", "-i", each, "--", "python3"] for each in PODS}
    python["client"] = ["docker", "exec", "-i", f"{name}-client", "python3"]
    site = Site(addresses, nodes, python, kubectl, restart)
    site.apply(*kpx(mode, address_of(f"{name}-control-plane"), options.image))
    rolled_out()
    rolled_out("deployment/coredns")
    site.apply(*(pod(each, node, test_image) for each, node in nodes.items()))
    site.run("wait", "--for=condition=Ready", "pod", *PODS, "--timeout=300s")
    addresses |= {each: site.run("get", "pod", each, "-o=jsonpath={.status.podIP}") for each in PODS}
    return site


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e.kind", description=__doc__)
    parser.add_argument("--image", required=True, help="kpx's, in Docker's store")
    parser.add_argument("--node-image", default="", help="default: kind's own")
    parser.add_argument("--test-image", default="", help="any with python3 3.11 or later; default: kpx's")
    parser.add_argument("modes", nargs="+", choices=("nftables", "ipvs"))
    options = parser.parse_args()
    os.environ |= {"PATH": search_path(), "KIND_EXPERIMENTAL_PROVIDER": "docker"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled run cleans up
    for mode in options.modes:
        name = f"kpx-{mode}-{os.getpid()}"
        try:
            with cluster(name, options.node_image) as kubectl, ExitStack() as stack:
                site = furnish(name, kubectl, mode, options, stack)
                for check in CHECKS:
                    check(site)
                    print(f"ok  {mode}: {check.__name__}", flush=True)
                site.run("-n", "kube-system", "exec", "daemonset/kpx", "--", "kpx", "diff")
        except (AssertionError, OSError, subprocess.SubprocessError) as error:
            sys.exit(f"failed, {mode}: {str(error)[:1000]}\nThe cluster's logs are in {LOGS / name}")


if __name__ == "__main__":
    main()
