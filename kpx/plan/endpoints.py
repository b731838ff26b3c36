"""Which endpoints of one Service port, in one family, get traffic."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kpx.frontend import MAX_TARGETS, Pool, Resets
from kpx.kube.objects import Endpoint, ServicePort, Slice
from kpx.plan.failing import DESCRIPTIONS, NO_VERDICTS, Fault, Standing, Usable, Verdicts
from kpx.plan.node import NodeView

Scope = Literal["cluster", "local"]


class Offer(Struct, frozen=True, gc=False):
    """A slice that serves the port, with the port number it gives and its weight."""

    part: Slice
    port: bytes
    weight: int
    backup: bool = False


def offers(port: ServicePort, weighted: Iterable[tuple[Slice, int]]) -> list[Offer]:
    """A slice port serves a Service port only when name and protocol are both equal."""
    return [
        Offer(part, theirs.port.to_bytes(2), weight)
        for part, weight in weighted
        for theirs in part.ports
        if theirs.port and theirs.name == port.name and theirs.protocol == port.protocol
    ]


class Steering(NamedTuple):
    """What the operator and this node say about endpoints, beyond their slices."""

    drained: frozenset[str | bytes] = frozenset()  # pod names and addresses
    verdicts: Verdicts = NO_VERDICTS
    ejects: bool = False
    held: frozenset[bytes] | None = None  # the port stays on its backups, which had these addresses
    refusing: bool = False
    resets: Resets = "never"
    standings: Mapping[bytes, Standing | None] | None = None  # of each checked address; None before its first
    check_targets: Sequence[bytes] = ()


UNSTEERED = Steering()
_NO_TARGETS: frozenset[bytes] = frozenset()
_LARGE = 2000  # endpoints of a port, from which it pays to merge only the slices that changed


def _by_target(offered: Iterable[Offer]) -> dict[bytes, Endpoint]:
    return {e.address + offer.port: e for offer in offered for e in offer.part.endpoints}


class _Merged:
    """A large port's endpoints by target, kept from plan to plan. They stay nearly in order, to sort fast."""

    def __init__(self) -> None:
        self._last: tuple[dict[tuple[int, bytes], Offer], dict[bytes, Endpoint], int] = {}, {}, 0

    def of(self, offered: Sequence[Offer], listed: int) -> dict[bytes, Endpoint]:
        before, known, unsorted = self._last
        now = {(id(offer.part), offer.port): offer for offer in offered}
        fresh, endpoints = _by_target(now[key] for key in now.keys() - before.keys()), known.copy()
        for target in _by_target(before[key] for key in before.keys() - now.keys()).keys() - fresh.keys():
            del endpoints[target]
        unsorted += len(fresh.keys() - endpoints.keys())
        endpoints |= fresh
        if unsorted > len(endpoints) // 16:
            endpoints, unsorted = {target: endpoints[target] for target in sorted(endpoints)}, 0
        if len(endpoints) == listed:  # with a target in two slices, the removal of one would take both
            self._last = now, endpoints, unsorted
        return endpoints


@lru_cache(maxsize=8)  # each may hold megabytes of a Service that is gone
def _merged(service: str | None, address_type: str, port: bytes) -> _Merged:
    return _Merged()


def _is_usable(endpoint: Endpoint) -> bool:
    return endpoint.ready or (endpoint.serving and endpoint.terminating)


