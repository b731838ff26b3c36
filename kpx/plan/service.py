"""One Service, its slices and the node give frontends and findings."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from kpx.frontend import MAX_TARGETS, Frontend, HealthCheck, Key, Kind, Scheduler
from kpx.kube.objects import PROXY_NAME_LABEL, Service, ServicePort, Slice
from kpx.net import ANY, UDP, Cidr, Family, family_of, outermost
from kpx.plan import annotations
from kpx.plan.endpoints import Candidates, offers
from kpx.plan.findings import Finding, about
from kpx.plan.node import NodeView
from kpx.plan.wiring import address_findings, describe_port, slice_findings

_ADDRESS_TYPES = {4: "IPv4", 6: "IPv6"}


class Plan(Struct, frozen=True, gc=False):
    frontends: tuple[Frontend, ...] = ()
    findings: tuple[Finding, ...] = ()
    health: HealthCheck | None = None


def skip_reason(service: Service, node: NodeView) -> str | None:
    """Why this proxy leaves the Service alone, if it does."""
    if service.type == "ExternalName":
        return "it is an ExternalName Service, which is only a DNS alias"
    if service.headless:
        return "it is headless (clusterIP: None), so clients get its endpoints from DNS"
    if service.proxy_name == (node.proxy_name or None):
        return None
    if service.proxy_name is None:
        return f"this proxy serves only Services labelled {PROXY_NAME_LABEL}={node.proxy_name}"
    return f"its label {PROXY_NAME_LABEL}={service.proxy_name} gives it to another proxy"


def candidates(port: ServicePort, family: Family, slices: Sequence[Slice], node: NodeView) -> Candidates:
    wanted = _ADDRESS_TYPES[family]
    weighted = [(part, annotations.weight(part, [])) for part in slices if part.address_type == wanted]
    return Candidates(offers(port, weighted), node)


def plan_service(service: Service, slices: Sequence[Slice], node: NodeView) -> Plan:
    if skip_reason(service, node):
        return Plan()
    findings = [*address_findings(service), *slice_findings(service, slices)]
    if service.external_ips and not node.external_ips:
        cause = "Its externalIPs get no rules: the feature gate AllowServiceExternalIPs is false."
        fix = "Use a LoadBalancer or NodePort Service instead."
        findings.append(about(service, "external-ips-disabled", "warning", cause, fix))
    for part in slices:
        annotations.weight(part, findings)
    scheduler = annotations.scheduler(service, node, findings)
    masquerade = annotations.masquerade(service, findings)
    if not service.cluster_ips:
        fix = "Set spec.clusterIP, or read the Service from a cluster, which assigns one."
        findings.append(
            about(service, "no-cluster-ip", "info", "It has no clusterIP yet, so it is skipped.", fix)
        )

    frontends: dict[Key, Frontend] = {}
    local_ready: dict[Family, int] = {}
    for cluster_ip in service.cluster_ips:
        family = family_of(cluster_ip)
        if family not in node.families:
            continue
        ready_here: set[bytes] = set()
        for port in service.ports:
            found = candidates(port, family, slices, node)
            for frontend in _frontends(service, port, cluster_ip, found, node, scheduler, masquerade):
                frontends.setdefault(frontend.key, frontend)
            if service.health_port:
                ready_here |= found.local_ready()
            if len(found.endpoints) > MAX_TARGETS:
                cause = f"Its {describe_port(port)} has over {MAX_TARGETS:,} endpoints, the most used."
                findings.append(about(service, "too-many-endpoints", "warning", cause, "Split the Service."))
        local_ready[family] = len(ready_here)
    checked = service.health_port and service.external_local and local_ready
    health = HealthCheck(service.health_port, local_ready) if checked else None
    return Plan(tuple(frontends.values()), tuple(dict.fromkeys(findings)), health)


def _frontends(
    service: Service,
    port: ServicePort,
    cluster_ip: bytes,
    found: Candidates,
    node: NodeView,
    scheduler: Scheduler | None,
    masquerade: bool,
) -> Iterator[Frontend]:
    """The strongest kind comes first, since a Service may name one address twice."""
    family = family_of(cluster_ip)
    cluster = found.pool("cluster")
    local = found.pool("local") if service.internal_local or service.external_local else cluster
    serving = found.serving() if port.protocol == UDP else ()
    if serving == cluster.targets:
        serving = cluster.targets  # one copy in memory

    def frontend(kind: Kind, address: bytes, number: int) -> Frontend:
        external = kind != Kind.ClusterIP
        is_local = service.external_local if external else service.internal_local
        balanced = kind == Kind.LoadBalancer
        return Frontend(
            key=Key(address, port.protocol, number),
            kind=kind,
            service=service.id,
            port_name=port.name,
            pool=local if is_local else cluster,
            inside_pool=cluster if external and is_local else None,
            reject=not cluster.targets,
            masquerade=masquerade or (external and not is_local),
            sources=_sources(service, family, node) if balanced else None,
            affinity=service.affinity,
            scheduler=scheduler,
            serving=serving,
            health_port=service.health_port if balanced else 0,
        )

    yield frontend(Kind.ClusterIP, cluster_ip, port.port)
    for address in _captured(service, family) if service.ingress else ():
        yield frontend(Kind.LoadBalancer, address, port.port)
    for address in service.external_ips if node.external_ips else ():
        if family_of(address) == family:
            yield frontend(Kind.ExternalIP, address, port.port)
    if port.node_port:
        yield frontend(Kind.NodePort, ANY[family], port.node_port)


def _captured(service: Service, family: Family) -> list[bytes]:
    """Packets for a Proxy address must really reach the load balancer."""
    return [
        i.address for i in service.ingress if i.address and not i.proxied and family_of(i.address) == family
    ]


def _sources(service: Service, family: Family, node: NodeView) -> tuple[Cidr, ...] | None:
    ranges = [cidr for cidr in service.source_ranges if cidr.family == family]
    if not ranges:
        return None
    # A node that holds the load balancer's address uses it as the source of its own requests.
    if any(cidr.covers(address) for cidr in ranges for address in node.addresses):
        ranges += map(Cidr.of, _captured(service, family))
    return outermost(ranges)
