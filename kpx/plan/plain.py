"""A short way to plan the commonest Service: one ClusterIP, one slice of ready endpoints, and no options.

A Service or slice with any other field set is not plain, so a new feature needs no change here.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from kpx.frontend import Frontend, Kind, Pool
from kpx.kube.objects import Service, Slice
from kpx.net import UDP, Key, family_of
from kpx.plan.node import NodeView

_PORTS, _ENDPOINTS = 4, 1000  # so few reach no limit
_SERVICE = Service("")
_SLICES = {family: Slice("", None, f"IPv{family}") for family in (4, 6)}
_CLUSTER_IP = Kind.ClusterIP  # an enum's attributes are slow


def plain_frontends(service: Service, slices: Sequence[Slice], node: NodeView) -> tuple[Frontend, ...]:
    """Empty unless the Service is plain, and so has no findings either."""
    if len(slices) != 1 or len(service.cluster_ips) != 1 or node.eject or node.missing_schedulers:
        return ()
    [part], [address], ports = slices, service.cluster_ips, service.ports
    family = family_of(address)
    options = replace(
        service, id="", uid="", created="", has_selector=False, cluster_ips=(), ports=(), origin="", labels=()
    )
    slice_options = replace(part, id="", service=None, ports=(), endpoints=(), changed_at="", origin="")
    if options != _SERVICE or slice_options != _SLICES[family] or family not in node.families:
        return ()
    if not (len(ports) == len(part.ports) <= _PORTS and 0 < len(part.endpoints) <= _ENDPOINTS):
        return ()
    ready = sorted({e.address for e in part.endpoints if e.ready and not (e.for_zones or e.for_nodes)})
    numbers = {(port.name, port.protocol): port.port for port in part.ports}
    frontends = {}
    for port in ports:
        number = numbers.pop((port.name, port.protocol), None)
        if not number or port.node_port or len(ready) != len(part.endpoints):
            return ()
        key, packed = Key(address, port.protocol, port.port), number.to_bytes(2)
        pool = Pool("cluster", tuple([each + packed for each in ready]))
        serving = pool.targets if port.protocol == UDP else ()
        frontends[key] = Frontend(
            key, _CLUSTER_IP, service.id, port.name, pool, scheduler=node.scheduler, serving=serving
        )
    return tuple(frontends.values()) if len(frontends) == len(ports) else ()