class Candidates:
    """The distinct targets on offer, and the pools that they make."""

    __slots__ = ("_backups", "_ejected", "_node", "_open", "_steering", "endpoints", "held", "weights")

    def __init__(self, offered: Sequence[Offer], node: NodeView, steering: Steering = UNSTEERED) -> None:
        self._node, self._steering = node, steering
        self._ejected = steering.verdicts.ejected if steering.ejects else _NO_TARGETS
        self.weights: dict[bytes, int] | None = None
        self._backups = _NO_TARGETS
        listed, plain = 0, True
        for offer in offered:
            listed += len(offer.part.endpoints)
            plain = plain and offer.weight == offered[0].weight and offer.weight > 0 and not offer.backup
        if listed < _LARGE:
            self.endpoints = _by_target(offered)
        else:
            first = offered[0]
            self.endpoints = _merged(first.part.service, first.part.address_type, first.port).of(
                offered, listed
            )
        self._open = self.endpoints
        if not plain or listed != len(self.endpoints):
            self._choose_copies(offered)
        if standings := steering.standings:
            unfit = {address for address, standing in standings.items() if not (standing and standing.passes)}
            self.endpoints = {
                t: replace(e, ready=False, serving=False) if e.address in unfit else e
                for t, e in self.endpoints.items()
            }
            self._open = {target: self.endpoints[target] for target in self._open}
        if drained := steering.drained:
            self._open = {
                t: e for t, e in self._open.items() if not (e.pod in drained or e.address in drained)
            }
        self.held = steering.held if self._backups else None
        if self.held and any(t[:-2] in self.held for t in self.endpoints.keys() - self._backups):
            self.held = None  # the operator has made a primary of it

    def _choose_copies(self, offered: Sequence[Offer]) -> None:
        """Of two copies take the healthier, then the local one: a dead pod's address may have been reused."""
        name = self._node.name

        def rank(e: Endpoint, offer: Offer) -> tuple[object, ...]:
            health = e.ready, _is_usable(e), e.serving
            return health, e.node == name, not offer.backup, offer.weight, e.terminating, offer.part.id

        endpoints: dict[bytes, Endpoint] = {}
        origins: dict[bytes, Offer] = {}
        for offer in offered:
            for e in offer.part.endpoints:
                target = e.address + offer.port
                if target not in origins or rank(e, offer) > rank(endpoints[target], origins[target]):
                    endpoints[target], origins[target] = e, offer
        self.endpoints = self._open = endpoints
        self.weights = {target: offer.weight for target, offer in origins.items()}
        self._backups = frozenset([target for target, offer in origins.items() if offer.backup])
        if not all(self.weights.values()):
            self._open = {t: e for t, e in endpoints.items() if self.weights[t]}

    def pool(self, scope: Scope) -> Pool:
        if self._steering.refusing:
            return Pool(scope)
        chosen = self._preferred(scope)
        if scope == "cluster" and chosen and self.endpoints[chosen[0]].ready:
            chosen = self._hinted(chosen)[0]
        elif scope == "local" and not chosen:
            return Pool(scope, tuple(sorted(self._last_local())[:MAX_TARGETS]))
        chosen.sort()
        targets = tuple(chosen[:MAX_TARGETS])
        weights = tuple([self.weights[t] for t in targets]) if self.weights else ()
        return Pool(scope, targets, weights if weights and len(set(weights)) > 1 else None)

    def _preferred(self, scope: Scope) -> list[bytes]:
        """Working before ejected, then ready before terminating, then primary before backup."""
        among, ejected = self._among(scope), self._ejected
        spares = self._backups if self.held is None else self._open.keys() - self._backups
        if scope == "local" and spares and spares.isdisjoint(self._preferred("cluster")):
            # A standby must not get traffic just because its primary is on another node.
            among = {t: e for t, e in among.items() if t not in spares}
        if ejected:
            among = {t: e for t, e in among.items() if t not in ejected and _is_usable(e)} or among
        chosen = [t for t, e in among.items() if e.ready]
        if not chosen:
            chosen = [t for t, e in among.items() if e.serving and e.terminating]
        if spares:
            return [t for t in chosen if t not in spares] or chosen
        return chosen

    def _last_local(self) -> list[bytes]:
        """Like terminating pods, drained ones serve until the load balancer has left their node."""
        if len(self._open) == len(self.endpoints) or not (used := self._preferred("cluster")):
            return []
        name, on_backup = self._node.name, used[0] in self._backups
        return [
            t
            for t, e in self.endpoints.items()
            if e.node == name and t not in self._open and _is_usable(e) and (t in self._backups) == on_backup
        ]

    def usable(self) -> Usable:
        targets = tuple([t for t, e in self._open.items() if _is_usable(e)])
        return Usable(targets, self._backups.intersection(targets))

    def is_backup(self, target: bytes) -> bool:
        return target in self._backups

    def serving(self) -> tuple[bytes, ...]:
        found = [t for t, e in self.endpoints.items() if e.ready or e.serving]
        if self._ejected:
            kept = {*self._preferred("cluster"), *self._preferred("local")}
            found = [t for t in found if t not in self._ejected or t in kept]
        return tuple(sorted(found))

    def awaits_check(self) -> bool:
        standings = self._steering.standings or {}
        return any(standings.get(target[:-2], True) is None for target in self._open)

    def local_ready(self) -> set[bytes]:
        ejected, endpoints = self._ejected, self.endpoints
        return {t[:-2] for t in self._preferred("local") if endpoints[t].ready and t not in ejected}

    def working(self, scope: Scope) -> int:
        """How many could take a connection if others failed, backups and those in other zones included."""
        ejected = self._ejected
        return len([t for t, e in self._among(scope).items() if _is_usable(e) and t not in ejected])

    def failing(self) -> dict[bytes, Fault]:
        """The failing targets that would otherwise be usable."""
        faults, standings = self._steering.verdicts.failing, self._steering.standings or {}
        found = {t: faults[t] for t, e in self._open.items() if t in faults and _is_usable(e)}
        for target in self._open if standings else ():
            if (standing := standings.get(target[:-2])) and standing.unanswered and not standing.passes:
                found[target] = "check-unanswered"
        return found

    def all_drained(self) -> bool:
        """Whether kpx/drain names every endpoint that would otherwise be usable."""
        drained, usable = self._steering.drained, list(filter(_is_usable, self.endpoints.values()))
        return bool(usable) and all(e.pod in drained or e.address in drained for e in usable)

    def reasons(self, scope: Scope) -> dict[bytes, str]:
        """For every target, why it is in that pool or is not."""
        used, preferred = set(self.pool(scope).targets), self._preferred(scope)
        is_ready = bool(preferred) and self.endpoints[preferred[0]].ready
        hinted, hint = self._hinted(preferred) if is_ready and scope == "cluster" else (preferred, "")
        unhinted, eligible, failing = set(preferred).difference(hinted), set(hinted), self.failing()

        def why_used(target: bytes, e: Endpoint) -> str:
            if target not in self._open:
                return "drained, but it is the last on this node, and the policy is Local"
            if fault := failing.get(target):
                kept = "real connections may try it" if self._steering.ejects else "ejection is off"
                return f"failing: it {DESCRIPTIONS[fault]}, but {kept}"
            if target in self._backups:
                if self.held is not None:
                    return "a backup, and it stays in use until kpx/failback is auto"
                return "a backup, and no other endpoint is usable"
            if not e.ready:
                return "terminating but serving, and none is ready"
            return f"ready, and hinted for {hint}" if hint else "ready"

        def why_not(target: bytes, e: Endpoint) -> str:
            if target not in self._open:
                weightless = self.weights and not self.weights[target]
                return "weight 0: draining" if weightless else "listed in kpx/drain"
            if scope == "local" and e.node != self._node.name:
                return f"the policy is Local, and it is on {f'node {e.node}' if e.node else 'no node'}"
            if target in failing and (target in self._ejected or self._steering.refusing):
                return f"ejected: it {DESCRIPTIONS[failing[target]]}"
            if self._steering.refusing:
                return "no endpoint works"
            if target in unhinted:
                return f"not hinted for {hint}"
            if target in eligible:
                return f"past the limit of {MAX_TARGETS:,} endpoints"
            if self.held is not None and target not in self._backups and _is_usable(e):
                return "a primary, but the backup stays in use until kpx/failback is auto"
            if target in self._backups and _is_usable(e):
                return "a backup, and another endpoint is usable"
            if e.terminating:
                return "terminating, and others are ready" if e.serving else "terminating and not serving"
            return "not ready"

        def why(target: bytes, e: Endpoint) -> str:
            reason, standings = (why_used if target in used else why_not)(target, e), self._steering.standings
            if not standings or e.address not in standings:
                return reason
            if (standing := standings[e.address]) is None:
                return "waiting for its first health check"
            return f"{reason if standing.passes else 'out of use'}; last health check: {standing.result}"

        return {t: why(t, e) for t, e in self.endpoints.items()}

    def _among(self, scope: Scope) -> dict[bytes, Endpoint]:
        if scope == "cluster":
            return self._open
        name = self._node.name
        return {t: e for t, e in self._open.items() if e.node == name}

    def _hinted(self, ready: list[bytes]) -> tuple[list[bytes], str]:
        """Hints count only when every ready endpoint has one and one names us."""
        first, every, node = self.endpoints[ready[0]], self.endpoints, self._node
        if (
            first.for_nodes
            and all(every[t].for_nodes for t in ready)
            and (near := [t for t in ready if node.name in every[t].for_nodes])
        ):
            return near, f"node {node.name}"
        if (
            first.for_zones
            and node.zone
            and all(every[t].for_zones for t in ready)
            and (near := [t for t in ready if node.zone in every[t].for_zones])
        ):
            return near, f"zone {node.zone}"
        return ready, ""
