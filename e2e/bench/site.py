"""A node that has never seen a proxy, between a client pod and a host that plays every endpoint."""

import itertools
from contextlib import ExitStack
from pathlib import Path

from e2e.bench.prober import Prober
from e2e.bench.sizes import CROWD_CIDR, ENDPOINT_CIDR
from e2e.lab.addresses import NODE, both
from e2e.lab.host import Host
from e2e.lab.network import Network

_serial = itertools.count()


def _addresses(link: str, cidr: str) -> list[str]:
    return [f"address add {each} dev {link}{' nodad' * (':' in each)}" for each in both(cidr)]


def _routes(cidr: str, via: str) -> list[str]:
    return [f"route add {to} via {hop}" for to, hop in zip(both(cidr), both(via), strict=True)]


class Site:
    """Until it is closed, the thread that made it is in the client's namespace."""

    def __init__(self, network: Network) -> None:
        self._stack = ExitStack()
        name = f"b{next(_serial)}"
        self.node = network.add_lan_host(name, NODE)
        self._stack.callback(lambda: network.hosts.pop(name).close())
        self._uplink = self._stack.enter_context(ExitStack())
        self._uplink.callback(self.node.ip, "link delete eth0")
        self.node.ip("link set eth0 address 02:00:00:00:00:01")  # the API server's ARP entry stays true
        self.node.sysctl("net.ipv4.ip_forward", "1")
        self.node.sysctl("net.ipv6.conf.all.forwarding", "1")
        self.client = self._attach("client", "10.244.1", CROWD_CIDR, CROWD_CIDR)
        # It is the default route too, and forwards nothing, so an untranslated probe ends there.
        self.endpoints = self._attach("endpoints", "10.244.2", ENDPOINT_CIDR, "0.0.0.0/0")
        self._stack.enter_context(self.client.entered())
        self.prober = Prober(self.endpoints)
        self._stack.callback(self.prober.close)

    def close(self) -> None:
        self._stack.close()

    def disconnect(self) -> None:
        """Leave the API server's network, so that another Site can take the node's address."""
        self._uplink.close()

    def api_bytes(self) -> int:
        """Received on the node's uplink, which carries nothing but the API server's replies."""
        with self.node.entered():
            lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "eth0:")

    def _attach(self, name: str, subnet: str, owned: str, routed: str) -> Host:
        host = Host(name, self.node.namespace)
        self._stack.callback(host.close)
        self.node.ip(
            f"link add {name} up type veth peer name eth0 netns {host.namespace}",
            *_addresses(name, f"{subnet}.1/24"),
            *_routes(routed, f"{subnet}.2"),
        )
        host.ip(
            "link set lo up",
            "link set eth0 up",
            *_addresses("eth0", f"{subnet}.2/24"),
            *_routes("0.0.0.0/0", f"{subnet}.1"),
            *(f"route add local {cidr} dev lo" for cidr in both(owned)),
        )
        return host
