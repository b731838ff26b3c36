"""nf_tables netlink messages. The numbers are those of <linux/netfilter/nf_tables.h>."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from struct import Struct
from typing import NamedTuple

from kpx.kernel import netlink
from kpx.kernel.netlink import attr, be32, nest, text
from kpx.net import Family

SUBSYSTEM = 10
GETTABLE, DELTABLE, NEWCHAIN, GETCHAIN, DELCHAIN = 1, 2, 3, 4, 5
NEWRULE, GETRULE, DELRULE, NEWSET, GETSET, DELSET = 6, 7, 8, 9, 10, 11
NEWSETELEM, GETSETELEM, DELSETELEM, GETGEN = 12, 13, 14, 16

SET_ANONYMOUS, _SET_INTERVAL = 0x1, 0x4
DROP, JUMP, GOTO, RETURN = 0, 0xFFFFFFFD, 0xFFFFFFFC, 0xFFFFFFFB
_ADDRESS_TYPES = {4: 7, 6: 8}  # nft's own data types, which it needs to list a set
_BIG_ENDIAN, _INTERVAL_END = 2, 1
_ELEMENT_BYTES = 60000  # a nested attribute's length has 16 bits
_COMMENT_BYTES = 127  # nft will not load a longer one back

Interval = tuple[bytes, bytes]  # the first and the last address


class Table(NamedTuple):
    family: Family
    name: str

    def body(self, *attributes: bytes) -> bytes:
        return b"".join(
            (bytes((netlink.ADDRESS_FAMILY[self.family], 0, 0, 0)), text(1, self.name), *attributes)
        )

    def message(self, kind: int, *attributes: bytes, flags: int = 0) -> bytes:
        return netlink.message(SUBSYSTEM << 8 | kind, flags, self.body(*attributes))

    def delete(self) -> bytes:
        return self.message(DELTABLE)

    def add_chain(self, name: str) -> bytes:
        return self.message(NEWCHAIN, text(3, name), flags=netlink.CREATE)

    def flush_chain(self, name: str) -> bytes:
        return self.message(DELRULE, text(2, name))

    def delete_chain(self, name: str) -> bytes:
        return self.message(DELCHAIN, text(3, name))

    def add_rule(self, chain: str, expressions: bytes, comment: str = "") -> bytes:
        note = attr(7, _comment(comment)) if comment else b""
        flags = netlink.CREATE | netlink.APPEND
        return self.message(NEWRULE, text(2, chain), nest(4, expressions), note, flags=flags)

    def delete_set(self, name: str) -> bytes:
        return self.message(DELSET, text(2, name))

    def flush_set(self, name: str) -> bytes:
        return self.message(DELSETELEM, text(2, name))

    def add_interval_set(self, name: str) -> bytes:
        key = be32(4, _ADDRESS_TYPES[self.family]), be32(5, 4 if self.family == 4 else 16)
        order = attr(13, _user_data(0, _BIG_ENDIAN.to_bytes(4, sys.byteorder)))
        return self.message(
            NEWSET, text(2, name), be32(3, _SET_INTERVAL), *key, be32(10, 0), order, flags=netlink.CREATE
        )

    def elements(self, kind: int, name: str, packed: Sequence[bytes]) -> Iterator[bytes]:
        step = _ELEMENT_BYTES // max(map(len, packed), default=1)
        flags = netlink.CREATE if kind == NEWSETELEM else 0
        for start in range(0, len(packed), step):
            yield self.message(kind, text(2, name), nest(3, *packed[start : start + step]), flags=flags)


def _user_data(kind: int, value: bytes) -> bytes:
    return bytes((kind, len(value))) + value


def _comment(comment: str) -> bytes:
    data = comment.encode()[:_COMMENT_BYTES]
    return b"\0%c%b\0" % (len(data) + 1, data)


def each_user_datum(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind of each item that libnftables keeps in an object's user data, and the whole item."""
    while len(data) >= 2:
        yield data[0], data[: 2 + data[1]]
        data = data[2 + data[1] :]


def read_comment(data: bytes) -> str:
    return next((netlink.read_text(item[2:]) for kind, item in each_user_datum(data) if kind == 0), "")


def verdict(kind: int, code: int, chain: str = "") -> bytes:
    return nest(kind, nest(2, be32(1, code), text(2, chain) if chain else b""))


def element(key: bytes, value: bytes = b"", comment: str = "", more: bytes = b"") -> bytes:
    if comment:
        more += attr(6, _comment(comment))
    head, middle, padding = _frame(len(key), len(value), len(more))
    return b"".join((head, key, middle, value, padding, more))


@cache
def _frame(key_size: int, value_size: int, more_size: int) -> tuple[bytes, bytes, bytes]:
    """What comes before an element's key, before its value and after that."""
    value = nest(2, attr(1, bytes(value_size))) if value_size else b""
    whole = nest(1, nest(1, attr(1, bytes(key_size))), value, bytes(more_size))
    return whole[:12], bytes(-key_size % 4) + value[:8], value[8 + value_size :]


def jump_element(key: bytes, chain: str) -> bytes:
    return element(key, more=verdict(2, JUMP, chain))


def expiring_element(key: bytes, value: bytes, milliseconds: int) -> bytes:
    return element(key, value, more=attr(4, milliseconds.to_bytes(8)))


def interval_elements(intervals: Iterable[Interval]) -> list[bytes]:
    """The kernel takes each interval's first address and the one after its last."""
    packed = []
    for first, last in intervals:
        packed.append(element(first))
        if last != b"\xff" * len(last):
            after = (int.from_bytes(last) + 1).to_bytes(len(last))
            packed.append(element(after, more=be32(3, _INTERVAL_END)))
    return packed


def address_elements(key: bytes, numbered: Iterable[tuple[int, bytes]], size: int) -> list[bytes]:
    """The hot path of a full load: everything but the number and the target's address is packed once."""
    head, middle, _ = _frame(len(key) + 4, size, 0)
    head += key
    pack = _packer(len(head), len(middle), size)
    return [pack(head, number, middle, target) for number, target in numbered]


@cache
def _packer(head_size: int, middle_size: int, address_size: int) -> Callable[..., bytes]:
    """It cuts the port off the target."""
    return Struct(f"={head_size}sI{middle_size}s{address_size}s").pack
