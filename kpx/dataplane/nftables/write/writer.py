"""Writes changes into one generation, in transactions of bounded size and around any refused Service."""

import errno
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import inf
from typing import NamedTuple

from msgspec import Struct

from kpx.dataplane import slots
from kpx.dataplane.interface import PART, Changes, Outcome, Refusal, size_of
from kpx.dataplane.nftables.rules.entry import Entry, describe, intervals, node_elements
from kpx.dataplane.nftables.rules.generation import Generation
from kpx.dataplane.nftables.rules.layout import TABLE, versioned
from kpx.dataplane.nftables.write.edit import Edit
from kpx.frontend import Frontend, NodeRules
from kpx.kernel.netlink import NetlinkError
from kpx.kernel.nftables import messages
from kpx.kernel.nftables.grace import GracePeriods
from kpx.kernel.nftables.messages import Table
from kpx.kernel.nftables.ruleset import Kernel
from kpx.net import Family, Key

# A transaction holds the namespace's nftables lock. Under a deadline it also delays the next update.
_TRANSACTION_BYTES, _ELEMENT_BYTES = 1 << 20, 64
_SWEEP_SECONDS = 0.02
_CHAINS_AT_ONCE = 1000


class _Change(Struct, gc=False):
    service: str
    key: Key
    frontend: Frontend | None


