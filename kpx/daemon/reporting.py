"""Tells operators what the daemon sees: logs, Events and metrics."""

import logging
import time
from collections import Counter
from collections.abc import Container
from datetime import datetime

from kpx.frontend import Kind
from kpx.kube.events import EventWriter
from kpx.kube.objects import Changed, Listed, Slice
from kpx.net import Family
from kpx.plan.findings import Finding
from kpx.serve import Metrics
from kpx.sync.model import Delta, Model

log = logging.getLogger(__name__)

_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "info": logging.INFO}


class Reporter:
    def __init__(self, model: Model, metrics: Metrics, events: EventWriter) -> None:
        self._model, self._metrics, self._events = model, metrics, events
        self._started = time.time()
        self._triggers: dict[str, tuple[float, Family]] = {}  # by slice: the oldest change not yet committed
        metrics.findings = lambda: Counter((f.code, f.severity) for f in model.findings())
        metrics.no_local_endpoints = self._no_local_endpoints

    def arriving(self, event: Listed | Changed) -> None:
        """Call before the store takes the event."""
        count = len(event.objects) if isinstance(event, Listed) else 1
        self._metrics.changes(count * (event.kind == "Service"), count * (event.kind == "EndpointSlice"))
        if isinstance(event, Changed) and isinstance(event.new, Slice) and event.new.changed_at:
            old = self._model.store.slices.get(event.id)
            if old and old.changed_at == event.new.changed_at:
                return
            try:
                moment = datetime.fromisoformat(event.new.changed_at).timestamp()
            except (ValueError, OverflowError):
                return
            if moment >= int(self._started):  # the annotation may have whole seconds only
                self._triggers.setdefault(event.id, (moment, 6 if event.new.address_type == "IPv6" else 4))

    def programmed(self, waiting: Container[str | None]) -> None:
        """Every change is in the kernel, except those to the `waiting` Services."""
        now, slices, triggers = time.time(), self._model.store.slices, self._triggers
        self._triggers = {}
        for name, (moment, family) in triggers.items():
            if name in slices and slices[name].service in waiting:
                self._triggers[name] = moment, family
            else:
                self._metrics.programmed(now - moment, family)

    def findings(self, delta: Delta) -> None:
        for finding in delta.cleared:
            log.info("%s %s no longer has the finding %s", finding.kind, finding.id, finding.code)
            if finding.service:
                self._events.resolve(finding.service, *_event(finding))
        for finding in delta.raised:
            log.log(_LEVELS[finding.severity], "%s", finding)
            service = self._model.store.services.get(finding.service or "")
            if service and finding.severity != "info":
                self._events.report(service.id, service.uid, *_event(finding))

    def _no_local_endpoints(self) -> dict[tuple[Family, str], int]:
        ports = {
            (f.key.family, "internal" if f.kind == Kind.ClusterIP else "external", f.service, f.port_name)
            for f in list(self._model.frontends.values())
            if f.pool.scope == "local" and not f.pool.targets and not f.reject
        }
        return Counter(port[:2] for port in ports)


def _event(finding: Finding) -> tuple[str, str]:
    subject = "" if finding.kind == "Service" else f"{finding.kind} {finding.id}: "
    return finding.code.title().replace("-", ""), f"{subject}{finding.cause} {finding.fix}"
