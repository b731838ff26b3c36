"""`kpx status --all-nodes` from outside the cluster, on the pods that deploy/ makes."""

import json
import subprocess
import sys

from e2e.kind.cluster import CONTROL_PLANE, WORKER, WORKER2
from e2e.lab.wait import until
from kpx import __version__


def rows():
    argv = [sys.executable, "-m", "kpx", "status", "--all-nodes", "-o", "json"]
    report = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, timeout=120).stdout)
    return {row["node"]: row for row in report["nodes"]}


def states():
    return {node: row["states"] for node, row in rows().items()}


def test_a_node_that_loses_its_kpx_is_shown_to_have_no_proxy(cluster):
    cluster.use_kpx()
    well = {node: ["ok"] for node in (CONTROL_PLANE, WORKER, WORKER2)}
    until(lambda: states() == well, "every node to be well", 120)
    row = rows()[WORKER]
    assert (row["pod"], row["version"]) == (f"kube-system/{cluster.kpx_pod(WORKER)}", __version__)
    assert row["frontends"]["programmed"] > 0

    # OnDelete leaves the other nodes' pods alone.
    elsewhere = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [WORKER2]}
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]
        }
    }
    spec = {"updateStrategy": {"type": "OnDelete", "rollingUpdate": None}}
    spec["template"] = {"spec": {"affinity": {"nodeAffinity": required}}}
    cluster.kubectl(
        "-n", "kube-system", "patch", "daemonset/kpx", "--type=merge", "-p", json.dumps({"spec": spec})
    )
    until(lambda: states() == well | {WORKER2: ["no-proxy"]}, "the node to be shown without a proxy", 120)
