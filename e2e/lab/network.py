"""The lab's hosts, links and backends. Everything is dual-stack; docs/testing.md has the picture."""

import itertools
import os
import resource
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from e2e.lab import addresses as plan
from e2e.lab.addresses import both
from e2e.lab.backend import Server, has_sctp
from e2e.lab.host import Host

BACKEND_PORTS = (53, 80, 443, 3306, 3307, 5353, 8080, 8081, 8443)
SCTP_PORTS = (80, 81, 8080, 8081)
PROTOCOLS = ("TCP", "UDP", "SCTP")

_PODS = {"pod1": "10.244.1.2", "pod2": "10.244.1.3", "pod3": "10.244.1.4"}
_REMOTE_PODS = [f"10.244.2.{n}" for n in range(2, 10)]
# The gateway answers TCP and UDP on whole ranges, but SCTP only on addresses it binds.
_GATEWAY_SCTP = ["10.96.1.1", "10.96.1.2", "203.0.113.10", "203.0.113.11", "198.51.100.10"]
_serial = itertools.count()


def protocols() -> tuple[str, ...]:
    """The protocols this kernel has sockets for."""
    return PROTOCOLS if has_sctp() else PROTOCOLS[:2]


def _add_address(link: str, *cidrs: str) -> list[str]:
    # Without nodad an IPv6 address stays tentative until a kernel worker has run.
    return [f"address add {cidr} dev {link}{' nodad' * (':' in cidr)}" for cidr in both(*cidrs)]


def _route(cidr: str, via: str) -> list[str]:
    return [f"route add {to} via {hop}" for to, hop in zip(both(cidr), both(via), strict=True)]


def _own(*cidrs: str) -> list[str]:
    return [f"route add local {cidr} dev lo" for cidr in both(*cidrs)]


class Network:
    def __init__(self) -> None:
        self.name = f"lab{os.getpid()}.{next(_serial)}"
        self.hosts: dict[str, Host] = {}
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.switch = self._host("switch")
        self.switch.ip(
            "link add lan up type bridge mcast_snooping 0", *_add_address("lan", "192.168.50.253/24")
        )
        self.node = self.add_lan_host("node", plan.NODE)
        self.node.sysctl("net.ipv4.ip_forward", "1")
        self.node.sysctl("net.ipv6.conf.all.forwarding", "1")
        self.node.ip(*_route("0.0.0.0/0", plan.GATEWAY))
        self.client = self._add_client()
        self.pod1, self.pod2, self.pod3 = (self._add_pod(name, address) for name, address in _PODS.items())
        self.remote = self._add_neighbour("remote", "192.168.50.2", plan.REMOTE_POD_CIDR, _REMOTE_PODS)
        self.external = self._add_neighbour(
            "external", "192.168.50.3", "172.20.0.0/24", ["172.20.0.5", "172.20.0.6"]
        )
        self.island = self._add_neighbour("island", "192.168.50.4", "172.21.0.0/24", ["172.21.0.5"])
        self.gateway = self.add_lan_host("gateway", plan.GATEWAY)
        self.gateway.ip(*_own(plan.SERVICE_CIDR, plan.BALANCER_CIDR, plan.EXTERNAL_IP_CIDR))
        self.gateway.addresses += both(*_GATEWAY_SCTP)
        for host in (self.remote, self.external, self.gateway):
            host.ip(*_route("0.0.0.0/0", plan.NODE))
        self._server = Server()
        self._start_backends()
        self._thread = threading.Thread(target=self._server.serve, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.stop()
        self._thread.join()
        for host in self.hosts.values():
            host.close()

    def add_lan_host(self, name: str, address: str) -> Host:
        """Another host on 192.168.50.0/24, with no routes beyond it."""
        host = self._host(name, address)
        self.switch.ip(f"link add to-{name} up master lan type veth peer name eth0 netns {host.namespace}")
        host.ip("link set lo up", "link set eth0 up", *_add_address("eth0", f"{address}/24"))
        return host

    def take_link(self, link: str) -> bool:
        """Move a link of the sealed namespace onto the LAN, unless another lab has it."""
        move = ["ip", "link", "set", link, "netns", self.switch.namespace]
        if subprocess.run(move, capture_output=True).returncode:
            return False
        self.switch.ip(f"link set {link} up master lan")
        return True

    @contextmanager
    def listening(self, host: Host, port: int, address: str | None = None) -> Iterator[None]:
        """An extra backend for a while, on one address or on all of the host's."""
        sockets = self._listen(host, port, [address] if address else ["0.0.0.0", "::"])
        sockets += self._listen_sctp(host, port, [address] if address else host.addresses)
        try:
            yield
        finally:
            for sock in sockets:
                self._server.forget(sock)

    def _host(self, name: str, *addresses: str) -> Host:
        host = self.hosts[name] = Host(name, self.name)
        host.addresses += both(*addresses)
        return host

    def _behind_node(self, name: str, address: str, link: str, node_cidr: str) -> Host:
        host = self._host(name, address)
        self.node.ip(
            f"link add {link} up type veth peer name eth0 netns {host.namespace}",
            *(f"{line} noprefixroute" for line in _add_address(link, node_cidr)),
            *(f"route add {each} dev {link}" for each in both(address)),
        )
        hop = node_cidr.partition("/")[0]
        host.ip(
            "link set lo up",
            "link set eth0 up",
            *_add_address("eth0", f"{address}/32"),
            *(f"route add {each} dev eth0" for each in both(hop)),
            *_route("0.0.0.0/0", hop),
        )
        self.node.addresses += [each for each in both(hop) if each not in self.node.addresses]
        return host

    def _add_client(self) -> Host:
        client = self._behind_node("client", plan.CLIENT, "eth1", f"{plan.NODE_SECONDARY}/24")
        client.ip(*_own(plan.CROWD_CIDR))
        self.node.ip(*_route(plan.CROWD_CIDR, plan.CLIENT))
        return client

    def _add_pod(self, name: str, address: str) -> Host:
        return self._behind_node(name, address, f"veth-{name}", f"{plan.POD_GATEWAY}/32")

    def _add_neighbour(self, name: str, address: str, cidr: str, endpoints: list[str]) -> Host:
        host = self.add_lan_host(name, address)
        host.ip(*_own(cidr), *_add_address("lo", *(f"{endpoint}/32" for endpoint in endpoints)))
        host.addresses += both(*endpoints)
        self.node.ip(*_route(cidr, address))
        return host

    def _start_backends(self) -> None:
        for host in (self.pod1, self.pod2, self.pod3, self.remote, self.external, self.island, self.gateway):
            for port in {*BACKEND_PORTS, *SCTP_PORTS}:
                self._listen(host, port, ["0.0.0.0", "::"])
            for port in SCTP_PORTS:
                self._listen_sctp(host, port, host.addresses)

    def _listen(self, host: Host, port: int, addresses: list[str]) -> list[socket.socket]:
        with host.entered():
            return [self._server.listen(host.name, a, port, p) for a in addresses for p in ("TCP", "UDP")]

    def _listen_sctp(self, host: Host, port: int, addresses: list[str]) -> list[socket.socket]:
        # One socket an address: a multi-homed association would go around the NAT.
        with host.entered():
            return [self._server.listen(host.name, a, port, "SCTP") for a in addresses if has_sctp()]
