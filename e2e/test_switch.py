"""From the real kube-proxy to kpx and back, under traffic, and beside it."""

import json
import re
import shutil
import signal
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from e2e.lab.addresses import NODE, POD_GATEWAY, both, join, twin
from e2e.lab.api import URL
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import TIMEOUT, hold, probe
from e2e.lab.process import Process
from e2e.lab.proxy import Proxy
from e2e.lab.seal import SCRATCH
from e2e.lab.traffic import Traffic
from e2e.lab.wait import until
from kpx.kube.objects import PROXY_NAME_LABEL, SERVICE_NAME_LABEL

REMOVE = "--remove-kube-proxy-rules"
OTHER_PORTS = ("--healthz-bind-address=0.0.0.0:10266", "--metrics-bind-address=127.0.0.1:10269")
KUBE_PROXIES = {
    "nftables": ("kube-proxy",),
    "iptables-nft": ("kube-proxy", "--proxy-mode=iptables"),
    "iptables-legacy": ("kube-proxy-iptables",),
    "ipvs": ("kube-proxy-ipvs",),
}
VARIANTS = [f"{family}tables-{variant}" for family in ("ip", "ip6") for variant in ("nft", "legacy")]
STAYING = {"KUBE-FIREWALL", "KUBE-MARK-MASQ"}
WEB, LATE, GONE, BALANCER = "10.96.1.1", "10.96.1.2", "10.96.1.3", "203.0.113.10"
PODS = ["10.244.1.2", "10.244.2.2"]
GRAVITY = ["skipped", "ok", "warning", "error"]
BYSTANDERS = """\
*filter
:KUBE-KUBELET-CANARY - [0:0]
:KUBE-POD-FW-ABCDEFGHIJKLMNOP - [0:0]
-A FORWARD -m comment --comment "not -j KUBE-SERVICES" -j KUBE-POD-FW-ABCDEFGHIJKLMNOP
COMMIT
*mangle
:KUBE-IPTABLES-HINT - [0:0]
COMMIT
*nat
:KUBE-MARK-DROP - [0:0]
-A KUBE-MARK-DROP -j RETURN
COMMIT
"""

pytestmark = pytest.mark.proxies("nftables")


