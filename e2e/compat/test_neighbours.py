"""CNIs and add-ons, by rules that do what theirs do. docs/compatibility.md names the versions."""

import json
from contextlib import contextmanager

import pytest

from e2e.compat.lab import FAR1, POD1, WEB, answered, both_proxies, has_its_place, is_dropped
from e2e.lab.addresses import CLIENT, CLUSTER_CIDR, NODE, POD_CIDR, POD_GATEWAY
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import probe
from e2e.lab.wait import until

POD2, POD3 = "10.244.1.3", "10.244.1.4"

pytestmark = [pytest.mark.proxies("nftables", "ipvs", "kube-proxy"), pytest.mark.slow_in_vm]


def nft(host, text):
    host.run("nft", "-f", "-", stdin=text)


def iptables(host, text, variant="nft"):
    host.run(f"iptables-{variant}-restore", "--noflush", "--wait", stdin=text)


@contextmanager
def load_balancer(lab, address, **fields):
    lab.cluster.apply(
        service("lb", "10.96.1.8", ingress=[{"ip": address}], **fields), endpoint_slice("lb", [POD1])
    )
    try:
        yield
    finally:
        lab.cluster.delete("Service", "lb")


@pytest.mark.parametrize("way", ["priority -101", "priority -105", "nft", "legacy"])
def test_an_add_on_that_goes_ahead_of_kube_proxy_wins_even_after_the_proxy_restarts(lab, way):
    """kube-vip's DNAT is at -105. At equal priority the newer chain would win."""
    variant = "legacy" if way == "legacy" else "nft"
    if way == "legacy":
        lab.restore(variant, "*nat\nCOMMIT\n")
    proxy = lab.start(variant=variant)
    if way == variant:
        has_its_place(lab, variant)  # of two programs that insert at once, either may end up first
    for hook in ("prerouting", "output"):
        if way.startswith("priority"):
            rule = f"ip daddr {WEB} tcp dport 80 dnat to {POD2}:8081"
            nft(lab.node, f"table ip add-on {{ chain {hook} {{ type nat hook {hook} {way}; {rule}; }}; }}")
        else:
            rule = f"-I {hook.upper()} -d {WEB} -p tcp --dport 80 -j DNAT --to-destination {POD2}:8081"
            iptables(lab.node, f"*nat\n{rule}\nCOMMIT\n", variant)
    clients = [lab.net.client, lab.net.pod3]
    if lab.kind != "ipvs":  # there the node sends from the ClusterIP, which the add-on does not masquerade
        clients.append(lab.node)
    for restart in (proxy.restart, lambda: None):
        assert [answered(client, f"{WEB}:80").host for client in clients] == ["pod2"] * len(clients)
        assert answered(lab.net.client, f"{WEB}:80", "UDP").host == "remote"
        restart()


# Each accepts the pods' traffic, and masquerades what leaves their range. Flannel lets marked packets be.
PLUGINS = {
    "flannel": f"""
        *filter
        :FORWARD DROP [0:0]
        -A FORWARD -s {CLUSTER_CIDR} -j ACCEPT
        -A FORWARD -d {CLUSTER_CIDR} -j ACCEPT
        COMMIT
        *nat
        :PLUGIN - [0:0]
        -A POSTROUTING -j PLUGIN
        -A PLUGIN -m mark --mark 0x4000/0x4000 -j RETURN
        -A PLUGIN -s {POD_CIDR} -d {CLUSTER_CIDR} -j RETURN
        -A PLUGIN -s {CLUSTER_CIDR} -d {POD_CIDR} -j RETURN
        -A PLUGIN ! -s {CLUSTER_CIDR} -d {POD_CIDR} -j RETURN
        -A PLUGIN -s {CLUSTER_CIDR} ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
        -A PLUGIN ! -s {CLUSTER_CIDR} -d {CLUSTER_CIDR} -j MASQUERADE --random-fully
        COMMIT""",
    "kindnet": f"""
        *nat
        :PLUGIN - [0:0]
        -A POSTROUTING -m addrtype ! --dst-type LOCAL -j PLUGIN
        -A PLUGIN -d {CLUSTER_CIDR} -j RETURN
        -A PLUGIN -j MASQUERADE
        COMMIT""",
}


