"""Writes changes into one generation, in transactions of bounded size and around any refused Service."""

import errno
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from kpx.dataplane import slots
from kpx.dataplane.interface import Changes, Outcome, Refusal
from kpx.dataplane.netlink import NetlinkError
from kpx.dataplane.nftables import maglev, messages
from kpx.dataplane.nftables.edit import Edit
from kpx.dataplane.nftables.entry import Entry, describe, intervals, node_elements
from kpx.dataplane.nftables.generation import Generation
from kpx.dataplane.nftables.grace import GracePeriods
from kpx.dataplane.nftables.kernel import Kernel
from kpx.dataplane.nftables.layout import TABLE, versioned
from kpx.dataplane.nftables.messages import Table
from kpx.frontend import Frontend, Key, NodeRules

# A transaction holds the namespace's nftables lock. Under a deadline it also delays the next update.
_TRANSACTION_BYTES, _ELEMENT_BYTES, _HURRIED_ELEMENTS = 1 << 20, 64, 4096
_NOT_ONE_SERVICE = (errno.EPERM, errno.ENOMEM)
_SWEEP_SECONDS = 0.02
_CHAINS_AT_ONCE = 1000


class _Change(NamedTuple):
    service: str
    key: Key
    frontend: Frontend | None


def _cost(frontend: Frontend | None) -> int:
    """Roughly the elements that it takes to write."""
    if frontend is None:
        return 1
    pools = filter(None, (frontend.pool, frontend.inside_pool))
    sizes = (
        len(pool.targets) + slots.HASH_SIZES[1] * slots.is_hashed(frontend.scheduler, pool) for pool in pools
    )
    return 3 + sum(sizes) + len(frontend.sources or ())


