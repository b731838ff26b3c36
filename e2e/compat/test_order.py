"""Who translates a packet that both the proxy and another program's NAT rules want."""

import json
import re
from contextlib import contextmanager

import pytest

from e2e.compat.lab import POD1, WEB, answered, has_its_place
from e2e.lab.addresses import CLIENT, NODE, POD_CIDR, both, join
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import probe
from e2e.lab.process import tool
from e2e.lab.proxy import Proxy
from e2e.lab.wait import until

POD2, BALANCER = "10.244.1.3", "203.0.113.8"
PROGRAMS = ("iptables", "ip6tables")

pytestmark = [pytest.mark.proxies("nftables", "ipvs", "kube-proxy"), pytest.mark.slow_in_vm]
variants = pytest.mark.parametrize("variant", ["nft", "legacy"])


def reaches(host, target, name):
    until(lambda: probe(host, target).host == name, f"{target} to reach {name}")


def map_host_ports(lab, variant, tmp_path, *ports):
    """The CNI project's own plugin gives them to pod2."""
    for program in PROGRAMS:
        (tmp_path / program).symlink_to(tool(f"{program}-{variant}"))
    mappings = [{"hostPort": port, "containerPort": 8080, "protocol": "tcp"} for port in ports]
    addresses = [{"address": f"{each}/{128 if ':' in each else 32}"} for each in both(POD2)]
    network = {"cniVersion": "1.0.0", "name": "lab", "type": "portmap"}
    network |= {"runtimeConfig": {"portMappings": mappings}, "prevResult": {**network, "ips": addresses}}
    call = ["CNI_COMMAND=ADD", "CNI_CONTAINERID=pod2", "CNI_NETNS=/none", "CNI_IFNAME=eth0", "CNI_PATH=/"]
    lab.node.run("env", f"PATH={tmp_path}", *call, tool("portmap"), stdin=json.dumps(network))


@contextmanager
def local_balancer_address(lab):
    """As on GCE, and as with k3s's ServiceLB."""
    lab.cluster.apply(
        service(
            "lb",
            both("10.96.1.8"),
            ingress=[{"ip": ip} for ip in both(BALANCER)],
            externalTrafficPolicy="Local",
        ),
        *(endpoint_slice("lb", [address]) for address in both(POD1)),
    )
    lab.node.ip(*(f"route add local {address} dev lo" for address in both(BALANCER)))
    try:
        yield both(BALANCER)
    finally:
        lab.node.ip(*(f"route delete local {address} dev lo" for address in both(BALANCER)))
        lab.cluster.delete("Service", "lb")


@variants
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_host_port_takes_neither_a_load_balancer_address_nor_a_node_port(lab, variant, when, tmp_path):
    with local_balancer_address(lab) as balancers:
        if when == "after":
            lab.start(variant=variant)
        map_host_ports(lab, variant, tmp_path, 80, 30080)
        if when == "before":
            lab.start(variant=variant)
        for balancer, node, client in zip(balancers, both(NODE), both(CLIENT), strict=True):
            reaches(lab.net.client, join(balancer, 80), "pod1")
            assert answered(lab.net.client, join(balancer, 80)).source == client
            for host in (lab.net.client, lab.node):
                targets = join(balancer, 80), join(node, 30080), join(node, 80)
                assert [answered(host, target).host for target in targets] == ["pod1", "remote", "pod2"]


@pytest.mark.proxies("nftables", "kube-proxy")
def test_in_nftables_mode_a_host_port_takes_a_node_port(lab, tmp_path):
    with local_balancer_address(lab) as balancers:
        lab.start("--proxy-mode=nftables")
        map_host_ports(lab, "nft", tmp_path, 80, 30080)
        for balancer, node in zip(balancers, both(NODE), strict=True):
            if lab.kind != "kube-proxy":  # which loses everything to a nat table that is newer than its own
                reaches(lab.net.client, join(balancer, 80), "pod1")
            for host in (lab.net.client, lab.node):
                assert answered(host, join(node, 30080)).host == "pod2"


@contextmanager
def aws_routing(lab):
    """The CNI routes marked packets by a table that fails a pod on a secondary interface."""
    families = ("-4", "-6")
    for family in families:
        lab.node.run("ip", family, "rule", "add", "fwmark", "0x80/0x80", "pref", "1024", "prohibit")
    try:
        yield
    finally:
        for family in families:
            lab.node.run("ip", family, "rule", "delete", "pref", "1024")


def append_aws_rules(lab, variant):
    """What the AWS VPC CNI's do: they mark each pod's connection that is not aimed at the VPC."""
    for program, pods, vpc in zip(PROGRAMS, both(POD_CIDR), both("10.244.0.0/16"), strict=True):
        lines = [
            "*nat",
            ":OUTSIDE - [0:0]",
            f"-A PREROUTING -s {pods} -j OUTSIDE",
            "-A PREROUTING -j CONNMARK --restore-mark --mask 0x80",
            f"-A OUTSIDE -d {vpc} -j RETURN",
            "-A OUTSIDE -j CONNMARK --set-xmark 0x80/0x80",
            "COMMIT\n",
        ]
        lab.node.run(f"{program}-{variant}-restore", "--noflush", "--wait", stdin="\n".join(lines))


def serves_pods_and_the_mark_still_works(lab):
    for web, outside in zip(both(WEB), both(CLIENT), strict=True):
        for protocol in ("TCP", "UDP"):
            assert answered(lab.net.pod3, join(web, 80), protocol).host == "remote"
        with lab.net.listening(lab.net.client, 2222):
            assert probe(lab.net.pod3, join(outside, 2222)).kind != "answered"


