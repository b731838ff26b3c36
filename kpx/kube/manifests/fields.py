"""Fields that the API does not have. They are usually typing mistakes, and change what an object means."""

from collections.abc import Iterator
from typing import Any

Shape = dict[str, "Shape"]  # an empty one is not looked into


def _shape(names: str, **nested: Shape) -> Shape:
    leaves: Shape = {name: {} for name in names.split()}
    return leaves | nested


_METADATA = _shape(
    "name generateName namespace selfLink uid resourceVersion generation creationTimestamp deletionTimestamp "
    "deletionGracePeriodSeconds labels annotations ownerReferences finalizers managedFields"
)
_PORT = _shape("name protocol port appProtocol")
_ADDRESS = _shape("ip hostname nodeName targetRef")
_SHAPES = {
    "Service": _shape(
        "apiVersion kind",
        metadata=_METADATA,
        spec=_shape(
            "selector clusterIP clusterIPs type externalIPs sessionAffinity loadBalancerIP externalName "
            "loadBalancerSourceRanges externalTrafficPolicy healthCheckNodePort publishNotReadyAddresses "
            "ipFamilies ipFamilyPolicy allocateLoadBalancerNodePorts loadBalancerClass internalTrafficPolicy "
            "trafficDistribution",
            ports=_shape("targetPort nodePort") | _PORT,
            sessionAffinityConfig=_shape("", clientIP=_shape("timeoutSeconds")),
        ),
        status=_shape("conditions", loadBalancer=_shape("", ingress=_shape("ip hostname ipMode ports"))),
    ),
    "EndpointSlice": _shape(
        "apiVersion kind addressType",
        metadata=_METADATA,
        ports=_PORT,
        endpoints=_shape(
            "addresses hostname targetRef deprecatedTopology nodeName zone",
            conditions=_shape("ready serving terminating"),
            hints=_shape("forZones forNodes"),
        ),
    ),
    "Endpoints": _shape(
        "apiVersion kind",
        metadata=_METADATA,
        subsets=_shape("", addresses=_ADDRESS, notReadyAddresses=_ADDRESS, ports=_PORT),
    ),
}


def unknown_fields(kind: str, body: dict[str, Any]) -> Iterator[str]:
    pending: list[tuple[str, Any, Shape]] = [("", body, _SHAPES[kind])] if kind in _SHAPES else []
    for prefix, value, shape in pending:
        for mapping in value if isinstance(value, list) else [value]:
            for name, child in mapping.items() if isinstance(mapping, dict) else ():
                if name not in shape:
                    yield prefix + name[:64]
                elif shape[name]:
                    pending.append((f"{prefix}{name}.", child, shape[name]))
