"""The dummy link that ClusterIPs are bound to."""

import errno
from collections.abc import Iterable

from kpx.dataplane import addresses, netlink, sysctl
from kpx.dataplane.addresses import IPVS_LINK
from kpx.dataplane.netlink import NetlinkError, nest, text
from kpx.errors import KpxError
from kpx.net import Family

_NEWLINK, _NAME, _INFO, _KIND = 16, 3, 18, 1  # <linux/rtnetlink.h>, <linux/if_link.h>


def ensure_link(families: Iterable[Family]) -> None:
    """It stays down, so that it neither sends nor gains an address of its own."""
    if addresses.ipvs_link() is None:
        _add_link()
    if 6 in families:
        sysctl.write(f"net.ipv6.conf.{IPVS_LINK}.disable_ipv6", 0)


def _add_link() -> None:
    """Packed by hand, since importing pyroute2 would add 0.3 s and 22 MB to a node's first start."""
    body = bytes(16) + text(_NAME, IPVS_LINK) + nest(_INFO, text(_KIND, "dummy"))
    try:
        with netlink.Socket(netlink.ROUTE, f"add link {IPVS_LINK}") as route:
            list(route.ask(_NEWLINK, body, netlink.ACK | netlink.CREATE | netlink.EXCL))
    except NetlinkError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise KpxError(
            "this kernel has no dummy links, which IPVS mode needs. Run `modprobe dummy`"
        ) from None


def remove_link_if_bare() -> bool:
    link = addresses.ipvs_link()
    with netlink.Socket(netlink.ROUTE, "list addresses") as route:
        if link is None or link in {found.link for found in addresses.link_addresses(route)}:
            return False
    import pyroute2

    try:
        with pyroute2.IPRoute() as links:
            links.link("del", index=link)
    except pyroute2.NetlinkError as error:
        raise NetlinkError(error.code, f"remove link {IPVS_LINK}") from None
    return True
