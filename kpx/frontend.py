"""What the planner asks of a back end. Nothing here is a Kubernetes object."""

from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping, Sequence
from enum import IntEnum, StrEnum
from hashlib import blake2b
from math import gcd
from typing import Literal

from msgspec import Struct

from kpx.net import ANY, Cidr, Family, Key, make_target

MAX_TARGETS = 32768  # in one pool
LOCALHOST = bytes((127, 0, 0, 1))
# Primes, as Maglev needs. Its table must not resize as endpoints come and go, so it never uses the first.
HASH_SIZES = (251, 4093, 65521)
_MAGLEV_SMALL_POOL = 256
_WEIGHTED_SLOTS = 4096

Resets = Literal["dead", "unused", "never"]


class Kind(IntEnum):
    """Of two claims to one key, the lower kind wins."""

    ClusterIP = 0
    LoadBalancer = 1
    ExternalIP = 2
    NodePort = 3


class Scheduler(StrEnum):
    RANDOM = "random"
    ROUND_ROBIN = "round-robin"
    SOURCE_HASH = "source-hash"
    MAGLEV = "maglev"
    LEAST_CONNECTIONS = "least-connections"


HASHING = (Scheduler.SOURCE_HASH, Scheduler.MAGLEV)
_IPVS_NAMES = {Scheduler.ROUND_ROBIN: "rr", Scheduler.SOURCE_HASH: "sh", Scheduler.LEAST_CONNECTIONS: "lc"}
_WEIGHTED = {"rr": "wrr", "lc": "wlc"}
IPVS_SCHEDULERS = (*_IPVS_NAMES.values(), *_WEIGHTED.values())  # those that a Service can ask for


class Pool(Struct, frozen=True, gc=False):
    """The targets that take new connections, sorted."""

    scope: Literal["cluster", "local"]
    targets: tuple[bytes, ...] = ()
    weights: tuple[int, ...] | None = None  # one for each target, none of them 0; None when all are equal


