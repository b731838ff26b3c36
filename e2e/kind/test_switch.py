"""`kubectl kpx switch`, as docs/deploy.md has it, under traffic."""

import json
import signal
import subprocess

import pytest

from e2e.kind.cluster import CONTROL_PLANE, NODES, WORKER, WORKER2
from e2e.kind.manifests import copy_manifests
from e2e.kind.page import Page
from e2e.kind.proxies import (
    PATIENCE,
    SYSTEM,
    no_failed_connection,
    restored_kube_proxy_follows_changes,
    rules_follow_changes,
    served_only_by,
    with_rules,
)
from e2e.kind.switching import install, kube_proxy_spec, read_until, switch, switching
from e2e.kind.traffic import CLUSTER_IP
from e2e.lab.wait import until

pytestmark = pytest.mark.proxies("nftables")

KPX, KUBE_PROXY = {"kpx"}, {"kube-proxy"}


def proxies(cluster):
    return [with_rules(cluster, node) for node in (WORKER, WORKER2, CONTROL_PLANE)]


def test_two_commands_switch_the_cluster_and_one_brings_it_back(cluster, tmp_path):
    page = Page("deploy.md", copy_manifests(tmp_path))
    cluster.use_kube_proxy("iptables")
    before = kube_proxy_spec(cluster)
    with no_failed_connection(cluster):
        assert "kpx serves all 3 nodes" in page.follow("Install", slice(1, 2))
        assert proxies(cluster) == [KPX] * 3
        assert "kpx/parked" in kube_proxy_spec(cluster)["nodeSelector"]
        rules_follow_changes(cluster)
        page.follow("Go back")
        assert proxies(cluster) == [KUBE_PROXY] * 3
        restored_kube_proxy_follows_changes(cluster)
    assert kube_proxy_spec(cluster) == before
    assert "kpx" not in cluster.kubectl(*SYSTEM, "get", "configmaps,daemonsets", "--output=name")
    assert "kpx/" not in json.dumps([node["metadata"] for node in cluster.get("nodes")["items"]])


@pytest.mark.long
@pytest.mark.parametrize(("mode", "overlays"), [("nftables", []), ("iptables", ["unprivileged"])])
def test_some_nodes_move_and_an_interrupted_switch_carries_on(cluster, mode, overlays):
    cluster.use_kube_proxy(mode)
    with no_failed_connection(cluster):
        install(cluster, *overlays)
        assert proxies(cluster) == [KUBE_PROXY] * 3
        assert ("none from a pod" in switch("--node", WORKER)) == bool(overlays)
        assert proxies(cluster) == [KPX, KUBE_PROXY, KUBE_PROXY]
        switch("--back", "-l", f"kubernetes.io/hostname={WORKER}")
        assert proxies(cluster) == [KUBE_PROXY] * 3

        def unproved():
            return "kpx/unproved" in cluster.get("node", WORKER2)["metadata"]["annotations"]

        with switching() as process:
            read_until(process, "[1/3]")
            until(unproved, "the second node to be told", PATIENCE)
            process.send_signal(signal.SIGINT)
            assert process.wait() == 1
        assert f"[1/2] {WORKER2}" in switch()
        assert (proxies(cluster), unproved()) == ([KPX] * 3, False)
        assert "[1/" not in switch()
        rules_follow_changes(cluster)


@pytest.mark.long
def test_a_node_that_fails_its_proof_is_put_back_and_no_other_moves(cluster):
    cluster.use_kube_proxy("iptables")
    install(cluster)
    block = f"iptables -I FORWARD -m conntrack --ctorigdst {CLUSTER_IP} -j DROP"
    try:
        with switching() as process:
            # From the moment the node has been told, pods cannot reach one Service, though the node can.
            until(
                lambda: "kpx/enabled" in cluster.get("node", WORKER)["metadata"]["labels"],
                "a label",
                PATIENCE,
            )
            cluster.on(WORKER, *block.split())
            said = read_until(process)
            assert process.wait() == 1
    finally:
        cluster.on(WORKER, *block.replace("-I", "-D").split(), check=False)
    assert f"default/traffic at {CLUSTER_IP}:80 from pod 10.244." in said
    assert "It is back on kube-proxy" in said
    assert proxies(cluster) == [KUBE_PROXY] * 3
    rules_follow_changes(cluster)


@pytest.mark.long
def test_the_commands_of_a_dry_run_make_the_same_switch(cluster):
    cluster.use_kube_proxy("iptables")
    before = kube_proxy_spec(cluster)
    with no_failed_connection(cluster):
        install(cluster)
        script = switch("--dry-run")
        assert (kube_proxy_spec(cluster), proxies(cluster)) == (before, [KUBE_PROXY] * 3)
        subprocess.run(["sh", "-ec", script], check=True)
        served_only_by(cluster, "kpx", NODES)
        rules_follow_changes(cluster)
    assert "kubectl" not in switch("--dry-run")
