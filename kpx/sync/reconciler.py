"""Carries the model's changes into the kernel, and keeps those that did not get there."""

import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from kpx.dataplane.interface import Changes, Dataplane
from kpx.frontend import Frontend, HealthCheck, Key
from kpx.sync.flows import FlowCleaner
from kpx.sync.model import Delta, Model
from kpx.sync.status import Statuses


class Synced(Struct):
    changed: int
    reloaded: bool
    health: dict[str, HealthCheck | None]  # the answers that are now true of the rules
    newly_refused: dict[str, str]  # by Service, with the kernel's reason
    accepted: set[str]  # Services that were refused until now
    before: dict[Key, Frontend]  # what `taken` replaced
    taken: Changes


class Reconciler:
    def __init__(self, model: Model, dataplane: Dataplane, flows: FlowCleaner) -> None:
        self.statuses = Statuses()
        self.on_health: Callable[[Mapping[str, HealthCheck | None]], None] = lambda _: None  # each commit
        self._model, self._dataplane, self._flows = model, dataplane, flows
        flows.on_ended = lambda keys: dataplane.flows_ended(keys)
        self._health: dict[str, HealthCheck | None] = {}
        self._node_ports: tuple[bytes, ...] = ()

    def plan(self) -> Delta:
        delta = self._model.plan()
        self.statuses.queue(delta.frontends, time.monotonic())
        self._health.update(delta.health)
        self._flows.hand_over(delta.handed_over)
        return delta

    def commit(self, *, retry_refused: bool = False, deadline: float | None = None) -> Synced:
        """If this raises, everything stays pending. Refused frontends wait, so that they slow no others."""
        model, statuses = self._model, self.statuses
        if retry_refused:
            statuses.queue({key: model.frontends.get(key) for key in statuses.refused}, time.monotonic())
        outcome = self._dataplane.apply(model.rules, statuses.pending, deadline)

        known = statuses.refused_services()
        newly_refused = {
            refusal.service: f"{key}: {refusal.reason}"
            for key, refusal in outcome.refused.items()
            if refusal.service not in known
        }
        before = {
            key: statuses.programmed[key] for key in statuses.pending.keys() & statuses.programmed.keys()
        }
        taken = statuses.settle(outcome, time.monotonic())

        self._flows.committed(taken.items())
        if outcome.reloaded or model.rules.node_port_addresses != self._node_ports:
            self._node_ports = model.rules.node_port_addresses
            # A refused frontend still has its last good rules, and so its flows.
            self._flows.check_all(self._node_ports, outcome.inherited - outcome.refused.keys())

        held = statuses.unsettled_services()
        health = {service: check for service, check in self._health.items() if service not in held}
        self._health = {service: check for service, check in self._health.items() if service in held}
        self.on_health(health)
        accepted = known.keys() - statuses.refused_services().keys()
        return Synced(len(taken), outcome.reloaded, health, newly_refused, accepted, before, taken)
