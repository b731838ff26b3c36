"""Who sends a packet, as the node's rules see it."""

import socket
from contextlib import suppress
from typing import NamedTuple

from kpx.dataplane import netlink
from kpx.dataplane.addresses import GETROUTE
from kpx.diagnose.report import ClientKind
from kpx.diagnose.scene import Scene
from kpx.net import Family, family_of, is_loopback

KINDS: tuple[ClientKind, ...] = ("pod", "node", "outside")
_RTA_DST, _RTA_OIF = 1, 4  # <linux/rtnetlink.h>


class Client(NamedTuple):
    kind: ClientKind
    address: bytes | None
    detected: bool  # the rules take it for a pod, which needs a detect-local-mode that works


def node_addresses(scene: Scene) -> frozenset[bytes]:
    node = scene.snapshot.node
    return scene.model.rules.host_addresses.union(scene.model.view.addresses, node.addresses if node else ())


def in_pod_range(scene: Scene, address: bytes) -> bool:
    node = scene.snapshot.node
    ranges = (*scene.model.settings.cluster_cidrs, *(node.pod_cidrs if node else ()))
    return any(cidr.covers(address) for cidr in ranges)


def typical(scene: Scene, kind: ClientKind, family: Family) -> Client:
    """Any client of that kind. A pod is one on this node."""
    primary = next((a for a in scene.model.view.addresses if family_of(a) == family), None)
    detected = kind == "pod" and scene.model.rules.pods.detects(family)
    return Client(kind, primary if kind == "node" else None, detected)


def client_at(scene: Scene, address: bytes) -> Client:
    pods, node = scene.model.rules.pods, scene.snapshot.node
    detected = any(cidr.covers(address) for cidr in pods.cidrs)
    if address in node_addresses(scene) or is_loopback(address):
        return Client("node", address, detected)
    if pods.interface and scene.on_node:
        link, wanted = _link_towards(address), pods.interface
        detected = link.startswith(wanted[:-1]) if wanted.endswith("*") else link == wanted
    elif pods.interface and node:
        detected = any(cidr.covers(address) for cidr in node.pod_cidrs)
    return Client("pod" if detected or in_pod_range(scene, address) else "outside", address, detected)


def _link_towards(address: bytes) -> str:
    """A client's packets arrive on the link that the route back to it takes."""
    header = bytes((netlink.ADDRESS_FAMILY[family_of(address)], len(address) * 8)) + bytes(10)
    with suppress(netlink.NetlinkError, OSError), netlink.Socket(netlink.ROUTE, "look up a route") as route:
        for body in route.ask(GETROUTE, header + netlink.attr(_RTA_DST, address)):
            return socket.if_indextoname(netlink.read_native(netlink.attrs(body, 12).get(_RTA_OIF, b"")))
    return ""
