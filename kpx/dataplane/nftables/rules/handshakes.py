"""The rules that notice failing TCP handshakes and DNS queries, and hide a refusal so that it is retried.

They read conntrack's tuples and not the packet, so one rule serves both directions, ICMP errors and IPVS.
"""

from collections.abc import Iterator

from kpx.dataplane.interface import DIRECT_PRIORITY, PROBE_PRIORITY, UNSEEN_PRIORITY
from kpx.dataplane.nftables.rules.layout import (
    IP,
    PROTOCOL,
    RETRIED_PROTOCOLS,
    SERVED,
    SERVING,
    Element,
    match_of,
    pack_key,
    pack_target,
)
from kpx.frontend import Frontend, Kind
from kpx.net import TCP, Family, make_target

RECENT_MS = 2000  # how long the sets that the daemon reads keep an element
_SIZE = 1 << 16  # any less, and the kernel would allocate a table for that many at once
DIRECT = f"meta priority & 0xfffffffc == {DIRECT_PRIORITY:#x}"  # what kpx itself aims at an endpoint
_UNSEEN = f"meta priority & 0xfffffffe == {UNSEEN_PRIORITY:#x}"


def declarations(family: Family) -> Iterator[str]:
    """Only packets write to these sets. A commit each second would keep restarting other programs' dumps."""
    address = f"ipv{family}_addr"
    endpoint = f"{address} . inet_service"
    pair, recent = f"{endpoint} . {endpoint}", f"{RECENT_MS // 1000}s"
    for name, key, timeout in (
        # A frontend and an endpoint: it has a SYN outstanding, refused one, or answered its first.
        ("waiting~", pair, recent),
        ("refused~", pair, recent),
        ("new~", pair, recent),
        (SERVING, pair, "1d"),
        ("followed~", pair, "10s"),  # it got a SYN that could have been retried elsewhere
        # An endpoint: it answered a client, failed one that it had served, or answered or refused a probe.
        ("answered~", endpoint, recent),
        ("familiar~", endpoint, recent),
        ("probe-answered~", endpoint, recent),
        ("probe-refused~", endpoint, recent),
        (SERVED, f"{endpoint} . {address}", "1d"),  # with the client
        ("watched~", endpoint, "5m"),  # it is in doubt, so each of its answers is noted
        ("trusted~", endpoint, "300ms"),  # it answered so lately that its next SYNs are not followed
        # A client and a frontend: its refusals are being hidden, or have been.
        ("retrying~", pair, "2s500ms"),
        ("retried~", pair, "10s"),
        ("probe-port~", "inet_service", "10s"),
        # The same for the queries to DNS servers that can be ejected.
        ("dns-waiting~", pair, recent),
        ("dns-new~", pair, recent),
        (f"dns-{SERVING}", pair, "1d"),
        ("dns-answered~", endpoint, recent),
        ("dns-familiar~", endpoint, recent),
        (f"dns-{SERVED}", f"{endpoint} . {address}", "1d"),
        # A frontend with a health check has had a new connection.
        ("used~", f"{address} . inet_proto . inet_service", recent),
    ):
        sweep = "; gc-interval 1m" * timeout.endswith("d")
        yield f"set {name} {{ type {key}; size {_SIZE}; flags dynamic,timeout; timeout {timeout}{sweep}; }}"


