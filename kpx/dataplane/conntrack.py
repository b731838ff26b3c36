"""Ends UDP flows that conntrack would otherwise keep sending to where no endpoint is."""

from bisect import bisect_left
from collections.abc import Collection, Mapping

from kpx.dataplane import netlink
from kpx.dataplane.netlink import attr, native, nest
from kpx.frontend import Frontend, Key, frontend_for
from kpx.net import ANY, UDP, Family, make_target, split_target

# <linux/netfilter/nfnetlink_conntrack.h>
_GET, _DELETE = 0x101, 0x102
_ORIGINAL, _ID, _ZONE, _FILTER = 1, 12, 18, 25
_BY_DESTINATION, _BY_PROTOCOL, _BY_PORT = 1 << 1, 1 << 3, 1 << 5
_BATCH = 256


def parse_flow(body: bytes, size: int) -> tuple[bytes, bytes] | None:
    """A UDP flow's original destination and its reply source, as targets.

    The two tuples come first and have a fixed layout, and slicing is ten times faster than walking them.
    """
    protocol, reply = 28 + 2 * size, 4 + netlink.read_native(body[4:6])
    reply_port = reply + 32 + 2 * size
    if len(body) < reply_port + 2 or reply < protocol + 20 or body[protocol] != UDP:
        return None
    aim = body[20 + size : 20 + 2 * size] + body[protocol + 16 : protocol + 18]
    return aim, body[reply + 12 : reply + 12 + size] + body[reply_port : reply_port + 2]


def sweep(
    family: Family, keys: Collection[Key], live: Mapping[Key, Frontend], node: Collection[bytes]
) -> int:
    """Delete and count the stale flows aimed at these keys. `node` has the NodePort addresses."""
    size = len(ANY[family])
    aims = {
        make_target(address, key.port)
        for key in keys
        for address in (node if key.is_node_port else (key.address,))
        if len(address) == size
    }
    if not aims:
        return 0
    doing, header = "clean up conntrack", bytes((netlink.ADDRESS_FAMILY[family], 0, 0, 0))
    deleted, stale = 0, []
    # `live` is read once for each destination and batch, so that a long sweep follows later changes.
    owners: dict[bytes, Frontend | None] = {}
    with (
        netlink.Socket(netlink.NETFILTER, doing) as reader,
        netlink.Socket(netlink.NETFILTER, doing) as writer,
    ):
        for count, body in enumerate(reader.ask(_GET, header + _narrowing(aims), netlink.DUMP)):
            if not count % _BATCH:
                owners.clear()
            flow = parse_flow(body, size)
            if flow is None or flow[0] not in aims:
                continue
            if flow[0] not in owners:
                address, port = split_target(flow[0])
                owners[flow[0]] = frontend_for(Key(address, UDP, port), live, node)
            if _is_stale(*flow, owners[flow[0]]):
                stale.append((_DELETE, 0, header + _identity(body)))
            if len(stale) >= _BATCH:
                deleted += len(stale) - len(writer.write_each(stale))
                stale.clear()
        return deleted + len(stale) - len(writer.write_each(stale))


def _is_stale(aim: bytes, answerer: bytes, frontend: Frontend | None) -> bool:
    if frontend is None:
        return answerer != aim  # the address is no longer ours, so only translated flows are
    place = bisect_left(frontend.serving, answerer)
    return frontend.serving[place : place + 1] != (answerer,)


def _identity(body: bytes) -> bytes:
    """The original tuple must be there: a delete without one empties the whole table."""
    found = netlink.attrs(body, 4)
    return nest(_ORIGINAL, found[_ORIGINAL]) + b"".join(attr(k, found[k]) for k in (_ID, _ZONE) if k in found)


def _narrowing(aims: set[bytes]) -> bytes:
    """Ask the kernel to skip what it can. Never by IPv6 address: some kernels have that test inverted."""
    flags, address, port = _BY_PROTOCOL, b"", b""
    some = next(iter(aims))
    if all(aim[-2:] == some[-2:] for aim in aims):
        flags, port = flags | _BY_PORT, attr(3, some[-2:])
    if len(some) == 6 and all(aim[:4] == some[:4] for aim in aims):
        flags, address = flags | _BY_DESTINATION, nest(1, attr(2, some[:4]))
    return nest(_ORIGINAL, address, nest(2, attr(1, bytes((UDP,))), port)) + nest(_FILTER, native(1, flags))