class Lab:
    """This module's own: a legacy iptables table stays in its namespace for good, with its NAT hooks."""

    def __init__(self, net, cluster):
        self.net, self.node, self.cluster = net, net.node, cluster
        self.proxies, self.processes = [], []

    def start(self, kind, *flags):
        self.proxies.append(Proxy(self.node, self.cluster.kubeconfig, kind, flags).start(wait=False))
        return self.proxies[-1]

    def kube_proxy(self, mode, *flags):
        """Either proxy may hold the usual ports, so the log says when it has synced."""
        self.run("conntrack", "--dump")  # loads the module, without which kube-proxy exits
        proxy = self.start(*KUBE_PROXIES[mode], "--v=4", *flags)
        synced = re.compile(r'syncproxyrules complete" ipfamily="(\w+)"')
        until(
            lambda: proxy.process.require_running() or len(set(synced.findall(proxy.logs().lower()))) == 2,
            "both families to sync",
            60,
        )
        return proxy

    def kpx(self, *flags, kind="nftables"):
        return logged(self.start(kind, *flags), "programmed")

    def spawn(self, *argv):
        self.processes.append(Process(self.node, argv, Path(tempfile.mkdtemp(dir=SCRATCH), "log")))
        return self.processes[-1]

    def preflight(self, *flags):
        """The exit code, and each check's worst result."""
        arguments = Proxy(self.node, self.cluster.kubeconfig, flags=flags).arguments()
        done = self.node.run("kpx", "doctor", "--preflight", "-o", "json", *arguments, check=False)
        results = sorted(json.loads(done.stdout)["results"], key=lambda r: GRAVITY.index(r["status"]))
        return done.returncode, {result["check"]: result for result in results}

    def run(self, *argv, stdin=""):
        return self.node.run(*argv, stdin=stdin).stdout

    def chains(self, variant):
        lines = self.run(f"{variant}-save").splitlines()
        return {line[1:].split()[0] for line in lines if line.startswith(":KUBE")}

    def serve(self, name, address, pods=PODS, labels=None, node_port=None, **fields):
        ports = [{"name": protocol.lower(), "protocol": protocol} for protocol in ("TCP", "UDP")]
        scope = {"labels": labels or {}}
        front = [{**port, "port": 80, "nodePort": node_port} for port in ports]
        self.cluster.apply(service(name, both(address), front, **scope, **fields))
        for addresses in (pods, list(map(twin, pods))) if pods else ():
            back = [{**port, "port": 8080} for port in ports]
            self.cluster.apply(endpoint_slice(name, addresses, back, **scope))

    def expect(self, address, outcome, client=None):
        for target in (join(each, 80) for each in both(address)):
            until(
                lambda target=target: probe(client or self.net.pod3, target).kind == outcome,
                f"{target} to be {outcome}",
            )

    def wipe(self):
        for proxy in self.proxies:
            print(proxy.report())
            proxy.stop(signal.SIGKILL)
        for process in self.processes:
            print(process.logs())
            process.stop(signal.SIGKILL)
        self.proxies, self.processes = [], []
        self.run("nft", "flush", "ruleset")
        for variant in ("iptables-legacy", "ip6tables-legacy"):
            tables = [line for line in self.run(f"{variant}-save").splitlines() if line.startswith("*")]
            policy = {"*filter": ":FORWARD ACCEPT [0:0]\n"}
            self.run(f"{variant}-restore", stdin="".join(f"{t}\n{policy.get(t, '')}COMMIT\n" for t in tables))


def logged(proxy, words):
    until(lambda: proxy.process.require_running() or words in proxy.logs(), repr(words), 60)
    return proxy


def waiting(cleanup, reason):
    until(lambda: cleanup.require_running() or f"Waiting: {reason}" in cleanup.logs(), repr(reason), 60)


@pytest.fixture(scope="module")
def _lab():
    with Network() as net, Cluster(net) as cluster:
        yield Lab(net, cluster)


@pytest.fixture
def lab(_lab):
    _lab.cluster.reset()
    _lab.serve("web", WEB, node_port=30080, ingress=[{"ip": ip} for ip in both(BALANCER)])
    _lab.serve("late", LATE, pods=[])
    _lab.serve("gone", GONE)
    yield _lab
    _lab.wipe()


@contextmanager
def traffic(net):
    """New and held connections by every way in. Yields a function that checks on them."""
    ways = [(net.pod3, WEB, 80), (net.node, WEB, 80), (net.client, NODE, 30080), (net.client, BALANCER, 80)]
    paths = [(host, join(each, port)) for host, address, port in ways for each in both(address)]
    with ExitStack() as stack:
        for host, target in paths:
            until(lambda host=host, target=target: probe(host, target).kind == "answered", target)
        held = {path: stack.enter_context(hold(*path)) for path in paths}
        # UDP shows a single lost packet, which TCP would send again.
        streams = {
            (*path, protocol): stack.enter_context(Traffic(*path, protocol, interval=0.05))
            for path in paths
            for protocol in ("TCP", "UDP")
        }

        def unbroken():
            for stream in streams.values():
                stream.wait_for(0 if stream.failures else 1)
            assert {path: s.failures for path, s in streams.items() if s.failures} == {}
            answers = {path: flow.ask(10 * TIMEOUT) for path, (flow, _) in held.items()}
            assert answers == {path: first for path, (_, first) in held.items()}
            return sum(stream.sent for stream in streams.values())

        yield unbroken
        print(f"{unbroken()} new and {len(held)} held connections, none failed")


def change_services(lab):
    """Changes that a stopped kube-proxy's rules contradict."""
    lab.serve("late", LATE)
    lab.cluster.delete("Service", "gone")