def commit_in_parts(kernel: Kernel, batch: Sequence[bytes]) -> None:
    """For messages that need to be in order, but not to take effect together."""
    start = size = 0
    for end, message in enumerate(batch):
        if size > min(_TRANSACTION_BYTES, kernel.capacity // 4):
            kernel.commit(batch[start:end])
            start, size = end, 0
        size += len(message)
    kernel.commit(batch[start:])


class Writer:
    """`is_damage` says whether an error means that someone changed the table. Such an error is raised."""

    def __init__(
        self, kernel: Kernel, generation: Generation, is_damage: Callable[[NetlinkError], bool]
    ) -> None:
        self.generation, self.is_damage = generation, is_damage
        self.rules = NodeRules()
        self._kernel, self._grace, self._maglev = kernel, GracePeriods(), maglev.Builder()
        self._limit = min(_TRANSACTION_BYTES, kernel.capacity // 4) // _ELEMENT_BYTES

    def close(self) -> None:
        self._grace.close()
        self._maglev.close()

    def set_rules(self, rules: NodeRules) -> None:
        """The part of the node-wide rules that is elements."""
        edit, more = Edit(self.generation, self._grace), []
        for family in rules.families:
            edit.set_elements(family, node_elements(self.rules, family), node_elements(rules, family))
            ranges = intervals(rules.service_cidrs, family)
            if ranges != intervals(self.rules.service_cidrs, family):
                table, name = Table(family, TABLE), versioned("service-cidrs", self.generation.number)
                more.append(table.flush_set(name))
                more += table.elements(messages.NEWSETELEM, name, messages.interval_elements(ranges))
        edit.commit(self._kernel, more)
        self.rules = rules

    def write(self, changes: Changes, deadline: float | None = None) -> Outcome:
        outcome, services = Outcome(), self._by_service(changes)
        if deadline is None:
            queue = deque(change for service in services for change in service)
            while queue:
                self._write_some(queue, self._limit, outcome)
            return outcome
        self._write_in_time(services, deadline, outcome)
        waiting = [f for key in outcome.deferred if (f := changes[key]) and f.scheduler == "maglev"]
        self._maglev.want(waiting)
        self._maglev.wait(deadline - time.monotonic())  # or the caller would spin
        return outcome

    def _by_service(self, changes: Changes) -> list[list[_Change]]:
        services: dict[str, list[_Change]] = {}
        for key, frontend in changes.items():
            old = self.generation.placed.get(key)
            if frontend and not (old and old.frontend == frontend):
                services.setdefault(frontend.service, []).append(_Change(frontend.service, key, frontend))
            elif old and not frontend:
                services.setdefault(old.entry.service, []).append(_Change(old.entry.service, key, None))
        return list(services.values())

    def _write_in_time(self, services: list[list[_Change]], deadline: float, outcome: Outcome) -> None:
        """Small Services go first, and in transactions of their own."""
        small: deque[_Change] = deque()
        large: list[tuple[int, list[_Change]]] = []
        for service in services:
            ready = [change for change in service if not maglev.unbuilt(change.frontend)]
            if len(ready) < len(service):
                outcome.deferred |= {change.key for change in service} - {change.key for change in ready}
            cost = sum(_cost(change.frontend) for change in islice(ready, _HURRIED_ELEMENTS))
            if cost < _HURRIED_ELEMENTS:
                small += ready
            else:
                large.append((cost, ready))
        first = True
        for queue in (small, *(deque(changes) for _, changes in sorted(large, key=lambda pair: pair[0]))):
            while queue and (first or time.monotonic() < deadline):
                self._write_some(queue, min(self._limit, _HURRIED_ELEMENTS), outcome)
                first = False
            outcome.deferred.update(change.key for change in queue)

    def _write_some(self, queue: deque[_Change], limit: int, outcome: Outcome) -> None:
        """One transaction from the front of the queue. It ends with a Service, unless that is too large."""
        edit, taken = Edit(self.generation, self._grace), [queue[0]]
        self._add(edit, queue.popleft())
        while queue and edit.size < limit * (1 + (queue[0].service == taken[-1].service)):
            taken.append(queue.popleft())
            self._add(edit, taken[-1])
        self._commit(edit, taken, outcome)
        if refusal := outcome.refused.get(taken[-1].key):
            while queue and queue[0].service == refusal.service:
                outcome.refused[queue.popleft().key] = refusal

    def _add(self, edit: Edit, change: _Change) -> None:
        edit.set_entry(change.key, describe(change.frontend) if change.frontend else None, change.frontend)

    def _commit(self, edit: Edit, changes: list[_Change], outcome: Outcome) -> None:
        try:
            return edit.commit(self._kernel)
        except NetlinkError as error:
            if error.errno in _NOT_ONE_SERVICE or self.is_damage(error):
                raise
            refusal = Refusal(changes[0].service, str(error))
        services = list(dict.fromkeys(change.service for change in changes))
        if len(services) == 1:
            return outcome.refused.update((change.key, refusal) for change in changes)
        # Halve until the culprit stands alone.
        middle = next(n for n, change in enumerate(changes) if change.service == services[len(services) // 2])
        for half in (changes[:middle], changes[middle:]):
            edit = Edit(self.generation, self._grace)
            for change in half:
                self._add(edit, change)
            self._commit(edit, half, outcome)

    def restore(self, entries: Mapping[Key, tuple[Entry, Frontend | None]]) -> None:
        """Write entries that an earlier generation held."""
        for key, (entry, frontend) in entries.items():
            edit = Edit(self.generation, self._grace)
            edit.set_entry(key, entry, frontend)
            edit.commit(self._kernel)

    def sweep(self, *, everything: bool = False) -> None:
        """Delete what no packet can reach any more: some of it, or after waiting all of it."""
        generation, until = self.generation, time.monotonic() + _SWEEP_SECONDS
        if everything and generation.replaced:
            self._grace.wait(self._grace.next)
        self.delete_chains()
        while generation.replaced and (everything or time.monotonic() < until):
            edit = Edit(generation, self._grace)
            for (key, bank), (_, period) in generation.replaced.items():
                if edit.size >= min(self._limit, _HURRIED_ELEMENTS) or not self._grace.has_ended(period):
                    break
                edit.clear_bank(key, bank)
                edit.size += 1  # a frontend that only refuses has nothing in its bank
            if not edit.size:
                break
            edit.commit(self._kernel)
        for family, chains in generation.chains.items():
            while surplus := chains.surplus()[:_CHAINS_AT_ONCE]:
                self._kernel.commit(list(chains.removal(surplus)))
                chains.forget(surplus)
                generation.emptied.update((family, chain.name(generation.number)) for chain in surplus)
                if not everything:
                    break

    def delete_chains(self, patience: Iterable[float] = ()) -> None:
        """Those that the kernel still counts as in use stay for the next call."""
        emptied = self.generation.emptied
        for pause in (0, *patience):
            if pause:
                time.sleep(pause)
            try:
                while part := list(islice(emptied, _CHAINS_AT_ONCE)):
                    self._kernel.commit([Table(family, TABLE).delete_chain(name) for family, name in part])
                    emptied.difference_update(part)
                return
            except NetlinkError as error:
                if error.errno != errno.EBUSY:
                    raise
