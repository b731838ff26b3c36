"""One transaction: the messages that take some frontends from what is applied to what is wanted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from kpx.dataplane.nftables import messages, statements
from kpx.dataplane.nftables.entry import Chain, Describer, Entry
from kpx.dataplane.nftables.layout import TABLE, Element, versioned
from kpx.dataplane.nftables.messages import Table
from kpx.dataplane.slots import keep_places
from kpx.frontend import Frontend, Key
from kpx.net import FAMILIES, Family

_ABSENT = Entry()
_ELEMENT_SIZE, _RULE_SIZE = 80, 400  # roughly, in bytes


class Applied:
    """What one generation holds in the kernel. Only a committed Edit changes it."""

    def __init__(self, describer: Describer) -> None:
        self.describer = describer
        self.frontends: dict[Key, Frontend] = {}
        self.orders: dict[tuple[Key, str], Sequence[bytes]] = {}  # of the pools that are not kept sorted
        self.users: dict[Family, dict[Element | str, int]] = {4: {}, 6: {}}  # of shared elements and chains
        self.chains: dict[tuple[Family, str], Chain] = {}
        # Emptied chains. Before Linux 6.2 one cannot be deleted along with its last reference.
        self.retired: set[tuple[Family, str]] = set()


class Edit:
    def __init__(self, applied: Applied) -> None:
        self.size = 0
        self._applied = applied
        self._frontends: dict[Key, Frontend | None] = {}
        self._orders: dict[tuple[Key, str], Sequence[bytes] | None] = {}
        self._users: dict[Family, dict[Element | str, int]] = {4: defaultdict(int), 6: defaultdict(int)}
        self._chains: dict[tuple[Family, str], Chain] = {}
        self._added: dict[tuple[Family, str], list[bytes]] = defaultdict(list)
        self._removed: dict[tuple[Family, str], list[bytes]] = defaultdict(list)

    def set_elements(self, family: Family, old: Iterable[Element], new: Iterable[Element]) -> None:
        if old:
            before, after = set(old), set(new)
            old, new = before - after, after - before
        for gone in old:
            self._removed[family, gone.set].append(messages.element(gone.key, gone.end))
        for name, *parts in new:
            self._added[family, name].append(messages.element(*parts))  # type: ignore[arg-type]

    def set_frontend(self, key: Key, frontend: Frontend | None) -> None:
        previous, describe = self._applied.frontends.get(key), self._applied.describer.entry
        if previous == frontend:
            return
        self._frontends[key] = frontend
        old = describe(previous) if previous else _ABSENT
        new = describe(frontend) if frontend else _ABSENT
        family = key.family
        self.set_elements(family, old.elements, new.elements)
        self.size += _ELEMENT_SIZE * (len(old.elements) + len(new.elements) + len(new.shared))
        for name in old.slots.keys() | new.slots.keys() if previous else new.slots:
            self._set_slots(key, name, old, new)
        users = self._users[family]
        for step, entry in ((-1, old), (1, new)):
            for shared in entry.shared:
                users[shared] += step
            for chain in entry.chains:
                users[chain.name] += step
                self.size += _RULE_SIZE * len(chain.rules) + _ELEMENT_SIZE * len(chain.slot_map)
        for chain in new.chains:
            self._chains[family, chain.name] = chain

    def _set_slots(self, key: Key, name: str, old: Entry, new: Entry) -> None:
        before, after = old.slots.get(name, ()), new.slots.get(name, ())
        if name in old.unordered:
            before = self._applied.orders[key, name]
            self._orders[key, name] = None
        if name in new.unordered:
            after = self._orders[key, name] = keep_places(before, after) if name in old.unordered else after
        family, packed = key.family, old.key or new.key
        fresh: Iterable[tuple[int, bytes]] = enumerate(after)
        if before:
            moved = [slot for slot, (a, b) in enumerate(zip(before, after, strict=False)) if a != b]
            stale = [*moved, *range(len(after), len(before))]
            self._removed[family, name] += [messages.element(packed + messages.pack_slot(n)) for n in stale]
            self.size += _ELEMENT_SIZE * len(stale)
            fresh = [(slot, after[slot]) for slot in (*moved, *range(len(before), len(after)))]
        elements = messages.slot_elements(packed, fresh, len(key.address) + 2)
        self._added[family, name] += elements
        self.size += _ELEMENT_SIZE * len(elements)

    def messages(self) -> list[bytes]:
        """Call once, after the last change."""
        return [message for family in FAMILIES for message in self._family_messages(family)]

    def _family_messages(self, family: Family) -> Iterator[bytes]:
        table, applied = Table(family, TABLE), self._applied
        counts = applied.users[family]
        born, dead = [], []
        for thing, step in self._users[family].items():
            if step and thing not in counts:
                born.append(thing)
            elif step and not counts[thing] + step:
                dead.append(thing)
        self.set_elements(
            family, [e for e in dead if isinstance(e, Element)], [e for e in born if isinstance(e, Element)]
        )
        written = [
            c for (f, name), c in self._chains.items() if f == family and applied.chains.get((f, name)) != c
        ]
        for chain in written:
            if (family, chain.name) in applied.chains:
                yield table.flush_chain(chain.name)
            else:
                yield table.add_chain(chain.name)
                if chain.pins:
                    yield table.add_pin_set(chain.pins)
        for identity, chain in enumerate(written, family << 24):
            yield from _rules(table, chain, identity)
        for kind, groups in ((messages.DELSETELEM, self._removed), (messages.NEWSETELEM, self._added)):
            for (f, name), packed in groups.items():
                if f == family:
                    yield from table.elements(kind, versioned(name, applied.describer.generation), packed)
        retiring = [applied.chains[family, name] for name in dead if isinstance(name, str)]
        yield from (table.flush_chain(chain.name) for chain in retiring)
        yield from (table.delete_set(chain.pins) for chain in retiring if chain.pins)

    def committed(self) -> None:
        applied = self._applied
        for key, frontend in self._frontends.items():
            if frontend:
                applied.frontends[key] = frontend
            else:
                del applied.frontends[key]
        for place, order in self._orders.items():
            if order is None:
                del applied.orders[place]
            else:
                applied.orders[place] = order
        applied.chains.update(self._chains)
        applied.retired.difference_update(self._chains)
        for family, steps in self._users.items():
            counts = applied.users[family]
            for thing, step in steps.items():
                if total := counts.get(thing, 0) + step:
                    counts[thing] = total
                    continue
                del counts[thing]
                if isinstance(thing, str):
                    del applied.chains[family, thing]
                    applied.retired.add((family, thing))


def _rules(table: Table, chain: Chain, identity: int) -> Iterator[bytes]:
    codes = [rule.code for rule in chain.rules]
    if chain.slot_map:
        yield from table.add_slot_map(identity, chain.slot_map)
        codes[-1] += statements.follow_slot_map(identity)
    for code, fingerprint in zip(codes, chain.fingerprints(), strict=True):
        yield table.add_rule(chain.name, code, fingerprint)
