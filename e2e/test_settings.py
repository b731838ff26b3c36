"""What kube-proxy's newer settings, and --init-only, do to a node."""

import json
import os
from contextlib import closing

import pytest

from e2e.lab.addresses import NODE, join
from e2e.lab.host import Host
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import probe
from e2e.lab.wait import until

VIP, POD, EXTERNAL, SECOND_ADDRESS = "10.96.7.1", "10.244.1.2", "203.0.113.70", "192.168.60.1"
NODE_PORT = [{"port": 80, "nodePort": 30700}]


def reaches(host, address, port):
    return probe(host, join(address, port)).kind == "answered"


@pytest.mark.slow_in_vm
def test_turning_off_the_external_ips_gate_closes_them_and_says_so(net, cluster, start_proxy):
    cluster.apply(service("web", VIP, externalIPs=[EXTERNAL]), endpoint_slice("web", [POD]))
    first = start_proxy()
    until(lambda: reaches(net.client, EXTERNAL, 80), "the external IP")
    first.stop()
    proxy = start_proxy("--feature-gates=AllowServiceExternalIPs=false,ServiceTrafficDistribution=false")
    until(lambda: reaches(net.pod2, VIP, 80), "the cluster IP")
    assert not any(reaches(host, EXTERNAL, 80) for host in (net.client, net.pod2, net.node))
    until(lambda: "[external-ips-disabled]" in proxy.logs(), "the finding")
    assert "the feature gate ServiceTrafficDistribution=false is ignored" in proxy.logs()
    explained = net.node.run("kpx", "explain", join(EXTERNAL, 80), check=False)
    assert "externalIPs get no rules" in explained.stdout


@pytest.mark.proxies("nftables")
@pytest.mark.parametrize(
    ("addresses", "answering"),
    [
        ("all", [NODE, SECOND_ADDRESS]),
        ("primary,192.168.60.0/24", [NODE, SECOND_ADDRESS]),
        ("primary,localhost", [NODE]),
    ],
)
def test_keywords_and_ranges_together_choose_where_node_ports_answer(
    net, cluster, start_proxy, addresses, answering
):
    cluster.apply(service("web", VIP, NODE_PORT, type="NodePort"), endpoint_slice("web", [POD]))
    start_proxy(f"--nodeport-addresses={addresses}")
    for address in answering:
        until(lambda address=address: reaches(net.client, address, 30700), f"the NodePort on {address}")
    assert reaches(net.client, SECOND_ADDRESS, 30700) == (SECOND_ADDRESS in answering)


@pytest.mark.proxies("nftables", "ipvs", "kube-proxy")
@pytest.mark.slow_in_vm
def test_a_load_balancer_can_probe_its_own_address_when_one_family_is_unrestricted(net, cluster, start_proxy):
    """Some clouds route that address to the node, which has a local route for it and no interface."""
    fields = {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 30710}
    cluster.apply(service("web", VIP, **fields), endpoint_slice("web", [POD]))
    start_proxy("--nodeport-addresses=0.0.0.0/0")
    net.node.ip(f"route add local {EXTERNAL} dev lo")
    try:
        reply = until(lambda: net.client.get(join(EXTERNAL, 30710)), "the health check port")
    finally:
        net.node.ip(f"route delete local {EXTERNAL} dev lo")
    assert json.loads(reply.text)["service"]["name"] == "web"


@pytest.mark.proxies("ipvs")
@pytest.mark.slow_in_vm
def test_init_only_sets_the_ipvs_sysctls_and_no_rule():
    names = ("vs.conntrack", "vs.expire_nodest_conn", "vs.expire_quiescent_template", "conf.all.arp_ignore")
    flags = ["--init-only", "--proxy-mode=ipvs", "--ipvs-strict-arp", "--conntrack-max-per-core=0"]
    with closing(Host("init", str(os.getpid()))) as host:
        host.run("kpx", "run", *flags)
        assert [host.sysctl(f"net.ipv4.{name}") for name in names] == ["1"] * 4
        assert host.run("nft", "list", "tables").stdout == ""
