"""One host of the lab: a network namespace to run commands and open sockets in."""

import ctypes
import http.client
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from e2e.lab.addresses import split
from e2e.lab.seal import LabError, require_seal
from e2e.lab.wait import SLOWDOWN

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)

# Rate limits make rejects look like drops, address detection delays IPv6, redirects bypass the node.
_SYSCTLS = {
    "net.ipv4.icmp_ratemask": "0",
    "net.ipv6.icmp.ratelimit": "0",
    "net.ipv6.icmp.ratemask": "0",
    **{
        f"net.{family}.conf.{links}.{key}": "0"
        for links in ("all", "default")
        for family, keys in {
            "ipv4": ("rp_filter", "send_redirects", "accept_redirects"),
            "ipv6": ("accept_dad", "accept_redirects"),
        }.items()
        for key in keys
    },
}


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    text: str


def _setns(descriptor: int) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise LabError(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")


class Host:
    def __init__(self, name: str, prefix: str) -> None:
        require_seal()
        self.name = name
        self.namespace = f"{prefix}-{name}"
        self.addresses: list[str] = []
        subprocess.run(["ip", "netns", "add", self.namespace], check=True)
        self._descriptor = os.open(f"/run/netns/{self.namespace}", os.O_RDONLY)
        for key, value in _SYSCTLS.items():
            self.sysctl(key, value)

    def __repr__(self) -> str:
        return self.name

    def close(self) -> None:
        os.close(self._descriptor)
        subprocess.run(["ip", "netns", "delete", self.namespace], check=True)

    def address(self, ipv6: bool = False) -> str:
        """The address this host's probes come from."""
        return next(address for address in self.addresses if (":" in address) == ipv6)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move the calling thread here. Sockets it opens stay here afterwards."""
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        try:
            _setns(self._descriptor)
            yield
        finally:
            _setns(home)
            os.close(home)

    def command(self, *argv: str | Path) -> list[str]:
        """A command line that runs here. It execs, so the process id is the command's own."""
        return ["ip", "netns", "exec", self.namespace, *map(str, argv)]

    def run(
        self, *argv: str | Path, stdin: str = "", check: bool = True, timeout: float = 120
    ) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            self.command(*argv), input=stdin, capture_output=True, text=True, timeout=timeout * SLOWDOWN
        )
        if check and done.returncode:
            raise LabError(f"{self.name}: {' '.join(map(str, argv))} exited {done.returncode}: {done.stderr}")
        return done

    def ip(self, *lines: str) -> None:
        """Run `ip` commands in one batch."""
        self.run("ip", "-batch", "-", stdin="\n".join(lines))

    def sysctl(self, key: str, value: str | None = None) -> str:
        """Read a per-namespace sysctl, after setting it if a value is given."""
        path = Path("/proc/sys", key.replace(".", "/"))
        with self.entered():
            if value is not None:
                path.write_text(value)
            return path.read_text().strip()

    def connect(self, target: str, timeout: float) -> socket.socket:
        with self.entered():
            return socket.create_connection(split(target), timeout)

    def get(self, target: str, path: str = "/", timeout: float = 5) -> Response | None:
        """An HTTP GET from this host, or None when nothing answers."""
        connection = http.client.HTTPConnection(*split(target))
        try:
            connection.sock = self.connect(target, timeout * SLOWDOWN)
            connection.request("GET", path)
            reply = connection.getresponse()
            return Response(reply.status, dict(reply.headers), reply.read().decode())
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()
