"""The few statements that a Service's own chains need, each as nft text and as kernel expressions.

They go over netlink so that they commit in the same transaction as the elements, and because
libnftables lists every chain and set before each command.
"""

from typing import NamedTuple

from kpx.dataplane import netlink
from kpx.dataplane.netlink import attr, be32, nest, text
from kpx.dataplane.nftables import messages
from kpx.dataplane.nftables.layout import HASH_SEED, IP, KEY_FIELDS, Door
from kpx.dataplane.nftables.skeleton import key_expression
from kpx.net import PROTOCOL_NAMES, Family, format_target

# Registers are numbered in 32-bit words from 8; 0 holds the verdict.
_FIRST = 8
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_SOURCE, _DESTINATION, _SIZE = {4: 12, 6: 8}, {4: 16, 6: 24}, {4: 4, 6: 16}
_META_L4PROTO, _DYNSET_UPDATE, _NAT_DESTINATION = 16, 1, 1


class Statement(NamedTuple):
    text: str
    code: bytes


def join(*statements: Statement) -> Statement:
    return Statement(" ".join(s.text for s in statements), b"".join(s.code for s in statements))


def _expression(name: str, *attributes: bytes) -> bytes:
    return nest(1, text(1, name), nest(2, *attributes))


def _load(base: int, offset: int, size: int, register: int = _FIRST) -> bytes:
    return _expression("payload", be32(1, register), be32(2, base), be32(3, offset), be32(4, size))


def _source(family: Family) -> bytes:
    return _load(_NETWORK_HEADER, _SOURCE[family], _SIZE[family])


def _protocol(register: int) -> bytes:
    return _expression("meta", be32(2, _META_L4PROTO), be32(1, register))


def _immediate(register: int, value: bytes) -> bytes:
    return _expression("immediate", be32(1, register), nest(2, attr(1, value)))


def _number(modulus: int, incrementing: bool, register: int) -> bytes:
    return _expression("numgen", be32(1, register), be32(2, modulus), be32(3, 0 if incrementing else 1))


def _nat(family: Family) -> bytes:
    """To the address in the first register, and the port after it."""
    port = _FIRST + _SIZE[family] // 4
    kind = be32(1, _NAT_DESTINATION), be32(2, netlink.ADDRESS_FAMILY[family])
    return _expression("nat", *kind, be32(3, _FIRST), be32(5, port))


def goto(chain: str) -> Statement:
    code = _expression("immediate", be32(1, 0), messages.verdict(2, messages.GOTO, chain))
    return Statement(f"goto {chain}", code)


RETURN = Statement("return", _expression("immediate", be32(1, 0), messages.verdict(2, messages.RETURN)))
COUNTER = Statement("counter", _expression("counter"))


def is_pinned(family: Family, pins: str) -> Statement:
    lookup = _expression("lookup", be32(2, _FIRST), text(1, pins))
    return Statement(f"{IP[family]} saddr @{pins}", _source(family) + lookup)


def pin(family: Family, pins: str, seconds: int) -> Statement:
    timeout = attr(6, (seconds * 1000).to_bytes(8))
    update = _expression("dynset", be32(4, _FIRST), be32(3, _DYNSET_UPDATE), timeout, text(1, pins))
    return Statement(f"update @{pins} {{ {IP[family]} saddr timeout {seconds}s }}", _source(family) + update)


def dnat(family: Family, protocol: int, target: bytes) -> Statement:
    # nft will not load a port mapping back unless the rule names a protocol.
    equals = _expression("cmp", be32(1, _FIRST), be32(2, 0), nest(3, attr(1, bytes((protocol,)))))
    values = _immediate(_FIRST, target[:-2]) + _immediate(_FIRST + _SIZE[family] // 4, target[-2:])
    words = f"meta l4proto {PROTOCOL_NAMES[protocol].lower()} dnat to {format_target(target)}"
    return Statement(words, _protocol(_FIRST) + equals + values + _nat(family))


def dnat_in_turn(family: Family, door: Door, endpoints: str, slots: int) -> Statement:
    code, register = b"", _FIRST
    if door == "addr":
        code = _load(_NETWORK_HEADER, _DESTINATION[family], _SIZE[family])
        register += _SIZE[family] // 4
    code += (
        _protocol(register)
        + _load(_TRANSPORT_HEADER, 2, 2, register + 1)
        + _number(slots, True, register + 2)
    )
    code += _expression("lookup", be32(2, _FIRST), be32(3, _FIRST), text(1, endpoints)) + _nat(family)
    key = key_expression(family, KEY_FIELDS[door])
    return Statement(f"dnat {IP[family]} to {key} . numgen inc mod {slots} map @{endpoints}", code)


def numbered_slot(slots: int, in_turn: bool) -> Statement:
    return Statement(f"numgen {'inc' if in_turn else 'random'} mod {slots}", _number(slots, in_turn, _FIRST))


def hashed_slot(family: Family, slots: int) -> Statement:
    shape = be32(1, _FIRST), be32(2, _FIRST), be32(3, _SIZE[family]), be32(4, slots), be32(5, HASH_SEED)
    words = f"jhash {IP[family]} saddr mod {slots} seed {HASH_SEED:#x}"
    return Statement(words, _source(family) + _expression("hash", *shape))


def follow_slot_map(identity: int) -> bytes:
    return _expression(
        "lookup", be32(2, _FIRST), be32(3, 0), text(1, messages.ANONYMOUS_MAP), be32(4, identity)
    )
