"""What one frontend puts into the table."""

import re
from collections.abc import Sequence
from hashlib import blake2b

from msgspec import Struct

from kpx.dataplane import slots
from kpx.dataplane.nftables import statements
from kpx.dataplane.nftables.layout import (
    ALLOWED,
    DRAW_SIZES,
    PIN_PREFIX,
    Door,
    Element,
    lanes,
    pack_key,
    pack_port,
    versioned,
)
from kpx.dataplane.nftables.statements import Statement
from kpx.frontend import Frontend, Kind, NodeRules, Pool, Scheduler
from kpx.net import Family, family_of

_UNSAFE = re.compile(r"[^a-z0-9./-]")
# Above this a pool's targets keep their slots as it changes. Smaller ones stay sorted.
_SORTED_SLOTS = 256


class Delegated(Frontend, frozen=True, gc=False):
    """A frontend whose main pool IPVS serves. Here it is only filtered, marked and counted."""


class Chain(Struct, frozen=True):
    name: str
    rules: tuple[Statement, ...]
    slot_map: tuple[str, ...] = ()  # the last rule picks one of these chains
    pins: str = ""  # a set that lives as long as this chain

    def texts(self) -> list[str]:
        texts = [rule.text for rule in self.rules]
        if self.slot_map:
            pairs = ", ".join(f"{slot} : jump {name}" for slot, name in enumerate(self.slot_map))
            texts[-1] += f" vmap {{ {pairs} }}"
        return texts

    def fingerprints(self) -> list[str]:
        """Each rule's comment, by which it can be checked without decoding it."""
        return [digest(words, 4) for words in self.texts()]


class Entry(Struct):
    key: bytes = b""
    elements: list[Element] = []
    slots: dict[str, Sequence[bytes]] = {}  # by endpoints map
    unordered: tuple[str, ...] = ()  # the maps in which any order of the slots is right
    shared: list[Element] = []  # other frontends may need these too, as they may the chains
    chains: list[Chain] = []


def digest(words: str, size: int) -> str:
    return blake2b(words.encode(errors="replace"), digest_size=size).hexdigest()


def label(service: str) -> str:
    """A Service's name as a comment. nft lists comments unescaped, so only safe characters pass."""
    return _UNSAFE.sub("_", service[:127])


def node_elements(rules: NodeRules, family: Family) -> set[Element]:
    return {Element("node-addresses", a) for a in rules.node_port_addresses if family_of(a) == family} | {
        Element("api-servers", target + b"\0\0")
        for target in rules.api_servers
        if family_of(target[:-2]) == family
    }


def endpoint_name(frontend: Frontend, target: bytes) -> str:
    """The same in every pool of the Service port, so that they share their pins."""
    return _name(frontend, target.hex())


def _name(frontend: Frontend, *parts: object) -> str:
    """Readable, unique, and the same after a restart: pins are found again by it."""
    identity = repr((frontend.service, frontend.port_name, frontend.key.protocol, *parts))
    return f"{label(frontend.service)[:48].replace('/', '-')}-{digest(identity, 8)}"


class Describer:
    def __init__(self, generation: int, counting: bool) -> None:
        self.generation = generation
        self._counting = counting

    def entry(self, frontend: Frontend) -> Entry:
        door: Door = "port" if frontend.kind == Kind.NodePort else "addr"
        address, key = frontend.key.address, pack_key(frontend.key, door)
        entry = Entry(key, [Element(f"{door}-frontends", key, comment=label(frontend.service))])
        flags = []
        if frontend.kind == Kind.ClusterIP:
            entry.shared.append(Element("cluster-ips", address))
        if frontend.health_port:
            entry.shared.append(Element("health-ports", address + pack_port(frontend.health_port)))
        if frontend.sources is not None:
            flags.append("addr-filtered")
            prefix, allowed = address + pack_port(frontend.key.port), ALLOWED[frontend.key.protocol]
            entry.elements += [Element(allowed, prefix + c.first, prefix + c.last) for c in frontend.sources]
        if self._counting:
            flags.append(f"{door}-counted")
        if frontend.masquerade:
            flags.append(f"{door}-masquerade")
        if frontend.reject:
            flags.append(f"{door}-reject")
        else:
            main, inside = lanes(door)
            if isinstance(frontend, Delegated) and frontend.pool.targets:
                flags.append(f"{door}-ipvs")
            else:
                self._add_pool(entry, frontend, frontend.pool, door, main)
            if frontend.inside_pool is not None:
                flags.append(f"{door}-split")
                self._add_pool(entry, frontend, frontend.inside_pool, door, inside)
        if flags:
            entry.elements += [Element(name, key) for name in flags]
        return entry

    def _add_pool(self, entry: Entry, frontend: Frontend, pool: Pool, door: Door, lane: str) -> None:
        table = slots.table(frontend.scheduler, pool)
        size, endpoints = len(table), f"{lane}-endpoints"
        if not size:
            entry.elements.append(Element(f"{lane}-drop", entry.key))
            return
        if frontend.affinity:
            entry.chains += self._affinity(frontend, pool, table)
            entry.elements.append(Element(f"{lane}-own", entry.key, jump=entry.chains[-1].name))
            return
        entry.slots[endpoints] = table
        if size == 1:
            return
        if frontend.scheduler == Scheduler.ROUND_ROBIN:
            name = self._chain("turns", _name(frontend, lane, entry.key.hex()))
            rule = statements.dnat_in_turn(
                frontend.key.family, door, versioned(endpoints, self.generation), size
            )
            entry.chains.append(Chain(name, (rule,)))
            entry.elements.append(Element(f"{lane}-own", entry.key, jump=name))
        elif slots.is_hashed(frontend.scheduler, pool):
            entry.elements.append(Element(f"{lane}-hash-{size}", entry.key))
            return
        elif size > DRAW_SIZES[0]:
            entry.elements.append(
                Element(f"{lane}-upto-{next(n for n in DRAW_SIZES if n >= size)}", entry.key)
            )
        if size > _SORTED_SLOTS and pool.weights is None:
            entry.unordered += (endpoints,)

    def endpoint_chain(self, frontend: Frontend, target: bytes) -> str:
        return self._chain("to", endpoint_name(frontend, target))

    def _chain(self, role: str, name: str) -> str:
        return versioned(f"{role}-{name}", self.generation)

    def _affinity(self, frontend: Frontend, pool: Pool, table: Sequence[bytes]) -> list[Chain]:
        """Each endpoint has its own set of pins, so they all end at once when it is in no pool."""
        family = frontend.key.family
        chains = {}
        for target in pool.targets:
            name = endpoint_name(frontend, target)
            pins = PIN_PREFIX + name
            # Separate rules: a full set fails the first, and the packet must still go on.
            rules = [statements.pin(family, pins, frontend.affinity)]
            rules += [statements.COUNTER] if self._counting else []
            rules.append(statements.dnat(family, frontend.key.protocol, target))
            chains[target] = Chain(self._chain("to", name), tuple(rules), pins=pins)
        if slots.is_hashed(frontend.scheduler, pool):
            pick = statements.hashed_slot(family, len(table))
        else:
            pick = statements.numbered_slot(len(table), frontend.scheduler == Scheduler.ROUND_ROBIN)
        pinned = [
            statements.join(statements.is_pinned(family, c.pins), statements.goto(c.name))
            for c in chains.values()
        ]
        name = self._chain("affinity", _name(frontend, pool.scope))
        return [*chains.values(), Chain(name, (*pinned, pick), tuple([chains[t].name for t in table]))]
