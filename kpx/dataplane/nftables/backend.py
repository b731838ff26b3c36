"""The nftables back end: decides between an update and a full load, and watches for drift."""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from kpx.dataplane import slots
from kpx.dataplane.interface import Changes, Difference, Outcome, Source, TargetTraffic
from kpx.dataplane.netlink import NetlinkError
from kpx.dataplane.nftables import writer
from kpx.dataplane.nftables.compare import compare_table, rules_digest
from kpx.dataplane.nftables.counters import frontend_counts, target_counts
from kpx.dataplane.nftables.edit import Applied, Edit
from kpx.dataplane.nftables.entry import Describer, node_elements
from kpx.dataplane.nftables.kernel import Kernel
from kpx.dataplane.nftables.layout import LAYOUT_VERSION, TABLE, versioned
from kpx.dataplane.nftables.library import find_binding
from kpx.dataplane.nftables.marker import Marker, seal
from kpx.dataplane.nftables.messages import Table
from kpx.dataplane.nftables.monitor import Monitor
from kpx.dataplane.nftables.render import render
from kpx.dataplane.nftables.skeleton import Skeleton
from kpx.dataplane.totals import Totals, service_port
from kpx.errors import KpxError
from kpx.frontend import Frontend, Key, NodeRules, Pool, Traffic
from kpx.net import Family

log = logging.getLogger(__name__)


