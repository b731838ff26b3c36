"""API calls that are prepared beforehand and do not wait for their reply, so that timing can go on."""

import http.client
import socket
import ssl
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import cycle
from typing import NamedTuple

from e2e.bench import protobuf
from e2e.lab.addresses import API_SERVER, join
from e2e.lab.api import ApiError, Object, path_of
from e2e.lab.controlplane import ADMIN_TOKEN, PORT
from e2e.lab.host import Host


class Call(NamedTuple):
    method: str
    path: str
    body: bytes = b""
    agent: str = "helm"  # it becomes the manager in managedFields


def write(method: str, manifest: Object) -> Call:
    kind, metadata = manifest["kind"], manifest["metadata"]
    path = path_of(kind, "" if method == "POST" else metadata["name"], metadata["namespace"])
    agent = "helm" if kind == "Service" else "kube-controller-manager"
    return Call(method, path, b"" if method == "DELETE" else protobuf.encode(manifest), agent)


class Caller:
    """One connection, with at most one call in flight."""

    def __init__(self, host: Host, certificates: str) -> None:
        plain = host.connect(join(API_SERVER, PORT), timeout=120)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        context = ssl.create_default_context(cadata=certificates)
        self._socket = context.wrap_socket(plain, server_hostname=API_SERVER)
        self._pending: Call | None = None

    def close(self) -> None:
        self._socket.close()

    def send(self, call: Call) -> None:
        self.finish()
        head = (
            f"{call.method} {call.path} HTTP/1.1\r\nHost: {API_SERVER}\r\nUser-Agent: {call.agent}\r\n"
            f"Authorization: Bearer {ADMIN_TOKEN}\r\nAccept: {protobuf.MEDIA_TYPE}\r\n"
            f"Content-Type: {protobuf.MEDIA_TYPE}\r\nContent-Length: {len(call.body)}\r\n\r\n"
        )
        self._socket.sendall(head.encode() + call.body)
        self._pending = call

    def reply(self) -> http.client.HTTPResponse:
        """The reply to the call in flight, with its body unread."""
        call, self._pending = self._pending, None
        reply = http.client.HTTPResponse(self._socket)
        reply.begin()
        if reply.status >= 400:
            raise ApiError(reply.status, f"{call and call[:2]}: {reply.read()!r}")
        return reply

    def finish(self) -> None:
        if self._pending:
            self.reply().read()

    def do(self, *calls: Call) -> None:
        for call in calls:
            self.send(call)
        self.finish()


def do_all(host: Host, certificates: str, calls: Iterable[Call]) -> None:
    """Make the calls, several at a time."""
    with ExitStack() as stack:
        callers = [stack.enter_context(closing(Caller(host, certificates))) for _ in range(6)]
        for call, caller in zip(calls, cycle(callers)):
            caller.send(call)
        for caller in callers:
            caller.finish()
