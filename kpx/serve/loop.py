"""One thread that answers HTTP on any number of sockets, and never waits for a client."""

import logging
import queue
import resource
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kpx.serve.http import MAX_REQUEST_BYTES, Handler, Response, parse_request

log = logging.getLogger(__name__)

MAX_CLIENTS = 1024
MAX_SLOW_JOBS = 16
CLIENT_SECONDS = 30


class _Client:
    __slots__ = ("answered", "deadline", "handler", "received", "socket", "unsent")

    def __init__(self, connection: socket.socket, handler: Handler) -> None:
        self.socket = connection
        self.handler = handler
        self.deadline = time.monotonic() + CLIENT_SECONDS
        self.received = b""
        self.unsent = memoryview(b"")
        self.answered = False


class Loop:
    """Only `call` may be used from other threads."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._clients: dict[_Client, None] = {}  # oldest first
        self._calls: deque[Callable[[], None]] = deque()
        self._jobs: queue.SimpleQueue[tuple[_Client, Callable[[], Response], bool] | None] = (
            queue.SimpleQueue()
        )
        self._worker: threading.Thread | None = None
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ, self._run_calls)

    def call(self, function: Callable[[], None]) -> None:
        self._calls.append(function)
        with suppress(OSError):  # full, so the loop is already due to wake; or closed
            self._waker.send(b"\0")

    def add(self, listener: socket.socket, handler: Handler) -> None:
        self._selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener, handler))

    def remove(self, listener: socket.socket) -> None:
        self._selector.unregister(listener)
        listener.close()

    def turn(self, timeout: float | None) -> None:
        """Wait for something to do, at most that long, and do it."""
        if self._clients:
            timeout = 1 if timeout is None else min(timeout, 1)
        for key, _ in self._selector.select(timeout):
            key.data()
        now = time.monotonic()
        while self._clients and (oldest := next(iter(self._clients))).deadline < now:
            self._drop(oldest)

    def close(self) -> None:
        self._jobs.put(None)
        for client in list(self._clients):
            self._drop(client)
        self._selector.close()
        self._woken.close()
        self._waker.close()

    def _run_calls(self) -> None:
        self._woken.recv(65536)
        for _ in range(len(self._calls)):
            self._calls.popleft()()

    def _accept(self, listener: socket.socket, handler: Handler) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            if listener.fileno() >= 0:  # out of descriptors: free one, or at least do not spin
                self._drop(next(iter(self._clients))) if self._clients else time.sleep(0.05)
            return
        # Clients must leave descriptors for the watches and netlink.
        if len(self._clients) >= min(MAX_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4):
            self._drop(next(iter(self._clients)))
        connection.setblocking(False)
        client = _Client(connection, handler)
        self._clients[client] = None
        self._watch(client, selectors.EVENT_READ, self._read)
        self._read(client)

    def _watch(self, client: _Client, events: int, ready: Callable[[_Client], None]) -> None:
        self._unwatch(client)
        self._selector.register(client.socket, events, partial(ready, client))

    def _unwatch(self, client: _Client) -> None:
        with suppress(KeyError):
            self._selector.unregister(client.socket)

    def _drop(self, client: _Client) -> None:
        if client in self._clients:
            del self._clients[client]
            self._unwatch(client)
            client.socket.close()

    def _read(self, client: _Client) -> None:
        try:
            data = client.socket.recv(MAX_REQUEST_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        client.received += data
        if not data or len(client.received) > 4 * MAX_REQUEST_BYTES:
            self._drop(client)
        elif not client.answered:
            self._answer(client)

    def _answer(self, client: _Client) -> None:
        request = parse_request(client.received)
        if request is None:
            return
        client.answered = True
        if isinstance(request, Response):
            return self._send(client, request.encode())
        answer, with_body = client.handler(request), request.method != "HEAD"
        if isinstance(answer, Response):
            self._send(client, answer.encode(with_body))
        elif self._jobs.qsize() >= MAX_SLOW_JOBS:
            self._send(client, Response.plain(503).encode(with_body))
        else:
            self._unwatch(client)
            self._jobs.put((client, answer, with_body))
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="scrape", daemon=True)
                self._worker.start()

    def _work(self) -> None:
        while job := self._jobs.get():
            client, produce, with_body = job
            try:
                response = produce()
            except Exception:
                log.exception("cannot answer a request")
                response = Response.plain(500)
            self.call(partial(self._send, client, response.encode(with_body)))

    def _send(self, client: _Client, data: bytes) -> None:
        if client in self._clients:
            client.unsent = memoryview(data)
            self._watch(client, selectors.EVENT_WRITE, self._write)
            self._write(client)

    def _write(self, client: _Client) -> None:
        try:
            client.unsent = client.unsent[client.socket.send(client.unsent) :]
            if not client.unsent:
                # Closing with input unread would reset the connection, and the client could lose the answer.
                client.unsent = memoryview(b"")
                client.socket.shutdown(socket.SHUT_WR)
                self._watch(client, selectors.EVENT_READ, self._read)
        except BlockingIOError:
            pass
        except OSError:
            self._drop(client)
