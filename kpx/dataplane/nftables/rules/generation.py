"""What one generation of the tables holds. Only a committed Edit changes it."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from kpx.dataplane.nftables.rules import layout, pins
from kpx.dataplane.nftables.rules.chains import Chain, SharedChains
from kpx.dataplane.nftables.rules.entry import Entry, Slots, label
from kpx.dataplane.nftables.rules.layout import (
    POOL_MAPS,
    TABLE,
    Element,
    Match,
    filter_map,
    pack_number,
    pack_target,
)
from kpx.frontend import Frontend
from kpx.kernel.nftables.messages import Table
from kpx.net import FAMILIES, Family, Key


class Placed(Struct, gc=False):
    """An entry as it lies in the table."""

    entry: Entry
    frontend: Frontend | None  # None for an entry that was read back from the kernel
    match: Match
    key: bytes
    bank: int
    selectors: list[Chain | None]  # by role
    filter: Chain | None = None
    timeout: Chain | None = None
    pin_id: int = 0

    def chains(self) -> Iterator[Chain]:
        return filter(None, (*self.selectors, self.filter, self.timeout))

    def live_elements(self, counting: bool) -> list[Element]:
        """Those that are in no bank, and so come and go with the change itself."""
        entry, match, key = self.entry, self.match, self.key
        flags = pack_number(entry.flags | layout.SECOND_BANK * self.bank)
        elements = [Element(f"{match}-frontends", key, flags, label(entry.service))]
        if entry.port_id:
            elements.append(Element(f"{match}-affinity", key, pack_number(self.pin_id)))
        if counting:
            targets = {target for pool in entry.pools if pool for target in pool.targets}
            elements.append(Element(f"{match}-counted", key))
            elements += [Element(f"{match}-counted-endpoints", key + pack_target(t)) for t in targets]
        return elements

    def bank_elements(self) -> list[Element]:
        """Those in its bank, but for the addresses."""
        match, key, elements = self.match, self.key, []
        if self.filter:
            elements.append(Element(filter_map(match, self.bank), key, pack_number(self.filter.number)))
        for role, pool in enumerate(self.entry.pools):
            if pool and (selector := self.selectors[role]):
                maps = POOL_MAPS[match, self.bank, role]
                elements.append(Element(maps.selector, key, pack_number(selector.number)))
                if pool.port:
                    elements.append(Element(maps.port, key, pool.port))
                else:
                    elements += [
                        Element(maps.ports, key + pack_number(n), t[-2:]) for n, t in self.numbered(pool)
                    ]
        return elements

    def numbered(self, pool: Slots) -> Iterator[tuple[int, bytes]]:
        """Its targets by slot, and with affinity by id as well."""
        yield from enumerate(pool.targets, layout.FIRST_SLOT)
        if self.entry.port_id:
            yield from pins.by_id(pool.targets).items()


class Generation:
    def __init__(self, number: int, counting: bool) -> None:
        self.number, self.counting = number, counting
        self.placed: dict[Key, Placed] = {}
        # By key and bank: what a change replaced, with the grace period after which it can go. Oldest first.
        self.replaced: dict[tuple[Key, int], tuple[Placed, int]] = {}
        self.users: dict[Family, dict[Element, int]] = {
            family: {} for family in FAMILIES
        }  # of shared elements
        self.chains = {family: SharedChains(Table(family, TABLE), number) for family in FAMILIES}
        self.emptied: set[tuple[Family, str]] = set()  # chains that await deletion
        self.pin_ids = pins.PinIds(number)

    def place(self, entry: Entry, frontend: Frontend | None, bank: int) -> Placed:
        """Takes the shared chains that the entry needs."""
        chains, match = self.chains[entry.key.family], layout.match_of(entry.key)
        affinity, (main, inside) = entry.flags & layout.AFFINITY, entry.pools
        return Placed(
            entry,
            frontend,
            match,
            layout.pack_key(entry.key, match),
            bank,
            [
                chains.selector(main.method, len(main.targets)) if main else None,
                chains.selector(inside.method, len(inside.targets)) if inside else None,
            ],
            None if entry.sources is None else chains.filter(entry.sources),
            chains.timeout(affinity) if affinity else None,
            self.pin_ids[entry.key.family, entry.port_id] if frontend and entry.port_id else entry.port_id,
        )

    def record(self, committed: Mapping[Key, Placed | None]) -> None:
        """Takes note of the frontends that a transaction has written or removed."""
        self.pin_ids.count(_pinning(committed.values()), _pinning(map(self.placed.get, committed)))
        for key, placed in committed.items():
            if placed:
                self.placed[key] = placed
            else:
                self.placed.pop(key, None)


def _pinning(placed: Iterable[Placed | None]) -> list[tuple[Family, int]]:
    return [(p.entry.key.family, p.entry.port_id) for p in placed if p and p.pin_id and p.frontend]
