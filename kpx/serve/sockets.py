"""Listening sockets."""

import errno
import resource
import socket
from typing import NamedTuple

_SPARE_DESCRIPTORS = 128  # for the watches, netlink and the probes themselves
_IP_FREEBIND = 15  # linux/in.h; it covers IPv6 sockets too


class BindAddress(NamedTuple):
    host: str
    port: int
    role: str  # "healthz", "metrics" or "healthCheckNodePort"

    @property
    def per_service(self) -> bool:
        return self.role == "healthCheckNodePort"


def listen(address: BindAddress) -> socket.socket:
    if address.per_service or address.host not in ("0.0.0.0", "::"):
        return _bind(address.host, address)
    try:
        return _bind("::", address)  # to kube-proxy either wildcard means both families
    except OSError as error:
        if error.errno != errno.EAFNOSUPPORT:
            raise
        return _bind("0.0.0.0", address)


def _bind(host: str, address: BindAddress) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if ":" in host:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, address.per_service)
        if address.per_service:
            if listener.fileno() + _SPARE_DESCRIPTORS > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
                raise OSError(errno.EMFILE, "too many open files; raise the limit (ulimit -n)")
            listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # the address may not be up yet
        listener.bind((host, address.port))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    return listener
