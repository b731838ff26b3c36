"""The tables as an nft script, for people to read."""

import sys
from collections.abc import Iterable, Iterator, Mapping

from kpx.dataplane.nftables.entry import Chain, Describer, label, node_elements
from kpx.dataplane.nftables.layout import BASE_CHAINS, IP, SETS, TABLE, Element, Field, versioned
from kpx.dataplane.nftables.messages import pack_slot
from kpx.dataplane.nftables.skeleton import Skeleton
from kpx.frontend import Frontend, Key, NodeRules
from kpx.net import PROTOCOL_NAMES, Family, format_address, split_target

_GENERATION = 1


def _fields(family: Family, fields: Iterable[Field], data: bytes) -> Iterator[str]:
    for field in fields:
        size = 16 if family == 6 and field in ("address", "source") else 4
        value, data = data[:size].ljust(size, b"\0"), data[size:]
        match field:
            case "protocol":
                yield PROTOCOL_NAMES.get(value[0], str(value[0])).lower()
            case "port":
                yield str(int.from_bytes(value[:2]))
            case "slot":
                yield str(int.from_bytes(value, sys.byteorder))
            case _:
                yield format_address(value)


def format_element(family: Family, element: Element) -> str:
    fields = SETS[element.set].fields
    starts = _fields(family, fields, element.key)
    ends = _fields(family, fields, element.end or element.key)
    words = " . ".join(a if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    if element.comment:
        words += f' comment "{label(element.comment)}"'
    return f"{words} : jump {element.jump}" if element.jump else words


def render(
    skeletons: Mapping[Family, Skeleton], rules: NodeRules, frontends: Mapping[Key, Frontend]
) -> Iterator[str]:
    for family, skeleton in skeletons.items():
        yield f"# The fixed IPv{family} rules, which are the same whatever the Services"
        yield from skeleton.text(_GENERATION).splitlines()
        yield from (
            f"add rule {IP[family]} {TABLE} {n} goto {versioned(n, _GENERATION)}" for n in BASE_CHAINS
        )
        yield from (
            _add(family, e.set, format_element(family, e)) for e in sorted(node_elements(rules, family))
        )
        yield ""
    describer = Describer(_GENERATION, rules.count_traffic)
    shown: set[tuple[Family, Element | str]] = set()
    for frontend in sorted(frontends.values(), key=lambda f: (f.service, f.kind, f.key)):
        entry, family = describer.entry(frontend), frontend.key.family
        yield f"# {label(frontend.service)}: {frontend.kind.name} {frontend.key}"
        for chain in entry.chains:
            if (family, chain.name) not in shown:
                shown.add((family, chain.name))
                yield from _chain(family, chain)
        for element in (*entry.elements, *(e for e in entry.shared if (family, e) not in shown)):
            yield _add(family, element.set, format_element(family, element))
        shown.update((family, element) for element in entry.shared)
        for name, slots in entry.slots.items():
            for slot, (address, port) in enumerate(map(split_target, slots)):
                key = format_element(family, Element(name, entry.key + pack_slot(slot)))
                yield _add(family, name, f"{key} : {format_address(address)} . {port}")
        yield ""


def _add(family: Family, name: str, words: str) -> str:
    return f"add element {IP[family]} {TABLE} {versioned(name, _GENERATION)} {{ {words} }}"


def _chain(family: Family, chain: Chain) -> Iterator[str]:
    where = f"{IP[family]} {TABLE}"
    if chain.pins:
        yield f"add set {where} {chain.pins} {{ type ipv{family}_addr; flags dynamic,timeout; }}"
    yield f"add chain {where} {chain.name}"
    yield from (f"add rule {where} {chain.name} {words}" for words in chain.texts())
