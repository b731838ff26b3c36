"""The fixed rules at each hook: those that find a packet's frontend, and those that come after DNAT."""

from collections.abc import Iterator
from ipaddress import ip_address

from kpx.dataplane.nftables.rules import layout, order, priority
from kpx.dataplane.nftables.rules.layout import ENDPOINT_PORTS, MATCHES, PORT_ID_CHAIN, TIMEOUTS, Match
from kpx.dataplane.nftables.rules.syntax import NUMBER, PROTOCOLS, Chains, Syntax
from kpx.frontend import LOCALHOST
from kpx.net import ANY

_UNTRANSLATED = "ct status & (confirmed | dnat) == confirmed"


class Hooks(Syntax):
    def chains(self) -> Chains:
        flagging = order.chains(
            {m: self._found(m) for m in MATCHES}, self._at_node(), self.rules.masquerade_bit
        )
        hooked = self._entering() | self._filtering() | self._leaving()
        return hooked | flagging | self._after_dnat() | self._out_of_window() | priority.CHAINS

    def _found(self, match: Match) -> str:
        return f"{NUMBER} set {self.key(match)} map @{match}-frontends~"

    def _entering(self) -> Chains:
        # Before Linux 6.17 a lookup can miss an element at the instant of its replacement. The next cannot.
        find = {m: [f"{self._found(m)} goto {m}~"] * 2 for m in MATCHES}
        services = [*find["addr"], *(f"{address} goto node-ports~" for address in self._at_node())]
        return {
            "incoming": [*self._health_ports(), *services],
            **priority.saving("services", services),
            "node-ports": find["port"],
        }

    def _filtering(self) -> Chains:
        ip, guard = self.ip, self.rules.drop_out_of_window
        # The header comes first, since it is cheaper to read than conntrack's entry.
        mid_stream = f"{self.protocol} tcp tcp flags & (syn | rst) == 0"
        # After DNAT, so only what no frontend took is still aimed at these addresses.
        unserved = [
            # Conntrack picked it up before its frontend came, and will never translate it.
            f"{mid_stream} {_UNTRANSLATED} {self._found('addr')} goto refuse~",
            f"{ip} daddr @cluster-ips~ ct state new goto other-port~",
            f"{self._not_to_pod()}{ip} daddr @service-cidrs~ ct state new drop",
        ]
        # IPVS sets no status, so only the reply's tuple shows that it has not translated a connection.
        reply = f"ct reply {ip} saddr . {self.protocol} . ct reply proto-src"
        missed_by_ipvs = (
            f"{mid_stream} ct state new {_UNTRANSLATED}"
            f" {NUMBER} set {reply} map @addr-frontends~ goto refuse~"
        )
        # A socket of the node may want an invalid segment, so there it is the reset that is dropped.
        reset = (
            f"{self.protocol} tcp tcp flags & (rst | ack) == rst ct state invalid tcp dport @{ENDPOINT_PORTS}"
        )
        return {
            "arrived": [
                *[missed_by_ipvs] * self.ipvs,
                *[f"{reset} fib daddr type local drop"] * guard,
                # iptables' FORWARD accepts what is marked, so a hairpin has to be marked by then.
                *["ct state new ct status dnat jump hairpin~"] * self.rules.mark_hairpins_early,
            ],
            "forwarded": [*[f"{mid_stream} ct state invalid goto invalid-segment~"] * guard, *unserved],
            "sent": [
                *[f"{reset} drop"] * guard,
                f"{ip} daddr . tcp dport @api-servers~ accept",
                *unserved,
            ],
            "other-port": [
                "ct status dnat goto refuse~",
                # The frontend came just after the packet passed the NAT hook. The client's retry will work.
                f"{self._found('addr')} drop",
                "goto refuse~",
            ],
            "refuse": ["meta l4proto tcp reject with tcp reset", "reject"],
        }

    def _not_to_pod(self) -> str:
        """Comparing one prefix spares most new connections a lookup among ranges, the slowest kind."""
        pods = [cidr for cidr in self.rules.pods.cidrs if cidr.family == self.family]
        if len(pods) != 1 or any(
            c.covers(pods[0].first) or pods[0].covers(c.first) for c in self.rules.service_cidrs
        ):
            return ""
        return f"{self.ip} daddr != {pods[0]} "

    def _leaving(self) -> Chains:
        bit, guard = 1 << self.rules.masquerade_bit, self.rules.drop_out_of_window
        note_port = f"{self.protocol} tcp add @{ENDPOINT_PORTS} {{ tcp dport }}"
        in_use = "" if self.rules.count_traffic else f"{self.protocol} @{layout.PINNED_PROTOCOLS}~ "
        delivered = [
            *[f"ct status dnat {note_port}"] * guard,
            f"{in_use}ct status dnat jump translated~",
            priority.GIVE_BACK,
        ]
        leaving = [*delivered, f"meta mark & {bit:#x} != 0 goto masqueraded~"]
        chains = {
            "delivered": delivered,
            "leaving": leaving,
            "masqueraded": [
                # IPVS translates its replies without conntrack, but not those that are masqueraded.
                *[note_port] * (guard and self.ipvs),
                # The bit is cleared so that a tunnel's outer packet, which inherits it, is left alone.
                f"meta mark set meta mark & {0xFFFFFFFF ^ bit:#x} masquerade fully-random",
            ],
        }
        if self.rules.mark_hairpins_early:
            return chains | {"hairpin": [*self._hairpin(self.mark)]}
        return chains | {"leaving": [*leaving, *self._hairpin("goto masqueraded~")]}

    def _health_ports(self) -> list[str]:
        """IPVS users' load balancers ask for health at their own address, which kpx does not bind."""
        if not self.ipvs:
            return []
        outside = self.pod("!=") or ""
        return [f"{self.ip} daddr . tcp dport @health-ports~ {outside} fib daddr type != local redirect"]

    def _at_node(self) -> list[str]:
        """Each matches addresses that have NodePorts."""
        listed = f"{self.ip} daddr @node-addresses~"
        if self.family not in self.rules.node_ports_on_local_routes:
            return [listed]
        others = "ip daddr != 127.0.0.0/8 " if self.family == 4 else "ip6 daddr != { ::1, fe80::/10 } "
        if self.family == 4 and LOCALHOST in self.rules.node_port_addresses:
            others = ""
        # Those that are local but on no link. Not for UDP: nothing would clean its flows there.
        return [listed, f"meta l4proto != udp {others}fib daddr type local"]

    def _out_of_window(self) -> Chains:
        """Conntrack does not translate a segment that it finds invalid, so its receiver would send a reset.

        Nothing ties such a segment to its connection. Ports tell it from most of those that are invalid
        only because their connection's other half takes another route. SYNs and resets do not come here:
        no reset answers a reset, and a SYN-ACK is how the replies of an asymmetric route begin.
        """
        if not self.rules.drop_out_of_window:
            return {}
        return {"invalid-segment": [f"tcp sport @{ENDPOINT_PORTS} drop", f"{self._found('addr')} drop"]}

    def _hairpin(self, verdict: str) -> Iterator[str]:
        """nft cannot compare two fields. Most packets leave at the first or second bit."""
        ip, size = self.ip, len(ANY[self.family])
        zero = str(ip_address(bytes(size)))
        for bit in (str(ip_address((1 << n).to_bytes(size))) for n in range(size * 8)):
            for source, destination in (("!=", "=="), ("==", "!=")):
                yield f"{ip} saddr & {bit} {source} {zero} {ip} daddr & {bit} {destination} {zero} return"
        yield f"fib saddr type != local {verdict}"

    def _original_key(self, match: Match) -> str:
        address = f"ct original {self.ip} daddr . " * (match == "addr")
        return f"{address}{self.protocol} . ct original proto-dst"

    def _look_up(self, role: str, verdict: str) -> Iterator[str]:
        """Finds the frontend of a connection that is already translated."""
        for match in MATCHES:
            listed = match == "port" and self.family not in self.rules.node_ports_on_local_routes
            node = f"ct original {self.ip} daddr @node-addresses~ " * listed
            found = f"{node}{NUMBER} set {self._original_key(match)} map @{match}-{role}~"
            yield from (f"{self.protocol} {p} {found} {verdict.format(match)}" for p in PROTOCOLS)

    def _after_dnat(self) -> Chains:
        """Only now is the endpoint known, so this is where a pin is made and the endpoint is counted."""
        chains = {
            "translated": [*self._look_up("frontends", "goto {}-translated~")],
            PORT_ID_CHAIN: [*self._look_up("affinity", "return")],
        }
        for m in MATCHES:
            count = f"{self._original_key(m)} . {self.ip} daddr . th dport @{m}-counted-endpoints~"
            chains[f"{m}-translated"] = [
                # A listing would leave out a single protocol here, and then not load again.
                *[f"meta l4proto {{ {', '.join(PROTOCOLS)} }} {count}"] * self.rules.count_traffic,
                f"{NUMBER} & {layout.AFFINITY:#x} vmap @{TIMEOUTS}~",
                priority.SET_FIRST_SLOT,
            ]
        return chains
