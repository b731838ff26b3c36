"""kpx as deploy/ installs it, among real kubelets and controllers."""

import pytest

from e2e.kind import checks
from e2e.kind.cluster import NODES, OUTSIDE, PODS, WORKER
from e2e.kind.traffic import Traffic

SYSTEM = ("-n", "kube-system")


@pytest.fixture(scope="module", autouse=True)
def _kpx(kind):
    kind.use_kpx()


def restart_kpx(cluster):
    cluster.kubectl(*SYSTEM, "rollout", "restart", "daemonset/kpx")
    cluster.rolled_out()


@pytest.fixture
def site(cluster):
    addresses = {name: cluster.host(name).address() for name in (*PODS, *OUTSIDE)}
    addresses["node"] = cluster.host(WORKER).address()
    python = {name: ["kubectl", "exec", "-i", name, "--", "python3"] for name in PODS}
    python["client"] = ["docker", "exec", "-i", "client", "python3"]
    return checks.Site(addresses, PODS, python, ["kubectl"], lambda: restart_kpx(cluster))


@pytest.mark.parametrize("check", checks.CHECKS, ids=lambda check: check.__name__)
def test_from_real_pods(site, check):
    check(site)


def test_every_kind_of_traffic_flows_and_the_kernel_matches_the_api(cluster):
    with Traffic(cluster) as traffic:
        traffic.wait_for(20)
    traffic.assert_no_failures()
    assert len(traffic.endpoints) == 2
    for node in NODES:
        cluster.kpx(node, "diff")
