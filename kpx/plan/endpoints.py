"""Which endpoints of one Service port, in one family, get traffic."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from kpx.frontend import MAX_TARGETS, Pool
from kpx.kube.objects import Endpoint, ServicePort, Slice
from kpx.plan.node import NodeView

Scope = Literal["cluster", "local"]


class Offer(NamedTuple):
    """A slice that serves the port, with the port number it gives and its weight."""

    part: Slice
    port: bytes
    weight: int


def offers(port: ServicePort, weighted: Iterable[tuple[Slice, int]]) -> list[Offer]:
    """A slice port serves a Service port only when name and protocol are both equal."""
    return [
        Offer(part, theirs.port.to_bytes(2), weight)
        for part, weight in weighted
        for theirs in part.ports
        if theirs.port and theirs.name == port.name and theirs.protocol == port.protocol
    ]


class Candidates:
    """The distinct targets on offer, and the pools that they make."""

    __slots__ = ("_node", "_open", "endpoints", "weights")

    def __init__(self, offered: Sequence[Offer], node: NodeView) -> None:
        self._node = node
        self.endpoints = {e.address + port: e for part, port, _ in offered for e in part.endpoints}
        self.weights: dict[bytes, int] | None = None
        weights = {offer.weight for offer in offered}
        if (
            len(weights) > 1
            or 0 in weights
            or len(self.endpoints) != sum([len(o.part.endpoints) for o in offered])
        ):
            self._choose_copies(offered)
        self._open = self.endpoints
        if self.weights and 0 in weights:
            self._open = {t: e for t, e in self.endpoints.items() if self.weights[t]}

    def _choose_copies(self, offered: Sequence[Offer]) -> None:
        """Of two copies take the local one, then the healthier: never the one that happened to come first."""
        best: dict[bytes, tuple[tuple[object, ...], Endpoint, int]] = {}
        for part, port, weight in offered:
            for e in part.endpoints:
                rank = (e.node == self._node.name, e.ready, e.serving, weight, e.terminating, part.id)
                target = e.address + port
                if target not in best or rank > best[target][0]:
                    best[target] = (rank, e, weight)
        self.endpoints = {target: e for target, (_, e, _) in best.items()}
        self.weights = {target: weight for target, (_, _, weight) in best.items()}

    def pool(self, scope: Scope) -> Pool:
        among = self._among(scope)
        chosen = [t for t, e in among.items() if e.ready]
        if not chosen:
            chosen = [t for t, e in among.items() if e.serving and e.terminating]
        elif scope == "cluster":
            chosen = self._hinted(chosen)[0]
        chosen.sort()
        targets = tuple(chosen[:MAX_TARGETS])
        weights = tuple([self.weights[t] for t in targets]) if self.weights else ()
        return Pool(scope, targets, weights if len(set(weights)) > 1 else None)

    def serving(self) -> tuple[bytes, ...]:
        return tuple(sorted([t for t, e in self.endpoints.items() if e.ready or e.serving]))

    def local_ready(self) -> set[bytes]:
        return {e.address for e in self._among("local").values() if e.ready}

    def reasons(self, scope: Scope) -> dict[bytes, str]:
        """For every target, why it is in that pool or is not."""
        used = set(self.pool(scope).targets)
        ready = [t for t, e in self._among(scope).items() if e.ready]
        hinted, hint = self._hinted(ready) if ready and scope == "cluster" else (ready, "")
        eligible = set(hinted)

        def reason(target: bytes, e: Endpoint) -> str:
            if target in used:
                if not e.ready:
                    return "terminating but serving, and none is ready"
                return f"ready, and hinted for {hint}" if hint else "ready"
            if target not in self._open:
                return "weight 0: draining"
            if scope == "local" and e.node != self._node.name:
                return f"the policy is Local, and it is on {f'node {e.node}' if e.node else 'no node'}"
            if e.ready and target not in eligible:
                return f"not hinted for {hint}"
            if e.ready or (e.serving and e.terminating and not ready):
                return f"past the limit of {MAX_TARGETS:,} endpoints"
            if e.terminating:
                return "terminating, and others are ready" if e.serving else "terminating and not serving"
            return "not ready"

        return {target: reason(target, e) for target, e in self.endpoints.items()}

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
