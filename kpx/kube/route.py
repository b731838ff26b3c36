"""Opens TCP connections to the API server, directly or through a proxy, and survives a DNS outage."""

import http.client
import os
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from kpx.errors import InputError
from kpx.kube.credentials import basic_auth
from kpx.net import Cidr, format_address, is_loopback, make_target, parse_address, split_target

CONNECT_TIMEOUT = 5
DNS_PATIENCE = 1  # how long a connection waits for fresh addresses when it has old ones
# A peer that vanished is noticed after 10 + 3 * 2 seconds, sooner than the watch's own deadline.
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 10,
    socket.TCP_KEEPINTVL: 2,
    socket.TCP_KEEPCNT: 3,
}
_PORTS = {"https": 443, "http": 80, "socks5": 1080}


class Url(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str
    login: tuple[str, str] | None

    @classmethod
    def parse(cls, text: str, what: str, *schemes: str) -> "Url":
        """The first scheme is the default. The error leaves the text out: it may hold a password."""
        with suppress(ValueError):
            parts = urlsplit(text.strip() if "://" in text else f"{schemes[0]}://{text.strip()}")
            host, path = parts.hostname or "", parts.path.rstrip("/")
            if parts.scheme in schemes and host and all("!" <= c <= "~" for c in host + path):
                host.encode("idna")
                login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
                return cls(parts.scheme, host, parts.port or _PORTS[parts.scheme], path, login)
        raise InputError(
            f"{what} is not usable: write it as {' or '.join(s + '://HOST:PORT' for s in schemes)}"
        )

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def address(self) -> bytes:
        """Empty when the host is a name."""
        with suppress(ValueError):
            return parse_address(self.host)
        return b""

    @property
    def loopback(self) -> bool:
        return is_loopback(self.address) if self.address else self.host == "localhost"

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"


def proxy_for(server: Url, configured: str | None) -> Url | None:
    """The kubeconfig's proxy-url, else the environment's, read as Go programs read it."""
    if configured:
        return Url.parse(configured, "the kubeconfig's proxy-url", "http", "socks5")
    name = f"{server.scheme}_proxy"
    text = os.environ.get(name.upper()) or os.environ.get(name)
    exempt = (os.environ.get("NO_PROXY") or os.environ.get("no_proxy") or "").lower().split(",")
    if not text or server.loopback or any(_exempts(entry.strip(), server) for entry in exempt):
        return None
    return Url.parse(text, f"${name.upper()}", "http", "socks5")


def _exempts(entry: str, server: Url) -> bool:
    with suppress(ValueError):
        return Cidr.parse(entry).covers(server.address)
    if entry in ("*", server.host, server.authority):
        return True
    domain = entry.removesuffix(f":{server.port}").lstrip("*.")
    return bool(domain) and not server.address and server.host.endswith(f".{domain}")


class Route:
    def __init__(self, server: Url, proxy: Url | None) -> None:
        self._server, self._proxy = server, proxy
        self._hop = proxy or server
        self._addresses: tuple[bytes, ...] = (self._hop.address,) if self._hop.address else ()
        self._lock = threading.Lock()
        self._lookup: threading.Thread | None = None
        self._asked = bool(self._addresses)
        self._dns_error = "no answer"

    def targets(self) -> tuple[bytes, ...]:
        if not self._asked:
            self._refresh()
        return tuple(make_target(address, self._hop.port) for address in sorted(self._addresses))

    def remember(self, targets: Iterable[bytes]) -> None:
        """Where an earlier run connected. It serves until the name resolves, which old rules may prevent."""
        known = tuple(address for address, port in map(split_target, targets) if port == self._hop.port)
        self._addresses = self._addresses or known

    def dial(self) -> socket.socket:
        if not self._hop.address:
            self._refresh()
        if not (addresses := self._addresses):
            raise OSError(f"cannot resolve {self._hop.host}: {self._dns_error}")
        for address in addresses[:-1]:
            with suppress(OSError):
                return self._open(address)
        return self._open(addresses[-1])

    def _open(self, address: bytes) -> socket.socket:
        sock = socket.socket(socket.AF_INET if len(address) == 4 else socket.AF_INET6)
        try:
            sock.settimeout(CONNECT_TIMEOUT)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                sock.setsockopt(socket.IPPROTO_TCP, option, value)
            sock.connect((format_address(address), self._hop.port))
            if self._proxy:
                (_socks5 if self._proxy.scheme == "socks5" else _tunnel)(sock, self._proxy, self._server)
        except BaseException:
            sock.close()
            raise
        return sock

    def _refresh(self) -> None:
        """In a thread, because getaddrinfo has no timeout and DNS may itself be behind a Service."""
        with self._lock:
            if not (self._lookup and self._lookup.is_alive()):
                self._lookup = threading.Thread(target=self._resolve, name="dns", daemon=True)
                self._lookup.start()
            lookup = self._lookup
        lookup.join(DNS_PATIENCE if self._addresses else 2 * CONNECT_TIMEOUT)
        self._asked = True

    def _resolve(self) -> None:
        try:
            found = socket.getaddrinfo(self._hop.host, self._hop.port, type=socket.SOCK_STREAM)
            self._addresses = tuple(dict.fromkeys(parse_address(str(entry[4][0])) for entry in found))
        except (OSError, ValueError) as error:
            self._dns_error = getattr(error, "strerror", None) or str(error)


def _tunnel(sock: socket.socket, proxy: Url, server: Url) -> None:
    login = f"Proxy-Authorization: {basic_auth(*proxy.login)}\r\n" if proxy.login else ""
    sock.sendall(f"CONNECT {server.authority} HTTP/1.1\r\nHost: {server.authority}\r\n{login}\r\n".encode())
    with http.client.HTTPResponse(sock, method="CONNECT") as response:
        response.begin()
        if response.status != 200:
            raise OSError(f"the proxy {proxy} answered {response.status}")


def _socks5(sock: socket.socket, proxy: Url, server: Url) -> None:
    """RFC 1928, with RFC 1929's login."""

    def exchange(request: bytes, size: int, expected: int) -> bytes:
        sock.sendall(request)
        reply = replies.read(size)
        if len(reply) < size or reply[1] != expected:
            raise OSError(f"the proxy {proxy} refused the connection")
        return reply

    def counted(text: str) -> bytes:
        data = text.encode()[:255]
        return bytes([len(data)]) + data

    with sock.makefile("rb") as replies:
        method = 2 if proxy.login else 0
        exchange(bytes([5, 1, method]), 2, method)
        if proxy.login:
            exchange(b"\x01" + b"".join(map(counted, proxy.login)), 2, 0)
        reply = exchange(b"\x05\x01\x00\x03" + counted(server.host) + server.port.to_bytes(2), 5, 0)
        replies.read({1: 3, 4: 15}.get(reply[3], reply[4]) + 2)  # the rest of the bound address and port
