"""kpx among other builds of nft: as the library that it runs with, and as the host's firewall tool."""

import re
import sys

import pytest
import yaml

from e2e.lab.addresses import NODE, both, join, twin
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.seal import ROOT
from e2e.lab.wait import until

pytestmark = pytest.mark.proxies("nftables")
VERSIONS = ("0.9.8", "1.0.6", "1.1.3")
PODS = ["10.244.1.2", "10.244.2.2"]
KINDS = [
    {},
    {"sessionAffinity": "ClientIP"},
    {"annotations": {"kpx/scheduler": "round-robin", "kpx/eject": "true"}},
    {"annotations": {"kpx/scheduler": "source-hash"}},
    {
        "ingress": [{"ip": ip} for ip in both("203.0.113.9")],
        "loadBalancerSourceRanges": both("10.0.0.0/8", "192.168.60.0/24"),
        "externalTrafficPolicy": "Local",
    },
]
ADDRESSES = [*both(*(f"10.96.9.{n}" for n in range(1, len(KINDS) + 1)), "203.0.113.9")]
FLAGS = ["--hostname-override=n1", "--traffic-metrics", f"--cluster-cidr={','.join(both('10.244.0.0/16'))}"]
# What a current distribution's firewall writes. The older libraries crash on these sets.
FIREWALL = """
table inet firewall {
    set open { typeof ip saddr . meta l4proto . th dport; elements = { 192.0.2.1 . tcp . 22 } }
    set seen { type ipv4_addr; flags dynamic; size 100; }
    chain input {
        ip saddr . meta l4proto . th dport @open accept
        tcp dport { 22, 80 } add @seen { ip saddr }
    }
}
"""


def objects(pods=PODS):
    ports = [{"name": name.lower(), "protocol": name, "port": 80} for name in ("TCP", "UDP", "SCTP")]
    made = []
    for n, fields in enumerate(KINDS, 1):
        made.append(service(f"s{n}", both(f"10.96.9.{n}"), ports, **fields))
        made += [endpoint_slice(f"s{n}", each, ports) for each in (pods, list(map(twin, pods)))]
    return made


def nft(version):
    return ROOT / f".tools/nft/{version}/bin/nft"


def everything_answers(net, pods=PODS):
    for address in ADDRESSES:
        outcome = probe(net.pod3, join(address, 80), timeout=10 * TIMEOUT)
        assert outcome.endpoint in [join(pod, 80) for pod in both(*pods)], f"{address}: {outcome}"


@pytest.fixture
def kpx(node, tmp_path):
    """kpx(version, *arguments) runs kpx with that release's binding and libnftables."""

    def run(version, *arguments, stdin=""):
        root, python = nft(version).parents[1], tmp_path / f"python-{version}"
        binding = root / "root/usr/lib/python3/dist-packages"
        python.write_text(f'#!/bin/sh\nexec {root}/bin/python3 "$1" "$2" "$3" {binding}\n')
        python.chmod(0o755)
        code = f"import sys; sys.executable = '{python}'; from kpx.cli.main import main; main()"
        return node.run(sys.executable, "-c", code, *arguments, stdin=stdin).stdout

    yield run
    node.run("nft", "flush", "ruleset")


@pytest.mark.parametrize("library", VERSIONS)
def test_kpx_works_beside_the_newest_nfts_sets(net, node, kpx, library):
    node.run(nft(VERSIONS[-1]), "-f", "-", stdin=FIREWALL)
    for pods in (PODS, PODS[1:]):
        manifests = yaml.safe_dump_all(objects(pods))
        kpx(library, "sync", "--once", "-f-", *FLAGS, stdin=manifests)
        everything_answers(net, pods)
        assert "No differences" in kpx(library, "diff", "-f-", *FLAGS, stdin=manifests)
    kpx(library, "cleanup")
    assert node.run(nft(VERSIONS[-1]), "list", "tables").stdout == "table inet firewall\n"


@pytest.mark.parametrize("mode", ["nftables", "iptables"])
@pytest.mark.parametrize("library", VERSIONS)
def test_every_nft_lists_edits_and_restores_a_ruleset_that_kpx_is_in(net, node, kpx, tmp_path, library, mode):
    for version in VERSIONS:
        flags = [*FLAGS, f"--proxy-mode={mode}"]
        kpx(library, "sync", "--once", "-f-", *flags, stdin=yaml.safe_dump_all(objects()))
        everything_answers(net)  # which makes pins to list
        node.run(nft(version), "add table ip own; add chain ip own c; add rule ip own c tcp dport 22 accept")
        listed = node.run(nft(version), "list", "ruleset")
        assert "tcp dport 22 accept" in listed.stdout
        assert [line for line in listed.stderr.splitlines() if "managed by iptables-nft" not in line] == []
        (tmp_path / "saved").write_text(f"flush ruleset\n{listed.stdout}")
        node.run(nft(version), "-f", tmp_path / "saved")
        everything_answers(net)
        kpx(library, "cleanup")
        node.run(nft(version), "flush", "ruleset")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_ruleset_loads_over_the_table_that_kpx_repaired(net, cluster, start_proxy, tmp_path, version):
    def generation():
        listed = net.node.run(nft(VERSIONS[-1]), "list", "chain", "ip6", "kpx", "about", check=False).stdout
        return re.findall(r"generation=(\d+)", listed)

    cluster.apply(*objects())
    proxy = start_proxy()
    everything_answers(net)
    (tmp_path / "saved").write_text(net.node.run(nft(version), "list", "ruleset").stdout)
    for change in (["flush", "ruleset"], ["-f", tmp_path / "saved"]):
        before = generation()
        net.node.run(nft(version), *change)
        until(lambda before=before: len(now := generation()) == 1 and now != before, "kpx to load its rules")
    everything_answers(net)
    until(
        lambda: not net.node.run("kpx", "diff", *proxy.arguments(), check=False).returncode, "no difference"
    )


def test_the_dry_run_is_a_script_that_serves_the_services(net, node, kpx):
    ports = [{"name": "tcp", "port": 80, "nodePort": 30080}]
    mixed = [service("mixed", "10.96.9.9", ports, type="NodePort", sessionAffinity="ClientIP")]
    mixed += [endpoint_slice("mixed", PODS[:1], [{"name": "tcp", "port": n}], f"m{n}") for n in (8080, 8081)]
    manifests = yaml.safe_dump_all([*objects(), *mixed])
    node.run(
        "nft",
        "-f",
        "-",
        stdin=node.run("kpx", "sync", "--once", "--dry-run", "-f-", *FLAGS, stdin=manifests).stdout,
    )
    everything_answers(net)
    assert probe(net.client, f"{NODE}:30080", timeout=10 * TIMEOUT).host == "pod1"
