"""The procedures of docs/deploy.md, run as they are written there, under traffic."""

import pytest

from e2e.kind.cluster import NODES, RELEASED_IMAGE, SETTINGS, WORKER, WORKER2
from e2e.kind.images import export_released
from e2e.kind.manifests import copy_manifests, edit
from e2e.kind.page import Page
from e2e.kind.proxies import (
    PATIENCE,
    SYSTEM,
    logs,
    no_failed_connection,
    ready_pods,
    rules_follow_changes,
    served_only_by,
    with_rules,
)
from e2e.kind.traffic import CLUSTER_IP
from e2e.lab.wait import until

pytestmark = pytest.mark.proxies("nftables")

FIRST, SECOND = slice(0, 1), slice(1, 2)


@pytest.fixture
def page(tmp_path):
    return Page("deploy.md", copy_manifests(tmp_path), NODE=WORKER, SERVICE="traffic")


@pytest.fixture
def released(tmp_path_factory):
    export_released(checkout := tmp_path_factory.mktemp("released"))
    edit(checkout / "deploy", ["kubeadm", "switch"], image=RELEASED_IMAGE)
    return checkout


def try_on_one_node(cluster, page):
    page.follow("Try it on one node")
    page.follow("Move a node to kpx")
    served_only_by(cluster, "kpx", [WORKER])
    assert with_rules(cluster, WORKER2) == {"kube-proxy"}
    rules_follow_changes(cluster)


def switch(cluster, page):
    page.follow("Switch the whole cluster")
    served_only_by(cluster, "kpx")
    page.follow("Finish")
    assert (ready_pods(cluster, "kpx"), ready_pods(cluster, "kube-proxy")) == (len(NODES), 0)
    rules_follow_changes(cluster)


def change_release(cluster, page, checkout):
    page.follow("Upgrade or downgrade", checkout=checkout)
    image = cluster.get(*SYSTEM, "pod", cluster.kpx_pod(WORKER))["spec"]["containers"][0]["image"]
    assert (image == RELEASED_IMAGE) == (checkout != page.checkout)
    rules_follow_changes(cluster)


def roll_back(cluster, page):
    page.follow("Roll back")
    page.follow("Remove kpx")
    assert [with_rules(cluster, node) for node in NODES] == [{"kube-proxy"}] * len(NODES)
    rules_follow_changes(cluster)


@pytest.mark.parametrize("mode", ["iptables", pytest.param("nftables", marks=pytest.mark.long)])
def test_from_kube_proxy_to_kpx_through_both_releases_and_back(cluster, page, released, mode):
    cluster.use_kube_proxy(mode)
    with no_failed_connection(cluster):
        report = page.follow("Check first")
        assert report.count(f"{mode} mode, according to /configz") == len(NODES)
        assert report.count("kpx would keep the settings that are in force") == len(NODES)
        assert with_rules(cluster, WORKER) == {"kube-proxy"}

        try_on_one_node(cluster, page)
        page.follow("Move it back")
        served_only_by(cluster, "kube-proxy", [WORKER])
        rules_follow_changes(cluster)

        switch(cluster, page)
        change_release(cluster, page, released)
        change_release(cluster, page, page.checkout)
        roll_back(cluster, page)


@pytest.mark.parametrize("mode", ["nftables", pytest.param("iptables", marks=pytest.mark.long)])
def test_beside_kube_proxy_a_service_moves_both_ways(cluster, page, mode):
    def holders(node):
        """The tables that have the Service."""
        tables = cluster.on(node, "nft", "list", "ruleset").split("table ip ")
        return {table.split()[0] for table in tables if CLUSTER_IP in table}

    theirs = "kube-proxy" if mode == "nftables" else "nat"
    cluster.use_kube_proxy(mode)
    edit(page.checkout / "deploy", settings=SETTINGS | {"KPX_MASTER": ""})
    with no_failed_connection(cluster):
        page.follow("Try it on one Service")
        try:
            page.follow("Move a Service to kpx")
            for node in NODES:
                until(lambda: holders(node) == {"kpx"}, f"kpx to have the Service on {node}", PATIENCE)  # noqa: B023
        finally:
            page.follow("Move the Service back")
        for node in NODES:
            until(lambda: holders(node) == {theirs}, f"kube-proxy to have it alone on {node}", PATIENCE)  # noqa: B023
        page.follow("Remove kpx")
        served_only_by(cluster, "kube-proxy")


