"""One object's JSON into its lean form."""

from collections.abc import Callable, Iterable
from sys import intern
from typing import Any, TypeVar

import msgspec

from kpx.kube import wire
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
)
from kpx.net import PROTOCOLS, Cidr, is_loopback, parse_address

T = TypeVar("T")

DEFAULT_AFFINITY = 10800
_NO_ANNOTATIONS = wire.Annotations()
_NO_CONDITIONS = wire.Conditions()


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
        name, namespace = meta["name"], meta.get("namespace") or "default"
    except (ValueError, RecursionError, LookupError, TypeError):
        return "(unnamed)"
    return f"{namespace}/{name}" if kind in ("Service", "EndpointSlice") else str(name)


def _name(meta: wire.Metadata) -> str:
    if not meta.name:
        raise ValueError("metadata.name is missing")
    return meta.name


def _id(meta: wire.Metadata) -> str:
    return intern(f"{meta.namespace or 'default'}/{_name(meta)}")


def _each(
    parse: Callable[[str], T], texts: Iterable[str] | None, field: str, problems: list[str]
) -> tuple[T, ...]:
    values = []
    for text in texts or ():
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


def _ingress(status: wire.ServiceStatus | None, problems: list[str]) -> tuple[Ingress, ...]:
    entries = []
    for entry in (status and status.load_balancer and status.load_balancer.ingress) or ():
        found = _each(_frontend_address, [entry.ip] if entry.ip else (), "ingress", problems)
        if found or entry.hostname:
            entries.append(
                Ingress(found[0] if found else None, entry.ip_mode == "Proxy", entry.hostname or "")
            )
    return tuple(entries)


def _service(raw: wire.Service, origin: str) -> Service:
    meta, spec = raw.metadata, raw.spec or wire.ServiceSpec()
    problems: list[str] = []
    texts = spec.cluster_ips or ([spec.cluster_ip] if spec.cluster_ip else [])
    headless = "None" in texts
    affinity = 0
    if spec.session_affinity == "ClientIP":
        config = spec.session_affinity_config
        affinity = (config and config.client_ip and config.client_ip.timeout_seconds) or DEFAULT_AFFINITY
    notes = meta.annotations or _NO_ANNOTATIONS
    labels = meta.labels or {}
    return Service(
        id=_id(meta),
        uid=meta.uid or "",
        created=intern(meta.creation_timestamp or ""),
        type=spec.type or "ClusterIP",
        headless=headless,
        has_selector=bool(spec.selector),
        proxy_name=(labels[PROXY_NAME_LABEL] or "") if PROXY_NAME_LABEL in labels else None,
        cluster_ips=() if headless else tuple(map(_frontend_address, texts)),
        ip_families=() if texts else tuple(spec.ip_families or ()),
        ports=tuple(
            [
                ServicePort(
                    intern(p.name or ""),
                    PROTOCOLS[p.protocol or "TCP"],
                    p.port,
                    p.node_port or 0,
                    p.target_port,
                )
                for p in spec.ports or ()
            ]
        ),
        external_ips=_each(_frontend_address, spec.external_ips, "externalIPs", problems),
        ingress=_ingress(raw.status, problems),
        # No range is skipped: leaving out the only one would open the address to everyone.
        source_ranges=tuple(map(Cidr.parse, spec.load_balancer_source_ranges or ())),
        internal_local=spec.internal_traffic_policy == "Local",
        external_local=spec.external_traffic_policy == "Local",
        health_port=spec.health_check_node_port or 0,
        affinity=affinity,
        scheduler=notes.scheduler,
        masquerade=notes.masquerade,
        problems=tuple(problems),
        origin=origin,
        eject=notes.eject,
        drain=notes.drain,
        labels=tuple(sorted([(intern(key), intern(value or "")) for key, value in labels.items()])),
    )


def _endpoints(raw: wire.Slice, problems: list[str]) -> tuple[Endpoint, ...]:
    size = 4 if raw.address_type == "IPv4" else 16
    endpoints = []
    for entry in raw.endpoints or ():
        if not entry.addresses:
            continue
        try:
            address = parse_address(entry.addresses[0])
        except ValueError as error:
            problems.append(f"endpoints: {error}")
            continue
        if len(address) != size:
            problems.append(f"endpoints: {entry.addresses[0]} is not an {raw.address_type} address")
            continue
        state, hints, ref = entry.conditions or _NO_CONDITIONS, entry.hints, entry.target_ref
        endpoints.append(
            Endpoint(
                address,
                state.ready is not False,
                state.serving is not False,
                state.terminating is True,
                intern(entry.node_name) if entry.node_name else None,
                tuple([intern(hint.name) for hint in hints.for_zones or ()]) if hints else (),
                tuple([intern(hint.name) for hint in hints.for_nodes or ()]) if hints else (),
                (ref.name or "") if ref and ref.kind == "Pod" else "",
            )
        )
    return tuple(endpoints)


def _slice(raw: wire.Slice, origin: str) -> Slice:
    meta = raw.metadata
    labels, notes = meta.labels or {}, meta.annotations or _NO_ANNOTATIONS
    name = labels.get(SERVICE_NAME_LABEL)
    problems: list[str] = []
    return Slice(
        id=_id(meta),
        service=intern(f"{meta.namespace or 'default'}/{name}") if name else None,
        address_type=raw.address_type,
        ports=tuple(
            [SlicePort(intern(p.name or ""), PROTOCOLS[p.protocol or "TCP"], p.port) for p in raw.ports or ()]
        ),
        endpoints=() if raw.address_type == "FQDN" else _endpoints(raw, problems),
        weight=notes.weight,
        changed_at=notes.changed_at or "",
        stray_labels=() if name else tuple((key, value or "") for key, value in labels.items()),
        problems=tuple(problems),
        origin=origin,
        mirrored=labels.get(MANAGED_BY_LABEL) == MIRRORING_CONTROLLER,
        backup=notes.backup,
    )


def _node(raw: wire.Node, origin: str) -> Node:
    spec = raw.spec or wire.NodeSpec()
    listed = (raw.status and raw.status.addresses) or []
    texts = [a.address for kind in ("InternalIP", "ExternalIP") for a in listed if a.type == kind]
    return Node(
        id=_name(raw.metadata),
        zone=(raw.metadata.labels or {}).get("topology.kubernetes.io/zone") or "",
        addresses=_each(parse_address, texts, "addresses", []),
        pod_cidrs=tuple(map(Cidr.parse, spec.pod_cidrs or ([spec.pod_cidr] if spec.pod_cidr else []))),
        eligible=not raw.metadata.deletion_timestamp
        and all(taint.key != "ToBeDeletedByClusterAutoscaler" for taint in spec.taints or ()),
        origin=origin,
    )


def _service_cidr(raw: wire.ServiceCidr, origin: str) -> ServiceCidr:
    return ServiceCidr(
        _name(raw.metadata), tuple(map(Cidr.parse, (raw.spec and raw.spec.cidrs) or ())), origin
    )


_KINDS: dict[ObjectKind, tuple[msgspec.json.Decoder[Any], Callable[[Any, str], Object]]] = {
    "Service": (msgspec.json.Decoder(wire.Service), _service),
    "EndpointSlice": (msgspec.json.Decoder(wire.Slice), _slice),
    "Node": (msgspec.json.Decoder(wire.Node), _node),
    "ServiceCIDR": (msgspec.json.Decoder(wire.ServiceCidr), _service_cidr),
}
