"""One object's JSON into its lean form, and the rules for that, which kpx.kube.objects.protobuf shares.

A part of an object may be a struct of kpx.kube.objects.wire or a protobuf message with the same field names.
In a message an absent field is empty rather than None.
"""

import re
from collections.abc import Callable, Iterable
from socket import AF_INET, inet_pton
from sys import intern
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from kpx.kube.objects import (
    MANAGED_BY_LABEL,
    MIRRORING_CONTROLLER,
    PROXY_NAME_LABEL,
    SERVICE_NAME_LABEL,
    Endpoint,
    Ingress,
    Node,
    Object,
    ObjectKind,
    Service,
    ServiceCidr,
    ServicePort,
    Slice,
    SlicePort,
    Unusable,
    wire,
)
from kpx.net import PROTOCOLS, Cidr, is_loopback, parse_address

T = TypeVar("T")

DEFAULT_AFFINITY = 10800
_NO_ANNOTATIONS = wire.Annotations()
_SERVICE_ANNOTATIONS = set(wire.Annotations.__struct_fields__).intersection(Service.__struct_fields__)
_NO_CONDITIONS = wire.Conditions()
_ADDRESS_SIZES = {"IPv4": 4, "IPv6": 16}
_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_FQDN = re.compile(rf"{_LABEL}(?:\.{_LABEL})+")


def decode(kind: ObjectKind, raw: bytes | msgspec.Raw, origin: str = "") -> Object:
    """Never raises: JSON that does not fit the kind comes back as Unusable."""
    decoder, convert = _KINDS[kind]
    try:
        return convert(decoder.decode(raw), origin)
    except (ValueError, RecursionError) as error:
        return Unusable(identify(kind, raw), kind, str(error), origin)


def identify(kind: ObjectKind, raw: bytes | msgspec.Raw) -> str:
    """The object's id, read however broken the rest of it is."""
    try:
        meta = msgspec.json.decode(raw)["metadata"]
        name, namespace = meta["name"], meta.get("namespace")
    except (ValueError, RecursionError, LookupError, TypeError):
        return "(unnamed)"
    return id_of(kind, namespace, name)


def id_of(kind: ObjectKind, namespace: object, name: object) -> str:
    return f"{namespace or 'default'}/{name}" if kind in ("Service", "EndpointSlice") else str(name)


def _name(meta: wire.Metadata) -> str:
    if not meta.name:
        raise ValueError("metadata.name is missing")
    return meta.name


def _id(meta: wire.Metadata) -> str:
    return intern(f"{meta.namespace or 'default'}/{_name(meta)}")


def _each(
    parse: Callable[[str], T], texts: Iterable[str] | None, field: str, problems: list[str]
) -> tuple[T, ...]:
    if not texts:
        return ()
    values = []
    for text in texts:
        try:
            values.append(parse(text))
        except ValueError as error:
            problems.append(f"{field}: {error}")
    return tuple(values)


def _frontend_address(text: str) -> bytes:
    address = parse_address(text)
    if not any(address) or is_loopback(address):
        raise ValueError(f"{text} cannot be a Service address")
    return address


def ingress(status: wire.ServiceStatus | None) -> tuple[tuple[Ingress, ...], tuple[str, ...]]:
    """The load balancer's entries, and the problems with those that are left out."""
    problems: list[str] = []
    entries = []
    for entry in (status and status.load_balancer and status.load_balancer.ingress) or ():
        found = _each(_frontend_address, [entry.ip] if entry.ip else (), "ingress", problems)
        if found or entry.hostname:
            entries.append(
                Ingress(found[0] if found else None, entry.ip_mode == "Proxy", entry.hostname or "")
            )
    return tuple(entries), tuple(problems)


def service_port(raw: wire.ServicePort) -> ServicePort:
    protocol = PROTOCOLS[raw.protocol or "TCP"]
    return ServicePort(intern(raw.name or ""), protocol, raw.port, raw.node_port or 0, raw.target_port)


