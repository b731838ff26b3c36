"""Short ways to write Kubernetes objects."""

from collections.abc import Mapping, Sequence
from typing import Any

from e2e.lab import addresses as plan
from e2e.lab.api import Object

SERVICE_NAME_LABEL = "kubernetes.io/service-name"


def _metadata(name: str, fields: dict[str, Any]) -> Object:
    """Take the metadata out of the fields."""
    keys = [key for key in ("namespace", "labels", "annotations") if key in fields]
    return {"name": name, **{key: fields.pop(key) for key in keys}}


def node(**fields: Any) -> Object:
    """The lab's Node. Fields are labels, annotations or spec fields."""
    addresses = [{"type": "InternalIP", "address": address} for address in plan.both(plan.NODE)]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": _metadata(plan.NODE_NAME, fields),
        "spec": {"podCIDR": plan.POD_CIDR, "podCIDRs": plan.both(plan.POD_CIDR), **fields},
        "status": {"addresses": addresses},
    }


def service(
    name: str,
    cluster_ips: str | Sequence[str],
    ports: Sequence[Mapping[str, Any]] = ({"port": 80},),
    ingress: Sequence[Mapping[str, Any]] = (),
    **fields: Any,
) -> Object:
    """A selectorless Service. Fields are namespace, labels, annotations or spec fields."""
    ips = [cluster_ips] if isinstance(cluster_ips, str) else list(cluster_ips)
    metadata = _metadata(name, fields)
    spec: Object = {"ports": list(ports)}
    if ips:
        spec |= {
            "clusterIP": ips[0],
            "clusterIPs": ips,
            "ipFamilies": ["IPv6" if ":" in ip else "IPv4" for ip in ips],
            "ipFamilyPolicy": "RequireDualStack" if len(ips) > 1 else "SingleStack",
        }
    manifest = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec | fields}
    if ingress:
        manifest["spec"] = {"type": "LoadBalancer", **spec, **fields}
        manifest["status"] = {"loadBalancer": {"ingress": list(ingress)}}
    return manifest


def endpoint(address: str, /, **fields: Any) -> Object:
    """An endpoint. Addresses in the pod ranges get their node's name; nodeName=None leaves it out."""
    conditions = {key: fields.pop(key) for key in ("ready", "serving", "terminating") if key in fields}
    return {"addresses": [address], "conditions": conditions, "nodeName": plan.node_of(address), **fields}


def endpoint_slice(
    service_name: str,
    endpoints: Sequence[str | Object] | None,
    ports: Sequence[Mapping[str, Any]] | None = ({"port": 8080},),
    name: str | None = None,
    **fields: Any,
) -> Object:
    """A slice of a Service. Its family is its first endpoint's, unless addressType is given."""
    entries = [endpoint(each) if isinstance(each, str) else each for each in endpoints or ()]
    ipv6 = bool(entries and ":" in entries[0]["addresses"][0])
    family = fields.pop("addressType", "IPv6" if ipv6 else "IPv4")
    metadata = _metadata(name or f"{service_name}-{family.lower()}", fields)
    metadata["labels"] = {SERVICE_NAME_LABEL: service_name, **metadata.get("labels", {})}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": family,
        "ports": ports and list(ports),
        "endpoints": None if endpoints is None else entries,
        **fields,
    }
