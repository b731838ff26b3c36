"""First packets as fast as one core sends them, so that some are inside the rules at any commit."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from e2e.lab.addresses import join
from e2e.lab.host import Host
from e2e.lab.wait import SLOWDOWN, until

_SENDER = """
import socket, sys, time
address, port, deadline = sys.argv[1], int(sys.argv[2]), time.monotonic() + float(sys.argv[3])
link = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
link.bind(("", 7))
link.connect((address, port))
while time.monotonic() < deadline:
    try:
        link.send(b"?")
    except OSError:
        pass
"""
# Dropped on its way out, a packet leaves no conntrack entry, so the next is a first packet again.
_METER = """
table {ip} flood {{
    counter sent {{ }}
    counter refused {{ }}
    set left {{ type {address} . inet_service . mark; flags dynamic; size 65535; }}
    chain before {{ type filter hook {hook} priority -150; udp sport 7 counter name sent; }}
    chain after {{
        type filter hook postrouting priority 0;
        udp sport 7 add @left {{ {ip} daddr . udp dport . meta mark counter }}
        udp sport 7 drop
        {icmp} type destination-unreachable counter name refused drop
    }}
}}
"""


def _read(node: Host, ip: str) -> Counter[str]:
    listed = json.loads(node.run("nft", "--json", "list", "table", ip, "flood").stdout)["nftables"]
    counts = Counter(
        {item["counter"]["name"]: item["counter"]["packets"] for item in listed if "counter" in item}
    )
    for element in next(item["set"] for item in listed if "set" in item).get("elem", ()):
        address, port, mark = element["elem"]["val"]["concat"]
        counts[join(address, port) + " masqueraded" * bool(mark)] = element["elem"]["counter"]["packets"]
    return counts


@contextmanager
def flood(
    node: Host, address: str, port: int = 80, sender: Host | None = None, limit: float = 120
) -> Iterator[Counter[str]]:
    """Sends UDP through the node. After the block, the counter says what became of the packets.

    Its keys are "refused", "dropped", and each destination that they left for, with " masqueraded" if so.
    """
    ip, kind, icmp = ("ip6", "ipv6_addr", "icmpv6") if ":" in address else ("ip", "ipv4_addr", "icmp")
    fates: Counter[str] = Counter()
    meter = _METER.format(ip=ip, address=kind, icmp=icmp, hook="prerouting" if sender else "output")
    node.run("nft", "-f", "-", stdin=meter)
    try:
        arguments = address, str(port), str(limit * SLOWDOWN)
        with subprocess.Popen(
            (sender or node).command(sys.executable, "-ISc", _SENDER, *arguments)
        ) as process:
            try:
                until(lambda: _read(node, ip)["sent"], "the flood to begin")
                yield fates
            finally:
                process.kill()
        counts = _read(node, ip)
        counts["dropped"] = counts.pop("sent") - counts.total()
        fates.update(+counts)
    finally:
        node.run("nft", "delete", "table", ip, "flood")