def commit_in_parts(kernel: Kernel, batch: Sequence[bytes]) -> None:
    """For messages that need to be in order, but not to take effect together."""
    start = size = 0
    for end, message in enumerate(batch):
        if size > min(_TRANSACTION_BYTES, kernel.capacity // 4):
            kernel.commit(batch[start:end])
            start, size = end, 0
        size += len(message)
    kernel.commit(batch[start:])


def delete_chains(kernel: Kernel, emptied: set[tuple[Family, str]], *, wait: bool = False) -> None:
    """Those that the kernel still counts as in use stay in the set."""
    for pause in (0, 0.05, 0.2, 1) if wait else (0,):
        if pause:
            time.sleep(pause)
        try:
            while part := list(islice(emptied, _CHAINS_AT_ONCE)):
                kernel.commit([Table(family, TABLE).delete_chain(name) for family, name in part])
                emptied.difference_update(part)
            return
        except NetlinkError as error:
            if error.errno != errno.EBUSY:
                raise


class _Steps(NamedTuple):
    """Long work that is done a step at a time. It always runs to its end."""

    rest: Iterator[None]
    keys: set[Key]  # nothing else may change these meanwhile


class TableDamaged(NetlinkError):
    """The kernel does not hold what the generation says, so only a full load can go on."""


class Writer:
    """`is_damage` says whether an error means that someone changed the table. Such an error is raised."""

    def __init__(
        self, kernel: Kernel, generation: Generation, is_damage: Callable[[NetlinkError], bool]
    ) -> None:
        self.generation, self.is_damage = generation, is_damage
        self.rules = NodeRules()
        self._kernel, self._grace = kernel, GracePeriods()
        self._steps: _Steps | None = None
        self._tables: list[Sequence[bytes]] = []  # this keeps them in the cache until they are written
        self._refused: set[Key] = set()  # never divided, because an error halfway takes a full load to undo
        self._limit = min(_TRANSACTION_BYTES, kernel.capacity // 4) // _ELEMENT_BYTES
        self._part = min(self._limit, PART)

    def close(self) -> None:
        self._grace.close()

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
        """With a deadline, a large frontend takes several calls. Small ones can be written between them."""
        outcome, until = Outcome(), inf if deadline is None else deadline
        large = deadline is not None and sum(map(size_of, changes.values())) > 2 * self._part
        if self._steps and (large or not self._steps.keys.isdisjoint(changes)) and not self._resume(until):
            return Outcome(deferred=set(changes))
        if large and (pools := {pool for f in changes.values() if f for pool in slots.unbuilt(f)}):
            self._steps = _Steps(slots.build(pools, self._tables), set())
            if not self._resume(until):
                return Outcome(deferred=set(changes))
        queue = deque(change for service in self._by_service(changes) for change in service)
        while queue:
            self._write_some(queue, outcome, divide=large)
        if large:
            self._tables.clear()
            if (steps := self._steps) and not self._resume(until):
                outcome.deferred |= steps.keys
        return outcome

    def _by_service(self, changes: Changes) -> list[list[_Change]]:
        services: dict[str, list[_Change]] = {}
        for key, frontend in changes.items():
            old = self.generation.placed.get(key)
            if frontend and not (old and old.frontend == frontend):
                services.setdefault(frontend.service, []).append(_Change(frontend.service, key, frontend))
            elif old and not frontend:
                services.setdefault(old.entry.service, []).append(_Change(old.entry.service, key, None))
            else:
                self._refused.discard(key)
        return list(services.values())

    def _write_some(self, queue: deque[_Change], outcome: Outcome, divide: bool) -> None:
        """One edit from the front of the queue. It ends with a Service, unless that is too large."""
        edit, taken = Edit(self.generation, self._grace), [queue.popleft()]
        self._add(edit, taken[0])
        while queue and edit.size < self._limit * (1 + (queue[0].service == taken[-1].service)):
            taken.append(queue.popleft())
            self._add(edit, taken[-1])
        keys = [change.key for change in taken]
        if divide and self._refused.isdisjoint(keys) and self._divide(edit, keys):
            return
        self._commit(edit, taken, outcome)
        if refusal := outcome.refused.get(taken[-1].key):
            while queue and queue[0].service == refusal.service:
                outcome.refused[queue.popleft().key] = refusal

    def _divide(self, edit: Edit, keys: Iterable[Key]) -> bool:
        """Begin to commit the edit in steps, if it is too large for one transaction."""
        if edit.size <= 3 * self._part or not edit.is_divisible or self._steps:
            return False
        self._steps = _Steps(edit.commit_in_steps(self._kernel, self._part), set(keys))
        self._resume(0)
        return True

    def _resume(self, deadline: float) -> bool:
        """Take at least one more step. Says whether none is left."""
        try:
            for _ in self._steps.rest if self._steps else ():
                if time.monotonic() >= deadline:
                    return False
        except NetlinkError as error:
            raise TableDamaged(error.errno, error.doing) from None
        self._steps = None
        return True

    def _add(self, edit: Edit, change: _Change) -> None:
        edit.set_entry(change.key, describe(change.frontend) if change.frontend else None, change.frontend)

    def _commit(self, edit: Edit, changes: list[_Change], outcome: Outcome) -> None:
        try:
            edit.commit(self._kernel)
            return self._refused.difference_update(change.key for change in changes)
        except NetlinkError as error:
            # A lack of memory is a Service's fault only if the Service is large.
            if (error.errno == errno.ENOMEM and edit.size < self._part) or self.is_damage(error):
                raise
            refusal = Refusal(changes[0].service, str(error))
        services = list(dict.fromkeys(change.service for change in changes))
        if len(services) == 1:
            # A kernel that refuses this too refuses everything, which is the node's fault.
            table = Table(changes[0].key.family, TABLE)
            self._kernel.commit([table.add_chain("trial"), table.delete_chain("trial")])
            self._refused.update(change.key for change in changes)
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
        generation, until = self.generation, inf if everything else time.monotonic() + _SWEEP_SECONDS
        delete_chains(self._kernel, generation.emptied)
        self._resume(until)
        if everything and generation.replaced:
            self._grace.wait(self._grace.next)
        while generation.replaced and not self._steps and time.monotonic() < until:
            edit, keys = Edit(generation, self._grace), list[Key]()
            for (key, bank), (_, period) in generation.replaced.items():
                if edit.size + len(keys) >= self._part or not self._grace.has_ended(period):
                    break
                edit.clear_bank(key, bank)
                keys.append(key)
            if not keys:
                break
            if self._divide(edit, keys):
                self._resume(until)
            else:
                edit.commit(self._kernel)
        for family, chains in generation.chains.items():
            while surplus := chains.surplus()[:_CHAINS_AT_ONCE]:
                self._kernel.commit(list(chains.removal(surplus)))
                chains.forget(surplus)
                generation.emptied.update((family, chain.name(generation.number)) for chain in surplus)
                if not everything:
                    break
