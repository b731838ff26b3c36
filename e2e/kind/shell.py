"""`make cluster`: installs kpx and examples/ in the new cluster, and gives a shell."""

import json
import os
import subprocess
import sys

import yaml

from e2e.kind.cluster import WORKER, WORKER2, Cluster, backend_pod
from e2e.lab.api import Object
from e2e.lab.seal import ROOT

_NODES = {"n1": WORKER, "n2": WORKER2}
_GREETING = """
kpx runs on three nodes, and examples/ is in the namespace demo. Each endpoint says who it is. Try:

  kubectl -n demo get services
  kubectl -n demo describe service reports
  kubectl -n kube-system exec daemonset/kpx -- kpx explain demo/search
  kubectl exec pod1 -- bash -c 'head -n 1 </dev/tcp/search.demo/80'
  docker exec kpx-worker nft list table ip kpx

Leaving this shell removes the cluster.
"""


def install_examples(cluster: Cluster) -> None:
    """Their endpoints in pods get real pods. Their databases are the containers db1 and db2."""
    files = sorted((ROOT / "examples").glob("*.yaml"))
    objects: list[Object] = [each for file in files for each in yaml.safe_load_all(file.read_text())]
    pods = {
        f"{each['metadata']['name']}-{number}": endpoint
        for each in objects
        for number, endpoint in enumerate(each.get("endpoints", ()), 1)
        if "nodeName" in endpoint
    }
    cluster.apply(*(backend_pod(name, _NODES[endpoint["nodeName"]]) for name, endpoint in pods.items()))
    cluster.kubectl("wait", "--for=condition=Ready", "pod", *pods, "--timeout=300s")
    for name, endpoint in pods.items():
        endpoint |= {"addresses": [cluster.host(name).address()], "nodeName": _NODES[endpoint["nodeName"]]}
    taken = {each["spec"]["clusterIP"] for each in cluster.get("-n", "kube-system", "services")["items"]}
    services = [each for each in objects if each["kind"] == "Service"]
    for each in services:
        if each["spec"].get("clusterIP") in taken:  # web has the address that kubeadm gives DNS
            del each["spec"]["clusterIP"]
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "demo"}}, *objects)
    for each in services:
        if "status" in each:
            patch = (
                "--subresource=status",
                "--type=merge",
                "--patch",
                json.dumps({"status": each["status"]}),
            )
            cluster.kubectl("-n", "demo", "patch", "service", each["metadata"]["name"], *patch)


def main(mode: str) -> None:
    print(f"Installing kpx in {mode} mode", flush=True)
    cluster = Cluster(mode)
    cluster.use_kpx()
    install_examples(cluster)
    print(_GREETING, flush=True)
    # The shell's exit code is only that of its last command.
    subprocess.run(["bash", "--norc"], env=os.environ | {"PS1": r"(kpx cluster) \W\$ "})


if __name__ == "__main__":
    main(sys.argv[1])