@pytest.mark.long
@pytest.mark.parametrize("mode", ["iptables", "nftables"])
def test_a_cleanup_that_comes_too_early_waits_and_a_trial_is_rolled_back(cluster, page, mode):
    cluster.use_kube_proxy(mode)
    page.follow("Check first", FIRST)
    with no_failed_connection(cluster):
        try_on_one_node(cluster, page)
        # kube-proxy's patch stays, as in a copy of its DaemonSet that was saved too late.
        cluster.kubectl("delete", "-k", page.checkout / "deploy")
        cluster.kubectl("apply", "-k", page.checkout / "deploy/cleanup")
        why = "Waiting: no kube-proxy is running on this node"
        until(lambda: why in logs(cluster, "kpx-cleanup", "cleanup"), "the cleanup to say why", PATIENCE)
        until(lambda: ready_pods(cluster, "kpx-cleanup") == len(NODES) - 1, "the other nodes", PATIENCE)
        assert with_rules(cluster, WORKER) == {"kpx"}
        roll_back(cluster, page)


@pytest.mark.long
def test_the_released_commit_is_rolled_back_without_an_upgrade(cluster, page, released):
    cluster.use_kube_proxy("nftables")
    with no_failed_connection(cluster):
        page.follow("Upgrade or downgrade", checkout=released)
        park = '{"spec": {"template": {"spec": {"nodeSelector": {"kpx/parked": "true"}}}}}'
        cluster.kubectl(*SYSTEM, "patch", "daemonset", "kube-proxy", "-p", park)
        served_only_by(cluster, "kpx")
        roll_back(cluster, page)


@pytest.mark.long
def test_preflight_fails_on_a_switch_that_would_narrow_node_ports(cluster, page):
    cluster.use_kube_proxy("iptables")
    edit(page.checkout / "deploy", ["switch"], SETTINGS | {"KPX_MASTER": ""})
    cluster.kubectl("apply", "-k", page.checkout / "preflight")
    named = "NodePorts stop answering on 127.0.0.1"
    until(lambda: logs(cluster, "kpx-preflight", "preflight").count(named) == len(NODES), named, PATIENCE)
    assert "NodePorts stop answering on 10.244." in logs(cluster, "kpx-preflight", "preflight")
    assert ready_pods(cluster, "kpx-preflight") == 0
    assert with_rules(cluster, WORKER) == {"kube-proxy"}


@pytest.mark.long
def test_running_pods_report_a_deleted_config_map_and_restart_once_it_is_restored(cluster, page):
    def refresh_volumes(count):
        """kubelet would get round to it in a minute or so."""
        selector = "--selector=app.kubernetes.io/name=kpx"
        cluster.kubectl(*SYSTEM, "annotate", "pods", selector, "--overwrite", f"refresh={count}")

    cluster.use_kube_proxy("iptables")
    page.follow("Check first", FIRST)
    page.follow("Try it on one node")
    page.follow("Move a node to kpx")
    served_only_by(cluster, "kpx", [WORKER])
    saved = cluster.get(*SYSTEM, "configmap", "kube-proxy")
    with no_failed_connection(cluster):
        cluster.kubectl(*SYSTEM, "delete", "configmap", "kube-proxy")
        refresh_volumes(1)
        until(
            lambda: "Restore the ConfigMap kube-proxy" in logs(cluster, "kpx", "kpx"), "the warning", PATIENCE
        )
        cluster.apply(saved | {"metadata": {"name": "kube-proxy", "namespace": "kube-system"}})
        refresh_volumes(2)
        cleared = "no longer has the finding startup-file-missing"
        until(lambda: cleared in logs(cluster, "kpx", "kpx"), "the finding to clear", PATIENCE)
        cluster.kubectl(*SYSTEM, "rollout", "restart", "daemonset/kpx")
        cluster.rolled_out()


@pytest.mark.long
def test_installing_on_a_cluster_with_no_proxy(cluster, page):
    cluster.remove_proxies()
    edit(page.checkout / "deploy", settings=SETTINGS)
    page.follow("Install", SECOND)
    served_only_by(cluster, "kpx")
    rules_follow_changes(cluster)
