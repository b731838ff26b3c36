"""Makes packets for virtual servers local, without which IPVS never sees them.

A ClusterIP is bound to a dummy link. An external address is not: it may be another node's, or
have other ports that are not ours. A routing rule for each port leads to a table in which just
the addresses served on that port are local.
"""

import errno
import socket
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kpx.dataplane import addresses, netlink
from kpx.dataplane.addresses import DELADDR, GETROUTE, IPVS_LINK, NEWADDR
from kpx.dataplane.ipvs.policy import Reach
from kpx.dataplane.netlink import ADDRESS_FAMILY, DUMP, NetlinkError, attr, attrs, native, read_native
from kpx.frontend import Key
from kpx.net import Family, family_of, format_address

# <linux/rtnetlink.h>, <linux/fib_rules.h>
_NEWROUTE, _DELROUTE, _NEWRULE, _DELRULE, _GETRULE = 24, 25, 32, 33, 34
_ROUTE_AND_RULE_GROUPS = (7, 11, 8, 19)
_TO_TABLE, _GOTO, _NOP = 1, 2, 3
_LOCAL_ROUTE, _HOST_SCOPE, _NO_DAD, _LOOPBACK = 2, 254, 2, 1
_FAMILY: dict[int, Family] = {socket.AF_INET: 4, socket.AF_INET6: 6}

OWNER = 107  # the `proto` of our rules and routes, and the first byte of our table numbers
# The node's own packets skip the port rules: IPVS sees those anyway, and they need their usual source.
_SKIP, _PORTS, _RESUME = 96, 97, 98


class Bound(NamedTuple):
    address: bytes

    def __str__(self) -> str:
        return f"address {format_address(self.address)} on {IPVS_LINK}"


class LocalRoute(NamedTuple):
    address: bytes
    table: int

    def __str__(self) -> str:
        return f"local route {format_address(self.address)} in table {self.table}"


class Rule(NamedTuple):
    family: Family
    priority: int
    table: int

    def __str__(self) -> str:
        port = f" for port {self.table & 0xFFFF}, to table {self.table}" if self.table else ""
        return f"IPv{self.family} routing rule {self.priority}{port}"


Part = Bound | LocalRoute | Rule


def parts(key: Key, reach: Reach | None) -> tuple[Part, ...]:
    if reach == "bound":
        return (Bound(key.address),)
    if reach != "steered":
        return ()
    family, table = key.family, OWNER << 24 | key.protocol << 16 | key.port
    return (
        LocalRoute(key.address, table),
        Rule(family, _SKIP, 0),
        Rule(family, _PORTS, table),
        Rule(family, _RESUME, 0),
    )


def _body(part: Part, link: int) -> bytes:
    if isinstance(part, Rule):
        detail, action = b"", _NOP
        if part.priority == _SKIP:
            detail, action = netlink.text(3, "lo") + native(4, _RESUME), _GOTO
        elif part.table:
            port = part.table & 0xFFFF
            detail = (
                native(15, part.table)
                + native(22, part.table >> 16 & 0xFF, 1)
                + native(24, port << 16 | port)
            )
            action = _TO_TABLE
        header = bytes((ADDRESS_FAMILY[part.family], 0, 0, 0, 0, 0, 0, action, 0, 0, 0, 0))
        return header + native(6, part.priority) + native(21, OWNER, 1) + detail
    family, bits = ADDRESS_FAMILY[family_of(part.address)], len(part.address) * 8
    if isinstance(part, Bound):
        return (
            bytes((family, bits, _NO_DAD, 0))
            + native(0, link)[4:]
            + attr(2, part.address)
            + attr(1, part.address)
        )
    header = bytes((family, bits, 0, 0, 0, OWNER, _HOST_SCOPE, _LOCAL_ROUTE, 0, 0, 0, 0))
    return header + attr(1, part.address) + native(4, _LOOPBACK) + native(15, part.table)


def parse_route(body: bytes) -> LocalRoute | None:
    if len(body) < 12 or body[5] != OWNER:
        return None
    found = attrs(body, 12)
    table = read_native(found.get(15, b""))
    return LocalRoute(found[1], table) if table >> 24 == OWNER and 1 in found else None


def parse_rule(body: bytes) -> Rule | None:
    found = attrs(body, 12)
    if read_native(found.get(21, b"")) != OWNER or body[0] not in _FAMILY:
        return None
    return Rule(_FAMILY[body[0]], read_native(found.get(6, b"")), read_native(found.get(15, b"")))


