"""A server that says who it is and whom it saw: `python backend.py NAME PORT...`.

It answers each connection, each line and each datagram with "NAME OWN-ADDRESS:PORT SOURCE SOURCE-PORT",
which gives the DNAT and the SNAT verdict at once. It needs only the standard library, so that the
file also runs alone in a pod.
"""

import contextlib
import functools
import selectors
import socket
import sys
from collections.abc import Sequence

IP_PKTINFO, IP_FREEBIND = 8, 15  # linux/in.h


@functools.cache
def has_sctp() -> bool:
    try:
        socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP).close()
    except OSError:
        return False
    return True


def open_socket(address: str, protocol: str) -> socket.socket:
    """An unbound TCP, UDP or SCTP socket of the address's family."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    kind = socket.SOCK_DGRAM if protocol == "UDP" else socket.SOCK_STREAM
    sock = socket.socket(family, kind, getattr(socket, f"IPPROTO_{protocol}"))
    # Hosts that own a whole range by a local route have no such address on any link.
    sock.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
    if family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    return sock


def _answer(name: str, address: str, port: int, peer: tuple[str, int]) -> bytes:
    own = f"[{address}]" if ":" in address else address
    return f"{name} {own}:{port} {peer[0]} {peer[1]}\n".encode()


class Server:
    """Any number of listeners, in any namespaces, on one thread."""

    def __init__(self) -> None:
        self._selector = selectors.EpollSelector()
        self._stopping = False

    def listen(self, name: str, address: str, port: int, protocol: str) -> socket.socket:
        sock = open_socket(address, protocol)
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address, port))
        if protocol != "UDP":
            sock.listen(1024)
        elif sock.family == socket.AF_INET:
            sock.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
        else:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        handler = self._on_datagram if protocol == "UDP" else self._on_connection
        self._selector.register(sock, selectors.EVENT_READ, functools.partial(handler, sock, name))
        return sock

    def forget(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)
        sock.close()

    def serve(self) -> None:
        """Answer until stop() is called."""
        while not self._stopping:
            for key, _ in self._selector.select(0.2):
                with contextlib.suppress(OSError):  # A client that left is no concern of the others.
                    key.data()
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()

    def stop(self) -> None:
        self._stopping = True

    def _on_datagram(self, sock: socket.socket, name: str) -> None:
        _, [(level, kind, info)], _, peer = sock.recvmsg(2048, 64)
        if sock.family == socket.AF_INET:
            own = info[8:12]
            reply_from = bytes(4) + own + bytes(4)
        else:
            own = info[:16]
            reply_from = own + bytes(4)
        answer = _answer(name, socket.inet_ntop(sock.family, own), sock.getsockname()[1], peer)
        sock.sendmsg([answer], [(level, kind, reply_from)], 0, peer)

    def _on_connection(self, listener: socket.socket, name: str) -> None:
        sock, peer = listener.accept()
        sock.setblocking(False)
        address, port = sock.getsockname()[:2]
        answer = _answer(name, address, port, peer)
        self._selector.register(sock, selectors.EVENT_READ, functools.partial(self._on_data, sock, answer))
        sock.send(answer)

    def _on_data(self, sock: socket.socket, answer: bytes) -> None:
        with contextlib.suppress(OSError):
            if data := sock.recv(4096):
                if lines := data.count(b"\n"):
                    sock.send(answer * lines)
                return
        self.forget(sock)


def main(name: str, ports: Sequence[int]) -> None:
    server = Server()
    protocols = ["TCP", "UDP", "SCTP"] if has_sctp() else ["TCP", "UDP"]
    for port in ports:
        for protocol in protocols:
            server.listen(name, "0.0.0.0", port, protocol)
            with contextlib.suppress(OSError):  # IPv6 may be off.
                server.listen(name, "::", port, protocol)
    print("listening", flush=True)
    server.serve()


if __name__ == "__main__":
    main(sys.argv[1], [int(port) for port in sys.argv[2:]])