def chains(family: Family, ipvs: bool) -> dict[str, list[str]]:
    ip = IP[family]
    frontend = f"ct original {ip} daddr . ct original proto-dst"
    endpoint = f"ct reply {ip} saddr . ct reply proto-src"
    # An endpoint knows a client by the address that it sees, which is the node's if it is masqueraded.
    pair, served = f"{frontend} . {endpoint}", f"{endpoint} . ct reply {ip} daddr"
    asked = f"{endpoint} . ct original {ip} saddr"  # a DNS query is judged before it is masqueraded
    client = f"ct original {ip} saddr . ct original proto-src . {frontend}"
    tcp = "ct protocol tcp"  # nft wants this before it handles a port
    udp, is_udp = "ct protocol udp", f"{PROTOCOL[family]} udp"
    is_tcp = f"{PROTOCOL[family]} tcp"  # the packet itself, which is cheaper to ask
    syn, syn_ack = (f"{is_tcp} tcp flags & (syn | ack) == {flags}" for flags in ("syn", "syn | ack"))
    # Only the reset of a SYN has the ACK flag. A client whose connection was lost needs the others.
    reset = f"{is_tcp} tcp flags & (rst | ack) == rst | ack"
    icmp = {4: "icmp", 6: "icmpv6"}[family]
    unreachable = f"{icmp} type destination-unreachable" + " icmp code != frag-needed" * (family == 4)
    no_route = {4: "icmp code { 0, 1 }", 6: "icmpv6 code { 0, 3 }"}[family]  # which is a kind of silence

    def among(role: str, verdict: str, protocol: str = tcp) -> list[str]:
        port = "ct protocol . ct original proto-dst"
        return [
            f"{protocol} ct original {ip} daddr . {port} @addr-{role}~ {verdict}",
            f"{protocol} ct original {ip} daddr @node-addresses~ {port} @port-{role}~ {verdict}",
        ]

    new = "ct status & (assured | dnat) == dnat"
    no_ejection = f"{PROTOCOL[family]} != @{RETRIED_PROTOCOLS}~"
    datagram = f"{is_udp} {'ct status dnat ' * (not ipvs)}goto datagram~"
    answered = f"{syn_ack} {new} goto syn-ack~"
    translated = [f"{syn} {new} goto syn~", f"{new} goto handshake~"]
    delegated = among("delegated", "goto handshake~") * ipvs
    probe = f"meta priority {PROBE_PRIORITY >> 16:x}:{PROBE_PRIORITY & 0xFFFF:x}"
    answerer = f"{ip} saddr . tcp sport"
    return {
        "arrived": [
            answered,
            f"ct status & confirmed == 0 {no_ejection} accept",
            # IPVS has yet to pick an endpoint, and then sends the packet through the output hook.
            *["ct status & (dnat | confirmed) == 0 accept"] * ipvs,
            datagram,
            *translated,
            # By the header, because conntrack finds the answer to an earlier probe invalid.
            f"{is_tcp} tcp dport @probe-port~ fib daddr type local goto probe-reply~",
            f"{unreachable} {tcp} ct original proto-src @probe-port~ jump probe-error~",
            *delegated,
        ],
        "watch-sent": [
            f"{_UNSEEN} {is_tcp} goto probe~",
            datagram,
            "ct status assured accept",
            answered,
            *translated,
            *delegated,
        ],
        "probe": [
            # Without the third packet of the handshake, no server accepts, however long the prober stalls.
            f"{is_tcp} tcp flags & (syn | rst) == 0 drop",
            f"{probe} {syn} update @probe-port~ {{ tcp sport }}",
            f"{probe} {syn} update @watched~ {{ {ip} daddr . tcp dport }}",
        ],
        "probe-reply": [
            f"{syn_ack} update @probe-answered~ {{ {answerer} }}",
            f"{reset} update @probe-refused~ {{ {answerer} }}",
        ],
        "probe-error": [f"{no_route} return", f"{tcp} update @probe-refused~ {{ {endpoint} }}"],
        "handshake": [
            *[f"{syn} goto syn~", f"{syn_ack} goto syn-ack~"] * ipvs,
            "ct direction original accept",
            "ct protocol != tcp accept",
            f"{reset} goto refusal~",
            f"{unreachable} {no_route} goto no-route~",
            f"{unreachable} goto refusal~",
        ],
        "syn": [
            # One that comes in over loopback was confirmed on its way out, and is no second SYN.
            "ct status confirmed iif != lo goto failure~",
            # Following a first one adds a tenth to the cost of its handshake, so only ejection pays for it.
            f"{no_ejection} accept",
            *among("retry", "goto first-syn~"),
        ],
        "first-syn": [
            f"{tcp} {endpoint} != @trusted~ add @waiting~ {{ {pair} }} update @followed~ {{ {pair} }}"
        ],
        "syn-ack": [
            # The header is cheaper to read, but IPVS may have rewritten it.
            f"{no_ejection} {is_tcp} {endpoint if ipvs else answerer} != @watched~ accept",
            f"{is_tcp} {pair} @waiting~ delete @waiting~ {{ {pair} }} goto answer~",
            f"{is_tcp} {endpoint} @watched~ goto answer~",
        ],
        "answer": [
            *(f"{tcp} update @{name}~ {{ {endpoint} }}" for name in ("trusted", "answered")),
            *among("retry", "goto remember~"),
        ],
        "remember": [
            f"{tcp} {pair} != @{SERVING} update @new~ {{ {pair} }}",
            f"{tcp} update @{SERVING} {{ {pair} }}",
            f"{tcp} update @{SERVED} {{ {served} }}",
        ],
        "failure": [
            f"{tcp} add @waiting~ {{ {pair} }}",
            f"{tcp} update @watched~ {{ {endpoint} }}",
            f"{tcp} {served} @{SERVED} update @familiar~ {{ {endpoint} }}",
        ],
        "refusal": [f"{tcp} update @refused~ {{ {pair} }}", "jump failure~", *among("retry", "goto hide~")],
        # It comes seconds after the SYN, when an ejection may have left one endpoint and so no retries.
        "no-route": ["jump failure~", f"{tcp} {pair} @followed~ goto hide~", *among("retry", "goto hide~")],
        "datagram": [f"{no_ejection} accept", *among("dns", "goto dns~", udp)],
        "dns": [
            "ct direction reply goto dns-answer~",
            f"{udp} add @dns-waiting~ {{ {pair} }}",
            f"{udp} {asked} @dns-{SERVED} update @dns-familiar~ {{ {endpoint} }}",
        ],
        "dns-answer": [
            f"{udp} {pair} @dns-waiting~ delete @dns-waiting~ {{ {pair} }}",
            f"{udp} update @dns-answered~ {{ {endpoint} }}",
            f"{udp} {pair} != @dns-{SERVING} update @dns-new~ {{ {pair} }}",
            f"{udp} update @dns-{SERVING} {{ {pair} }}",
            f"{udp} update @dns-{SERVED} {{ {asked} }}",
        ],
        # Not for ever: an endpoint may refuse this one client, or kpx may be dead and eject nothing.
        "hide": [
            f"{tcp} {client} @retrying~ drop",
            f"{tcp} {client} != @retried~ add @retried~ {{ {client} }} add @retrying~ {{ {client} }} drop",
        ],
    }


def elements(frontend: Frontend, delegated: bool) -> tuple[Element, ...]:
    """What these rules need to know of a frontend, and the verdicts that must outlive the daemon."""
    key = frontend.key
    match = match_of(key)
    roles = ["retry"] * frontend.retry + ["delegated"] * (delegated and key.protocol == TCP)
    roles += ["dns"] * frontend.dns
    needed = [Element(f"{match}-{role}", pack_key(key, match)) for role in roles]
    needed += [Element(RETRIED_PROTOCOLS, bytes([key.protocol]))] * (frontend.retry or frontend.dns)
    if frontend.kind == Kind.ClusterIP:
        aim = pack_target(make_target(key.address, key.port))
        needed += [Element("ejected", aim + pack_target(target)) for target in frontend.ejected]
        needed += [Element("held", aim + address) for address in frontend.held]
        for target, passes in frontend.checked or ():
            result = pack_target(make_target(target[:-2], passes))
            needed.append(Element("checks", pack_key(key, match) + result))
    return tuple(needed)