def service(
    meta: wire.Metadata,
    spec: wire.ServiceSpec,
    ports: tuple[ServicePort, ...],
    balancer: tuple[tuple[Ingress, ...], tuple[str, ...]],
    origin: str = "",
) -> Service:
    texts = (spec.cluster_ips or [])[:] or ([spec.cluster_ip] if spec.cluster_ip else [])
    headless = "None" in texts
    affinity = 0
    if spec.session_affinity == "ClientIP":
        config = spec.session_affinity_config
        affinity = (config and config.client_ip and config.client_ip.timeout_seconds) or DEFAULT_AFFINITY
    labels = meta.labels or {}
    # Python makes a call of over 15 keywords through a dictionary, so what few Services have comes later.
    found = Service(
        _id(meta),
        uid=meta.uid or "",
        created=intern(meta.creation_timestamp or ""),
        type=intern(spec.type or "ClusterIP"),
        headless=headless,
        has_selector=bool(spec.selector),
        cluster_ips=() if headless else tuple(map(_frontend_address, texts)),
        ports=ports,
        ingress=balancer[0],
        internal_local=spec.internal_traffic_policy == "Local",
        external_local=spec.external_traffic_policy == "Local",
        health_port=spec.health_check_node_port or 0,
        affinity=affinity,
        origin=origin,
        labels=tuple(sorted([(intern(key), value or "") for key, value in labels.items()])),
    )
    external_ips, ranges = spec.external_ips, spec.load_balancer_source_ranges
    if external_ips or ranges or balancer[1] or not texts or PROXY_NAME_LABEL in labels:
        problems: list[str] = []
        found = replace(
            found,
            proxy_name=(labels[PROXY_NAME_LABEL] or "") if PROXY_NAME_LABEL in labels else None,
            ip_families=() if texts else tuple(spec.ip_families or ()),
            external_ips=_each(_frontend_address, external_ips, "externalIPs", problems),
            # No range is skipped: leaving out the only one would open the address to everyone.
            source_ranges=tuple(map(Cidr.parse, ranges or ())),
            problems=(*problems, *balancer[1]),
        )
    if notes := meta.annotations:
        return replace(found, **{name: getattr(notes, name) for name in _SERVICE_ANNOTATIONS})
    return found


def slice_port(raw: wire.SlicePort) -> SlicePort:
    return SlicePort(intern(raw.name or ""), PROTOCOLS[raw.protocol or "TCP"], raw.port)


def endpoint_address(text: str, address_type: str, problems: list[str]) -> bytes | None:
    if address_type == "IPv4":
        try:  # a quarter of a million of these may be on the way to the first rule
            return inet_pton(AF_INET, text)
        except (OSError, ValueError):
            pass
    elif address_type == "FQDN":
        if len(name := text.removesuffix(".")) <= 253 and _FQDN.fullmatch(name):
            return name.encode()
        problems.append(f"endpoints: {text[:64]!r} is not a fully qualified domain name in lower case")
        return None
    try:
        address = parse_address(text)
    except ValueError as error:
        problems.append(f"endpoints: {error}")
        return None
    if len(address) != _ADDRESS_SIZES.get(address_type):
        problems.append(f"endpoints: {text} is not an {address_type} address")
        return None
    return address


def conditions(raw: wire.Conditions) -> tuple[bool, bool, bool]:
    """Ready, serving and terminating."""
    return raw.ready is not False, raw.serving is not False, raw.terminating is True


