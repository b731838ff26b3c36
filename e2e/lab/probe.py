"""Real packets: where one connection goes, and flows that are held open."""

import contextlib
import errno
import itertools
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from e2e.lab.addresses import split
from e2e.lab.backend import open_socket
from e2e.lab.host import Host
from e2e.lab.wait import SLOWDOWN

Kind = Literal["answered", "passed", "rejected", "dropped", "failed"]

TIMEOUT = 0.5 * SLOWDOWN
_IP_RECVERR, _IPV6_RECVERR = 11, 25  # linux/in.h, linux/in6.h
# In turn, not at random: a port used again too soon would follow its old conntrack entry.
_source_ports = itertools.cycle(range(33000, 61000))


@dataclass(frozen=True)
class Outcome:
    """What became of a packet. "passed" means it left the node untranslated and reached the gateway."""

    kind: Kind
    host: str = ""
    endpoint: str = ""
    source: str = ""
    source_port: int = 0
    error: str = ""

    def __str__(self) -> str:
        if self.endpoint:
            return f"{self.kind}: {self.host} {self.endpoint} saw {self.source}"
        return f"{self.kind}: {self.error}" if self.error else self.kind


class Flow:
    """A TCP connection, SCTP association or UDP flow. Every ask() uses the same five-tuple."""

    def __init__(self, host: Host, target: str, protocol: str = "TCP", source: str | None = None) -> None:
        self._target = split(target)
        self._protocol = protocol
        self._connected = False
        address = self._target[0]
        with host.entered():
            self._socket = open_socket(address, protocol)
        if protocol == "SCTP":  # It ignores ICMP errors unless asked.
            v6 = (socket.IPPROTO_IPV6, _IPV6_RECVERR)
            self._socket.setsockopt(*(v6 if ":" in address else (socket.IPPROTO_IP, _IP_RECVERR)), 1)
        # The node leaves the choice to its routes, as its programs do: in IPVS mode that is the VIP.
        unbound = host.name == "node" and protocol != "SCTP"
        wildcard = "::" if ":" in address else "0.0.0.0"
        self._bind(source or (wildcard if unbound else host.address(":" in address)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def source_address(self) -> str:
        return str(self._socket.getsockname()[0])

    @property
    def source_port(self) -> int:
        return int(self._socket.getsockname()[1])

    def close(self) -> None:
        # A reset leaves no TIME_WAIT behind.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()

    def ask(self, timeout: float = TIMEOUT) -> Outcome:
        """Connect if this is the first time, and get one answer."""
        try:
            answer = self._exchange(timeout)
        except TimeoutError:
            # An ICMP error that arrives during connect() is only recorded.
            pending = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            return Outcome("rejected" if pending == errno.ECONNREFUSED else "dropped")
        except ConnectionRefusedError:
            return Outcome("rejected")
        except OSError as error:
            return Outcome("failed", error=str(error))
        if not answer:
            return Outcome("failed", error="closed by the other side")
        host, endpoint, source, port = answer.decode().split()[:4]
        return Outcome("passed" if host == "gateway" else "answered", host, endpoint, source, int(port))

    def is_reset(self, timeout: float) -> bool:
        """Waits as a client does for a reply, and sends nothing."""
        self._socket.settimeout(timeout)
        try:
            while self._socket.recv(4096):
                pass
        except ConnectionResetError:
            return True
        except TimeoutError:
            pass
        return False

    def _exchange(self, timeout: float) -> bytes:
        greeted = not self._connected and self._protocol != "UDP"
        if self._connected:
            self._discard_late_answers()
        self._socket.settimeout(timeout)
        if not self._connected:
            self._socket.connect(self._target)
            self._connected = True
        if not greeted:
            # The node's own drops and rejects both fail the send; only a reject is followed by ICMP.
            with contextlib.suppress(PermissionError):
                self._socket.send(b"?\n")
        return self._socket.recv(512)

    def _discard_late_answers(self) -> None:
        self._socket.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionRefusedError):
            while self._socket.recv(4096):
                pass

    def _bind(self, address: str) -> None:
        while True:
            try:
                return self._socket.bind((address, next(_source_ports)))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    self._socket.close()
                    raise


def probe(
    host: Host, target: str, protocol: str = "TCP", source: str | None = None, timeout: float = TIMEOUT
) -> Outcome:
    """Send one new connection from the host to "address:port"."""
    with Flow(host, target, protocol, source) as flow:
        return flow.ask(timeout)


@contextlib.contextmanager
def hold(host: Host, target: str, protocol: str = "TCP") -> Iterator[tuple[Flow, Outcome]]:
    """An established flow and its first answer."""
    with Flow(host, target, protocol) as flow:
        first = flow.ask(10 * TIMEOUT)
        assert first.kind == "answered", f"{host} -> {target}/{protocol}: {first}"
        yield flow, first


@contextlib.contextmanager
def long_udp_timeout(node: Host) -> Iterator[None]:
    """Emulated restarts can outlast an idle UDP flow: conntrack keeps it for 30 s, and IPVS for 300 s."""
    key = "net.netfilter.nf_conntrack_udp_timeout"
    with contextlib.ExitStack() as restore:
        restore.callback(node.sysctl, key, node.sysctl(key))
        node.sysctl(key, "900")
        if Path("/proc/net/ip_vs").exists():
            usual = node.run("ipvsadm", "--list", "--timeout").stdout.split()[-3:]
            restore.callback(node.run, "ipvsadm", "--set", *usual)
            node.run("ipvsadm", "--set", "0", "0", "900")
        yield
