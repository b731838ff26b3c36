"""The dummy link that ClusterIPs are bound to."""

import errno
from collections.abc import Iterable

from kpx.dataplane import addresses, netlink, sysctl
from kpx.dataplane.addresses import IPVS_LINK
from kpx.dataplane.iproute import iproute
from kpx.dataplane.netlink import NetlinkError
from kpx.errors import KpxError
from kpx.net import Family


def ensure_link(families: Iterable[Family]) -> None:
    if addresses.ipvs_link() is None:
        _add_link()
    if 6 in families:
        sysctl.write(f"net.ipv6.conf.{IPVS_LINK}.disable_ipv6", 0)


def _add_link() -> None:
    try:
        with iproute(f"add link {IPVS_LINK}") as route:
            route.link("add", ifname=IPVS_LINK, kind="dummy")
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
    with iproute(f"remove link {IPVS_LINK}") as links:
        links.link("del", index=link)
    return True
