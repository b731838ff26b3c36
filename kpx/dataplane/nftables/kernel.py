"""Commits to nf_tables, and reads back from it."""

import errno
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kpx.dataplane import netlink
from kpx.dataplane.netlink import DUMP, NetlinkError, attrs, each_attr, read_text, text
from kpx.dataplane.nftables import messages
from kpx.dataplane.nftables.messages import SUBSYSTEM, Table
from kpx.errors import KpxError

_BEGIN, _END = (netlink.message(kind, 0, bytes((0, 0, 0, SUBSYSTEM))) for kind in (16, 17))


class StoredElement(NamedTuple):
    key: bytes
    end: bytes = b""
    value: bytes = b""
    jump: str = ""
    comment: str = ""
    packets: int | None = None


class StoredRule(NamedTuple):
    chain: str
    code: bytes
    comment: str


class Kernel(netlink.Socket):
    def __init__(self) -> None:
        try:
            super().__init__(netlink.NETFILTER, "use nftables")
        except NetlinkError as error:
            raise _explained(error) from None
        self._commits = 0

    def commit(self, batch: Sequence[bytes]) -> None:
        """All of it takes effect, or none."""
        if batch and (failures := self.write(b"".join((_BEGIN, *batch, _END)))):
            raise NetlinkError(failures[0][1], "program nftables")
        self._commits += bool(batch)

    def foreign_commits(self) -> int:
        """A number that changes when anyone else commits to any table in this namespace."""
        (found,) = self._get(messages.GETGEN, bytes(4), netlink.ACK)
        return int.from_bytes(found[1]) - self._commits

    def _get(self, kind: int, body: bytes, flags: int = DUMP) -> Iterator[dict[int, bytes]]:
        return (attrs(answer, 4) for answer in self.find(SUBSYSTEM << 8 | kind, body, flags))

    def has_table(self, table: Table) -> bool:
        try:
            return bool(list(self._get(messages.GETTABLE, table.body(), netlink.ACK)))
        except NetlinkError as error:
            raise _explained(error) from None

    def is_dormant(self, table: Table) -> bool:
        found = list(self._get(messages.GETTABLE, table.body(), netlink.ACK))
        return any(int.from_bytes(one.get(2, b"")) & 1 for one in found)

    def has_set(self, table: Table, name: str) -> bool:
        return bool(list(self._get(messages.GETSET, table.body(text(2, name)), netlink.ACK)))

    def chains(self, table: Table) -> dict[str, int | None]:
        """Each chain's policy (1 accepts), or None where it is not a base chain."""
        return {
            read_text(found[3]): int.from_bytes(found[5]) if 5 in found else None
            for found in self._get(messages.GETCHAIN, table.body())
            if read_text(found[1]) == table.name
        }

    def sets(self, table: Table) -> list[str]:
        """The named ones: an anonymous set goes with its rule."""
        return [
            read_text(found[2])
            for found in self._get(messages.GETSET, table.body())
            if not int.from_bytes(found.get(3, b"")) & messages.SET_ANONYMOUS
        ]

    def rules(self, table: Table, chain: str = "") -> list[StoredRule]:
        return [
            StoredRule(read_text(found[2]), found.get(4, b""), messages.read_comment(found.get(7, b"")))
            for found in self._get(messages.GETRULE, table.body(text(2, chain) if chain else b""))
        ]

    def elements(self, table: Table, name: str) -> Iterator[StoredElement]:
        for found in self._get(messages.GETSETELEM, table.body(text(2, name))):
            for _, packed in each_attr(found.get(3, b"")):
                yield parse_element(packed)


def parse_element(packed: bytes) -> StoredElement:
    parts = attrs(packed)
    key = parts.get(1, b"")[4:]
    if len(parts) == 1:
        return StoredElement(key)
    data = attrs(parts.get(2, b""))
    return StoredElement(
        key=key,
        end=parts.get(10, b"")[4:],
        value=data.get(1, b""),
        jump=(read_text(attrs(data[2]).get(2, b"")) or "a verdict") if 2 in data else "",
        comment=messages.read_comment(parts.get(6, b"")),
        packets=counter_packets(parts[7]) if 7 in parts else None,
    )


def counter_packets(expression: bytes) -> int | None:
    parts = attrs(expression)
    if read_text(parts.get(1, b"")) != "counter":
        return None
    return int.from_bytes(attrs(parts.get(2, b"")).get(2, b""))


def _explained(error: NetlinkError) -> KpxError:
    if error.errno in (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP):
        return KpxError(
            "this kernel has no nftables. Load it with `modprobe nf_tables`, or use a kernel that has it"
        )
    return error