@pytest.mark.parametrize("plugin", PLUGINS)
def test_source_addresses_are_right_beside_a_plugins_own_masquerading(lab, plugin):
    net = lab.net
    iptables(lab.node, "".join(line.strip() + "\n" for line in PLUGINS[plugin].splitlines()))
    lab.start()
    expected = {
        (net.pod3, f"{WEB}:80"): POD3,
        (net.client, f"{NODE}:30080"): NODE,
        (net.client, f"{NODE}:30081"): CLIENT,
        (net.pod1, "10.96.1.3:80"): POD_GATEWAY,  # a hairpin
        (net.pod3, "172.21.0.5:80"): NODE,  # no Service, so it is the plugin's to masquerade
    }
    assert {way: answered(*way).source for way in expected} == expected


def test_kindnets_network_policy_sees_the_client_and_the_endpoint(lab):
    """It judges new connections at postrouting, priority 95, which is meant to be before masquerading."""
    lab.start()
    hook = "type filter hook postrouting priority 95"
    rule = f"ct state new ip saddr {CLIENT} ip daddr {FAR1} drop"
    answered(lab.net.client, f"{NODE}:30080")
    nft(lab.node, f"table ip kindnet {{ chain postrouting {{ {hook}; {rule}; }}; }}")
    assert is_dropped(lab.net.client, f"{NODE}:30080")
    assert answered(lab.net.pod3, f"{NODE}:30080").host == "remote"


@both_proxies
def test_only_metallbs_speaker_answers_arp_for_a_load_balancer_address(lab, peer):
    """A fixed neighbour entry stands for the speaker's answer."""
    address, outside = "192.168.50.77", lab.net.island
    lab.start(*["--ipvs-strict-arp"] * peer, peer=peer)
    with load_balancer(lab, address, externalTrafficPolicy="Local"):
        answered(lab.net.client, f"{address}:80")
        assert probe(outside, f"{address}:80").kind != "answered"
        assert "lladdr" not in outside.run("ip", "neighbour", "show", address).stdout
        [link] = json.loads(lab.node.run("ip", "-json", "link", "show", "eth0").stdout)
        outside.ip(f"neighbour replace {address} lladdr {link['address']} dev eth0")
        try:
            assert answered(outside, f"{address}:80").source == outside.address()
        finally:
            outside.ip(f"neighbour delete {address} dev eth0")


def test_istios_redirects_in_a_pod_and_its_probe_address_on_the_node_hold(lab):
    net, sidecar = lab.net, "1337"
    lab.start()
    hook, rule = (
        "type nat hook output priority -100",
        f"meta skuid != {sidecar} tcp dport 80 redirect to :8081",
    )
    nft(net.pod3, f"table ip istio {{ chain output {{ {hook}; {rule}; }}; }}")
    try:
        assert answered(net.pod3, f"{WEB}:80").endpoint == "127.0.0.1:8081"
        call = ["setpriv", "--reuid", sidecar, "bash", "-c", f"head -1 </dev/tcp/{WEB}/80"]
        said = until(lambda: net.pod3.run(*call, check=False).stdout, "the sidecar's own connection")
        assert said.split()[:3] == ["remote", f"{FAR1}:8080", POD3]
        # In ambient mode the node's own connections to a pod get this source.
        iptables(
            lab.node,
            f"*nat\n-I POSTROUTING -s {POD_GATEWAY} -d {POD1} -j SNAT --to-source 169.254.7.127\nCOMMIT\n",
        )
        assert answered(lab.node, f"{POD1}:8080").source == "169.254.7.127"
        assert answered(net.client, f"{NODE}:30081").source == CLIENT
    finally:
        nft(net.pod3, "delete table ip istio")


@pytest.mark.proxies("nftables")
def test_calico_finds_no_kube_proxy_table_and_doctor_says_what_follows(lab):
    """With nftablesMode: Auto, Felix uses nftables only while a table kube-proxy has a chain."""

    def felix_picks_nftables():
        chains = json.loads(lab.node.run("nft", "--json", "list", "chains").stdout)["nftables"]
        return any(item.get("chain", {}).get("table") == "kube-proxy" for item in chains)

    def doctor():
        results = json.loads(lab.node.run("kpx", "doctor", "-o", "json", check=False).stdout)["results"]
        return [result["remedy"] for result in results if result["check"] == "calico"]

    kube_proxy = lab.start("--proxy-mode=nftables", peer=True)
    assert (felix_picks_nftables(), doctor()) == (True, [])
    nft(lab.node, "table ip calico { chain filter-INPUT { }; }")
    assert "nftablesMode: Enabled" in doctor()[0]
    kube_proxy.stop()
    lab.start("--proxy-mode=nftables")
    until(lambda: not felix_picks_nftables(), "the takeover")
