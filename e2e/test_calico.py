"""What Calico's Felix makes of the node, with its decisions written out as rules. Felix itself is not run."""

import socket
from contextlib import contextmanager

from pyroute2.netlink.rtnl.marshal import MarshalRtnl

from e2e.lab.addresses import NODE, both, join
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.wait import until

POD1, POD2 = "10.244.1.2", "10.244.1.3"
ROUTE_GROUPS, NEW_ROUTE, LOCAL = 0x440, 24, 2  # <linux/rtnetlink.h>
# The policy admits only pod2 to pod1. IPVS forwards by way of input and output, so Felix marks there what
# is not aimed at the host itself, and applies the policy to that alone.
RULES = """
table {ip} calico {{
    set this-host {{ type ipv{version}_addr; elements = {{ {host} }} }}
    chain to-workload {{
        ct state new oifname veth-pod1 {ip} saddr != {admitted} drop
    }}
    chain input {{
        type filter hook input priority 0
        ct state established,related return
        {ip} daddr @this-host tcp dport != 30000-32767 return
        meta mark set meta mark | 0x100000
    }}
    chain output {{
        type filter hook output priority 0
        meta mark & 0x100000 != 0 meta mark set meta mark ^ 0x100000 jump to-workload
    }}
    chain forward {{ type filter hook forward priority 0; jump to-workload; }}
}}
"""


@contextmanager
def host_addresses(node):
    """Felix takes each new local route, in any table, for the host's, unless its link is kube-ipvs0."""
    found = set(node.addresses)
    with node.entered(), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as news:
        news.bind((0, ROUTE_GROUPS))
        news.setblocking(False)
        yield found
        while True:
            try:
                data = news.recv(65536)
            except BlockingIOError:
                return
            for route in MarshalRtnl().parse(data):
                is_local = (route["header"]["type"], route["type"]) == (NEW_ROUTE, LOCAL)
                if is_local and socket.if_indextoname(route.get("oif")) != "kube-ipvs0":
                    found.add(route.get("dst"))


def test_network_policy_applies_to_every_address_of_a_service(net, cluster, proxy):
    addresses = {"10.96.8.20": 80, "198.51.100.20": 80, "203.0.113.20": 80, NODE: 30020}
    targets = [join(each, port) for address, port in addresses.items() for each in both(address)]
    with host_addresses(net.node) as host:
        cluster.apply(
            *(endpoint_slice("web", [address]) for address in both(POD1)),
            service(
                "web",
                both("10.96.8.20"),
                [{"port": 80, "nodePort": 30020}],
                ingress=[{"ip": address} for address in both("203.0.113.20")],
                externalIPs=both("198.51.100.20"),
            ),
        )
        for target in targets:
            until(lambda target=target: probe(net.pod3, target).host == "pod1", f"{target} to answer")
    rules = ""
    for version, ip, admitted in zip((4, 6), ("ip", "ip6"), both(POD2), strict=True):
        own = ", ".join(address for address in host if (":" in address) == (version == 6))
        rules += RULES.format(ip=ip, version=version, host=own, admitted=admitted)
    net.node.run("nft", "-f", "-", stdin=rules)
    try:
        assert [t for t in targets if probe(net.pod2, t, timeout=10 * TIMEOUT).host != "pod1"] == []
        denied = [(net.pod3, target) for target in targets] + [(net.client, t) for t in targets[2:6]]
        assert [(c, t) for c, t in denied if probe(c, t, timeout=TIMEOUT / 2).kind != "dropped"] == []
    finally:
        net.node.run("nft", "delete table ip calico; delete table ip6 calico")
