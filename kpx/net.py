"""Addresses and networks as packed bytes: compact, quick to compare, and what the kernel takes.

An address is 4 or 16 bytes. A target is an address followed by a big-endian port.
"""

import re
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import Literal, NamedTuple

Family = Literal[4, 6]
FAMILIES: tuple[Family, ...] = (4, 6)
ANY: dict[Family, bytes] = {4: bytes(4), 6: bytes(16)}

TCP, UDP, SCTP = 6, 17, 132
PROTOCOLS = {"TCP": TCP, "UDP": UDP, "SCTP": SCTP}
PROTOCOL_NAMES = {number: name for name, number in PROTOCOLS.items()}

_LEADING_ZEROS = re.compile(r"\b0+\B")
_MAPPED = bytes(10) + b"\xff\xff"


def parse_address(text: str) -> bytes:
    """Read an address as Kubernetes does: leading zeros are decimal, and ::ffff:a.b.c.d is IPv4."""
    family = AF_INET6 if ":" in text else AF_INET
    try:
        packed = inet_pton(family, text)
    except (OSError, ValueError):
        try:
            packed = inet_pton(family, _LEADING_ZEROS.sub("", text))
        except (OSError, ValueError):
            raise ValueError(f"{text[:64]!r} is not an IP address") from None
    return packed[12:] if family == AF_INET6 and packed.startswith(_MAPPED) else packed


def format_address(address: bytes) -> str:
    return inet_ntop(AF_INET if len(address) == 4 else AF_INET6, address)


def family_of(address: bytes) -> Family:
    return 4 if len(address) == 4 else 6


def is_loopback(address: bytes) -> bool:
    return address[0] == 127 if len(address) == 4 else address == bytes(15) + b"\x01"


def is_link_local(address: bytes) -> bool:
    if len(address) == 4:
        return address.startswith(b"\xa9\xfe")
    return address[0] == 0xFE and address[1] & 0xC0 == 0x80


def is_multicast(address: bytes) -> bool:
    return address[0] >> 4 == 0xE if len(address) == 4 else address[0] == 0xFF


def make_target(address: bytes, port: int) -> bytes:
    return address + port.to_bytes(2)


def split_target(target: bytes) -> tuple[bytes, int]:
    return target[:-2], int.from_bytes(target[-2:])


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def format_target(target: bytes) -> str:
    return join_host_port(format_address(target[:-2]), int.from_bytes(target[-2:]))


class Key(NamedTuple):
    """What a packet is aimed at. A NodePort has its family's all-zero address."""

    address: bytes
    protocol: int
    port: int

    @property
    def family(self) -> Family:
        return 4 if len(self.address) == 4 else 6

    @property
    def is_node_port(self) -> bool:
        return not any(self.address)

    def __str__(self) -> str:
        return f"{format_target(make_target(self.address, self.port))}/{PROTOCOL_NAMES[self.protocol]}"


class Cidr(NamedTuple):
    first: bytes
    length: int

    @classmethod
    def parse(cls, text: str) -> "Cidr":
        """Spaces round the text and host bits are accepted, as the API server accepts them."""
        host, _, digits = text.strip().partition("/")
        digits = _LEADING_ZEROS.sub("", digits)
        try:
            address = parse_address(host)
        except ValueError:
            address = b""
        if address and digits.isascii() and digits.isdigit() and len(digits) < 8:
            length = int(digits)
            if ":" in host and len(address) == 4:  # ::ffff:a.b.c.d is IPv4 only if the prefix covers ::ffff
                address, length = (address, length - 96) if length >= 96 else (_MAPPED + address, length)
            if 0 <= length <= len(address) * 8:
                return cls.of(address, length)
        raise ValueError(f"{text[:64]!r} is not a CIDR such as 10.0.0.0/8")

    @classmethod
    def of(cls, address: bytes, length: int | None = None) -> "Cidr":
        """The network of that length round an address; by default the address alone."""
        bits = len(address) * 8
        spare = 0 if length is None else bits - length
        return cls((int.from_bytes(address) >> spare << spare).to_bytes(len(address)), bits - spare)

    @property
    def family(self) -> Family:
        return family_of(self.first)

    @property
    def last(self) -> bytes:
        size = len(self.first)
        return (int.from_bytes(self.first) | (1 << size * 8 - self.length) - 1).to_bytes(size)

    def covers(self, address: bytes) -> bool:
        return len(address) == len(self.first) and self.first <= address <= self.last

    def __str__(self) -> str:
        return f"{format_address(self.first)}/{self.length}"


def outermost(cidrs: "list[Cidr] | tuple[Cidr, ...]") -> tuple[Cidr, ...]:
    """Drop networks that lie inside another: the kernel refuses overlapping intervals."""
    kept: list[Cidr] = []
    for cidr in sorted(cidrs, key=lambda c: (len(c.first), c)):
        if not kept or not kept[-1].covers(cidr.first):
            kept.append(cidr)
    return tuple(kept)
