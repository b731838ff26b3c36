"""Both proxies at once, each with its own Services."""

import json

import pytest

from e2e.lab.addresses import NODE
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.wait import until
from e2e.switch.lab import (
    LATE,
    OTHER_PORTS,
    REMOVE,
    WEB,
    logged,
    traffic,
)
from kpx.kube.objects import PROXY_NAME_LABEL, SERVICE_NAME_LABEL

pytestmark = pytest.mark.proxies("nftables")


@pytest.mark.parametrize("mode", ["nftables", "iptables-legacy"])
def test_beside_kube_proxy_each_serves_its_own_services(lab, mode):
    mine = {"service.kubernetes.io/service-proxy-name": "kpx"}
    lab.serve("mine", "10.96.1.4", labels=mine, node_port=30081, type="NodePort")
    old = lab.kube_proxy(mode)
    with traffic(lab.net):
        kpx = logged(lab.kpx("--service-proxy-name=kpx", REMOVE, *OTHER_PORTS), f"{REMOVE} is ignored")
        for client in (lab.net.pod3, lab.net.client, lab.node):
            lab.expect("10.96.1.4", "answered", client)
        assert probe(lab.net.client, f"{NODE}:30081", timeout=10 * TIMEOUT).source in lab.node.addresses
        lab.expect(LATE, "rejected")
        old.stop()
        kpx.stop()
        kpx.cleanup()


def label(lab, value):
    """As the controllers do it: the slices follow the Service."""
    patch = json.dumps({"metadata": {"labels": {PROXY_NAME_LABEL: value}}})
    slices = [each["metadata"] for each in lab.cluster.items("EndpointSlice")]
    names = [f"endpointslice/{m['name']}" for m in slices if m["labels"][SERVICE_NAME_LABEL] == "web"]
    kubectl = ("kubectl", f"--kubeconfig={lab.cluster.kubeconfig}")
    lab.net.switch.run(*kubectl, "patch", "service/web", *names, "-p", patch)


@pytest.mark.parametrize("mode", ["nftables", "iptables-nft"])
def test_beside_kube_proxy_the_label_moves_a_service_both_ways_and_fails_no_connection(lab, mode):
    def families_in_kube_proxy():
        table = "kube-proxy" if mode == "nftables" else "nat"
        listings = (lab.run("nft", "list", "table", family, table) for family in ("ip", "ip6"))
        return sum("dport 80 " in listing or " . 80 : goto service" in listing for listing in listings)

    lab.cluster.delete("Service", "gone")
    lab.kube_proxy(mode)
    kpx = lab.kpx("--service-proxy-name=kpx", "--iptables-sync-period=10m", *OTHER_PORTS)
    with traffic(lab.net) as unbroken:
        label(lab, "kpx")
        until(lambda: families_in_kube_proxy() == 0, "kube-proxy to drop the Service", 60)
        unbroken()
        label(lab, None)
        until(lambda: families_in_kube_proxy() == 2, "kube-proxy to take the Service", 60)
        logged(kpx, "Service default/web has lost its label")
        kpx.stop()
        kpx.cleanup()


def test_a_service_that_has_lost_the_label_is_not_served_for_ever(lab):
    label(lab, "kpx")
    lab.kpx("--service-proxy-name=kpx", "--iptables-sync-period=1s")
    lab.expect(WEB, "answered")
    label(lab, None)
    lab.expect(WEB, "passed")
