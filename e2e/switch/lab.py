"""A node on which both proxies can be started, and the traffic that must not notice."""

import json
import re
import signal
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from e2e.lab.addresses import NODE, both, join, twin
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import TIMEOUT, hold, probe
from e2e.lab.process import Process
from e2e.lab.proxy import Proxy
from e2e.lab.seal import SCRATCH
from e2e.lab.traffic import Traffic
from e2e.lab.wait import until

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


class Lab:
    """This package's own: a legacy iptables table stays in its namespace for good, with its NAT hooks."""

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
