"""Which endpoints of one Service port, in one family, get traffic."""

from collections.abc import Iterable, Sequence
from copy import copy
from itertools import cycle, islice, repeat
from typing import Literal, NamedTuple

from kpx.frontend import FALLBACK_SLOTS, MAX_TARGETS, Pool
from kpx.kube.objects import Endpoint, ServicePort, Slice
from kpx.plan.failing import DESCRIPTIONS, DOWN, NONE_FAILING, Failing, Fault
from kpx.plan.node import NodeView

Scope = Literal["cluster", "local"]


class Offer(NamedTuple):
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
    """What the operator and this node's probes say about endpoints, beyond their slices."""

    drained: frozenset[str | bytes] = frozenset()  # pod names and addresses
    failing: Failing = NONE_FAILING
    ejects: bool = False


UNSTEERED = Steering()
_NO_TARGETS: frozenset[bytes] = frozenset()


def _is_usable(endpoint: Endpoint) -> bool:
    return endpoint.ready or (endpoint.serving and endpoint.terminating)


class Candidates:
    """The distinct targets on offer, and the pools that they make."""

    __slots__ = ("_backups", "_faults", "_node", "_open", "_steering", "endpoints", "weights")

    def __init__(self, offered: Sequence[Offer], node: NodeView, steering: Steering = UNSTEERED) -> None:
        self._node, self._steering = node, steering
        self._faults = steering.failing if steering.ejects else NONE_FAILING  # those that are acted on
        self.endpoints = {e.address + port: e for part, port, _, _ in offered for e in part.endpoints}
        self._open = self.endpoints
        self.weights: dict[bytes, int] | None = None
        self._backups = _NO_TARGETS
        listed, plain = 0, True
        for part, _, weight, backup in offered:
            listed += len(part.endpoints)
            plain = plain and weight == offered[0].weight and weight > 0 and not backup
        if not plain or listed != len(self.endpoints):
            self._choose_copies(offered)
        if drained := steering.drained:
            self._open = {
                t: e for t, e in self._open.items() if not (e.pod in drained or e.address in drained)
            }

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
        chosen = self._preferred(scope)
        if scope == "cluster" and chosen and self.endpoints[chosen[0]].ready:
            chosen = self._hinted(chosen)[0]
        chosen.sort()
        targets = tuple(chosen[:MAX_TARGETS])
        weights = tuple([self.weights[t] for t in targets]) if self.weights else ()
        return Pool(scope, targets, weights if len(set(weights)) > 1 else None)

    def _preferred(self, scope: Scope) -> list[bytes]:
        """Working before failing, then ready before terminating, then primary before backup."""
        among, faults, backups = self._among(scope), self._faults, self._backups
        if scope == "local" and backups and backups.isdisjoint(self._preferred("cluster")):
            # A standby must not get traffic just because its primary is on another node.
            among = {t: e for t, e in among.items() if t not in backups}
        if faults:
            among = (
                {t: e for t, e in among.items() if t not in faults and _is_usable(e)}
                or {t: e for t, e in among.items() if faults.get(t) == "recovering" and _is_usable(e)}
                or among
            )
        chosen = [t for t, e in among.items() if e.ready]
        if not chosen:
            chosen = [t for t, e in among.items() if e.serving and e.terminating]
        if backups:
            return [t for t in chosen if t not in backups] or chosen
        return chosen

    def fallback(self, pool: Pool) -> tuple[bytes, ...]:
        """The targets that only their ejection keeps from the pool, for their share of FALLBACK_SLOTS."""
        if not self._faults:
            return ()
        unaware = copy(self)
        unaware._faults = NONE_FAILING
        whole, kept = unaware.pool(pool.scope), set(pool.targets)
        weights = dict(zip(whole.targets, whole.weights or repeat(1), strict=False))
        ejected = [target for target in whole.targets if target not in kept]
        share = -(-FALLBACK_SLOTS * sum([weights[t] for t in ejected]) // (sum(weights.values()) or 1))
        return tuple(islice(cycle(ejected), share))

    def serving(self) -> tuple[bytes, ...]:
        return tuple(sorted([t for t, e in self.endpoints.items() if e.ready or e.serving]))

    def local_ready(self) -> set[bytes]:
        return {target[:-2] for target in self._preferred("local") if self.endpoints[target].ready}

    def down(self) -> set[bytes]:
        """The addresses that are routed around, or would be if another worked."""
        return {t[:-2] for t, fault in self.failing().items() if fault in DOWN} if self._faults else set()

    def working(self, scope: Scope) -> int:
        """How many could take a connection if others failed, backups and those in other zones included."""
        faults = self._faults
        return len([t for t, e in self._among(scope).items() if _is_usable(e) and faults.get(t) not in DOWN])

    def failing(self) -> dict[bytes, Fault]:
        """The failing targets that would otherwise be usable."""
        faults = self._steering.failing
        return {t: faults[t] for t, e in self._open.items() if t in faults and _is_usable(e)}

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
            if fault := failing.get(target):
                kept = "no other endpoint works" if self._faults else "ejection is off"
                return f"failing: it {DESCRIPTIONS[fault]}, but {kept}"
            if target in self._backups:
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
            if self._faults and target in failing:
                return f"ejected: it {DESCRIPTIONS[failing[target]]}"
            if target in unhinted:
                return f"not hinted for {hint}"
            if target in eligible:
                return f"past the limit of {MAX_TARGETS:,} endpoints"
            if target in self._backups and _is_usable(e):
                return "a backup, and another endpoint is usable"
            if e.terminating:
                return "terminating, and others are ready" if e.serving else "terminating and not serving"
            return "not ready"

        return {t: (why_used if t in used else why_not)(t, e) for t, e in self.endpoints.items()}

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
