"""One Service, its slices and the node give frontends and findings."""

from collections.abc import Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kpx.frontend import MAX_TARGETS, Frontend, HealthCheck, ipvs_scheduler
from kpx.kube.objects import HEADLESS_LABEL, PROXY_NAME_LABEL, Service, ServicePort, Slice
from kpx.net import TCP, UDP, Family, family_of
from kpx.plan import limits, names
from kpx.plan.checks import Checking, check_findings, is_dns
from kpx.plan.endpoints import Candidates
from kpx.plan.failing import (
    NO_VERDICTS,
    Fault,
    Standing,
    TcpPort,
    Usable,
    Verdicts,
    failing_findings,
    failover_findings,
)
from kpx.plan.findings import Finding, about
from kpx.plan.frontends import frontends_of
from kpx.plan.node import NodeView
from kpx.plan.plain import plain_frontends
from kpx.plan.ports import Group, Grouped
from kpx.plan.ports import PortPools as PortPools
from kpx.plan.wiring import address_findings, describe_port, slice_findings

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Plan(Struct, frozen=True, gc=False):
    frontends: tuple[Frontend, ...] = ()
    findings: tuple[Finding, ...] = ()
    health: HealthCheck | None = None
    ejects: bool = False  # it routes around failing endpoints
    ejected: frozenset[bytes] = frozenset()  # failing targets that take no new connections
    failing: Mapping[bytes, Fault] = _NOTHING  # the verdicts on what is still an endpoint
    usable: Mapping[TcpPort, Usable] = _NOTHING  # with ejection or backups only
    dns: Mapping[TcpPort, Usable] = _NOTHING  # the same for its DNS ports
    checking: Checking | None = None
    standings: Mapping[bytes, Standing] = _NOTHING  # by address
    has_backup: bool = False
    on_backup: bool = False
    fails_back: bool = False


def skip_reason(service: Service, node: NodeView) -> str | None:
    """Why this proxy leaves the Service alone, if it does."""
    if service.type == "ExternalName":
        return "it is an ExternalName Service, which is only a DNS alias"
    if service.headless:
        return "it is headless (clusterIP: None), so clients get its endpoints from DNS"
    if HEADLESS_LABEL in dict(service.labels):
        return f"its label {HEADLESS_LABEL} tells proxies to leave it alone"
    if service.proxy_name == (node.proxy_name or None):
        return None
    if service.proxy_name is None:
        return f"this proxy serves only Services labelled {PROXY_NAME_LABEL}={node.proxy_name}"
    return f"its label {PROXY_NAME_LABEL}={service.proxy_name} gives it to another proxy"


def candidates(
    port: ServicePort,
    family: Family,
    slices: Sequence[Slice],
    node: NodeView,
    service: Service | None = None,
    verdicts: Verdicts = NO_VERDICTS,
) -> Candidates:
    """Without the Service, its annotations are not heeded. For many ports, keep one PortPools."""
    return PortPools(service, slices, node, verdicts).candidates(port, family)


