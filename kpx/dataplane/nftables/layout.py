"""The names and shapes of what kpx keeps in its tables.

Every full load builds a new generation of sets and chains beside the live one, then points
the base chains at it. So all names end in a generation number, except those that outlive one.
"""

import re
from typing import Literal, NamedTuple

from kpx.dataplane.slots import HASH_SIZES
from kpx.frontend import Key
from kpx.net import ANY, PROTOCOLS, Family

LAYOUT_VERSION = 1
TABLE = "kpx"
IPVS_TABLE = "kpx-ipvs"  # the IPVS back end's record of what it owns
MARKER_CHAIN = "about"
PIN_PREFIX = "pin-"
HASH_SEED = 0x6B7078  # fixed, so that all nodes agree

# A pool of N slots is drawn from with the smallest of these that holds it, again on an empty slot.
DRAW_SIZES = (8, 64, 512, 4096, 32768)

IP: dict[Family, str] = {4: "ip", 6: "ip6"}

# DNAT runs just before kube-proxy's (-100), so that kpx takes over from rules that it left.
BASE_CHAINS = {
    "nat-prerouting": "type nat hook prerouting priority -105",
    "nat-output": "type nat hook output priority -105",
    "nat-postrouting": "type nat hook postrouting priority 95",
    "filter-forward": "type filter hook forward priority 0",
    "filter-output": "type filter hook output priority 0",
}

Door = Literal["addr", "port"]  # how a packet finds its frontend: by address and port, or as a NodePort
Field = Literal["address", "protocol", "port", "slot", "source"]

DOORS: tuple[Door, ...] = ("addr", "port")
KEY_FIELDS: dict[Door, tuple[Field, ...]] = {
    "addr": ("address", "protocol", "port"),
    "port": ("protocol", "port"),
}
ALLOWED = {number: f"allowed-{name.lower()}" for name, number in PROTOCOLS.items()}


class SetShape(NamedTuple):
    fields: tuple[Field, ...]
    value: Literal["target", "verdict", None] = None
    door: Door | None = None  # set when each element belongs to one frontend


def lanes(door: Door) -> tuple[str, str]:
    """Each pool has a lane of sets and chains: one for a frontend's main pool, one for its inside pool."""
    return door, f"{door}-inside"


def _shapes() -> dict[str, SetShape]:
    shapes = {
        "cluster-ips": SetShape(("address",)),
        "node-addresses": SetShape(("address",)),
        "api-servers": SetShape(("address", "port")),
        "health-ports": SetShape(("address", "port")),
        "addr-filtered": SetShape(KEY_FIELDS["addr"], door="addr"),
    }
    # One for each protocol: nft 1.0.6 encodes l4proto in an interval in a way that newer kernels refuse.
    shapes |= {name: SetShape(("address", "port", "source"), door="addr") for name in ALLOWED.values()}
    for door, fields in KEY_FIELDS.items():
        flags = [
            f"{door}-{role}" for role in ("frontends", "reject", "masquerade", "split", "counted", "ipvs")
        ]
        for lane in lanes(door):
            flags += [f"{lane}-drop", *(f"{lane}-upto-{n}" for n in DRAW_SIZES[1:])]
            flags += [f"{lane}-hash-{n}" for n in HASH_SIZES]
            shapes[f"{lane}-own"] = SetShape(fields, "verdict", door)
            shapes[f"{lane}-endpoints"] = SetShape((*fields, "slot"), "target", door)
        shapes |= dict.fromkeys(flags, SetShape(fields, door=door))
    return shapes


SETS = _shapes()


class Element(NamedTuple):
    set: str
    key: bytes
    end: bytes = b""  # of an interval
    jump: str = ""  # not goto: a packet that the chain misses must come back, or it would be refused
    comment: str = ""


def versioned(name: str, generation: int) -> str:
    return f"{name}.{generation}"


def generation_of(name: str) -> int | None:
    found = re.search(r"\.(\d{1,9})\Z", name)
    return int(found[1]) if found else None


def pack_port(port: int) -> bytes:
    """Each field of a concatenation is padded to four bytes."""
    return port.to_bytes(2) + b"\0\0"


def pack_key(key: Key, door: Door) -> bytes:
    tail = (key.protocol << 56 | key.port << 16).to_bytes(8)
    return key.address + tail if door == "addr" else tail


def unpack_key(family: Family, set_name: str, data: bytes) -> Key:
    """The frontend that an element belongs to."""
    address = ANY[family]
    if SETS[set_name].door == "addr":
        address, data = data[: len(address)], data[len(address) :]
    if set_name.startswith("allowed-"):
        return Key(address, PROTOCOLS[set_name.removeprefix("allowed-").upper()], int.from_bytes(data[:2]))
    return Key(address, int.from_bytes(data[:1]), int.from_bytes(data[4:6]))
