"""Writes frontends into the kernel: as changes to the live generation, or as a whole new one."""

import errno
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count

from kpx.dataplane.interface import Changes, Refusal
from kpx.dataplane.netlink import NetlinkError
from kpx.dataplane.nftables import library, statements
from kpx.dataplane.nftables.edit import Applied, Edit
from kpx.dataplane.nftables.kernel import Kernel
from kpx.dataplane.nftables.layout import (
    BASE_CHAINS,
    DOORS,
    IP,
    MARKER_CHAIN,
    TABLE,
    generation_of,
    unpack_key,
    versioned,
)
from kpx.dataplane.nftables.marker import Marker, read_marker
from kpx.dataplane.nftables.messages import Table
from kpx.dataplane.nftables.skeleton import Skeleton
from kpx.errors import KpxError
from kpx.frontend import Frontend, Key
from kpx.net import FAMILIES, Family

Group = list[tuple[Key, Frontend | None]]

# A transaction holds the namespace's nftables lock, and a page for each notification.
_TRANSACTION_BYTES = 1 << 20
_NOT_ONE_SERVICE = (errno.EPERM, errno.ENOMEM)
_PACKET_SECONDS = 0.1  # ample for a packet to leave the rules, even if its sender is preempted


def _limit(kernel: Kernel) -> int:
    return min(_TRANSACTION_BYTES, kernel.capacity // 4)


def write(
    kernel: Kernel, applied: Applied, changes: Changes, is_intact: Callable[[], bool]
) -> dict[Key, Refusal]:
    """Commit the changes, each Service's all together. Returns those that the kernel refused."""
    groups: dict[str, Group] = {}
    for key, frontend in changes.items():
        if owner := frontend or applied.frontends.get(key):
            groups.setdefault(owner.service, []).append((key, frontend))
    refused: dict[Key, Refusal] = {}
    limit = _limit(kernel)
    queues = [deque(groups)]
    while queues:
        edit, taken = Edit(applied), []
        while queues[-1] and edit.size < limit:
            taken.append(queues[-1].popleft())
            for key, frontend in groups[taken[-1]]:
                edit.set_frontend(key, frontend)
        if not queues[-1]:
            queues.pop()
        try:
            kernel.commit(edit.messages())
        except NetlinkError as error:
            if error.errno in _NOT_ONE_SERVICE or not is_intact():
                raise
            if half := len(taken) // 2:  # halve until the culprit stands alone
                queues += [deque(taken[half:]), deque(taken[:half])]
            else:
                refused.update((key, Refusal(taken[0], str(error))) for key, _ in groups[taken[0]])
        else:
            edit.committed()
    return refused


def live_keys(kernel: Kernel) -> set[Key]:
    keys = set()
    for family in FAMILIES:
        table = Table(family, TABLE)
        if marker := read_marker(kernel, table):
            for name in (f"{door}-frontends" for door in DOORS):
                stored = kernel.elements(table, versioned(name, marker.number))
                keys |= {unpack_key(family, name, element.key) for element in stored}
    return keys


class Staging:
    """A generation built beside the live one. Packets see none of it until `go_live`, then all of it."""

    def __init__(self, kernel: Kernel, skeletons: Mapping[Family, Skeleton]) -> None:
        self._kernel, self._skeletons = kernel, skeletons
        self._tables = [Table(family, TABLE) for family in skeletons]
        present = [table for table in (Table(f, TABLE) for f in FAMILIES) if kernel.has_table(table)]
        dormant = [table for table in present if kernel.is_dormant(table)]
        kernel.commit([table.delete() for table in dormant])
        self._old = {t: (list(kernel.chains(t)), kernel.sets(t)) for t in present if t not in dormant}
        live = {number for table in self._old for number in self._live_generations(table)}
        self.generation = next(number for number in count(1) if number not in live)
        try:
            self._discard_unfinished()
            before = kernel.foreign_commits()
            library.run(self._commands())
        except (library.RulesRefused, NetlinkError):
            if not self._old:
                raise
            # Something in the old tables may be in the way. Replacing them in the same
            # transaction keeps them, should the cause lie elsewhere.
            before = kernel.foreign_commits()
            library.run(
                "".join(f"delete table {IP[t.family]} {TABLE}\n" for t in self._old) + self._commands()
            )
            self._old = {}
        self._foreign_commits = before + 1  # libnftables' own

    def _live_generations(self, table: Table) -> Iterator[int]:
        """The marker may have been edited away, so the base chains are asked too."""
        if marker := read_marker(self._kernel, table):
            yield marker.number
        for name in BASE_CHAINS:
            for rule in self._kernel.rules(table, name):
                yield from map(int, re.findall(re.escape(name).encode() + rb"\.(\d+)\0", rule.code))

    def _commands(self) -> str:
        return "".join(skeleton.text(self.generation) for skeleton in self._skeletons.values())

    def _discard_unfinished(self) -> None:
        """A load that was cut short may have left some of this generation."""
        batch = []
        for table, (chains, sets) in self._old.items():
            batch += [table.flush_chain(name) for name in chains if generation_of(name) == self.generation]
            batch += [table.delete_set(name) for name in sets if generation_of(name) == self.generation]
            sets[:] = [name for name in sets if generation_of(name) != self.generation]
        commit_in_parts(self._kernel, batch)

    def is_intact(self) -> bool:
        probe = versioned("addr-frontends", self.generation)
        return all(self._kernel.has_set(table, probe) for table in self._tables)

    def others_committed(self) -> bool:
        return self._kernel.foreign_commits() != self._foreign_commits

    def check_rules(self) -> None:
        """The seal takes whatever rules it finds as right, so damage to them has to be caught before."""
        for table in self._tables:
            found = Counter(rule.chain for rule in self._kernel.rules(table))
            for name, rules in self._skeletons[table.family].chains.items():
                if found[versioned(name, self.generation)] != len(rules):
                    raise KpxError(f"another program changed table {TABLE} while it was being loaded")

    def go_live(self, markers: Mapping[Family, Marker], applied: Applied) -> None:
        """The base chains stay registered throughout, so established connections never stall."""
        batch = [table.delete() for table in self._old if table not in self._tables]
        for table in self._tables:
            for name in BASE_CHAINS:
                entry = statements.goto(versioned(name, self.generation))
                batch += [table.flush_chain(name), table.add_rule(name, entry.code)]
            batch += markers[table.family].messages(table)
            # Another layout's base chains must stop acting at this same moment.
            strays = self._strays(table, applied)
            batch += [table.flush_chain(name) for name in strays if generation_of(name) is None]
            applied.retired.update((table.family, name) for name in strays)
        self._kernel.commit(batch)

    def _strays(self, table: Table, applied: Applied) -> list[str]:
        fixed = (versioned(name, self.generation) for name in self._skeletons[table.family].chains)
        kept = {MARKER_CHAIN, *BASE_CHAINS, *fixed}
        chains = self._old[table][0] if table in self._old else ()
        return [name for name in chains if name not in kept and (table.family, name) not in applied.chains]

    def discard_old(self, applied: Applied) -> None:
        pins = {(family, chain.pins) for (family, _), chain in applied.chains.items()}
        batch = [Table(family, TABLE).flush_chain(name) for family, name in applied.retired]
        for table in self._tables:
            sets = self._old[table][1] if table in self._old else ()
            batch += [table.delete_set(name) for name in sets if (table.family, name) not in pins]
        commit_in_parts(self._kernel, batch)


def delete_tables(kernel: Kernel, tables: Sequence[Table]) -> None:
    """While its table is being deleted, a chain goes on running with empty maps, and so drops packets.

    The ways in are therefore closed first. Masquerading stays for the packets that are already past them.
    """
    entrances = [
        table.flush_chain(name)
        for table in tables
        for name, policy in kernel.chains(table).items()
        if policy is not None and name != "nat-postrouting"
    ]
    if entrances:
        kernel.commit(entrances)
        time.sleep(_PACKET_SECONDS)
    kernel.commit([table.delete() for table in tables])


def commit_in_parts(kernel: Kernel, batch: Sequence[bytes]) -> None:
    """For messages that need to be in order, but not to take effect together."""
    start = size = 0
    for end, message in enumerate(batch):
        if size > _limit(kernel):
            kernel.commit(batch[start:end])
            start, size = end, 0
        size += len(message)
    kernel.commit(batch[start:])


def delete_chains(kernel: Kernel, retired: set[tuple[Family, str]], patience: Iterable[float] = ()) -> None:
    """Those that are still busy stay in `retired` for the next call."""
    for pause in (0, *patience):
        time.sleep(pause)
        try:
            while part := list(retired)[:1000]:
                kernel.commit([Table(family, TABLE).delete_chain(name) for family, name in part])
                retired.difference_update(part)
            return
        except NetlinkError as error:
            if error.errno != errno.EBUSY:
                raise