@variants
def test_the_aws_cni_marks_no_services_connection_even_after_a_reload(lab, variant):
    with aws_routing(lab):
        append_aws_rules(lab, variant)
        lab.start(variant=variant)
        serves_pods_and_the_mark_still_works(lab)
        lab.restore(variant, "*nat\nCOMMIT\n*mangle\nCOMMIT\n")
        append_aws_rules(lab, variant)
        has_its_place(lab, variant)
        serves_pods_and_the_mark_still_works(lab)


def insert_dnat(lab, variant):
    """In a chain of its own, so that nothing but its position tells that it was inserted."""
    for program, web, pod in zip(PROGRAMS, both(WEB), both(POD2), strict=True):
        lines = ["*nat", ":ADD-ON - [0:0]", "-I PREROUTING -j ADD-ON", "-I OUTPUT -j ADD-ON"]
        lines += [f"-A ADD-ON -d {web} -p tcp --dport 80 -j DNAT --to {join(pod, 8080)}", "COMMIT\n"]
        lab.node.run(f"{program}-{variant}-restore", "--noflush", "--wait", stdin="\n".join(lines))


@pytest.mark.proxies("nftables")
@variants
def test_a_leading_rule_for_one_address_stays_ahead_of_a_kpx_that_starts_later(lab, variant):
    rule = f"-I PREROUTING -d {WEB} -p tcp --dport 80 -j DNAT --to {POD2}:8080"
    lab.restore(variant, "*nat\n-A POSTROUTING\nCOMMIT\n")
    lab.node.run(f"iptables-{variant}", "--wait", "-t", "nat", *rule.split())
    lab.start(variant=variant)
    has_its_place(lab, variant)
    assert [answered(lab.net.client, f"{WEB}:80", each).host for each in ("TCP", "UDP")] == ["pod2", "remote"]


def marks_seen(lab, mark):
    """Bit 15 after the NAT hooks, in the first packets that kpx and that an add-on translate."""
    note = "meta l4proto { tcp, udp } ct state new ct original proto-dst 80 add @marks { meta mark & 0x8000 }"
    rules = "".join(
        f"chain set-{hook} {{ type filter hook {hook} priority -150; meta mark set {mark}; }};"
        f"chain see-{hook} {{ type filter hook {hook} priority -50; {note}; }};"
        for hook in ("prerouting", "output")
    )
    lab.node.run("nft", f"table inet seen {{ set marks {{ type mark; flags dynamic; }}; {rules} }}")
    for host in (lab.net.pod3, lab.node):
        for web in both(WEB):
            answered(host, join(web, 80), "UDP")
            probe(host, join(web, 80))
    listed = lab.node.run("nft", "list set inet seen marks").stdout
    lab.node.run("nft", "delete table inet seen")
    return [int(each, 16) for each in re.findall(r"0x\w+", listed)]


@pytest.mark.proxies("nftables", "ipvs")
def test_the_flag_leaves_no_trace_in_the_packet_mark(lab):
    lab.start()
    has_its_place(lab, "nft")
    insert_dnat(lab, "nft")
    for web in both(WEB):
        reaches(lab.net.pod3, join(web, 80), "pod2")
    assert [marks_seen(lab, mark) for mark in (0, 0x8000)] == [[0], [0x8000]]


@pytest.mark.proxies("nftables", "ipvs")
@variants
def test_one_pass_takes_a_stopped_kube_proxys_place_and_cleanup_gives_it_up(lab, variant):
    with aws_routing(lab):
        append_aws_rules(lab, variant)
        lab.start("--proxy-mode=iptables", variant=variant, peer=True).stop()
        insert_dnat(lab, variant)
        lab.node.run("kpx", "sync", "--once", *Proxy(lab.node, lab.cluster.kubeconfig, lab.kind).arguments())
        assert "KUBE-SERVICES" not in lab.saved(variant)
        for web in both(WEB):
            hosts = [answered(lab.net.pod3, join(web, 80), protocol).host for protocol in ("TCP", "UDP")]
            assert hosts == ["pod2", "remote"]
    lab.node.run("kpx", "cleanup")
    assert "kpx" not in lab.saved(variant)


@pytest.mark.proxies("nftables")
def test_with_one_capability_kpx_comes_before_a_legacy_table_that_it_cannot_write(lab):
    flags = Proxy(lab.node, lab.cluster.kubeconfig).arguments()
    with aws_routing(lab):
        append_aws_rules(lab, "legacy")
        lab.node.run("setpriv", "--bounding-set=-all,+net_admin", "kpx", "sync", "--once", *flags)
        assert "kpx" not in lab.saved("legacy")
        serves_pods_and_the_mark_still_works(lab)


@pytest.mark.proxies("nftables", "ipvs")
def test_kpx_comes_first_only_while_kube_proxy_has_rules(lab):
    lab.start("--remove-kube-proxy-rules=false")
    rule = f"type nat hook prerouting priority -100; ip daddr {WEB} tcp dport 80 dnat to {POD2}:8080"
    lab.node.run("nft", f"table ip kube-proxy {{ chain stale {{ {rule}; }}; }}")
    reaches(lab.net.pod3, f"{WEB}:80", "pod2")
    for change, host in (("add", "remote"), ("delete", "pod2")):
        lab.node.run("nft", f"{change} chain ip kube-proxy services")
        reaches(lab.net.pod3, f"{WEB}:80", host)
