"""Carries the model's changes into the kernel, and keeps those that did not get there."""

from msgspec import Struct

from kpx.dataplane.interface import Dataplane
from kpx.frontend import Frontend, HealthCheck, Key
from kpx.sync.flows import FlowCleaner
from kpx.sync.model import Delta, Model


class Synced(Struct):
    changed: int
    reloaded: bool
    health: dict[str, HealthCheck | None]  # the answers that are now true of the rules
    newly_refused: dict[str, str]  # by Service, with the kernel's reason


class Reconciler:
    def __init__(self, model: Model, dataplane: Dataplane, flows: FlowCleaner) -> None:
        self.refused: dict[Key, str] = {}  # the Service of each frontend that the kernel would not take
        self._model, self._dataplane, self._flows = model, dataplane, flows
        self._pending: dict[Key, Frontend | None] = {}
        self._health: dict[str, HealthCheck | None] = {}
        self._node_ports: tuple[bytes, ...] = ()

    def plan(self) -> Delta:
        delta = self._model.plan()
        self._pending.update(delta.frontends)
        self._health.update(delta.health)
        self._flows.hand_over(delta.handed_over)
        return delta

    def commit(self, *, retry_refused: bool = False) -> Synced:
        """If this raises, everything stays pending. Refused frontends wait, so that they slow no others."""
        model, changes = self._model, self._pending
        if retry_refused:
            changes.update({key: model.frontends.get(key) for key in self.refused})
        outcome = self._dataplane.apply(model.rules, changes)
        self._pending = {}

        known = set(self.refused.values())
        self.refused = {key: service for key, service in self.refused.items() if key not in changes}
        newly_refused = {}
        for key, refusal in outcome.refused.items():
            self.refused[key] = refusal.service
            if refusal.service not in known:
                newly_refused[refusal.service] = f"{key}: {refusal.reason}"

        self._flows.committed(item for item in changes.items() if item[0] not in outcome.refused)
        if outcome.reloaded or model.rules.node_port_addresses != self._node_ports:
            self._node_ports = model.rules.node_port_addresses
            self._flows.check_all(self._node_ports, outcome.inherited)

        held = set(self.refused.values())
        health = {service: check for service, check in self._health.items() if service not in held}
        self._health = {service: check for service, check in self._health.items() if service in held}
        return Synced(len(changes) - len(outcome.refused), outcome.reloaded, health, newly_refused)