def plan_service(
    service: Service, slices: Sequence[Slice], node: NodeView, verdicts: Verdicts = NO_VERDICTS
) -> Plan:
    if skip_reason(service, node):
        return Plan()
    if verdicts is NO_VERDICTS and (plain := plain_frontends(service, slices, node)):
        return Plan(plain)
    findings: list[Finding] = []
    read = limits.slices_within_limit(service, slices, findings)
    findings += islice(address_findings(service), limits.MAX_FINDINGS)
    findings += islice(slice_findings(service, read), limits.MAX_FINDINGS)
    if has_names := any(part.resolve is not None for part in read):
        findings += islice(names.name_findings(service, read), limits.MAX_FINDINGS)
    if service.external_ips and not node.external_ips:
        cause = "Its externalIPs get no rules: the feature gate AllowServiceExternalIPs is false."
        fix = "Use a LoadBalancer or NodePort Service instead."
        findings.append(about(service, "external-ips-disabled", "warning", cause, fix))
    ports = PortPools(service, read, node, verdicts, findings)
    if not service.cluster_ips:
        fix = "Set spec.clusterIP, or read the Service from a cluster, which assigns one."
        findings.append(
            about(service, "no-cluster-ip", "info", "It has no clusterIP yet, so it is skipped.", fix)
        )

    cluster_ips = {family: a for a in service.cluster_ips if (family := family_of(a)) in node.families}
    has_local, steering = service.internal_local or service.external_local, ports.steering
    grouped = ports.groups(service.ports[: limits.MAX_FRONTENDS], cluster_ips, has_local)
    if grouped.is_cut:
        if verdicts is not NO_VERDICTS:  # a port with a verdict shares no work, and that must not cost others
            return plan_service(service, slices, node)
        findings.append(limits.too_many_entries(service))
    frontends = frontends_of(service, cluster_ips, grouped, node, steering, findings)
    if has_names:
        frontends = names.with_answers(frontends, read)
    if node.missing_schedulers:
        needed = {ipvs_scheduler(frontend, node.ipvs_scheduler) for frontend in frontends}
        for name in sorted(node.missing_schedulers & needed):
            cause = f"This node's kernel lacks the IPVS scheduler {name}, so nftables serves it instead."
            fix = f"Install the module ip_vs_{name} on the node and restart kpx, or choose another scheduler."
            findings.append(about(service, "scheduler-module-missing", "warning", cause, fix))

    groups = grouped.groups
    for group in groups:
        if len(group.found.endpoints) > MAX_TARGETS:
            cause = f"Its {describe_port(group.port)} has over {MAX_TARGETS:,} endpoints, the most used."
            findings.append(about(service, "too-many-endpoints", "warning", cause, "Split the Service."))
        if steering.drained and not group.pools.cluster.targets and group.found.all_drained():
            cause = "kpx/drain lists every usable endpoint, so new connections are refused."
            findings.append(about(service, "all-endpoints-drained", "error", cause, "Remove an entry."))
    health = _health_check(service, cluster_ips, groups) if service.health_port else None
    plan = Plan(frontends, tuple(dict.fromkeys(findings)), health, steering.ejects)
    if steering.ejects or ports.has_backup or ports.checking or verdicts is not NO_VERDICTS:
        return _with_failover(plan, service, ports, grouped, verdicts)
    return plan


def _with_failover(
    plan: Plan, service: Service, ports: PortPools, grouped: Grouped, verdicts: Verdicts
) -> Plan:
    groups = grouped.groups
    of_group = [group.found.usable() for group in groups]
    usable: dict[int, dict[TcpPort, Usable]] = {TCP: {}, UDP: {}}
    dns = {port.name for port in service.ports if is_dns(port)} if plan.ejects else ()
    for (family, name, protocol), (index, number) in grouped.members.items():
        if protocol == TCP or (protocol == UDP and name in dns):
            usable[protocol][family, name] = of_group[index]._replace(
                number=number * (number != groups[index].number)
            )
    failing: dict[bytes, Fault] = {}
    ejected: set[bytes] = set()
    if verdicts is not NO_VERDICTS:
        addresses = {target[:-2] for each in of_group for target in each.targets} if verdicts.failing else ()
        failing = {target: fault for target, fault in verdicts.failing.items() if target[:-2] in addresses}
        for group in groups:
            own = group.found.failing()
            if group.port.protocol != TCP:  # a silent host is named once, by its TCP port
                own = {target: fault for target, fault in own.items() if fault != "silent"}
            failing |= own
            out = {t for t, fault in own.items() if t in verdicts.ejected or fault.endswith("unanswered")}
            ejected |= out.difference(group.pools.cluster.targets, group.pools.local.targets)
    standings = {
        address: standing for address, standing in (ports.steering.standings or {}).items() if standing
    }
    checking = ports.checking and replace(
        ports.checking, suspects=frozenset([t[:-2] for t in verdicts.ejected])
    )
    is_checked = checking is not None and len(standings) == len(checking.targets)
    on_backup = any(g.pools.cluster.targets and g.found.is_backup(g.pools.cluster.targets[0]) for g in groups)
    held = any(group.found.held is not None for group in groups)
    findings = (
        *plan.findings,
        *failing_findings(service, failing, plan.ejects),
        *failover_findings(service, (ports.has_backup and bool(verdicts.failed_over)) or held, held),
        *check_findings(service, standings if is_checked else {}),
    )
    return replace(
        plan,
        findings=findings,
        ejected=frozenset(ejected),
        failing=failing,
        usable=usable[TCP],
        dns=usable[UDP] or _NOTHING,
        checking=checking,
        standings=standings or _NOTHING,
        has_backup=ports.has_backup,
        on_backup=on_backup,
        fails_back=ports.fails_back,
    )


def _health_check(service: Service, families: dict[Family, bytes], groups: list[Group]) -> HealthCheck | None:
    if not (service.external_local and families):
        return None
    ready: dict[Family, set[bytes]] = {family: set() for family in families}
    for group in groups:  # the check has no port, so an endpoint counts while any of its ports serves
        ready[group.family] |= group.found.local_ready()
    return HealthCheck(service.health_port, {family: len(found) for family, found in ready.items()})
