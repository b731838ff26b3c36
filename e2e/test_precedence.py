"""Who translates a packet that both kpx and another program want."""

import pytest

from e2e.faults.deployment import WEB, A, service
from e2e.lab.addresses import NODE
from e2e.lab.objects import endpoint_slice
from e2e.lab.objects import service as plain_service
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.wait import until

OTHER = "10.244.1.2:8081"


def reached(client, target):
    return probe(client, target, timeout=10 * TIMEOUT).endpoint


@pytest.mark.slow_in_vm
@pytest.mark.proxies("nftables", "ipvs", "kube-proxy")
def test_a_host_port_beats_a_node_port_of_the_same_number(net, cluster, proxy):
    ports = [{"port": 80, "nodePort": 30080}]
    cluster.apply(endpoint_slice("web", [A]), plain_service("web", WEB, ports, type="NodePort"))
    until(lambda: reached(net.client, f"{NODE}:30080") == f"{A}:8080", "the NodePort")
    # As the portmap plugin does, when the first pod with a hostPort starts.
    rule = f"PREROUTING -t nat -m addrtype --dst-type LOCAL -p tcp --dport 30080 -j DNAT --to {OTHER}"
    net.node.run("iptables-nft", "-A", *rule.split())
    try:
        assert reached(net.client, f"{NODE}:30080") == OTHER
    finally:
        net.node.run("nft", "delete table ip nat")


@pytest.mark.proxies("nftables", "ipvs")
@pytest.mark.parametrize(("table", "chain"), [("kube-proxy", "services"), ("nat", "KUBE-NODEPORTS")])
def test_kpx_comes_first_only_while_kube_proxy_has_rules(net, cluster, proxy, table, chain):
    cluster.apply(*service("web", WEB, A))
    until(lambda: reached(net.pod3, f"{WEB}:80") == f"{A}:8080", "the Service")
    rule = f"type nat hook prerouting priority -100; ip daddr {WEB} tcp dport 80 dnat to {OTHER}"
    net.node.run("nft", f"table ip {table} {{ chain stale {{ {rule}; }}; }}")
    try:
        assert reached(net.pod3, f"{WEB}:80") == OTHER
        net.node.run("nft", f"add chain ip {table} {chain}")
        until(lambda: reached(net.pod3, f"{WEB}:80") == f"{A}:8080", "kpx to come first")
        net.node.run("nft", f"delete chain ip {table} {chain}")
        until(lambda: reached(net.pod3, f"{WEB}:80") == OTHER, "kpx to step back")
    finally:
        net.node.run("nft", f"delete table ip {table}")
