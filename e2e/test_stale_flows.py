"""Conntrack entries that outlive the rules that made them."""

import re
import select
import signal
import socket
import sys

import pytest

from e2e.lab import objects
from e2e.lab.addresses import both, join, twin
from e2e.lab.outage import Outage
from e2e.lab.probe import hold, long_udp_timeout, probe
from e2e.lab.process import Process
from e2e.lab.wait import SLOWDOWN, until
from kpx.net import UDP, Key, parse_address
from kpx.sync.flows import SHARE, sweep

A, B = "10.244.2.2", "10.244.2.3"
VIP, BALANCER = "10.96.8.1", "203.0.113.10"
UDP_PORT = [{"port": 53, "protocol": "UDP"}]


def slices(name, *endpoints, **fields):
    return [objects.endpoint_slice(name, each, **fields) for each in (endpoints, list(map(twin, endpoints)))]


def tracked(net, address, *options):
    family = "ipv6" if ":" in address else "ipv4"
    return net.node.run("conntrack", "-L", "-f", family, "-d", address, *options).stdout


def begin(client, address, port):
    """A connection whose SYN is on its way."""
    with client.entered():
        sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    sock.setblocking(False)
    sock.connect_ex((address, port))
    return sock


def answerer(sock):
    assert select.select([sock], [], [], 40 * SLOWDOWN)[0], "no retry was answered"
    return sock.recv(512).split()[1].decode()


@pytest.mark.slow_in_vm
def test_a_syn_from_before_the_rules_reaches_an_endpoint_when_it_is_sent_again(net, cluster, proxy):
    addresses = both(BALANCER)
    with Outage(net.gateway) as outage:
        outage.set("silent", addresses)
        with begin(net.client, addresses[0], 80) as four, begin(net.client, addresses[1], 80) as six:
            until(lambda: all("UNREPLIED" in tracked(net, a) for a in addresses), "their entries")
            ingress = [{"ip": address} for address in addresses]
            cluster.apply(*slices("late", A), objects.service("late", both(VIP), ingress=ingress))
            assert [answerer(four), answerer(six)] == [join(address, 8080) for address in both(A)]


def test_a_syn_to_a_vanished_endpoint_moves_on_and_answered_connections_stay(net, cluster, proxy):
    addresses = both("10.96.8.2")
    cluster.apply(*slices("web", A), objects.service("web", addresses))
    until(lambda: all(probe(net.pod3, join(a, 80)).kind == "answered" for a in addresses), "the Service")
    with hold(net.pod3, join(addresses[0], 80)) as (flow, first), Outage(net.remote) as outage:
        entry = re.search(
            r"id=\d+", tracked(net, addresses[0], "-p", "tcp", "--state", "ESTABLISHED", "-o", "id")
        )
        outage.set("silent", both(A))
        with begin(net.pod3, addresses[0], 80) as four, begin(net.node, addresses[1], 80) as six:
            until(lambda: all("UNREPLIED" in tracked(net, a) for a in addresses), "their entries")
            cluster.apply(*slices("web", B))
            assert [answerer(four), answerer(six)] == [join(address, 8080) for address in both(B)]
        assert entry[0] in tracked(net, addresses[0], "-o", "id")
        assert flow.ask().endpoint == first.endpoint


def send_from_many_ports(client, address, count):
    with client.entered():
        for port in range(10000, 10000 + count):
            with socket.socket(
                socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
            ) as sock:
                sock.bind(("", port))
                sock.sendto(b"?", (address, 53))


@pytest.mark.proxies("nftables")
@pytest.mark.parametrize("family", [4, 6])
def test_a_sweep_takes_only_its_share_of_one_service_and_all_of_another(net, node, family):
    crowded, quiet, endpoint = (both(a)[family == 6] for a in ("198.51.100.10", "198.51.100.11", A))
    due = {Key(parse_address(a), UDP, 53): name for a, name in ((crowded, "crowded"), (quiet, "quiet"))}
    ip = "ip" if family == 4 else "ip6"
    rule = f"{ip} daddr {{ {crowded}, {quiet} }} dnat {ip} to {endpoint}"
    node.run("nft", f"table inet other {{ chain pre {{ type nat hook prerouting priority 0; {rule}; }}; }}")
    try:
        node.run("conntrack", "-F")
        send_from_many_ports(net.pod3, crowded, 50)
        send_from_many_ports(net.client, quiet, 5)
        until(lambda: [tracked(net, a).count("\n") for a in (crowded, quiet)] == [50, 5], "their entries")
        with node.entered():
            deleted, left = sweep(family, UDP, due, {}, (), share=10)
        assert (deleted, list(left.values())) == (15, ["crowded"])
        assert [tracked(net, a).count("\n") for a in (crowded, quiet)] == [40, 0]
    finally:
        node.run("nft", "delete", "table", "inet", "other")


