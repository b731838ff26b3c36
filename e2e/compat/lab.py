"""A node of its own, with three Services, for kpx or kube-proxy in iptables or IPVS mode."""

import re
import signal

import pytest

from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.proxy import Proxy
from e2e.lab.wait import until

WEB, LOCAL, SELF, POD1, FAR1 = "10.96.1.1", "10.96.1.2", "10.96.1.3", "10.244.1.2", "10.244.2.2"
HEALTH = 31080
ROUTE_LOCALNET = "net.ipv4.conf.all.route_localnet"

# In IPVS mode the two proxies are compared in one run, since only the emulated kernel has IPVS.
both_proxies = pytest.mark.parametrize(
    "peer", [False, pytest.param(True, marks=pytest.mark.proxies("ipvs"))], ids=["", "kube-proxy-ipvs"]
)


class Lab:
    """A legacy iptables table stays in its namespace for good."""

    def __init__(self, net, cluster, kind):
        self.net, self.node, self.cluster, self.kind = net, net.node, cluster, kind
        self.proxies = []

    def start(self, *flags, variant="nft", peer=False):
        mode = "ipvs" if self.kind == "ipvs" else "iptables"
        kind = self.kind
        if peer or kind == "kube-proxy":
            kind = "kube-proxy-iptables" if variant == "legacy" else "kube-proxy"
            flags = (f"--{mode}-sync-period=2s", *flags)  # how soon it notices a reload
            self.node.run("conntrack", "--dump")  # loads the module, without which it exits
        self.proxies.append(Proxy(self.node, self.cluster.kubeconfig, kind, [f"--proxy-mode={mode}", *flags]))
        return self.proxies[-1].start()

    def restore(self, variant, text):
        for program in ("iptables", "ip6tables"):
            self.node.run(f"{program}-{variant}-restore", "--wait", stdin=text)

    def saved(self, variant):
        text = "".join(self.node.run(f"{p}-{variant}-save").stdout for p in ("iptables", "ip6tables"))
        return re.sub(r"#.*\n|\[\d+:\d+\]", "", text)

    def load_firewall(self, variant, ending="policy"):
        """As a firewall's reload does, it replaces every table. It admits only what the node itself needs."""
        policy, last = (
            ("DROP", "") if ending == "policy" else ("ACCEPT", "-A INPUT -j DROP\n-A FORWARD -j DROP\n")
        )
        self.restore(
            variant,
            f"*filter\n:INPUT {policy} [0:0]\n:FORWARD {policy} [0:0]\n"
            "-A INPUT -i lo -j ACCEPT\n-A INPUT -p ipv6-icmp -j ACCEPT\n"
            f"-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n{self._for_ipvs()}{last}COMMIT\n"
            "*nat\nCOMMIT\n*mangle\nCOMMIT\n",
        )

    def _for_ipvs(self):
        """IPVS takes its packets as input, and kube-proxy opens nothing for them."""
        return "-A INPUT -p tcp -m multiport --dports 80,30080 -j ACCEPT\n" * (self.kind == "ipvs")

    def wipe(self):
        for proxy in self.proxies:
            print(proxy.report())
            proxy.stop(signal.SIGKILL)
        if self.kind == "ipvs" and self.proxies:
            self.proxies[-1].cleanup()
        self.proxies.clear()
        self.node.run("nft", "flush", "ruleset")
        if "*filter" in self.saved("legacy"):
            self.restore(
                "legacy", "*filter\n:INPUT ACCEPT [0:0]\n:FORWARD ACCEPT [0:0]\nCOMMIT\n*nat\nCOMMIT\n"
            )
        self.node.sysctl(ROUTE_LOCALNET, "0")


def answered(host, target, protocol="TCP"):
    return until(
        lambda: (got := probe(host, target, protocol)).kind == "answered" and got, f"{target} to answer"
    )


def has_its_place(lab, variant):
    sign = r"-A \w+ .*" + ("-j KUBE-SERVICES" if lab.kind == "kube-proxy" else "kpx-services")
    until(lambda: len(re.findall(sign, lab.saved(variant))) >= 4, "the proxy's rules in the nat table")


def is_dropped(host, target):
    return probe(host, target, timeout=TIMEOUT / 2).kind == "dropped"
