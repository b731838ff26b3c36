"""The names and shapes of what kpx keeps in its tables. docs/nftables.md shows how a packet uses them.

Every full load builds a new generation of sets and chains beside the live one, then points
the base chains at it. So all names end in a generation number, except those that outlive one.
"""

import re
import sys
from typing import Literal, NamedTuple

from msgspec import Struct

from kpx.net import ANY, Family, Key

LAYOUT_VERSION = 3
TABLE = "kpx"
IPVS_TABLE = "kpx-ipvs"  # the IPVS back end's record of what it owns
RESETS_TABLE = "kpx-resets"
MARKER_CHAIN, PORT_ID_CHAIN = "about", "service-port-id"
PINS = "pins"
# While that map is full, the clients whose addresses end in the same bits share a pin in this one.
GROUP_PINS, GROUP_MASK = "group-pins", 0xFFF
ENDPOINT_PORTS = "endpoint-ports"  # every TCP port that a connection has been translated to
SERVING, SERVED = "serving", "served"  # which endpoints have answered, and whom
# Packets fill these, and they have no generation.
LASTING_SETS = (PINS, GROUP_PINS, ENDPOINT_PORTS, SERVING, SERVED, f"dns-{SERVING}", f"dns-{SERVED}")
UNPIN_CHAINS = {PINS: "unpin", GROUP_PINS: "unpin-group"}
HASH_SEED = 0x6B7078  # fixed, so that all nodes agree
IP: dict[Family, str] = {4: "ip", 6: "ip6"}
# The kernel reads a header field inline, and anything else by a call. IPv6's field may name an extension.
PROTOCOL: dict[Family, str] = {4: "ip protocol", 6: "meta l4proto"}


class Hook(NamedTuple):
    type: str
    name: str
    priority: int
    target: str  # the generation's chain that it leads to


BASE_CHAINS = {
    # Behind add-ons and hostPorts, which count on coming before a proxy at -100.
    "prerouting": Hook("nat", "prerouting", -99, "incoming"),
    "output": Hook("nat", "output", -99, "own-services"),
    "nat-input": Hook("nat", "input", 95, "delivered"),
    "nat-postrouting": Hook("nat", "postrouting", 95, "leaving"),
    "filter-prerouting": Hook("filter", "prerouting", -90, "arrived"),  # after every DNAT
    "filter-forward": Hook("filter", "forward", 0, "forwarded"),
    "filter-output": Hook("filter", "output", 0, "sent"),
    # After DNAT, and before any firewall can drop the packet.
    "watch-output": Hook("filter", "output", -90, "watch-sent"),
}
# Empty, unless kube-proxy's rules are on the node and would otherwise come first.
EARLY_CHAINS = {
    "early-prerouting": Hook("nat", "prerouting", -105, "incoming"),
    "early-output": Hook("nat", "output", -105, "own-services"),
}
HOOKS = BASE_CHAINS | EARLY_CHAINS

# A frontend's flags. One lookup gives them all, so no packet can see half of a change.
REJECT, MASQUERADE, FILTERED, SPLIT, IPVS, CHECKED, SECOND_BANK = 0x1, 0x2, 0x4, 0x8, 0x10, 0x20, 0x80
AFFINITY_SHIFT, AFFINITY = 8, 0xFFFFFF00  # the timeout in seconds
# A pool's maps have each endpoint under its slots and, for pins, under its hash.
FIRST_SLOT = 0xEB700000
FIRST_ENDPOINT_ID, ENDPOINT_IDS = 0x10000, 0x7FFF0000
# The protocols for which any frontend has affinity, or ejection. Testing one bit skips the feature's rules.
PINNED_PROTOCOLS, RETRIED_PROTOCOLS = "pinned-protocols", "retried-protocols"

Match = Literal["addr", "port"]  # how a packet finds its frontend: by address and port, or as a NodePort
Field = Literal["address", "protocol", "port", "number", "range", "verdict"]
MATCHES: tuple[Match, ...] = ("addr", "port")
KEY_FIELDS: dict[Match, tuple[Field, ...]] = {
    "addr": ("address", "protocol", "port"),
    "port": ("protocol", "port"),
}
BANKS = ("a", "b")  # a frontend lives in one, and is rewritten in the other
ROLES = (
    "main",
    "inside",
)  # its pool for every client, and the one for pods and the node under a Local policy
SELECTORS, FILTERS, TIMEOUTS = "selectors", "filters", "timeouts"  # the maps that lead to shared chains