@pytest.mark.parametrize("mode", ["nftables", "iptables-nft", "iptables-legacy"])
def test_switching_from_a_running_kube_proxy_and_back_fails_no_connection(lab, mode):
    variants = [variant for variant in VARIANTS if variant.endswith(mode.partition("-")[2] or "none")]
    for variant in variants:
        lab.run(f"{variant}-restore", "--noflush", stdin=BYSTANDERS)
    before = {variant: lab.chains(variant) | STAYING for variant in variants}
    old = lab.kube_proxy(mode)
    with traffic(lab.net) as unbroken:
        kpx = logged(lab.kpx(REMOVE), "its rules will be removed when it has stopped")
        unbroken()
        assert "removed kube-proxy's" not in kpx.logs()

        old.stop()
        change_services(lab)
        lab.expect(LATE, "answered")
        lab.expect(GONE, "dropped")
        until(lambda: "kube-proxy" not in lab.run("nft", "list", "tables"), "the tables to go")
        for variant in variants:
            until(lambda v=variant: lab.chains(v) | STAYING == before[v], f"{variant} to be clean")
            assert "-j KUBE-POD-FW-" in lab.run(f"{variant}-save")
        if variants:
            assert "-A INPUT -j KUBE-FIREWALL" in lab.run(f"{variants[0]}-save")
        unbroken()

        with hold(lab.net.client, f"{NODE}:30080") as (flow, first):
            cleanup = lab.spawn("kpx", "cleanup", "--wait")
            waiting(cleanup, "kpx is still running")
            kpx.stop()
            waiting(cleanup, "no kube-proxy is running")
            unbroken()
            lab.kube_proxy(mode)
            assert cleanup.wait(60) == 0
            assert "kpx" not in lab.run("nft", "list", "tables")
            assert flow.ask(10 * TIMEOUT) == first


def test_without_the_option_stale_rules_earn_one_warning_and_stay(lab):
    lab.kube_proxy("nftables").stop()
    change_services(lab)
    kpx = logged(lab.kpx(), REMOVE)
    lab.expect(LATE, "answered")
    lab.expect(GONE, "answered")
    assert kpx.logs().count("kube-proxy left stale rules (table ip kube-proxy, table ip6 kube-proxy)") == 1


def test_a_waiting_cleanup_trusts_neither_stale_rules_nor_a_kube_proxy_that_has_not_synced(lab):
    assert lab.run("kpx", "cleanup", "--wait") == "Nothing to remove\n"
    lab.kube_proxy("nftables").stop()
    lab.kpx().stop()
    cleanup = lab.spawn("kpx", "cleanup", "--wait")
    waiting(cleanup, "no kube-proxy is running")

    cut_off = lab.start("kube-proxy", "--master=https://192.168.50.5:1")
    waiting(cleanup, "kube-proxy is running, but reports no sync")
    cut_off.stop()

    cleanup.signal(signal.SIGSTOP)
    moved = lab.kube_proxy("nftables", "--metrics-bind-address", f"{NODE}:10270")
    lab.run("nft", "delete", "table", "ip6", "kube-proxy")
    cleanup.signal(signal.SIGCONT)
    waiting(cleanup, "kube-proxy's rules have been removed")
    assert "table ip kpx" in lab.run("nft", "list", "tables")

    moved.stop()
    moved.start(wait=False)
    assert cleanup.wait(60) == 0
    assert "kpx" not in lab.run("nft", "list", "tables")
    lab.expect(WEB, "answered")


