"""What kube-proxy's iptables mode does beyond Services."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.compat.lab import (
    FAR1,
    HEALTH,
    POD1,
    ROUTE_LOCALNET,
    SELF,
    WEB,
    answered,
    both_proxies,
    is_dropped,
)
from e2e.lab.addresses import NODE, POD_GATEWAY, both, join
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import probe
from e2e.lab.proxy import Proxy
from e2e.lab.wait import until
from kpx.kernel.iptables.legacy import Legacy

pytestmark = [pytest.mark.proxies("nftables", "ipvs", "kube-proxy"), pytest.mark.slow_in_vm]
kpx_only = pytest.mark.proxies("nftables")
not_ipvs = pytest.mark.proxies("nftables", "kube-proxy")
variants = pytest.mark.parametrize("variant", ["nft", "legacy"])


def passes_the_firewall(lab):
    for node, web, hairpin in zip(both(NODE), both(WEB), both(SELF), strict=True):
        answered(lab.net.client, join(node, 30080))
        answered(lab.net.client, join(web, 80))
        answered(lab.net.pod1, join(hairpin, 80))
        until(lambda node=node: lab.net.client.get(join(node, HEALTH), timeout=1), "the health check port")


@both_proxies
@pytest.mark.parametrize(("variant", "ending"), [("nft", "policy"), ("legacy", "last rule")])
def test_services_and_health_checks_pass_a_dropping_firewall_and_nothing_else_does(
    lab, variant, ending, peer
):
    net = lab.net
    lab.load_firewall(variant, ending)  # as after a reboot
    lab.start(variant=variant, peer=peer)
    passes_the_firewall(lab)
    with net.listening(net.node, 2222):
        closed = [(POD1, 8080), (FAR1, 8080), (NODE, 2222), (NODE, 10256)]
        closed += [(NODE, 30081)]  # it is not masqueraded, so accepting it is left to the network plugin
        targets = [join(each, port) for address, port in closed for each in both(address)]
        assert [target for target in targets if not is_dropped(net.client, target)] == []
    lab.load_firewall(variant, ending)
    if peer:  # in IPVS mode kube-proxy puts a family's rules back only when one of its Services changes
        lab.cluster.apply(service(f"after-{variant}", both(f"10.96.1.{20 + (variant == 'nft')}")))
    passes_the_firewall(lab)


@not_ipvs
def test_a_health_check_port_is_opened_and_closed_with_its_service(lab):
    lab.start()
    lab.load_firewall("nft")  # as when Docker starts later
    fields = {"externalTrafficPolicy": "Local", "healthCheckNodePort": 31090}
    lab.cluster.apply(service("late", "10.96.1.9", ingress=[{"ip": "203.0.113.19"}], **fields))
    try:
        until(lambda: lab.net.client.get(join(NODE, 31090), timeout=1), "the port to open")
    finally:
        lab.cluster.delete("Service", "late")
    until(lambda: is_dropped(lab.net.client, join(NODE, 31090)), "the port to close")


@variants
@both_proxies
def test_an_add_on_can_masquerade_through_kube_mark_masq(lab, variant, peer):
    lab.restore(variant, "*mangle\n:KUBE-IPTABLES-HINT - [0:0]\nCOMMIT\n")  # as kubelet does
    lab.start(variant=variant, peer=peer)
    for program, node, pod, gateway in zip(("ip", "ip6"), *map(both, (NODE, POD1, POD_GATEWAY)), strict=True):
        rule = [
            f"{program}tables-{variant}",
            "-w",
            "-t",
            "nat",
            "-A",
            "PREROUTING",
            "-p",
            "tcp",
            "--dport",
            "81",
        ]
        until(lambda rule=rule: not lab.node.run(*rule, "-j", "KUBE-MARK-MASQ", check=False).returncode, "it")
        lab.node.run(*rule, "-j", "DNAT", "--to-destination", join(pod, 8080))
        assert answered(lab.net.client, join(node, 81)).source == gateway


@pytest.mark.proxies("nftables", "ipvs")
@pytest.mark.parametrize(("variant", "how"), [("nft", "flags"), ("legacy", "cleanup")])
def test_cleanup_or_the_flags_leave_the_firewall_as_it_was(lab, variant, how):
    lab.load_firewall(variant)
    before = lab.saved(variant)
    proxy = lab.start()
    passes_the_firewall(lab)
    proxy.stop()
    lab.node.run(f"iptables-{variant}", "-A", "OUTPUT", "-o", "eth9", "-j", "KPX-INPUT")  # it has to go too
    if how == "cleanup":
        assert f"chain KPX-INPUT of ip6tables-{variant}" in lab.node.run("kpx", "cleanup").stdout
    else:
        names = ["accept-rules", "mark-masq-chain", "localhost-nodeports"]
        lab.start(*(f"--iptables-{name}=false" for name in names))

    def rules(saved):
        lines = (line for line in saved.splitlines() if line.startswith(("-A", ":K")))
        return [line for line in lines if how == "cleanup" or "kpx-services" not in line]  # it has no flag

    until(lambda: rules(lab.saved(variant)) == rules(before), "the rules to go")
    assert is_dropped(lab.net.client, join(NODE, HEALTH))
    assert lab.node.sysctl(ROUTE_LOCALNET) == "0"
    assert not re.search("kpx-localnet|KUBE-MARK-MASQ", lab.node.run("nft", "list", "ruleset").stdout)


@kpx_only
@variants
def test_a_chain_that_cannot_be_listed_is_not_taken_for_empty(lab, variant, tmp_path):
    lab.restore(variant, "*nat\n:KUBE-MARK-MASQ - [0:0]\n-A KUBE-MARK-MASQ -j MARK --set-mark 0x77\nCOMMIT\n")
    (tmp_path / f"iptables-{variant}").symlink_to("/bin/false")
    flags = Proxy(lab.node, lab.cluster.kubeconfig, flags=["--proxy-mode=iptables"]).arguments()
    done = lab.node.run("env", f"PATH={tmp_path}:{os.environ['PATH']}", "kpx", "sync", "--once", *flags)
    assert lab.saved(variant).count("-A KUBE-MARK-MASQ -j MARK --set-xmark 0x77") == 2
    assert f"cannot keep KUBE-MARK-MASQ in iptables-{variant}" in done.stderr


@kpx_only
def test_cleanup_leaves_what_a_kube_proxy_that_has_come_back_needs(lab):
    kpx = lab.start()
    until(
        lambda: lab.node.sysctl(ROUTE_LOCALNET) == "1" and "KUBE-MARK-MASQ" in lab.saved("nft"), "kpx's rules"
    )
    kpx.stop()
    lab.start(peer=True)
    kpx.cleanup()
    assert answered(lab.node, "127.0.0.1:30080").source == NODE
    assert "KPX" not in lab.saved("nft")


@kpx_only
def test_an_endpoint_change_runs_no_program_and_doctor_knows_the_accept_rules(lab):
    lab.load_firewall("nft")
    proxy = lab.start()
    passes_the_firewall(lab)
    report = lab.node.run("kpx", "doctor", check=False).stdout
    assert "kpx accepts there what kube-proxy would" in " ".join(report.split())

    def children():
        """The page faults of the child processes that have ended."""
        with open(f"/proc/{proxy.process.pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[8]

    before = children()
    for address in ("10.244.2.3", "10.244.2.4", FAR1):
        back = [{"name": protocol.lower(), "protocol": protocol, "port": 8080} for protocol in ("TCP", "UDP")]
        lab.cluster.apply(endpoint_slice("web", [address], back))
        until(lambda a=address: probe(lab.net.client, f"{WEB}:80").endpoint == f"{a}:8080", "the change")
    assert children() == before


@not_ipvs
def test_node_ports_answer_on_localhost_and_a_neighbour_cannot_reach_the_nodes_loopback(lab):
    net = lab.net
    lab.start()
    for port, protocol, host in ((30080, "TCP", "remote"), (30080, "UDP", "remote"), (30081, "TCP", "pod1")):
        assert answered(net.node, f"127.0.0.1:{port}", protocol).host == host
    assert answered(net.node, "127.0.0.2:30080").host == "remote"
    assert probe(net.node, "[::1]:30080").kind == "rejected"

    neighbour = net.add_lan_host("neighbour", "192.168.50.9")
    neighbour.sysctl(ROUTE_LOCALNET, "1")
    neighbour.ip("address flush dev lo", f"route add 127.0.0.0/8 via {NODE}")
    with net.listening(net.node, 2222, "127.0.0.1"):
        assert answered(net.node, "127.0.0.1:2222").host == "node"
        assert [probe(neighbour, "127.0.0.1:2222", p).kind for p in ("TCP", "UDP")] == ["dropped"] * 2
        lab.load_firewall("nft")
        lab.node.run("nft", "flush", "ruleset")
        answered(net.node, "127.0.0.1:30080")
        until(lambda: is_dropped(neighbour, "127.0.0.1:2222"), "the guard to be back")
        lab.proxies[-1].stop()
        assert is_dropped(neighbour, "127.0.0.1:2222")
        lab.node.run("nft", "flush", "ruleset")
        assert answered(neighbour, "127.0.0.1:2222").host == "node"  # so it was the guard that dropped it


@not_ipvs
@pytest.mark.parametrize(
    ("flag", "on_loopback", "on_primary"),
    [
        ("--iptables-localhost-nodeports=false", "rejected", "answered"),
        ("--nodeport-addresses=192.168.50.0/24", "rejected", "answered"),
        ("--nodeport-addresses=127.0.0.0/8", "answered", "rejected"),
    ],
)
def test_the_settings_say_whether_node_ports_answer_on_localhost(lab, flag, on_loopback, on_primary):
    lab.start(flag)
    answered(lab.node, f"{'127.0.0.1' if on_loopback == 'answered' else NODE}:30080")
    assert [probe(lab.node, f"{address}:30080").kind for address in ("127.0.0.1", NODE)] == [
        on_loopback,
        on_primary,
    ]
    assert lab.node.sysctl(ROUTE_LOCALNET) == str(int(on_loopback == "answered"))


@not_ipvs
def test_a_node_port_answers_on_an_address_that_only_a_route_makes_local(lab):
    """As some clouds' agents make a load balancer's."""
    lab.start()
    lab.node.ip(*(f"route add local {address} dev lo" for address in both("198.51.100.99")))
    try:
        for address in both("198.51.100.99"):
            assert answered(lab.net.client, join(address, 30080)).host == "remote"
    finally:
        lab.node.ip(*(f"route delete local {address} dev lo" for address in both("198.51.100.99")))


@kpx_only
def test_a_legacy_table_is_read_while_a_neighbour_keeps_changing_it(lab):
    lab.restore("legacy", "*nat\n-A OUTPUT -m comment --comment steady\nCOMMIT\n")
    changes = "for _ in $(seq 300); do iptables-legacy --wait -t nat -A PREROUTING; done"
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(lab.node.run, "sh", "-ec", changes)
        with lab.node.entered():
            while not neighbour.done():
                assert b"steady" in Legacy(4).raw("nat", "OUTPUT")
        neighbour.result()
