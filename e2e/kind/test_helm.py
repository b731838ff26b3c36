"""The commands of docs/helm.md, run as they are written there, under traffic."""

import pytest

from e2e.kind.cluster import NODES, WORKER
from e2e.kind.manifests import copy_manifests
from e2e.kind.page import Page
from e2e.kind.proxies import (
    SYSTEM,
    no_failed_connection,
    restored_kube_proxy_follows_changes,
    rules_follow_changes,
    served_only_by,
    with_rules,
)

pytestmark = [pytest.mark.proxies("nftables"), pytest.mark.long]


def test_the_chart_is_installed_upgraded_rolled_back_and_uninstalled(cluster, tmp_path):
    def runs_with(flag):
        processes = cluster.on(WORKER, "sh", "-c", "cat /proc/[0-9]*/cmdline", check=False)
        return flag in processes.split("\0")

    helm, deploy = Page("helm.md", copy_manifests(tmp_path)), Page("manual-switch.md", tmp_path)
    values = tmp_path / "kpx-values.yaml"
    cluster.use_kube_proxy("iptables")
    with no_failed_connection(cluster):
        assert helm.follow("Check first").count("kpx would keep the settings") == len(NODES)
        helm.follow("Install for a trial")
        deploy.follow("Try it on one node", without="kubectl apply -k deploy")
        deploy.follow("Switch the whole cluster")
        served_only_by(cluster, "kpx")
        rules_follow_changes(cluster)

        # As after "Finish", with a node that joined later and so has no label.
        parked = '{"spec": {"template": {"spec": {"nodeSelector": {"kpx/parked": "true"}}}}}'
        cluster.kubectl(*SYSTEM, "patch", "daemonset/kube-proxy", "-p", parked)
        values.write_text(values.read_text().replace("trial: true", "flags: {scheduler: round-robin}"))
        helm.follow("Upgrade")
        assert runs_with("--scheduler=round-robin")
        assert "kpx-cleanup" not in cluster.kubectl(*SYSTEM, "get", "daemonsets")
        cluster.kubectl("label", "node", WORKER, "kpx/enabled-")
        helm.follow("Roll back an upgrade")
        assert runs_with("run")
        assert not runs_with("--scheduler=round-robin")
        rules_follow_changes(cluster)

        deploy.follow("Roll back")
        helm.follow("Uninstall and clean up")
        assert [with_rules(cluster, node) for node in NODES] == [{"kube-proxy"}] * len(NODES)
        rules_follow_changes(cluster)
    left = cluster.kubectl(*SYSTEM, "get", "daemonsets,configmaps,serviceaccounts,clusterroles", "-o=name")
    assert "/kpx" not in left


def test_the_chart_is_switched_to_rolled_back_and_switched_from(cluster, tmp_path):
    helm, values = Page("helm.md", copy_manifests(tmp_path)), tmp_path / "kpx-values.yaml"
    values.write_text("podLabels: {team: net}\n")
    cluster.use_kube_proxy("nftables")
    with no_failed_connection(cluster):
        helm.follow("Install")
        values.write_text("image: {pullPolicy: Never}\n")
        helm.follow("Upgrade")
        helm.follow("Roll back an upgrade")
        assert [with_rules(cluster, node) for node in NODES] == [{"kpx"}] * len(NODES)
        rules_follow_changes(cluster)
        helm.follow("Uninstall")
        assert [with_rules(cluster, node) for node in NODES] == [{"kube-proxy"}] * len(NODES)
        restored_kube_proxy_follows_changes(cluster)
