"""First packets as fast as one core sends them, so that some are inside the rules at any commit."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from e2e.lab.host import Host
from e2e.lab.wait import SLOWDOWN, until

_SENDER = """
import socket, sys, time
address, deadline = sys.argv[1], time.monotonic() + float(sys.argv[2])
link = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
link.bind(("", 7))
link.connect((address, 80))
while time.monotonic() < deadline:
    try:
        link.send(b"?")
    except OSError:
        pass
"""
# Dropped on its way out, a packet leaves no conntrack entry, so the next is a first packet again.
_METER = """
table inet flood {
    counter sent { }
    counter translated { }
    counter untranslated { }
    chain before { type filter hook output priority -150; udp sport 7 counter name sent; }
    chain after {
        type filter hook postrouting priority 0;
        udp sport 7 udp dport 80 counter name untranslated drop
        udp sport 7 counter name translated drop
    }
}
"""


def _counters(host: Host) -> dict[str, int]:
    listed = json.loads(host.run("nft", "--json", "list", "counters", "table", "inet", "flood").stdout)
    return {item["counter"]["name"]: item["counter"]["packets"] for item in listed["nftables"][1:]}


@contextmanager
def flood(host: Host, address: str, limit: float = 120) -> Iterator[dict[str, int]]:
    """Sends to UDP port 80. After the block, the dict counts "sent", "translated" and "untranslated"."""
    counts: dict[str, int] = {}
    host.run("nft", "-f", "-", stdin=_METER)
    try:
        command = host.command(sys.executable, "-ISc", _SENDER, address, str(limit * SLOWDOWN))
        with subprocess.Popen(command) as sender:
            try:
                until(lambda: _counters(host)["sent"], "the flood to begin")
                yield counts
            finally:
                sender.kill()
        counts.update(_counters(host))
    finally:
        host.run("nft", "delete", "table", "inet", "flood")