def hints(raw: wire.Hints) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The zones and the nodes."""
    return (
        tuple([intern(hint.name) for hint in raw.for_zones or ()]),
        tuple([intern(hint.name) for hint in raw.for_nodes or ()]),
    )


def endpoint_slice(
    meta: wire.Metadata,
    address_type: str,
    ports: tuple[SlicePort, ...],
    endpoints: list[Endpoint],
    problems: list[str],
    origin: str = "",
) -> Slice:
    labels, notes = meta.labels or {}, meta.annotations or _NO_ANNOTATIONS
    name = labels.get(SERVICE_NAME_LABEL)
    by_name = address_type == "FQDN"
    if by_name and notes.resolve is None:
        endpoints, problems = [], []
    return Slice(
        id=_id(meta),
        service=intern(f"{meta.namespace or 'default'}/{name}") if name else None,
        address_type=address_type,
        ports=ports,
        endpoints=() if by_name else tuple(endpoints),
        weight=notes.weight,
        changed_at=notes.changed_at or "",
        stray_labels=() if name else tuple((key, value or "") for key, value in labels.items()),
        problems=tuple(problems),
        origin=origin,
        mirrored=labels.get(MANAGED_BY_LABEL) == MIRRORING_CONTROLLER,
        backup=notes.backup,
        resolve=notes.resolve,
        names=tuple(endpoints) if by_name else (),
    )


def node(meta: wire.Metadata, spec: wire.NodeSpec, status: wire.NodeStatus | None, origin: str = "") -> Node:
    listed = (status and status.addresses) or []
    texts = [a.address for kind in ("InternalIP", "ExternalIP") for a in listed if a.type == kind]
    return Node(
        id=_name(meta),
        zone=(meta.labels or {}).get("topology.kubernetes.io/zone") or "",
        addresses=_each(parse_address, texts, "addresses", []),
        pod_cidrs=tuple(map(Cidr.parse, spec.pod_cidrs or ([spec.pod_cidr] if spec.pod_cidr else []))),
        eligible=not meta.deletion_timestamp
        and all(taint.key != "ToBeDeletedByClusterAutoscaler" for taint in spec.taints or ()),
        origin=origin,
    )


def service_cidr(meta: wire.Metadata, spec: wire.ServiceCidrSpec | None, origin: str = "") -> ServiceCidr:
    return ServiceCidr(_name(meta), tuple(map(Cidr.parse, (spec and spec.cidrs) or ())), origin)


def _service(raw: wire.Service, origin: str) -> Service:
    spec = raw.spec or wire.ServiceSpec()
    return service(
        raw.metadata, spec, tuple(map(service_port, spec.ports or ())), ingress(raw.status), origin
    )


def _slice(raw: wire.Slice, origin: str) -> Slice:
    problems: list[str] = []
    endpoints = []
    for entry in raw.endpoints or ():
        if entry.addresses and (address := endpoint_address(entry.addresses[0], raw.address_type, problems)):
            host, target = intern(entry.node_name or "") or None, entry.target_ref
            ready, serving, terminating = conditions(entry.conditions or _NO_CONDITIONS)
            zones, nodes = hints(entry.hints) if entry.hints else ((), ())
            pod = (target.name or "") if target and target.kind == "Pod" else ""
            endpoints.append(Endpoint(address, ready, serving, terminating, host, zones, nodes, pod))
    ports = tuple(map(slice_port, raw.ports or ()))
    return endpoint_slice(raw.metadata, raw.address_type, ports, endpoints, problems, origin)


def _node(raw: wire.Node, origin: str) -> Node:
    return node(raw.metadata, raw.spec or wire.NodeSpec(), raw.status, origin)


def _service_cidr(raw: wire.ServiceCidr, origin: str) -> ServiceCidr:
    return service_cidr(raw.metadata, raw.spec, origin)


_KINDS: dict[ObjectKind, tuple[msgspec.json.Decoder[Any], Callable[[Any, str], Object]]] = {
    "Service": (msgspec.json.Decoder(wire.Service), _service),
    "EndpointSlice": (msgspec.json.Decoder(wire.Slice), _slice),
    "Node": (msgspec.json.Decoder(wire.Node), _node),
    "ServiceCIDR": (msgspec.json.Decoder(wire.ServiceCidr), _service_cidr),
}
