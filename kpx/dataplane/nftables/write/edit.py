"""One transaction: the messages that take some frontends from what is in the kernel to what is wanted.

A packet makes several lookups, and a commit can fall between any two. It must still be treated wholly as
before or wholly as after. Endpoints change in place, because any slot holds one that is or just was right.
For any other change the frontend is written anew in its other bank, and its one element of flags then points
there. What it leaves behind is deleted after a grace period.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from kpx.dataplane.nftables.rules.chains import Chain
from kpx.dataplane.nftables.rules.entry import Entry
from kpx.dataplane.nftables.rules.generation import Generation, Placed
from kpx.dataplane.nftables.rules.layout import FIRST_SLOT, POOL_MAPS, TABLE, Element, pack_number, versioned
from kpx.dataplane.nftables.write import removed
from kpx.dataplane.nftables.write.inplace import Moves, plan_moves
from kpx.frontend import Frontend
from kpx.kernel.nftables import messages
from kpx.kernel.nftables.grace import GracePeriods
from kpx.kernel.nftables.messages import Table
from kpx.kernel.nftables.ruleset import Kernel
from kpx.net import FAMILIES, Family, Key

_CHAIN_COST = 10  # in elements
_BANKED = {name for maps in POOL_MAPS.values() for name in maps}


class Edit:
    def __init__(self, generation: Generation, grace: GracePeriods) -> None:
        self.size = 0  # in elements
        self.is_divisible = True  # it changes no bank that is in use
        self._generation, self._grace = generation, grace
        self._placed: dict[Key, Placed | None] = {}
        self._left: list[Placed] = []
        self._cleared: list[tuple[Key, int]] = []
        self._taken: dict[Family, list[Chain]] = {family: [] for family in FAMILIES}
        self._freed: list[tuple[Family, Chain]] = []
        self._users: dict[Family, dict[Element, int]] = {family: defaultdict(int) for family in FAMILIES}
        self._added: dict[tuple[Family, str], list[bytes]] = defaultdict(list)
        self._removed: dict[tuple[Family, str], list[bytes]] = defaultdict(list)

    def set_elements(self, family: Family, old: Iterable[Element], new: Iterable[Element]) -> None:
        if old:
            before, after = set(old), set(new)
            old, new = before - after, after - before
        for gone in old:
            self._removed[family, gone.set].append(messages.element(gone.key))
            self.size += 1
        added = self._added
        for fresh in new:
            added[family, fresh.set].append(messages.element(fresh.key, fresh.value, fresh.comment))
            self.size += 1

    def set_entry(self, key: Key, entry: Entry | None, frontend: Frontend | None) -> None:
        generation, family = self._generation, key.family
        old, new = generation.placed.get(key), None
        if old and entry and (moves := plan_moves(old.entry, entry)) is not None:
            new = self._change_endpoints(old, entry, frontend, moves)
        else:
            new = self._write_bank(entry, frontend, old) if entry else None
            if old:
                self._left.append(old)
        self._placed[key] = new
        self.set_elements(
            family,
            old.live_elements(generation.counting) if old else (),
            new.live_elements(generation.counting) if new else (),
        )
        for element in old.entry.shared if old else ():
            self._users[family][element] -= 1
        for element in entry.shared if entry else ():
            self._users[family][element] += 1

    def _write_bank(self, entry: Entry, frontend: Frontend | None, old: Placed | None) -> Placed:
        generation, key, family = self._generation, entry.key, entry.key.family
        bank = 1 - old.bank if old else int((key, 0) in generation.replaced)
        if occupant := generation.replaced.get((key, bank)):
            self._grace.wait(occupant[1])
            self.clear_bank(key, bank)
        chains = generation.chains[family]
        known = len(chains.new)
        new = generation.place(entry, frontend, bank)
        self._taken[family] += new.chains()
        for chain in chains.new[known:]:
            self.size += _CHAIN_COST + 2 * len(chains.sources.get(chain, ()))
        self.set_elements(family, (), new.bank_elements())
        for role, pool in enumerate(entry.pools):
            if pool:
                numbered = new.numbered(pool) if entry.port_id else enumerate(pool.targets, FIRST_SLOT)
                self._set_addresses(new, role, (), numbered)
        return new

    def clear_bank(self, key: Key, bank: int) -> None:
        """Delete what a change replaced. Its grace period must have ended."""
        old, _ = self._generation.replaced[key, bank]
        self._cleared.append((key, bank))
        self._freed += [(key.family, chain) for chain in old.chains()]
        self.set_elements(key.family, old.bank_elements(), ())
        for role, pool in enumerate(old.entry.pools):
            if pool:
                self._set_addresses(old, role, (number for number, _ in old.numbered(pool)), ())

    def _change_endpoints(
        self, old: Placed, entry: Entry, frontend: Frontend | None, moves: dict[int, Moves]
    ) -> Placed:
        family, pools, selectors = entry.key.family, list(entry.pools), list(old.selectors)
        self.is_divisible = False
        for role, (after, stale, fresh) in moves.items():
            pools[role], size = after, len(after.targets)
            self._set_addresses(old, role, stale, fresh)
            if (outgrown := selectors[role]) and outgrown.size != size:
                selectors[role] = chain = self._generation.chains[family].selector(after.method, size)
                self._taken[family].append(chain)
                self._freed.append((family, outgrown))
                name = POOL_MAPS[old.match, old.bank, role].selector
                self.set_elements(
                    family, *([Element(name, old.key, pack_number(c.number))] for c in (outgrown, chain))
                )
        return replace(old, entry=replace(entry, pools=tuple(pools)), frontend=frontend, selectors=selectors)

    def _set_addresses(
        self, placed: Placed, role: int, stale: Iterable[int], fresh: Iterable[tuple[int, bytes]]
    ) -> None:
        key = placed.entry.key
        where = key.family, POOL_MAPS[placed.match, placed.bank, role].addresses
        if stale:
            gone = [messages.element(placed.key + pack_number(number)) for number in stale]
            self._removed[where] += gone
            self.size += len(gone)
        packed = messages.address_elements(placed.key, fresh, len(key.address))
        self._added[where] += packed
        self.size += len(packed)

    def commit_in_steps(self, kernel: Kernel, most: int) -> Iterator[None]:
        """So many elements at a time go to the banks that no packet uses, and the last step is `commit`.

        If it raises, the generation no longer says what the kernel holds.
        """
        self._create_chains(kernel)
        for kind, groups in ((messages.DELSETELEM, self._removed), (messages.NEWSETELEM, self._added)):
            for (family, name), packed in groups.items():
                while packed and name in _BANKED:
                    kernel.commit(list(self._elements(kind, family, name, packed[-most:])))
                    del packed[-most:]
                    yield
        self.commit(kernel)

    def commit(self, kernel: Kernel, more: Iterable[bytes] = ()) -> None:
        """Call once. If it raises, the generation and the kernel's frontends are as they were."""
        try:
            self._create_chains(kernel)
            kernel.commit([*self._messages(), *more])
        except BaseException:
            for family, chains in self._generation.chains.items():
                for chain in self._taken[family]:
                    chains.release(chain)
                chains.forget(chains.new)
                chains.new = []
            raise
        self._committed()

    def _create_chains(self, kernel: Kernel) -> None:
        """A transaction earlier, because a packet may meet the new elements with the old rules."""
        generation = self._generation
        for family, chains in generation.chains.items():
            if chains.new:
                kernel.commit(list(chains.creation(chains.new)))
                generation.emptied.difference_update((family, c.name(generation.number)) for c in chains.new)
                chains.new = []

    def _elements(self, kind: int, family: Family, name: str, packed: list[bytes]) -> Iterator[bytes]:
        return Table(family, TABLE).elements(kind, versioned(name, self._generation.number), packed)

    def _messages(self) -> Iterator[bytes]:
        for family, steps in self._users.items():
            counts = self._generation.users[family]
            born = [element for element, step in steps.items() if step and element not in counts]
            self.set_elements(
                family, [e for e, step in steps.items() if step < 0 and counts[e] == -step], born
            )
        for kind, groups in ((messages.DELSETELEM, self._removed), (messages.NEWSETELEM, self._added)):
            for (family, name), packed in groups.items():
                yield from self._elements(kind, family, name, packed)
        gone = [key for key, placed in self._placed.items() if not placed]
        yield from removed.note(gone, self._generation.number)

    def _committed(self) -> None:
        generation = self._generation
        generation.record(self._placed)
        for place in self._cleared:
            del generation.replaced[place]
        for old in self._left:
            generation.replaced[old.entry.key, old.bank] = old, self._grace.next
        for family, chain in self._freed:
            generation.chains[family].release(chain)
        for family, steps in self._users.items():
            counts = generation.users[family]
            for element, step in steps.items():
                if total := counts.get(element, 0) + step:
                    counts[element] = total
                else:
                    counts.pop(element, None)
