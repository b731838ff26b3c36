"""Creates the cluster in the sealed Docker, then runs a command: `python -m e2e.kind.create ARCHIVES CMD...`.

Nothing deletes the cluster, because it ends with the seal.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import yaml

from e2e.kind import traffic
from e2e.kind.cluster import (
    KUBECONFIG,
    NODES,
    OUTSIDE,
    PODS,
    STATE,
    TEST_IMAGE,
    Cluster,
    backend_command,
    backend_pod,
    run,
)
from e2e.kind.images import NODE_IMAGE
from e2e.kind.workarounds import network
from e2e.lab.seal import ROOT, LabError, require_seal

HERE = Path(__file__).parent
LOGS = ROOT / "build/kind-logs"


def import_images(archives: Mapping[str, str]) -> None:
    """Names are given last, since an archive may bring one of them along for another image."""
    ids = {}
    for archive in set(archives.values()):
        loaded = run("docker", "load", "--quiet", f"--input={archive}").split()[-1]
        ids[archive] = run("docker", "image", "inspect", "--format={{.Id}}", loaded).strip()
    for name, archive in archives.items():
        run("docker", "tag", ids[archive], name)


def create_nodes(cluster: Cluster) -> None:
    # kind uses a network of this name if it finds one. The ranges are those of the databases in examples/.
    run(
        "docker", "network", "create", "--ipv6", "--subnet=172.20.0.0/16", "--subnet=fd00::ac14:0/112", "kind"
    )
    config = yaml.safe_load((HERE / "cluster.yaml").read_text())
    own_image = "kpx.workarounds" in run("docker", "inspect", "--format={{.Config.Labels}}", NODE_IMAGE)
    if own_image:
        config["networking"]["disableDefaultCNI"] = True
        config["kubeadmConfigPatches"] += (HERE / "workarounds/kubeadm.yaml").read_text().split("---\n")
    create = ["kind", "create", "cluster", "--retain", "--config=-", f"--image={NODE_IMAGE}"]
    run(*create, f"--kubeconfig={KUBECONFIG}", stdin=yaml.safe_dump(config), timeout=900)
    if own_image:
        network.adapt_dns(cluster)
        network.connect_pods(cluster)


def create(archives: Mapping[str, str]) -> None:
    print("Creating the cluster", flush=True)
    STATE.mkdir()
    cluster = Cluster()
    import_images(archives)
    create_nodes(cluster)
    cluster.save_kube_proxy()
    # DNS stays off the control plane, so that it goes on answering while a test restarts that node.
    patch = '[{"op": "remove", "path": "/spec/template/spec/tolerations"}]'
    cluster.kubectl("-n", "kube-system", "patch", "deployment/coredns", "--type=json", f"--patch={patch}")
    cluster.load(*(archives.keys() - {NODE_IMAGE}))
    for name, number in OUTSIDE.items():
        python, *arguments = backend_command(name)
        options = [
            f"--name={name}",
            "--network=kind",
            f"--ip=172.20.0.{number}",
            f"--ip6=fd00::ac14:{number}",
        ]
        run("docker", "run", "--detach", *options, f"--entrypoint={python}", TEST_IMAGE, *arguments)
    cluster.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=300s")
    cluster.apply(
        traffic.SERVICE,
        *(backend_pod(name, node, pod=name, **traffic.labels(name)) for name, node in PODS.items()),
    )
    cluster.kubectl("wait", "--for=condition=Ready", "pod", *PODS, "--timeout=300s")
    cluster.rolled_out("deployment/coredns")
    cluster.close()


def save_logs() -> None:
    run("rm", "-rf", LOGS)
    LOGS.mkdir(parents=True)
    for node in NODES:
        run("docker", "cp", f"{node}:/var/log", LOGS / node, check=False)
        (LOGS / f"{node}.log").write_text(run("docker", "logs", node, check=False))
        (LOGS / f"{node}.nft").write_text(run("docker", "exec", node, "nft", "list", "ruleset", check=False))
    everything = ["get", "nodes,pods,services,events", "-A", "--output=wide", "--request-timeout=20s"]
    (LOGS / "objects").write_text(run("kubectl", *everything, check=False))
    print(f"The cluster's logs are in {LOGS}", file=sys.stderr)


def main(archives: str, *command: str) -> int:
    require_seal()
    # kind would pass a proxy on to the nodes, which cannot reach it.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["KIND_EXPERIMENTAL_PROVIDER"] = "docker"
    try:
        create(json.loads(archives))
        code = subprocess.run(command).returncode
    except (LabError, TimeoutError, subprocess.SubprocessError) as error:
        print(error, file=sys.stderr)
        code = 1
    if code:
        save_logs()
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
