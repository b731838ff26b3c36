"""iptables-legacy. The kernel offers each table as one blob, which only its programs can take apart."""

import errno
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kpx.errors import KpxError
from kpx.kernel.iptables.variant import BUILT_IN, STEMS, TABLES, Contents, Rule, Variant, parse
from kpx.net import Family

# <linux/netfilter_ipv4/ip_tables.h>, and the same for IPv6
_GET_INFO, _GET_ENTRIES, _INFO, _ENTRIES = 64, 65, struct.Struct("=36x12I"), struct.Struct("=32sI4x")
_CHAIN_HEAD = b"ERROR".ljust(30, b"\0")  # the target that comes before a chain's name
_SOCKETS = {4: (socket.AF_INET, socket.IPPROTO_IP), 6: (socket.AF_INET6, socket.IPPROTO_IPV6)}


class Legacy(Variant):
    def __init__(self, family: Family) -> None:
        super().__init__(family, "legacy")

    def tables(self) -> list[str]:
        try:
            present = Path(f"/proc/thread-self/net/{STEMS[self.family]}_tables_names").read_text().split()
        except OSError:
            return []
        return [name for name in TABLES if name in present]

    def has_chain(self, table: str, chain: str) -> bool:
        if chain in BUILT_IN:
            return table in self.tables()
        return _CHAIN_HEAD + chain.encode() + b"\0" in self.raw(table, chain)

    def raw(self, table: str, chain: str) -> bytes:
        if table not in self.tables():
            return b""
        while True:
            info = self._info(table)
            request = _ENTRIES.pack(table.encode(), info[-1])
            with suppress(BlockingIOError):  # another program changed the table's size in between
                blob = self._ask(_GET_ENTRIES, request, _ENTRIES.size + info[-1])[_ENTRIES.size :]
                return blob[_span(info, chain)]

    def fingerprint(self, table: str, *chains: str) -> object:
        if table not in self.tables():
            return None
        info = self._info(table)
        return [span.stop - span.start for span in (_span(info, chain) for chain in chains)]

    def read(self, table: str) -> Contents:
        return parse(table, self._run("-save", "-t", table))

    def remove(self, table: str, rules: Sequence[Rule], flush: Sequence[str], delete: Sequence[str]) -> None:
        lines = [*(f":{chain} - [0:0]" for chain in flush), *(f"-D {rule.name}" for rule in rules)]
        # Last to first: the program searches its sorted list again after each deletion at the front.
        self.write(table, [*lines, *(f"-X {chain}" for chain in reversed(delete))])

    def remove_if_empty(self, table: str) -> None:
        """A legacy table cannot be removed."""

    def _info(self, table: str) -> tuple[int, ...]:
        """Where each built-in chain starts, where each ends, the number of rules, and the size."""
        return _INFO.unpack(self._ask(_GET_INFO, table.encode(), _INFO.size))

    def _ask(self, option: int, request: bytes, size: int) -> bytes:
        import ctypes  # Python's getsockopt cannot send a request

        domain, level = _SOCKETS[self.family]
        buffer, length = ctypes.create_string_buffer(request, size), ctypes.c_uint(size)
        with socket.socket(domain, socket.SOCK_DGRAM) as link:
            getsockopt = ctypes.CDLL(None, use_errno=True).getsockopt
            if getsockopt(link.fileno(), level, option, buffer, ctypes.byref(length)):
                if (code := ctypes.get_errno()) == errno.EAGAIN:
                    raise BlockingIOError
                raise KpxError(f"cannot read a table of {self.name}: {os.strerror(code)}")
        return buffer.raw


def _span(info: tuple[int, ...], chain: str) -> slice:
    if chain not in BUILT_IN:
        return slice(0, info[-1])
    return slice(info[BUILT_IN.index(chain)], info[len(BUILT_IN) + BUILT_IN.index(chain)])
