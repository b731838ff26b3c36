"""A Service's addresses and ports, joined with their pools and kept within the limits."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from kpx.frontend import HASHING, Frontend, Kind, Scheduler, slot_count
from kpx.kube.objects import Service
from kpx.net import ANY, TCP, UDP, Cidr, Family, Key, family_of
from kpx.plan import annotations, limits
from kpx.plan.checks import is_dns
from kpx.plan.endpoints import UNSTEERED, Scope, Steering
from kpx.plan.findings import Finding
from kpx.plan.node import NodeView
from kpx.plan.ports import Group, Grouped, Pools, PortId
from kpx.plan.sources import allowed_sources

_Wanted = list[tuple[Key, Kind, PortId]]
_FEW_FRONTENDS = 4  # so few cannot pass the limit on slots
_CLUSTER_IP, _LOAD_BALANCER = Kind.ClusterIP, Kind.LoadBalancer  # an enum's attributes are slow


def frontends_of(
    service: Service,
    cluster_ips: dict[Family, bytes],
    grouped: Grouped,
    node: NodeView,
    steering: Steering,
    findings: list[Finding],
) -> tuple[Frontend, ...]:
    groups, members = grouped.groups, grouped.members
    scheduler = annotations.scheduler(service, node, findings)
    masquerade = annotations.masquerade(service, findings)
    wanted = list(islice(_wanted(service, cluster_ips, node), limits.MAX_FRONTENDS + 1))
    if len(wanted) > limits.MAX_FRONTENDS:
        wanted.pop()
        findings.append(limits.too_large(service, limits.MAX_FRONTENDS, "frontends", "the rest get no rules"))
    sources = _sources(service, cluster_ips, node, findings) if service.source_ranges else {}
    if len(wanted) > _FEW_FRONTENDS:
        spare = limits.MAX_SLOTS - sum([len(ranges or ()) for ranges in sources.values()])
        _fit_endpoints(service, grouped, findings)
        scheduler = _fit_slots(service, wanted, groups, members, scheduler, spare, findings)

    frontends = []
    shared: dict[tuple[int, bytes], Pools] = {}
    for key, kind, port in wanted:
        index, number = member = members[port]
        pools = groups[index].pools
        if number != groups[index].number:
            pools = shared.get(member) or shared.setdefault(member, pools.at(number))
        external, balanced = kind != _CLUSTER_IP, kind == _LOAD_BALANCER
        is_local = service.external_local if external else service.internal_local
        frontends.append(
            Frontend(
                key=key,
                kind=kind,
                service=service.id,
                port_name=port[1],
                pool=pools.local if is_local else pools.cluster,
                inside_pool=pools.cluster if external and is_local else None,
                reject=not pools.cluster.targets,
                masquerade=masquerade or (external and not is_local),
                sources=sources.get(port[0]) if balanced else None,
                affinity=service.affinity,
                scheduler=scheduler,
                serving=pools.serving,
                health_port=service.health_port if balanced else 0,
            )
        )
    if steering is UNSTEERED:
        return tuple(frontends)
    return tuple(_steered(service, frontends, grouped, steering))


def _steered(
    service: Service, frontends: list[Frontend], grouped: Grouped, steering: Steering
) -> Iterator[Frontend]:
    """Adds what ejection, health checks and resets need."""
    groups, standings = grouped.groups, steering.standings
    retries = [_retries(group) if steering.ejects else set() for group in groups]
    kept = [_kept(group, steering) for group in groups]
    # While an endpoint waits for its first check, a client's second try will get through.
    waits = [bool(standings) and group.found.awaits_check() for group in groups]
    is_shared = [steering.ejects and len(group.found.endpoints) > 1 for group in groups]
    dns, stored = {port.name for port in service.ports if is_dns(port)}, set()
    for f in frontends:
        family, protocol, is_own = f.key.family, f.key.protocol, f.kind == _CLUSTER_IP
        index, _ = grouped.members[family, f.port_name, protocol]
        checked: tuple[tuple[bytes, bool], ...] | None = None if standings is None else ()
        if standings and is_own and family not in stored:
            stored.add(family)
            own = [t for t in steering.check_targets if family_of(t[:-2]) == family]
            checked = tuple([(t, s.passes) for t in own if (s := standings[t[:-2]])])
        yield replace(
            f,
            reject=f.reject and not waits[index],
            retry=_scopes(service, f.kind) in retries[index]
            and (family, f.port_name) not in steering.verdicts.down,
            dns=is_shared[index] and protocol == UDP and f.port_name in dns,
            resets=steering.resets if protocol == TCP else "never",
            checked=checked,
            ejected=kept[index][0] if is_own else (),
            held=kept[index][1] if is_own else (),
        )


def _wanted(
    service: Service, cluster_ips: dict[Family, bytes], node: NodeView
) -> Iterator[tuple[Key, Kind, PortId]]:
    """Its frontends, those that matter most first: the limit cuts off the end."""
    ports = service.ports
    if len(ports) > 1:
        ports = tuple({(p.protocol, p.port): p for p in reversed(ports)}.values())[::-1]
    for family, address in cluster_ips.items():
        for p in ports:
            yield Key(address, p.protocol, p.port), _CLUSTER_IP, (family, p.name, p.protocol)
    seen = set()
    for family in cluster_ips:
        for p in ports:
            if p.node_port and (key := Key(ANY[family], p.protocol, p.node_port)) not in seen:
                seen.add(key)
                yield key, Kind.NodePort, (family, p.name, p.protocol)
    if not (service.ingress or service.external_ips):
        return
    # A Service may name one address twice, and the stronger kind counts.
    kinds = dict.fromkeys(_captured(service), _LOAD_BALANCER)
    for address in service.external_ips if node.external_ips else ():
        kinds.setdefault(address, Kind.ExternalIP)
    for address, kind in kinds.items():
        if cluster_ips.get(family := family_of(address), address) != address:
            for p in ports:
                yield Key(address, p.protocol, p.port), kind, (family, p.name, p.protocol)


def _captured(service: Service) -> list[bytes]:
    """Packets for a Proxy address must really reach the load balancer."""
    return [entry.address for entry in service.ingress if entry.address and not entry.proxied]


def _sources(
    service: Service, families: dict[Family, bytes], node: NodeView, findings: list[Finding]
) -> dict[Family, tuple[Cidr, ...] | None]:
    if max(Counter([len(cidr.first) for cidr in service.source_ranges]).values()) > limits.MAX_SOURCE_RANGES:
        what = "source ranges of one family"
        findings.append(limits.too_large(service, limits.MAX_SOURCE_RANGES, what, "the rest let nobody in"))
    captured = {f: [a for a in _captured(service) if family_of(a) == f] for f in families}
    return {f: allowed_sources(service, f, addresses, node) for f, addresses in captured.items() if addresses}


def _scopes(service: Service, kind: Kind) -> tuple[Scope, ...]:
    """The pools that a frontend of that kind has."""
    if kind == _CLUSTER_IP:
        return ("local",) if service.internal_local else ("cluster",)
    return ("local", "cluster") if service.external_local else ("cluster",)


def _retries(group: Group) -> set[tuple[Scope, ...]]:
    """The `_scopes` for which a second try could succeed, and no client is sure to be refused."""
    if group.port.protocol != TCP:
        return set()
    working = group.found.working("cluster")
    retried: set[tuple[Scope, ...]] = {("cluster",)} if working > 1 else set()
    if group.pools.local is not group.pools.cluster:
        here = group.found.working("local")
        if here > 1:
            retried.add(("local",))
        if working > 1 and (here or not group.pools.local.targets):
            retried.add(("local", "cluster"))
    return retried


def _kept(group: Group, steering: Steering) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
    """The ejected targets and the held backups."""
    ejected = steering.verdicts.ejected if steering.ejects and group.port.protocol == TCP else frozenset()
    ejected = ejected and ejected.intersection(group.found.endpoints)
    silent = [t[:-2] + bytes(2) for t in ejected if steering.verdicts.failing.get(t) == "silent"]
    return tuple(sorted({*ejected, *silent})), tuple(sorted(group.found.held or ()))


def _fit_endpoints(service: Service, grouped: Grouped, findings: list[Finding]) -> None:
    """Ports with their own target port share no targets, so this is what planning them costs."""
    groups, members = grouped.groups, grouped.members
    sizes = [
        max(len(g.pools.cluster.targets), len(g.pools.local.targets), len(g.pools.serving)) for g in groups
    ]
    if sum([sizes[index] for index, _ in members.values()]) > limits.MAX_PORT_ENDPOINTS:
        for group in groups:
            group.pools = group.pools.cut(limits.MAX_PORT_ENDPOINTS // len(members))
        what, effect = "endpoints over all its ports", "some endpoints and weights are not used"
        findings.append(limits.too_large(service, limits.MAX_PORT_ENDPOINTS, what, effect))


def _fit_slots(
    service: Service,
    wanted: _Wanted,
    groups: list[Group],
    members: dict[PortId, tuple[int, bytes]],
    scheduler: Scheduler | None,
    spare: int,
    findings: list[Finding],
) -> Scheduler | None:
    """Give up hashing, whose tables are by far the largest, and then endpoints. Returns the scheduler."""
    users = Counter([(members[port][0], kind) for _, kind, port in wanted])
    tables = [
        (getattr(groups[index].pools, scope), count)
        for (index, kind), count in users.items()
        for scope in _scopes(service, kind)
    ]

    def fits() -> bool:
        return sum([slot_count(scheduler, pool) * count for pool, count in tables]) <= spare

    if fits():
        return scheduler
    effects = []
    if scheduler in HASHING:
        effects.append(f"the default scheduler replaces {scheduler}")
        scheduler = None
    if not fits():
        effects.append("some endpoints and weights are not used")
        most = spare // sum([count for _, count in tables])
        for group in groups:
            group.pools = group.pools.cut(most)
    findings.append(limits.too_large(service, limits.MAX_SLOTS, "slots", ", and ".join(effects)))
    return scheduler
