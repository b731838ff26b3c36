"""What the tables really hold, against what they should."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kpx.dataplane.interface import Difference
from kpx.dataplane.nftables.entry import Describer, Entry, digest, node_elements
from kpx.dataplane.nftables.kernel import Kernel
from kpx.dataplane.nftables.layout import (
    BASE_CHAINS,
    IP,
    LAYOUT_VERSION,
    MARKER_CHAIN,
    SETS,
    TABLE,
    Element,
    unpack_key,
    versioned,
)
from kpx.dataplane.nftables.marker import Marker, read_marker, seal
from kpx.dataplane.nftables.messages import Table
from kpx.dataplane.nftables.render import format_element
from kpx.dataplane.nftables.skeleton import HAIRPIN_SET, Skeleton
from kpx.frontend import Frontend, Key, NodeRules
from kpx.net import Family, format_target
from kpx.text import some


def rules_digest(skeleton: Skeleton) -> str:
    return digest(skeleton.text(0), 6)


class Contents:
    """One table's live generation, sorted by the frontend that each part belongs to."""

    def __init__(self, kernel: Kernel, table: Table, generation: int) -> None:
        self.elements: dict[Key | None, set[Element]] = defaultdict(set)
        self.slots: dict[Key, dict[str, dict[int, bytes]]] = defaultdict(lambda: defaultdict(dict))
        for name, shape in SETS.items():
            for key, end, value, jump, comment, _ in kernel.elements(table, versioned(name, generation)):
                owner = unpack_key(table.family, name, key) if shape.door else None
                if owner and shape.value == "target":
                    self.slots[owner][name][int.from_bytes(key[-4:], sys.byteorder)] = value[:-2]
                else:
                    end = end or (key if "source" in shape.fields else b"")
                    self.elements[owner].add(Element(name, key, end, jump, comment))
        self.rules = kernel.rules(table)
        self.comments: dict[str, list[str]] = defaultdict(list)
        for rule in self.rules:
            self.comments[rule.chain].append(rule.comment)

    def service(self, key: Key) -> str:
        return next((e.comment for e in self.elements.get(key, ()) if e.comment), "")


def compare_table(
    kernel: Kernel, family: Family, skeleton: Skeleton, rules: NodeRules, frontends: Mapping[Key, Frontend]
) -> Iterator[Difference]:
    table, title = Table(family, TABLE), f"table {IP[family]} {TABLE}"
    wanted = {key: frontend for key, frontend in frontends.items() if key.family == family}
    marker = read_marker(kernel, table) if kernel.has_table(table) else None
    if marker is None or marker.layout != str(LAYOUT_VERSION):
        state = f"has layout {marker.layout}, not {LAYOUT_VERSION}" if marker else "is missing"
        yield Difference("changed" if marker else "missing", None, "", (f"{title} {state}",))
        yield from (Difference("missing", key, frontend.service) for key, frontend in wanted.items())
        return

    held = Contents(kernel, table, marker.number)
    describer = Describer(marker.number, rules.count_traffic)
    shared = node_elements(rules, family)
    own_chains: set[str] = set()
    unsettled: set[bytes] = set()  # addresses whose frontend is already reported as missing or extra
    for key, frontend in wanted.items():
        entry = describer.entry(frontend)
        shared.update(entry.shared)
        own_chains.update(chain.name for chain in entry.chains)
        if key not in held.elements and key not in held.slots:
            unsettled.add(key.address)
            yield Difference("missing", key, frontend.service)
        elif details := tuple(_frontend_details(key, entry, held)):
            yield Difference("changed", key, frontend.service, details)
    for stray in sorted(filter(None, (held.elements.keys() | held.slots.keys()) - wanted.keys())):
        unsettled.add(stray.address)
        yield Difference("extra", stray, held.service(stray))

    size = 4 if family == 4 else 16
    found = held.elements.get(None, set())
    explained = {
        e for e in shared ^ found if e.set in ("cluster-ips", "health-ports") and e.key[:size] in unsettled
    }
    details = (
        *_fixed_details(kernel, table, marker, skeleton, held, own_chains),
        *_element_details(family, shared - explained, found - explained),
    )
    if details:
        yield Difference("changed", None, "", tuple(f"{title}: {detail}" for detail in details))


def _fixed_details(
    kernel: Kernel, table: Table, marker: Marker, skeleton: Skeleton, held: Contents, own_chains: set[str]
) -> Iterator[str]:
    if marker.rules != rules_digest(skeleton):
        yield f"its fixed rules were made for other settings (mode {marker.mode}), or by another kpx version"
    elif marker.seal != seal(held.rules, skeleton.chains, marker.number):
        yield "its fixed rules were edited"
    if kernel.is_dormant(table):
        yield "it is dormant"
    pairs = [e.key for e in kernel.elements(table, versioned(HAIRPIN_SET, marker.number))]
    if len(pairs) != 256 or any(pair[:4] != pair[4:] for pair in pairs):
        yield f"set {HAIRPIN_SET} was edited"
    known = {MARKER_CHAIN, *BASE_CHAINS, *own_chains, *(versioned(n, marker.number) for n in skeleton.chains)}
    for name, policy in kernel.chains(table).items():
        if policy == 0:
            yield f"chain {name} drops by default"
        elif policy and name not in known and name in held.comments:
            yield f"base chain {name} is not kpx's"


def _element_details(family: Family, wanted: set[Element], found: set[Element]) -> Iterator[str]:
    for element in sorted(wanted - found):
        yield f"{element.set} lacks {format_element(family, element)}"
    for element in sorted(found - wanted):
        yield f"{element.set} should not have {format_element(family, element)}"


def _frontend_details(key: Key, entry: Entry, held: Contents) -> Iterator[str]:
    stored = held.slots.get(key, {})
    for name in sorted(entry.slots.keys() | stored.keys()):
        found = stored.get(name, {})
        in_order = [found.get(slot, b"") for slot in range(len(found))]
        wanted = list(entry.slots.get(name, ()))
        if (sorted(in_order) if name in entry.unordered else in_order) != wanted:
            yield from target_details(wanted, list(found.values()), name)
    yield from _element_details(key.family, set(entry.elements), held.elements.get(key, set()))
    for chain in entry.chains:
        if held.comments.get(chain.name) != chain.fingerprints():
            yield f"chain {chain.name} {'has other rules' if chain.name in held.comments else 'is missing'}"


def target_details(wanted: Sequence[bytes], found: Sequence[bytes], place: str) -> Iterator[str]:
    missing, extra = sorted(set(wanted) - set(found)), sorted(set(found) - set(wanted))
    if missing:
        yield f"{place} lacks {some(map(format_target, missing))}"
    if extra:
        yield f"{place} should not have {some(map(format_target, extra))}"
    if not missing and not extra:
        yield f"{place} has the right endpoints in the wrong slots or proportions"