def slot_count(scheduler: Scheduler | None, pool: Pool) -> int:
    """The length of the pool's table in the kernel."""
    size = len(pool.targets)
    if size > 1 and scheduler == Scheduler.MAGLEV:
        return HASH_SIZES[1] if size <= _MAGLEV_SMALL_POOL else HASH_SIZES[2]
    if size > 1 and scheduler == Scheduler.SOURCE_HASH:
        return next((slots for slots in HASH_SIZES if slots >= 16 * size), HASH_SIZES[-1])
    if pool.weights:
        return min(sum(pool.weights) // gcd(*pool.weights), max(_WEIGHTED_SLOTS, 4 * size), MAX_TARGETS)
    return size


class Frontend(Struct, frozen=True, gc=False):
    key: Key
    kind: Kind
    service: str  # "namespace/name"
    port_name: str
    pool: Pool
    inside_pool: Pool | None = None  # if set, pods and the node use it, and `pool` serves outside clients
    reject: bool = False  # no usable endpoint anywhere; otherwise an empty pool drops
    masquerade: bool = False  # every client, not only those that the node-wide rules pick
    sources: tuple[Cidr, ...] | None = None  # who may connect; None is everyone
    affinity: int = 0  # seconds that a client stays pinned
    scheduler: Scheduler | None = None  # None is the back end's own default
    serving: tuple[bytes, ...] = ()  # UDP only: targets whose existing flows live on
    health_port: int = 0  # load balancer addresses only: the port that their health checks ask
    retry: bool = False  # TCP only: hide a refusal, so that the client's next SYN draws another endpoint
    dns: bool = False  # UDP only: note which endpoints leave queries unanswered
    resets: Resets = "never"  # TCP only: when kpx ends the connections to an endpoint
    # None with no health check. One ClusterIP of each family has every check's target and whether it passes.
    checked: tuple[tuple[bytes, bool], ...] | None = None
    # ClusterIPs only. No rule reads them: they are kept in the kernel for the next kpx.
    ejected: tuple[bytes, ...] = ()  # targets. Those that are silent are there with port 0 as well
    held: tuple[bytes, ...] = ()  # the addresses of the backups that it stays on
    answers: tuple[tuple[int, bytes], ...] = ()  # each `name_id` of the Service, with each of its addresses

    def balances_to(self, target: bytes) -> bool:
        """Whether one of its pools has the target."""
        return any(is_among(target, pool.targets) for pool in (self.pool, self.inside_pool) if pool)


def name_id(name: str) -> int:
    """Tells the names of one Service apart in the kernel."""
    return int.from_bytes(blake2b(name.encode(), digest_size=4).digest())


def ipvs_scheduler(frontend: Frontend, default: str) -> str | None:
    """The kernel's name for the frontend's scheduler. None if IPVS has no equal of it."""
    name = _IPVS_NAMES.get(frontend.scheduler) if frontend.scheduler else default
    return _WEIGHTED.get(name, name) if name and frontend.pool.weights else name


def is_among(target: bytes, ordered: Sequence[bytes]) -> bool:
    place = bisect_left(ordered, target)
    return place < len(ordered) and ordered[place] == target


def gone_and_new(before: Sequence[bytes], after: Sequence[bytes]) -> tuple[list[bytes], list[bytes]]:
    """The difference between two sorted sequences. Repeats count, and an equal stretch costs one step."""
    before, after = tuple(before), tuple(after)
    gone, new, i, j, step = [], [], 0, 0, 1
    while i < len(before) and j < len(after):
        if before[i : i + step] == after[j : j + step]:
            i, j, step = i + step, j + step, 2 * step
        elif step > 1:
            step //= 2
        elif before[i] < after[j]:
            gone.append(before[i])
            i += 1
        else:
            new.append(after[j])
            j += 1
    return [*gone, *before[i:]], [*new, *after[j:]]


def frontend_for(
    aim: Key, frontends: Mapping[Key, Frontend], node_port_addresses: Container[bytes]
) -> Frontend | None:
    """The one that takes a packet. An address's own frontend comes before the NodePort of the same number."""
    found = frontends.get(aim)
    if found is None and aim.address in node_port_addresses:
        return frontends.get(aim._replace(address=ANY[aim.family]))
    return found


def aims_of(keys: Iterable[Key], node_port_addresses: Sequence[bytes]) -> set[bytes]:
    """The targets at which clients reach these frontends."""
    return {
        make_target(a, key.port)
        for key in keys
        for a in (node_port_addresses if key.is_node_port else key[:1])
    }


class PodMatch(Struct, frozen=True):
    """How packets from pods are told apart. With nothing set for a family, they are not."""

    cidrs: tuple[Cidr, ...] = ()
    interface: str = ""  # a trailing * makes it a prefix

    def detects(self, family: Family) -> bool:
        return bool(self.interface) or any(cidr.family == family for cidr in self.cidrs)


class NodeRules(Struct, frozen=True):
    """What holds for every frontend on the node."""

    families: tuple[Family, ...] = (4, 6)
    pods: PodMatch = PodMatch()
    masquerade_all: bool = False
    masquerade_bit: int = 14
    node_port_addresses: tuple[bytes, ...] = ()
    host_addresses: frozenset[bytes] = frozenset()  # on the node's links, except kpx's own link
    service_cidrs: tuple[Cidr, ...] = ()  # unallocated addresses in them are dropped
    api_servers: tuple[bytes, ...] = ()  # targets that the node must always be able to reach
    count_traffic: bool = False
    drop_out_of_window: bool = False  # replies that conntrack finds invalid, and so would not translate
    mark_hairpins_early: bool = False  # before a host firewall sees them
    node_ports_on_local_routes: tuple[Family, ...] = ()  # as well as on node_port_addresses


class HealthCheck(Struct, frozen=True):
    """What a Service's healthCheckNodePort answers."""

    port: int
    local_endpoints: dict[Family, int]  # ready ones, for each family that the Service has


class Traffic(Struct, frozen=True):
    """One Service port's totals since kpx started. Only IPVS knows the last three."""

    service: str
    port_name: str
    protocol: int
    connections: int
    active: int | None = None
    bytes_in: int | None = None
    bytes_out: int | None = None
