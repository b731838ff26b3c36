"""nf_tables netlink messages. The numbers are those of <linux/netfilter/nf_tables.h>."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from kpx.dataplane import netlink
from kpx.dataplane.netlink import attr, be32, nest, text
from kpx.net import Family

SUBSYSTEM = 10
GETTABLE, DELTABLE, NEWCHAIN, GETCHAIN, DELCHAIN = 1, 2, 3, 4, 5
NEWRULE, GETRULE, DELRULE, NEWSET, GETSET, DELSET = 6, 7, 8, 9, 10, 11
NEWSETELEM, GETSETELEM, DELSETELEM, NEWGEN, GETGEN = 12, 13, 14, 15, 16

SET_ANONYMOUS = 0x1
_SET_CONSTANT, _SET_MAP, _SET_TIMEOUT, _SET_DYNAMIC = 0x2, 0x8, 0x10, 0x20
JUMP, GOTO, RETURN = 0xFFFFFFFD, 0xFFFFFFFC, 0xFFFFFFFB
_VERDICT_TYPE = 0xFFFFFF00
_INTEGER_TYPE, _ADDRESS_TYPES = 4, {4: 7, 6: 8}  # nft's own data types, which it needs to list a set
_HOST_ORDER, _BIG_ENDIAN = 1, 2
_ELEMENT_BYTES = 60000  # a nested attribute's length has 16 bits
_PIN_SWEEP_MS = 30000
_COMMENT_BYTES = 127  # nft will not load a longer one back
ANONYMOUS_MAP = "__map%d"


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

    def add_pin_set(self, name: str) -> bytes:
        """With no size given the kernel allows 65,535 pins, and allocates for none in advance."""
        shape = be32(3, _SET_TIMEOUT | _SET_DYNAMIC), be32(4, _ADDRESS_TYPES[self.family])
        length = be32(5, 4 if self.family == 4 else 16)
        rest = be32(10, 0), be32(12, _PIN_SWEEP_MS), _key_order(_BIG_ENDIAN)
        return self.message(NEWSET, text(2, name), *shape, length, *rest, flags=netlink.CREATE)

    def add_slot_map(self, identity: int, chains: Sequence[str]) -> Iterator[bytes]:
        """An anonymous map from slot to chain, which a rule in the same transaction names by `identity`."""
        yield self.message(
            NEWSET,
            text(2, ANONYMOUS_MAP),
            be32(3, SET_ANONYMOUS | _SET_CONSTANT | _SET_MAP),
            be32(4, _INTEGER_TYPE),
            be32(5, 4),
            be32(6, _VERDICT_TYPE),
            be32(7, 0),
            be32(10, identity),
            nest(9, be32(1, len(chains))),
            _key_order(_HOST_ORDER),
            flags=netlink.CREATE,
        )
        packed = [element(pack_slot(slot), jump=chain) for slot, chain in enumerate(chains)]
        yield from self.elements(NEWSETELEM, ANONYMOUS_MAP, packed, be32(4, identity))

    def elements(self, kind: int, name: str, packed: Sequence[bytes], extra: bytes = b"") -> Iterator[bytes]:
        step = _ELEMENT_BYTES // max(map(len, packed), default=1)
        flags = netlink.CREATE if kind == NEWSETELEM else 0
        for start in range(0, len(packed), step):
            yield self.message(
                kind, text(2, name), extra, nest(3, *packed[start : start + step]), flags=flags
            )


def _user_data(kind: int, value: bytes) -> bytes:
    return bytes((kind, len(value))) + value


def _key_order(order: int) -> bytes:
    return attr(13, _user_data(0, order.to_bytes(4, sys.byteorder)))


def _comment(comment: str) -> bytes:
    return _user_data(0, comment.encode()[:_COMMENT_BYTES] + b"\0")


def read_comment(data: bytes) -> str:
    while len(data) >= 2:
        if data[0] == 0:
            return netlink.read_text(data[2 : 2 + data[1]])
        data = data[2 + data[1] :]
    return ""


def verdict(kind: int, code: int, chain: str = "") -> bytes:
    return nest(kind, nest(2, be32(1, code), text(2, chain) if chain else b""))


def pack_slot(slot: int) -> bytes:
    return slot.to_bytes(4, sys.byteorder)


def element(key: bytes, end: bytes = b"", jump: str = "", comment: str = "") -> bytes:
    if not (end or jump or comment):
        return _key_head(len(key)) + key
    return nest(
        1,
        nest(1, attr(1, key)),
        nest(10, attr(1, end)) if end else b"",
        verdict(2, JUMP, jump) if jump else b"",
        attr(6, _comment(comment)) if comment else b"",
    )


def slot_elements(key: bytes, slots: Iterable[tuple[int, bytes]], target_size: int) -> list[bytes]:
    """The hot path of a full load: everything but the slot and the target is packed once."""
    head, middle = _slot_frame(len(key), target_size)
    head += key
    order = sys.byteorder
    return [b"%b%b%b%b\0\0" % (head, slot.to_bytes(4, order), middle, target) for slot, target in slots]


@cache
def _key_head(size: int) -> bytes:
    return nest(1, nest(1, attr(1, bytes(size))))[:12]


@cache
def _slot_frame(key_size: int, target_size: int) -> tuple[bytes, bytes]:
    value = nest(2, attr(1, bytes(target_size + 2)))
    return nest(1, nest(1, attr(1, bytes(key_size + 4))), value)[:12], value[:8]