@pytest.mark.proxies("nftables")
def test_flows_past_the_share_of_their_service_are_ended_too(net, cluster, proxy):
    cluster.apply(objects.service("dns", VIP, UDP_PORT), objects.endpoint_slice("dns", [A], UDP_PORT))
    until(lambda: probe(net.pod3, join(VIP, 53), "UDP").kind == "answered", "the Service")
    send_from_many_ports(net.pod3, VIP, SHARE + 500)
    until(lambda: tracked(net, VIP).count(f"src={A} ") > SHARE, "their entries")
    cluster.apply(objects.endpoint_slice("dns", [B], UDP_PORT))
    until(lambda: f"src={A} " not in tracked(net, VIP), "the flows to end", timeout=15)


@pytest.mark.slow_in_vm
def test_the_log_says_when_no_node_has_our_name(start_proxy):
    proxy = start_proxy("--hostname-override=n1.example.com")
    until(lambda: re.search(r"Node n1\.example\.com: .*Local.*node-not-found", proxy.logs()), "the finding")


# A real kpx, which dies at the moment when it would sweep for a frontend that is gone.
DIES_BEFORE_SWEEP = """
import os, signal, sys
from kpx.cli.main import main
from kpx.sync import flows

def sweep(family, protocol, keys, live, *_):
    if protocol == 17 and any(key not in live for key in keys):
        os.kill(os.getpid(), signal.SIGKILL)
    return 0, {}

flows.sweep = sweep
main()
"""
OTHER_NAT = """table ip other {
    chain pre { type nat hook prerouting priority -100; ip daddr %s udp dport 53 dnat to 10.244.2.3:53; }
}"""


@pytest.mark.slow_in_vm
def test_flows_that_a_killed_kpx_did_not_end_are_ended_by_the_next_start(net, cluster, start_proxy, tmp_path):
    ours, theirs = "198.51.100.10", "198.51.100.11"
    dns = objects.service("dns", VIP, UDP_PORT, externalIPs=[ours])
    # IPVS ends a flow by itself when its virtual server goes. This scheduler makes nftables serve it.
    dns["metadata"]["annotations"] = {"kpx/scheduler": "maglev"}
    cluster.apply(dns, objects.endpoint_slice("dns", [A], UDP_PORT))
    proxy = start_proxy()
    doomed = (sys.executable, "-c", DIES_BEFORE_SWEEP, "run", *proxy.arguments())
    proxy.stop()
    net.node.run("nft", "-f", "-", stdin=OTHER_NAT % f"{{ {theirs} }}")
    try:
        with (
            long_udp_timeout(net.node),
            hold(net.pod3, join(ours, 53), "UDP") as (flow, _),
            hold(net.pod3, join(theirs, 53), "UDP"),
        ):
            first = Process(net.node, doomed, tmp_path / "log")
            try:
                until(lambda: "programmed" in first.logs(), "its first sync", 90)
                cluster.delete("Service", "dns")
                assert first.wait() == -signal.SIGKILL
            finally:
                first.stop()
            assert net.node.run(*doomed, check=False).returncode == -signal.SIGKILL  # and again, at its start
            assert flow.ask().endpoint == join(A, 53)
            proxy.start()
            until(lambda: flow.ask().kind == "passed", "the flow to end")
            assert f"src={B}" in tracked(net, theirs)

        # Once that is done, the address is free for another program's NAT.
        until(lambda: ours not in net.node.run("nft", "list", "table", "ip", "kpx").stdout, "the note to go")
        net.node.run("nft", "-f", "-", stdin=OTHER_NAT % ours)
        with long_udp_timeout(net.node), hold(net.pod3, join(ours, 53), "UDP"):
            proxy.stop()
            net.node.run("kpx", "sync", "--once", *[a for a in proxy.arguments() if "conntrack" not in a])
            assert f"src={B}" in tracked(net, ours)
    finally:
        net.node.run("nft", "delete", "table", "ip", "other")
