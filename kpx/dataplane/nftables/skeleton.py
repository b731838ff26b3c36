"""The fixed rules of one table, as nft text. No Service appears in them."""

import re
from collections.abc import Iterator

from kpx.dataplane import masquerade
from kpx.dataplane.nftables.layout import (
    ALLOWED,
    BASE_CHAINS,
    DOORS,
    DRAW_SIZES,
    HASH_SEED,
    IP,
    KEY_FIELDS,
    MARKER_CHAIN,
    SETS,
    TABLE,
    Door,
    Field,
    SetShape,
    lanes,
)
from kpx.dataplane.slots import HASH_SIZES
from kpx.errors import InputError
from kpx.frontend import NodeRules
from kpx.net import PROTOCOL_NAMES, Family

HAIRPIN_SET = "equal-bytes"
# Drawn 7 x 7 times, the emptiest pool (one slot in 8) misses 0.14 % of the time, and then falls
# to the next smaller size, which is full.
_DRAWS = 7
_ADDRESS_OFFSETS = {4: (12, 16, 4), 6: (8, 24, 16)}  # source, destination and size in the IP header
REFUSE = ["meta l4proto tcp reject with tcp reset", "reject"]


def key_expression(family: Family, fields: tuple[Field, ...]) -> str:
    words = {
        "address": f"{IP[family]} daddr",
        "protocol": "meta l4proto",
        "port": "th dport",
        "slot": "numgen random mod 2",
        "source": f"{IP[family]} saddr",
    }
    return " . ".join(words[field] for field in fields)