def test_preflight_names_what_a_switch_would_change_and_changes_nothing(lab):
    lab.kube_proxy("iptables-nft", "--masquerade-all", "--conntrack-udp-timeout=45s")
    lab.run("iptables-nft", "-P", "FORWARD", "DROP")
    lab.run("iptables-nft", "-t", "nat", "-A", "OUTPUT", "-d", "192.0.2.9", "-j", "KUBE-MARK-MASQ")
    before = lab.run("nft", "--stateless", "list", "ruleset")
    code, results = lab.preflight(REMOVE, "--cluster-cidr=")
    assert lab.run("nft", "--stateless", "list", "ruleset") == before
    broken = {name for name, result in results.items() if result["status"] == "error"}
    assert (code, broken) == (
        1,
        {
            "nodeport-addresses",
            "localhost-nodeports",
            "masquerade-all",
            "detect-local-mode",
            "iptables-accept-rules",
            "iptables-mark-masq-chain",
        },
    )
    assert "FORWARD of table ip filter drops by default" in results["iptables-accept-rules"]["detail"]
    assert POD_GATEWAY in results["nodeport-addresses"]["detail"]
    assert results["conntrack-udp-timeout"]["status"] == "warning"
    assert results["kube-proxy"]["detail"] == "iptables mode, according to /configz on port 10249"

    kpx = lab.kpx(*OTHER_PORTS)
    assert re.search(f"(?s)NodePorts stop answering on .*{POD_GATEWAY}.*programmed", kpx.logs())
    kpx.stop()

    remedies = [result["remedy"] or "" for result in results.values()]
    advised = [flag for text in remedies for flag in text.partition(", or give ")[2].split()]
    code, results = lab.preflight(REMOVE, *advised)
    assert (code, results["settings"]["status"]) == (0, "ok")


def test_preflight_reads_the_config_file_of_a_kube_proxy_that_serves_no_metrics(lab, tmp_path):
    assert lab.preflight()[1]["kube-proxy"]["status"] == "skipped"
    config = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "nftables",
        "clientConnection": {"kubeconfig": str(lab.cluster.kubeconfig)},
        "conntrack": {"maxPerCore": 0},
        "metricsBindAddress": "192.0.2.1:10249",  # which it cannot bind
        "nftables": {"masqueradeBit": 13},
    }
    (path := tmp_path / "config.conf").write_text(json.dumps(config))
    lab.kube_proxy("nftables", f"--config={path}")
    code, results = lab.preflight()
    assert (code, results["kube-proxy"]["detail"]) == (1, "nftables mode, according to its command line")
    assert "from 13 to 14" in results["iptables-masquerade-bit"]["detail"]
    assert results["switch"]["remedy"].startswith(f"Give {REMOVE}")
    assert lab.preflight(f"--config={path}", REMOVE)[0] == 0
    assert "port 10256" in str(lab.preflight("--service-proxy-name=kpx", "--metrics-bind-address=:1")[1])


def test_a_kubeconfig_that_has_gone_is_reported_while_kpx_still_runs(lab, tmp_path):
    def reported():
        return 'code="startup-file-missing"' in lab.node.get("127.0.0.1:10249", "/metrics").text

    kubeconfig = tmp_path / "kubeconfig.conf"
    shutil.copy(lab.cluster.kubeconfig, kubeconfig)
    kpx = lab.kpx(f"--kubeconfig={kubeconfig}")
    kubeconfig.unlink()
    logged(kpx, f"{kubeconfig} has gone. kpx still runs, but its next start on this node will fail")
    assert f"{URL}, as --master" in kpx.logs()
    assert reported()
    shutil.copy(lab.cluster.kubeconfig, kubeconfig)
    logged(kpx, "no longer has the finding startup-file-missing")


def test_nothing_is_removed_before_the_first_sync(lab):
    lab.kube_proxy("nftables").stop()
    kpx = lab.start("nftables", REMOVE, "--master=https://192.168.50.5:1")
    logged(kpx, "refused")
    assert lab.node.get("127.0.0.1:10256", "/readyz").status == 503
    lab.expect(WEB, "answered")


