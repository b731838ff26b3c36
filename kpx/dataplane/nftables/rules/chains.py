"""Chains that frontends share, and name by a number in a map of data.

A new chain makes the kernel validate the whole table, and a new element of data does not. So a chain is made
only for a pool size, a list of source ranges or an affinity timeout that no other frontend has, and an unused
one is kept for the next. Round-robin needs a counter for each pool, and takes a spare one where it can.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import count, islice

from msgspec import Struct

from kpx.dataplane.nftables.rules import statements
from kpx.dataplane.nftables.rules.entry import Method
from kpx.dataplane.nftables.rules.layout import (
    AFFINITY_SHIFT,
    FILTERS,
    GROUP_PINS,
    PINS,
    PORT_ID_CHAIN,
    SELECTORS,
    TIMEOUTS,
    pack_number,
    versioned,
)
from kpx.dataplane.nftables.rules.statements import Statement
from kpx.kernel.nftables import messages
from kpx.kernel.nftables.messages import Interval, Table
from kpx.net import Family

_RANDOM, _HASH, _FIRST_COUNTER, _COUNTERS = 0, 1, 2, 65000  # a selector's upper half; its size is the lower
_SPARES = 1024


class Chain(Struct, frozen=True, gc=False):
    map: str
    number: int

    @property
    def method(self) -> Method:
        kind = self.number >> 16
        return "random" if kind == _RANDOM else "hash" if kind == _HASH else "round-robin"

    @property
    def size(self) -> int:
        return self.number & 0xFFFF

    def name(self, generation: int) -> str:
        if self.map == FILTERS:
            return versioned(f"sources-{self.number}", generation)  # its set has the same name
        if self.map == TIMEOUTS:
            return versioned(f"pin-for-{self.number >> AFFINITY_SHIFT}s", generation)
        counter = f"-{self.number >> 16}" if self.method == "round-robin" else ""
        return versioned(f"{self.method}-{self.size}{counter}", generation)

    def rules(self, family: Family, generation: int) -> list[Statement]:
        if self.map == FILTERS:
            return [statements.drop_unless_from(family, self.name(generation))]
        if self.map == TIMEOUTS:
            look_up = statements.jump(versioned(PORT_ID_CHAIN, generation))
            seconds = self.number >> AFFINITY_SHIFT
            return [look_up, *(statements.pin(family, pins, seconds) for pins in (PINS, GROUP_PINS))]
        if self.method == "hash":
            return [statements.hashed_slot(family, self.size)]
        return [statements.numbered_slot(self.size, self.method == "round-robin")]


def fingerprint(rule: Statement) -> str:
    """A rule's comment, by which it can be checked without decoding it."""
    return blake2b(rule.text.encode(), digest_size=4).hexdigest()


class SharedChains:
    """Those of one table. Each method that hands one out counts a user, which `release` takes back."""

    def __init__(self, table: Table, generation: int) -> None:
        self.new: list[Chain] = []  # handed out, and not yet in the kernel
        self.sources: dict[Chain, tuple[Interval, ...]] = {}
        self._table, self._generation = table, generation
        self._users: dict[Chain, int] = {}
        self._filters: dict[tuple[Interval, ...], Chain] = {}
        self._filter_numbers = count(1)
        self._counters: Counter[int] = Counter()  # made so far, by size
        self._spare: dict[Chain, None] = {}  # oldest first
        self._spare_counters: dict[int, dict[Chain, None]] = defaultdict(dict)
        self._spare_filters: dict[Chain, None] = {}

    def selector(self, method: Method, size: int) -> Chain:
        kind = _HASH if method == "hash" else _RANDOM
        if method == "round-robin":
            if spare := self._spare_counters[size]:
                return self._use(next(reversed(spare)))
            kind = _FIRST_COUNTER + self._counters[size] % _COUNTERS
            self._counters[size] += 1
        return self._use(Chain(SELECTORS, kind << 16 | size))

    def filter(self, sources: tuple[Interval, ...]) -> Chain:
        chain = self._filters.get(sources)
        if chain is None:
            chain = self._filters[sources] = Chain(FILTERS, next(self._filter_numbers))
            self.sources[chain] = sources
        return self._use(chain)

    def timeout(self, affinity_flags: int) -> Chain:
        return self._use(Chain(TIMEOUTS, affinity_flags))

    def _use(self, chain: Chain) -> Chain:
        users = self._users.get(chain)
        if users is None:
            self.new.append(chain)
        elif not users:
            self._not_spare(chain)
        self._users[chain] = (users or 0) + 1
        return chain

    def _spare_lists(self, chain: Chain) -> list[dict[Chain, None]]:
        if chain.map == FILTERS:
            return [self._spare_filters]
        is_counter = chain.map == SELECTORS and chain.method == "round-robin"
        return [self._spare, self._spare_counters[chain.size]] if is_counter else [self._spare]

    def _not_spare(self, chain: Chain) -> None:
        for spares in self._spare_lists(chain):
            spares.pop(chain, None)

    def release(self, chain: Chain) -> None:
        self._users[chain] -= 1
        if not self._users[chain]:
            for spares in self._spare_lists(chain):
                spares[chain] = None

    def surplus(self) -> list[Chain]:
        """Unused chains that are not worth keeping. A filter is not: its set may be large."""
        return [*self._spare_filters, *islice(self._spare, max(len(self._spare) - _SPARES, 0))]

    def forget(self, chains: list[Chain]) -> None:
        """They have no users, and are not in the kernel."""
        for chain in chains:
            self._not_spare(chain)
            del self._users[chain]
            if chain.map == FILTERS:
                del self._filters[self.sources.pop(chain)]

    def creation(self, chains: list[Chain]) -> Iterator[bytes]:
        table, generation = self._table, self._generation
        jumps: dict[str, list[bytes]] = defaultdict(list)
        for chain in chains:
            name = chain.name(generation)
            if chain.map == FILTERS:
                yield table.add_interval_set(name)
                yield from table.elements(
                    messages.NEWSETELEM, name, messages.interval_elements(self.sources[chain])
                )
            yield table.add_chain(name)
            for rule in chain.rules(table.family, generation):
                yield table.add_rule(name, rule.code, fingerprint(rule))
            jumps[chain.map].append(messages.jump_element(pack_number(chain.number), name))
        for name, packed in jumps.items():
            yield from table.elements(messages.NEWSETELEM, versioned(name, generation), packed)

    def removal(self, chains: list[Chain]) -> Iterator[bytes]:
        """It leaves them empty: before Linux 6.2 a chain cannot be deleted along with its last reference."""
        table, generation = self._table, self._generation
        for chain in chains:
            key = messages.element(pack_number(chain.number))
            yield from table.elements(messages.DELSETELEM, versioned(chain.map, generation), [key])
            yield table.flush_chain(chain.name(generation))
            if chain.map == FILTERS:
                yield table.delete_set(chain.name(generation))