def read_parts(route: netlink.Socket) -> set[Part]:
    """Our rules and routes, and every address on the link, whoever put it there."""
    link = addresses.ipvs_link()
    found: set[Part | None] = {Bound(a.address) for a in addresses.link_addresses(route) if a.link == link}
    found.update(map(parse_rule, route.ask(_GETRULE, bytes(12), DUMP)))
    found.update(map(parse_route, route.ask(GETROUTE, bytes(12), DUMP)))
    return set(filter(None, found))


class Delivery:
    def __init__(self) -> None:
        self.reach: dict[Key, Reach] = {}
        self.present: set[Part] = set()
        self._users: Counter[Part] = Counter()
        self._unsettled: set[Part] = set()
        self._route = netlink.Socket(netlink.ROUTE, "make Service addresses local")
        self._removals = netlink.Socket(netlink.ROUTE, "watch addresses and routes")
        self._removals.filter(netlink.TYPE_FIELD, (DELADDR, _DELROUTE, _DELRULE), keep=True)
        self._removals.join(*addresses.ADDRESS_GROUPS, *_ROUTE_AND_RULE_GROUPS)

    def close(self) -> None:
        self._route.close()
        self._removals.close()

    def read(self) -> set[Part]:
        while self._removals.notification() is not None:
            pass
        return read_parts(self._route)

    def adopt(self, ours: set[Part]) -> None:
        self.reach, self.present, self._unsettled = {}, ours, set(ours)
        self._users.clear()

    def assign(self, key: Key, reach: Reach | None) -> None:
        if self.reach.get(key) == reach:
            return
        old, new = parts(key, self.reach.pop(key, None)), parts(key, reach)
        self._users.subtract(old)
        self._users.update(new)
        self._unsettled.update(old, new)
        if reach:
            self.reach[key] = reach

    def add_missing(self) -> dict[Part, NetlinkError]:
        """Returns those that the kernel refused."""
        missing = [part for part in self._unsettled if self._users[part] and part not in self.present]
        # The rules that skip come first, and go last.
        missing.sort(key=lambda part: isinstance(part, Rule) and part.priority == _PORTS)
        flags = netlink.CREATE | netlink.EXCL
        refused = self._send(missing, (NEWADDR, _NEWROUTE, _NEWRULE), flags, (errno.EEXIST,))
        self.present.update(part for part in missing if part not in refused)
        return refused

    def remove_unused(self) -> list[Part]:
        unused = [part for part in self._unsettled if not self._users[part] and part in self.present]
        unused.sort(key=lambda part: not (isinstance(part, Rule) and part.priority == _PORTS))
        gone = (errno.ENOENT, errno.ESRCH, errno.EADDRNOTAVAIL, errno.ENODEV)
        for error in self._send(unused, (DELADDR, _DELROUTE, _DELRULE), 0, gone).values():
            raise error
        self.present.difference_update(unused)
        for part in self._unsettled:
            if not self._users[part]:
                del self._users[part]
        self._unsettled = set()
        return unused

    def _send(
        self, batch: list[Part], kinds: tuple[int, int, int], flags: int, harmless: tuple[int, ...]
    ) -> dict[Part, NetlinkError]:
        if not batch:
            return {}
        link, kind = addresses.ipvs_link() or 0, dict(zip((Bound, LocalRoute, Rule), kinds, strict=True))
        failures = self._route.write_each((kind[type(p)], flags, _body(p, link)) for p in batch)
        return {
            batch[position]: NetlinkError(code, f"{'add' if flags else 'remove'} {batch[position]}")
            for position, code in failures.items()
            if code not in harmless
        }

    def lost(self) -> str | None:
        """Something that we need and that another program removed, if there is one."""
        while (data := self._removals.notification()) is not None:
            if not data:
                return "changes to addresses or routes were missed"
            for part in _removed_parts(data):
                if part in self.present:
                    return f"{part} was removed"
        return None


def _removed_parts(data: bytes) -> Iterator[Part | None]:
    for kind, _, _, body in netlink.each_message(data):
        if kind != DELADDR:
            yield parse_route(body) if kind == _DELROUTE else parse_rule(body)
        elif (found := addresses.parse(body)).link == addresses.ipvs_link() or not _exists(found.link):
            yield Bound(found.address)


def _exists(link: int) -> bool:
    try:
        return bool(socket.if_indextoname(link))
    except OSError:
        return False
