"""What one frontend needs of the table, wherever in the table that is put."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Literal

from msgspec import Struct

from kpx.dataplane import slots
from kpx.dataplane.nftables.rules import handshakes, layout
from kpx.dataplane.nftables.rules.layout import Element, pack_number, pack_target
from kpx.frontend import Frontend, Kind, NodeRules, Pool, Scheduler
from kpx.kernel.nftables.messages import Interval
from kpx.net import Cidr, Family, Key, family_of, make_target

Method = Literal["random", "hash", "round-robin"]  # how a slot is picked

_UNSAFE = re.compile(r"[^a-z0-9./-]")
_CLUSTER_IP = Kind.ClusterIP  # an enum's attributes are slow
_LONGEST_AFFINITY = layout.AFFINITY >> layout.AFFINITY_SHIFT


class Delegated(Frontend, frozen=True, gc=False):
    """A frontend whose main pool IPVS serves. Here it is only filtered, marked and counted."""


class Slots(Struct, frozen=True, gc=False):
    method: Method
    targets: Sequence[bytes]  # one for each slot
    port: bytes  # empty if the targets' ports differ
    in_order: Sequence[bytes] | None = None  # the targets sorted, if any of them may take any slot


class Entry(Struct, frozen=True, gc=False):
    key: Key
    service: str
    flags: int
    pools: tuple[Slots | None, Slots | None]  # by role; None drops
    sources: tuple[Interval, ...] | None = None
    port_id: int = 0  # with affinity: the Service port's id. Read from the kernel, the number of its pins
    shared: tuple[Element, ...] = ()  # other frontends may need these too


def label(service: str) -> str:
    """A Service's name as a comment. nft lists comments unescaped, so only safe characters pass."""
    return _UNSAFE.sub("_", service[:127])


def port_id(frontend: Frontend) -> int:
    """The same for all addresses of a Service port, so that they find the same pins."""
    identity = repr((frontend.service, frontend.port_name, frontend.key.protocol))
    return int.from_bytes(blake2b(identity.encode(errors="replace"), digest_size=4).digest()) or 1


class _Intervals(tuple[Interval, ...]):
    """Hashed once, because thousands of frontends may share thousands of them."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


@lru_cache(maxsize=16)
def intervals(cidrs: tuple[Cidr, ...], family: Family) -> tuple[Interval, ...]:
    """Sorted, and joined where they touch, so that equal ranges give equal sets."""
    joined: list[Interval] = []
    for first, last in sorted((cidr.first, cidr.last) for cidr in cidrs if cidr.family == family):
        if joined and int.from_bytes(first) <= int.from_bytes(joined[-1][1]) + 1:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return _Intervals(joined)


def node_elements(rules: NodeRules, family: Family) -> set[Element]:
    return {Element("node-addresses", a) for a in rules.node_port_addresses if family_of(a) == family} | {
        Element("api-servers", pack_target(t)) for t in rules.api_servers if family_of(t[:-2]) == family
    }


def common_port(targets: Sequence[bytes]) -> bytes:
    packed, width, port = b"".join(targets), len(targets[0]), targets[0][-2:]
    high, low = packed[width - 2 :: width], packed[width - 1 :: width]
    return port if high.count(port[0]) == low.count(port[1]) == len(targets) else b""


def _slots(scheduler: Scheduler | None, pool: Pool | None) -> Slots | None:
    if pool is None or not pool.targets:
        return None
    port = common_port(pool.targets)
    if scheduler is None and pool.weights is None:
        return Slots("random", pool.targets, port, pool.targets)
    method: Method = "round-robin" if scheduler == Scheduler.ROUND_ROBIN else "random"
    if slots.is_hashed(scheduler, pool):
        method = "hash"
    table = slots.table(scheduler, pool)
    return Slots(method, table, port, table if slots.is_sorted(scheduler, pool) else None)


def pinned_protocol(key: Key) -> Element:
    return Element(layout.PINNED_PROTOCOLS, bytes([key.protocol]))


def describe(frontend: Frontend) -> Entry:
    key, flags = frontend.key, layout.MASQUERADE * frontend.masquerade
    if frontend.checked is not None:
        flags |= layout.CHECKED
    shared: tuple[Element, ...] = ()
    if frontend.kind == _CLUSTER_IP:
        shared = (Element("cluster-ips", key.address),)
    if frontend.answers:
        shared += tuple([Element("answers", key.address + pack_number(n) + a) for n, a in frontend.answers])
    if frontend.health_port:
        shared += (Element("health-ports", pack_target(make_target(key.address, frontend.health_port))),)
    sources = None
    if frontend.sources is not None:
        flags, sources = flags | layout.FILTERED, intervals(frontend.sources, key.family)
    delegated = isinstance(frontend, Delegated) and bool(frontend.pool.targets)
    stores = frontend.ejected or frontend.held or frontend.checked is not None
    if delegated or frontend.retry or frontend.dns or stores:
        shared += handshakes.elements(frontend, delegated)
    if frontend.reject:
        return Entry(key, frontend.service, flags | layout.REJECT, (None, None), sources, 0, shared)
    if frontend.inside_pool is not None:
        flags |= layout.SPLIT
    main = None if delegated else _slots(frontend.scheduler, frontend.pool)
    if frontend.affinity:
        shared += (pinned_protocol(key),)
        flags |= min(frontend.affinity, _LONGEST_AFFINITY) << layout.AFFINITY_SHIFT
    flags |= layout.IPVS * delegated
    pools = main, _slots(frontend.scheduler, frontend.inside_pool)
    return Entry(
        key, frontend.service, flags, pools, sources, frontend.affinity and port_id(frontend), shared
    )
