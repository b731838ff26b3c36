"""Asks the kernel about iptables-legacy's tables. Running its programs would fork at every look."""

import socket
from pathlib import Path

from kpx.net import Family

# <linux/netfilter_ipv4/ip_tables.h>, and the same for IPv6
GET_INFO, GET_ENTRIES, INFO_SIZE = 64, 65, 84
STEMS: dict[Family, str] = {4: "ip", 6: "ip6"}
_SOCKETS = {4: (socket.AF_INET, socket.IPPROTO_IP), 6: (socket.AF_INET6, socket.IPPROTO_IPV6)}


def table_names(family: Family) -> list[str]:
    """Look here first: asking about a table that does not exist would create it."""
    try:
        return Path(f"/proc/thread-self/net/{STEMS[family]}_tables_names").read_text().split()
    except OSError:
        return []


def ask(family: Family, option: int, request: bytes, size: int) -> bytes:
    import ctypes  # Python's getsockopt cannot send a request

    domain, level = _SOCKETS[family]
    buffer, length = ctypes.create_string_buffer(request, size), ctypes.c_uint(size)
    with socket.socket(domain, socket.SOCK_DGRAM) as link:
        if ctypes.CDLL(None, use_errno=True).getsockopt(
            link.fileno(), level, option, buffer, ctypes.byref(length)
        ):
            raise OSError(ctypes.get_errno(), "cannot read a table of iptables-legacy")
    return buffer.raw