class Shape(NamedTuple):
    key: tuple[Field, ...]
    value: Field | None = None
    counted: bool = False


class PoolMaps(NamedTuple):
    """Address and port have separate maps, because nft 0.9.8 cannot load a rule that maps to both."""

    selector: str
    addresses: str  # by slot or endpoint id
    port: str  # for a pool whose endpoints all have one port
    ports: str  # for any other, by slot or endpoint id


POOL_MAPS = {
    (match, bank, role): PoolMaps(
        *(f"{match}-{BANKS[bank]}-{ROLES[role]}-{name}" for name in PoolMaps._fields)
    )
    for match in MATCHES
    for bank in (0, 1)
    for role in (0, 1)
}


def filter_map(match: Match, bank: int) -> str:
    return f"{match}-{BANKS[bank]}-filter"


def _shapes() -> dict[str, Shape]:
    shapes = {
        "cluster-ips": Shape(("address",)),
        "node-addresses": Shape(("address",)),
        "service-cidrs": Shape(("range",)),
        "api-servers": Shape(("address", "port")),
        "health-ports": Shape(("address", "port")),
        "ejected": Shape(("address", "port", "address", "port")),
        "answers": Shape(("address", "number", "address")),  # a ClusterIP, a name and one of its addresses
        "held": Shape(("address", "port", "address")),
        "checks": Shape((*KEY_FIELDS["addr"], "address", "port")),  # the last is 1 if the address passes
        **dict.fromkeys((PINNED_PROTOCOLS, RETRIED_PROTOCOLS), Shape(("protocol",))),
        **dict.fromkeys((SELECTORS, FILTERS, TIMEOUTS), Shape(("number",), "verdict")),
    }
    for match, key in KEY_FIELDS.items():
        numbered = f"{match}-frontends", f"{match}-affinity", filter_map(match, 0), filter_map(match, 1)
        shapes |= dict.fromkeys(numbered, Shape(key, "number"))
        plain = (f"{match}-{role}" for role in ("retry", "dns", "delegated", "removed"))
        shapes |= dict.fromkeys(plain, Shape(key))
        shapes[f"{match}-counted"] = Shape(key, counted=True)
        shapes[f"{match}-counted-endpoints"] = Shape((*key, "address", "port"), counted=True)
    for (match, _, _), maps in POOL_MAPS.items():
        key = KEY_FIELDS[match]
        shapes[maps.selector] = Shape(key, "number")
        shapes[maps.addresses] = Shape((*key, "number"), "address")
        shapes[maps.port] = Shape(key, "port")
        shapes[maps.ports] = Shape((*key, "number"), "port")
    return shapes


SETS = _shapes()
PIN_MAPS = {  # with their sizes
    PINS: (Shape(("number", "address"), "number"), 1 << 20),
    # The mask limits each Service port. Without a size, the kernel would limit them all to 65,535.
    GROUP_PINS: (Shape(("number",), "number"), 1 << 30),
}


class Element(Struct, frozen=True, gc=False, order=True):
    set: str
    key: bytes
    value: bytes = b""
    comment: str = ""


def versioned(name: str, generation: int) -> str:
    return f"{name}.{generation}"


def generation_of(name: str) -> int | None:
    found = re.search(r"\.(\d{1,9})\Z", name)
    return int(found[1]) if found else None


def match_of(key: Key) -> Match:
    return "addr" if any(key.address) else "port"


def pack_number(number: int) -> bytes:
    return number.to_bytes(4, sys.byteorder)


def unpack_number(data: bytes) -> int:
    return int.from_bytes(data, sys.byteorder)


def pack_target(target: bytes) -> bytes:
    """Each field of a concatenation is padded to four bytes."""
    return target + b"\0\0"


def pack_key(key: Key, match: Match) -> bytes:
    tail = (key.protocol << 56 | key.port << 16).to_bytes(8)
    return key.address + tail if match == "addr" else tail


def unpack_key(family: Family, match: Match, data: bytes) -> Key:
    address = ANY[family]
    if match == "addr":
        address, data = data[: len(address)], data[len(address) :]
    return Key(address, int.from_bytes(data[:1]), int.from_bytes(data[4:6]))