def test_one_pass_refuses_beside_a_kube_proxy_that_it_can_only_hear(lab):
    old = lab.kube_proxy("nftables")
    sync = [
        "kpx",
        "sync",
        "--once",
        REMOVE,
        f"--kubeconfig={lab.cluster.kubeconfig}",
        "--hostname-override=n1",
    ]
    refused = lab.node.run("unshare", "--pid", "--fork", "--mount-proc", *sync, check=False)
    assert refused.returncode == 1
    assert "kube-proxy's stay while it runs (it answers on port 10256)" in refused.stderr
    assert "kube-proxy" in lab.run("nft", "list", "tables")
    old.stop()
    lab.run(*sync)
    assert "kube-proxy" not in lab.run("nft", "list", "tables")
    lab.expect(WEB, "answered")


@pytest.mark.parametrize("variant", ["iptables-nft", "iptables-legacy"])
def test_chains_that_a_firewall_or_a_cni_depends_on_stay(lab, variant):
    lab.kube_proxy(variant).stop()
    others = """\
*filter
:FORWARD DROP [0:0]
COMMIT
*nat
:CNI-HOSTPORT - [0:0]
-A PREROUTING -p tcp --dport 9999 -j CNI-HOSTPORT
-A CNI-HOSTPORT -j KUBE-SERVICES
-A CNI-HOSTPORT -j KUBE-MARK-MASQ
-A CNI-HOSTPORT -p tcp -j DNAT --to-destination 10.244.1.2:8080
COMMIT
"""
    lab.run(f"{variant}-restore", "--noflush", stdin=others)
    snapshot = {"kind": "List", "apiVersion": "v1", "items": []}
    for kind, version in (("Service", "v1"), ("EndpointSlice", "discovery.k8s.io/v1")):
        snapshot["items"] += [
            {**item, "kind": kind, "apiVersion": version} for item in lab.cluster.items(kind)
        ]
    sync = ["kpx", "sync", "--once", REMOVE, "-f", "-", "--nodeport-addresses=0.0.0.0/0"]
    with hold(lab.net.client, f"{NODE}:30080") as (flow, first):
        log = lab.node.run(*sync, stdin=json.dumps(snapshot)).stderr
        assert flow.ask(10 * TIMEOUT) == first
    assert "FORWARD may drop what it accepts" in log
    kept = {"KUBE-FIREWALL", "KUBE-FORWARD", "KUBE-MARK-MASQ", "KUBE-POSTROUTING", "KUBE-SERVICES"}
    assert lab.chains(variant) == kept
    assert "-A KUBE-SERVICES" not in lab.run(f"{variant}-save")
    assert probe(lab.net.client, f"{NODE}:30080", timeout=10 * TIMEOUT).kind == "answered"
    assert probe(lab.net.client, f"{NODE}:9999", timeout=10 * TIMEOUT).source in lab.node.addresses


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


@pytest.mark.slow_in_vm
@pytest.mark.proxies("ipvs")
@pytest.mark.parametrize("kind", ["ipvs", "nftables"])
def test_switching_from_ipvs_mode_and_back_fails_no_connection(lab, kind):
    old = lab.kube_proxy("ipvs")
    with traffic(lab.net) as unbroken:
        if kind == "nftables":  # which may start beside it, and then has to start again
            first = logged(lab.kpx(REMOVE), "its rules will be removed when it has stopped")
            old.stop()
            assert first.process.wait() == 1
        old.stop()
        change_services(lab)
        kpx = logged(lab.kpx(REMOVE, kind=kind), "of kube-proxy's ipsets")
        lab.expect(LATE, "answered")
        until(lambda: probe(lab.net.pod3, f"{GONE}:80").kind != "answered", "the deleted Service to go")
        assert lab.chains("iptables-legacy") | lab.chains("ip6tables-legacy") <= STAYING
        assert lab.run("ipset", "list", "-name") == ""
        unbroken()

        kpx.stop()
        lab.kube_proxy("ipvs")
        unbroken()
        assert lab.spawn("kpx", "cleanup", "--wait").wait(120) == 0
        assert "kpx" not in lab.run("nft", "list", "tables")