class Skeleton:
    """In the rules, ~ stands for the generation's suffix."""

    def __init__(self, family: Family, rules: NodeRules, ipvs: bool) -> None:
        self._family, self._rules, self._ipvs = family, rules, ipvs
        self._ip = IP[family]
        self._bit = 1 << rules.masquerade_bit
        self._mark = f"meta mark set meta mark | {self._bit:#x}"
        self.chains = self._chains()

    def text(self, generation: int) -> str:
        return "\n".join(self._lines()).replace("~", f".{generation}") + "\n"

    def _lines(self) -> Iterator[str]:
        yield f"table {self._ip} {TABLE} {{"
        for name, shape in SETS.items():
            yield f"\t{'map' if shape.value else 'set'} {name}~ {{ {self._declare(name, shape)}; }}"
        pairs = ", ".join(f"{n} . {n}" for n in range(256))
        yield f"\tset {HAIRPIN_SET}~ {{ typeof @nh,0,8 . @nh,0,8; elements = {{ {pairs} }}; }}"
        yield f"\tchain {MARKER_CHAIN} {{ }}"
        for name, hook in BASE_CHAINS.items():
            yield f"\tchain {name} {{ {hook}; policy accept; }}"
        for name, rules in self.chains.items():
            yield f"\tchain {name}~ {{"
            yield from (f"\t\t{rule}" for rule in rules)
            yield "\t}"
        yield "}"

    def _declare(self, name: str, shape: SetShape) -> str:
        counted = self._rules.count_traffic and name.endswith(("-counted", "-endpoints"))
        options = "; counter" if counted else "; flags interval" if "source" in shape.fields else ""
        if shape.value == "target":
            return (
                f"typeof {key_expression(self._family, shape.fields)} : {self._ip} daddr . th dport{options}"
            )
        types = {"protocol": "inet_proto", "port": "inet_service"}
        key = " . ".join(types.get(field, f"ipv{self._family}_addr") for field in shape.fields)
        return f"type {key}{' : verdict' if shape.value else ''}{options}"

    def _key(self, door: Door) -> str:
        return key_expression(self._family, KEY_FIELDS[door])

    def _pod(self, operator: str) -> str | None:
        pods = self._rules.pods
        if pods.interface:
            if not re.fullmatch(r"[\w.@:+=-]{1,15}\*?", pods.interface, re.ASCII):
                raise InputError(f"{pods.interface!r} is not an interface name or the start of one")
            return f'iifname {operator} "{pods.interface}"'
        cidrs = [str(cidr) for cidr in pods.cidrs if cidr.family == self._family]
        return f"{self._ip} saddr {operator} {{ {', '.join(cidrs)} }}" if cidrs else None

    def _chains(self) -> dict[str, list[str]]:
        ip = self._ip
        chains = {
            "nat-prerouting": [*self._health_ports(), "goto services~"],
            "nat-output": ["goto services~"],
            "nat-postrouting": self._postrouting(),
            "filter-forward": ["ct state new goto unserved~"],
            "filter-output": [
                f"ct state new {ip} daddr . tcp dport @api-servers~ accept",
                "ct state new goto unserved~",
            ],
            "services": [
                f"{self._key('addr')} @addr-frontends~ goto addr~",
                f"{ip} daddr @node-addresses~ {self._key('port')} @port-frontends~ goto port~",
            ],
            # After DNAT, so only what no frontend took is still aimed at these addresses.
            "unserved": [
                f"{ip} daddr @cluster-ips~ goto refuse~",
                *(f"{ip} daddr {c} drop" for c in self._rules.service_cidrs if c.family == self._family),
            ],
            "source-filter": [
                *(
                    f"{ip} daddr . {PROTOCOL_NAMES[protocol].lower()} dport . {ip} saddr @{name}~ return"
                    for protocol, name in ALLOWED.items()
                ),
                "drop",
            ],
            "refuse": REFUSE,
        }
        for door in DOORS:
            chains |= self._door(door)
            for lane in lanes(door):
                chains |= self._lane(door, lane)
        return chains

    def _health_ports(self) -> list[str]:
        """IPVS users' load balancers ask for health at their own address, which kpx does not bind."""
        if not self._ipvs:
            return []
        outside = self._pod("!=") or ""
        return [f"{self._ip} daddr . tcp dport @health-ports~ {outside} fib daddr type != local redirect"]

    def _postrouting(self) -> list[str]:
        # nft cannot compare two fields, so each byte of the source is looked up with its twin in
        # the destination. That finds every hairpin without a list of endpoints.
        source, destination, size = _ADDRESS_OFFSETS[self._family]
        equal = " ".join(
            f"@nh,{(source + n) * 8},8 . @nh,{(destination + n) * 8},8 @{HAIRPIN_SET}~"
            for n in reversed(range(size))
        )
        bit = f"{self._bit:#x}"
        return [
            # The bit is cleared so that a tunnel's outer packet, which inherits it, is left alone.
            f"meta mark & {bit} != 0 meta mark set meta mark ^ {bit} masquerade fully-random",
            f"{equal} fib saddr type != local masquerade fully-random",
        ]

    def _door(self, door: Door) -> dict[str, list[str]]:
        key, mark = self._key(door), self._mark
        main, inside = lanes(door)
        entry = [
            f"{key} @{door}-reject~ goto refuse~",
            f"{key} @{door}-masquerade~ {mark}",
            f"{key} @{door}-split~ goto {door}-split~",
        ]
        if door == "addr":
            entry.insert(0, f"{key} @addr-filtered~ jump source-filter~")
            # Any frontend that gets here unmarked is a ClusterIP.
            clients = {
                "masquerade-all": "",
                "not-a-pod": f"{self._pod('!=')} ",
                "bound-source": f"{self._ip} saddr @cluster-ips~ ",
            }
            entry += [
                clients[c] + mark for c in masquerade.for_cluster_ips(self._rules, self._family, self._ipvs)
            ]
        pod = self._pod("==")
        split = [
            *([f"{pod} goto {inside}-pool~"] if pod else []),
            f"fib saddr type local {mark} goto {inside}-pool~",
            f"goto {main}-pool~",
        ]
        return {door: [*entry, f"goto {main}-pool~"], f"{door}-split": split}

    def _lane(self, door: Door, lane: str) -> dict[str, list[str]]:
        key = self._key(door)

        def dnat(slot: str) -> str:
            return f"dnat {self._ip} to {key} . {slot} map @{lane}-endpoints~"

        pool = [f"{key} @{lane}-drop~ drop"]
        if self._rules.count_traffic:
            pool.append(f"{key} @{door}-counted~")
        if self._ipvs and lane == door:
            pool.append(f"{key} @{door}-ipvs~ accept")
        pool.append(f"{key} vmap @{lane}-own~")
        for size in HASH_SIZES:
            slot = f"jhash {self._ip} saddr mod {size} seed {HASH_SEED:#x}"
            pool.append(f"{key} @{lane}-hash-{size}~ {dnat(slot)}")
        pool += [f"{key} @{lane}-upto-{size}~ jump {lane}-upto-{size}~" for size in DRAW_SIZES[1:]]
        # A packet that races with a commit may find nothing. Dropped, it leaves no conntrack
        # entry, and the client's retry works.
        pool += [f"jump {lane}-upto-{DRAW_SIZES[0]}~", "drop"]
        chains = {f"{lane}-pool": pool}
        for full, size in zip((1, *DRAW_SIZES), DRAW_SIZES, strict=False):
            draw = f"{lane}-draw-{size}"
            chains[f"{lane}-upto-{size}"] = [*[f"jump {draw}~"] * _DRAWS, dnat(f"numgen random mod {full}")]
            chains[draw] = [dnat(f"numgen random mod {size}")] * _DRAWS
        return chains