class Nftables:
    def __init__(self, source: Source, audit_period: float, *, under_ipvs: bool = False) -> None:
        self._source, self._audit_period, self._under_ipvs = source, audit_period, under_ipvs
        self._applied = Applied(Describer(0, counting=False))
        self._rules = NodeRules()
        self._digests: dict[Family, str] = {}
        self._loads = 0
        self._stale = True
        self._audit: threading.Thread | None = None
        self._audit_due = 0.0
        self._audit_failed = False  # since the last load
        self._audit_result: tuple[int, str] | None = None
        self._written: set[Key] = set()  # since the running audit began
        self._totals: Totals[tuple[int, Key]] = Totals()

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel()

    @cached_property
    def _monitor(self) -> Monitor:
        return Monitor(self.kernel, TABLE)

    def _skeletons(self, rules: NodeRules) -> dict[Family, Skeleton]:
        return {family: Skeleton(family, rules, self._under_ipvs) for family in rules.families}

    def check(self) -> None:
        self.kernel.has_table(Table(4, TABLE))
        find_binding()

    def apply(self, rules: NodeRules, changes: Changes, deadline: float | None = None) -> Outcome:
        if not self._stale and rules != self._rules:
            self._stale = self._digests != {f: rules_digest(s) for f, s in self._skeletons(rules).items()}
        if not self._stale:
            try:
                return self._update(rules, changes)
            except NetlinkError:
                if not self._stale:
                    raise
        wanted = {**self._applied.frontends, **changes}
        return self._load(rules, {key: frontend for key, frontend in wanted.items() if frontend})

    def _update(self, rules: NodeRules, changes: Changes) -> Outcome:
        if self._audit:
            self._written.update(changes)
        if rules != self._rules:
            self._set_node_elements(self._applied, self._rules, rules)
            self._rules = rules
        return Outcome(writer.write(self.kernel, self._applied, changes, lambda: not self._drift()))

    def _set_node_elements(self, applied: Applied, old: NodeRules, new: NodeRules) -> None:
        edit = Edit(applied)
        for family in new.families:
            edit.set_elements(family, node_elements(old, family), node_elements(new, family))
        self.kernel.commit(edit.messages())

    def _load(self, rules: NodeRules, frontends: Mapping[Key, Frontend]) -> Outcome:
        kernel, skeletons = self.kernel, self._skeletons(rules)
        self._stale = True
        self._monitor.pause()
        inherited = writer.live_keys(kernel)
        staging = writer.Staging(kernel, skeletons)
        generation = staging.generation
        applied = Applied(Describer(generation, rules.count_traffic))
        self._set_node_elements(applied, NodeRules(), rules)
        refused = writer.write(kernel, applied, frontends, staging.is_intact)

        self._monitor.listen()
        if staging.others_committed():  # unheard, and perhaps to our tables
            staging.check_rules()
            # A dump can skip elements while updates go on, so audits must not be able to chain reloads.
            self._monitor.overflowed, self._audit_due = not self._audit_failed, 0
        self._audit_failed = False
        digests = {family: rules_digest(skeleton) for family, skeleton in skeletons.items()}
        mode = "ipvs" if self._under_ipvs else "nftables"
        markers = {
            f: Marker(str(LAYOUT_VERSION), self._source, mode, str(generation), digests[f]) for f in digests
        }
        staging.go_live(markers, applied)
        self._applied, self._rules, self._digests = applied, rules, digests
        self._loads += 1

        staging.discard_old(applied)
        sealed = []
        for family, skeleton in skeletons.items():
            table = Table(family, TABLE)
            stamp = seal(kernel.rules(table), skeleton.chains, generation)
            sealed += markers[family]._replace(seal=stamp).messages(table)
        kernel.commit(sealed)
        self._stale = False
        return Outcome(refused, reloaded=True, inherited=inherited)

    def _drift(self) -> str | None:
        drift = None
        if culprit := self._monitor.poll():
            drift = f"{culprit} changed table {TABLE}"
        elif self._monitor.overflowed:
            probe = versioned("addr-frontends", self._applied.describer.generation)
            if not all(self.kernel.has_set(Table(family, TABLE), probe) for family in self._rules.families):
                drift = f"table {TABLE} is gone"
        self._stale = self._stale or drift is not None
        return drift

    def tend(self) -> str | None:
        if self._stale:
            return None
        if drift := self._drift() or self._run_audit():
            self._stale = True
            return drift
        if self._applied.retired:
            try:
                writer.delete_chains(self.kernel, self._applied.retired)
            except NetlinkError as error:
                self._stale = True
                return f"an unused chain could not be deleted ({error.reason})"
        return None

    def _run_audit(self) -> str | None:
        """Notifications prove the tables untouched. Only when some were lost are the tables read."""
        if self._audit and not self._audit.is_alive():
            result, self._audit, self._audit_result = self._audit_result, None, None
            self._written = set()
            if result and result[0] == self._loads:
                self._audit_failed = True
                return result[1]
        if self._monitor.overflowed and not self._audit and time.monotonic() >= self._audit_due:
            self._monitor.overflowed = False
            self._audit_due = time.monotonic() + self._audit_period
            snapshot = (self._loads, self._rules, dict(self._applied.frontends))
            self._audit = threading.Thread(target=self._read_back, args=snapshot, name="audit", daemon=True)
            self._audit.start()
        return None

    def _read_back(self, load: int, rules: NodeRules, frontends: Mapping[Key, Frontend]) -> None:
        try:
            found = [d for d in self.compare(rules, frontends) if d.key not in self._written]
        except KpxError as error:
            self._audit_result = (load, f"the audit failed ({error})")
        else:
            if found:
                self._audit_result = (load, f"the audit found {found[0].key or 'the fixed rules'} changed")

    def finish(self) -> None:
        with suppress(NetlinkError):  # empty chains do no harm, and the next load deletes them
            writer.delete_chains(self.kernel, self._applied.retired, patience=(0.05, 0.2, 1))

    def close(self) -> None:
        for name in ("_monitor", "kernel"):
            if name in self.__dict__:
                self.__dict__.pop(name).close()

    def render(self, rules: NodeRules, frontends: Mapping[Key, Frontend]) -> Iterator[str]:
        return render(self._skeletons(rules), rules, frontends)

    def compare(
        self, rules: NodeRules, frontends: Mapping[Key, Frontend], only: Collection[Key] | None = None
    ) -> list[Difference]:
        with Kernel() as kernel:
            return [
                difference
                for family, skeleton in self._skeletons(rules).items()
                for difference in compare_table(kernel, family, skeleton, rules, frontends)
                if only is None or difference.key is None or difference.key in only
            ]

    def shares(self, rules: NodeRules, frontend: Frontend, pool: Pool) -> dict[bytes, float]:
        return slots.shares(frontend.scheduler, pool)

    def traffic(self) -> Iterable[Traffic]:
        load, applied = self._loads, self._applied
        with Kernel() as kernel:
            counts = frontend_counts(kernel, applied.describer.generation)
        frontends = applied.frontends.copy()
        readings = {(load, key): (service_port(f), counts.get(key)) for key, f in frontends.items()}
        return [Traffic(*port, total) for port, total in self._totals.advance(readings).items()]

    def target_traffic(self, rules: NodeRules, frontend: Frontend) -> dict[bytes, TargetTraffic]:
        with Kernel() as kernel:
            return target_counts(kernel, frontend)
