"""The endpoints of each port of one Service. Ports that the same slices serve share the work."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from kpx.frontend import Pool, slot_count
from kpx.kube.objects import Service, ServicePort, Slice
from kpx.net import TCP, UDP, Family, family_of
from kpx.plan import annotations, checks
from kpx.plan.endpoints import UNSTEERED, Candidates, Offer, Steering
from kpx.plan.failing import NO_VERDICTS, Fault, Verdicts
from kpx.plan.findings import Finding
from kpx.plan.limits import MAX_ENTRIES
from kpx.plan.node import NodeView

_FAMILIES: dict[str, Family] = {"IPv4": 4, "IPv6": 6}

PortId = tuple[Family, str, int]  # with its name and protocol, which must both equal a slice port's


class Pools(Struct, gc=False):
    cluster: Pool
    local: Pool  # the same as `cluster` when no policy is Local
    serving: tuple[bytes, ...]
    addresses: list[list[bytes]] | None = None  # of those three, once `at` has needed them

    def at(self, number: bytes) -> "Pools":
        """The same endpoints on another port."""
        if self.addresses is None:
            lists = self.cluster.targets, self.local.targets, self.serving
            self.addresses = [[target[:-2] for target in targets] for targets in lists]
        of_cluster, of_local, of_serving = self.addresses
        cluster = local = Pool("cluster", tuple([a + number for a in of_cluster]), self.cluster.weights)
        if self.local is not self.cluster:
            local = Pool("local", tuple([a + number for a in of_local]), self.local.weights)
        if self.serving is self.cluster.targets:
            return Pools(cluster, local, cluster.targets)
        return Pools(cluster, local, tuple([a + number for a in of_serving]) if of_serving else ())

    def cut(self, most: int) -> "Pools":
        """With at most so many slots in each pool."""

        def first(pool: Pool) -> Pool:
            return pool if slot_count(None, pool) <= most else Pool(pool.scope, pool.targets[:most])

        cluster = first(self.cluster)
        local = cluster if self.local is self.cluster else first(self.local)
        serving = tuple(sorted({*cluster.targets, *local.targets})) if self.serving else ()
        return Pools(cluster, local, cluster.targets if serving == cluster.targets else serving)


class Group(Struct):
    """Ports whose targets differ in nothing but the port number."""

    port: ServicePort  # the first, which `found` and `pools` are for
    family: Family
    number: bytes  # of that one's targets; empty if the group has no other
    found: Candidates
    pools: Pools


class Grouped(Struct):
    groups: list[Group]
    members: dict[PortId, tuple[int, bytes]]  # each port's group, and its targets' port number
    is_cut: bool  # endpoints were left out


class PortPools:
    __slots__ = (
        "_ejected_ports",
        "_holds",
        "_node",
        "_offers",
        "checking",
        "fails_back",
        "has_backup",
        "steering",
    )

    def __init__(
        self,
        service: Service | None,
        slices: Sequence[Slice],
        node: NodeView,
        verdicts: Verdicts = NO_VERDICTS,
        findings: list[Finding] | None = None,
    ) -> None:
        findings = [] if findings is None else findings
        self._node = node
        self._offers: dict[PortId, list[Offer]] = {}
        has_backup, used = False, []
        for part in slices:
            weight, backup = annotations.weight(part, findings), False
            if part.backup is not None and (standby := annotations.backup(part, findings)):
                part, backup, has_backup = standby, True, True
            used.append((part, backup))
            if part.endpoints and (family := _FAMILIES.get(part.address_type)):
                for port in part.ports:
                    if port.port:
                        offer = Offer(part, port.port.to_bytes(2), weight, backup)
                        self._offers.setdefault((family, port.name, port.protocol), []).append(offer)
        self.steering, self.has_backup, self.fails_back = UNSTEERED, has_backup, False
        self.checking: checks.Checking | None = None
        if service:
            self._steer(service, slices, used, verdicts, findings)
        ejected = verdicts.ejected | verdicts.dns_ejected if verdicts is not NO_VERDICTS else ()
        self._ejected_ports = {target[-2:] for target in ejected} if ejected else ()
        self._holds = dict(verdicts.holds) if verdicts.holds and not self.fails_back else None

    def _steer(
        self,
        service: Service,
        slices: Sequence[Slice],
        used: Sequence[tuple[Slice, bool]],
        verdicts: Verdicts,
        findings: list[Finding],
    ) -> None:
        if service.health_check is not None or service.check_interval is not None:
            families = {family_of(address) for address in service.cluster_ips}.intersection(
                self._node.families
            )
            self.checking = checks.checking(service, used, families, findings)
        is_checked = self.checking is not None
        if is_checked or service.failback is not None:
            self.fails_back = annotations.failback(service, is_checked, findings)
        # A backup is there to take over from endpoints that fail.
        default = self._node.eject or self.has_backup or service.health_check is not None
        ejects = annotations.eject(service, default, findings)
        if ejects or is_checked or verdicts is not NO_VERDICTS or service.drain or service.resets is not None:
            standings = None
            if self.checking and verdicts.checks is not None:
                standings = {t[:-2]: verdicts.checks.get(t[:-2]) for t in self.checking.targets}
            resets = annotations.resets(service, "dead" if ejects or is_checked else "never", findings)
            drained = annotations.drain(service, slices, findings)
            targets = self.checking.targets if self.checking else ()
            self.steering = Steering(
                drained, verdicts, ejects, resets=resets, standings=standings, check_targets=targets
            )

    def candidates(self, port: ServicePort, family: Family) -> Candidates:
        offered = self._offers.get((family, port.name, port.protocol), ())
        return Candidates(offered, self._node, self._steering(port, family))

    def _steering(self, port: ServicePort, family: Family) -> Steering:
        steering = self.steering
        if steering.verdicts is NO_VERDICTS:
            return steering
        verdicts = steering.verdicts
        if port.protocol != TCP:
            return steering._replace(verdicts=self._beyond_tcp(port, family))
        if not steering.ejects:
            return steering
        if verdicts.dns:  # a frozen server accepts connections, and answers no query on them either
            failing = verdicts.failing | dict.fromkeys(verdicts.dns, "dns-unanswered")
            steering = steering._replace(
                verdicts=replace(verdicts, failing=failing, ejected=verdicts.ejected | verdicts.dns_ejected)
            )
        held = self._holds.get((family, port.name)) if self._holds else None
        return steering._replace(held=held, refusing=(family, port.name) in steering.verdicts.refusing)

    def _beyond_tcp(self, port: ServicePort, family: Family) -> Verdicts:
        """A host that is silent on a TCP port is taken to be silent on the others."""
        verdicts = self.steering.verdicts
        silent = {t[:-2] for t in verdicts.ejected if verdicts.failing.get(t) == "silent"}
        failing: dict[bytes, Fault] = dict.fromkeys(
            verdicts.dns if checks.is_dns(port) else (), "dns-unanswered"
        )
        for offer in self._offers.get((family, port.name, port.protocol), ()) if silent else ():
            failing |= {e.address + offer.port: "silent" for e in offer.part.endpoints if e.address in silent}
        ejected = frozenset([t for t, fault in failing.items() if fault == "silent" or verdicts.dns[t]])
        return Verdicts(failing, ejected) if failing else NO_VERDICTS

    def groups(self, ports: Iterable[ServicePort], families: Iterable[Family], has_local: bool) -> Grouped:
        firsts: dict[object, tuple[int, ServicePort, Family, bytes, Sequence[Offer]]] = {}
        members, entries, verdicts = {}, 0, self.steering.verdicts
        for family in families:
            for port in ports:
                identity = (family, port.name, port.protocol)
                offered: Sequence[Offer] = self._offers.get(identity, ())
                number = offered[0].port if offered else b""
                if number in self._ejected_ports or (
                    len(offered) > 1 and any(o.port != number for o in offered)
                ):
                    number, key = b"", (family, port.protocol, *[(id(o.part), o.port) for o in offered])
                else:
                    key = (family, port.protocol, *[id(o.part) for o in offered])
                if verdicts.dns:
                    key += (checks.is_dns(port),)
                if verdicts.holds or verdicts.refusing:
                    key += self._steering(port, family)[3:5]
                if (first := firsts.get(key)) is None:
                    first = firsts[key] = (len(firsts), port, family, number, offered)
                    for offer in offered:
                        entries += len(offer.part.endpoints)
                members[identity] = first[0], number
        is_cut = entries > MAX_ENTRIES
        groups = []
        for _, port, family, number, offered in firsts.values():
            if is_cut:
                offered = _first_endpoints(offered, MAX_ENTRIES // len(firsts))
            found = Candidates(offered, self._node, self._steering(port, family))
            cluster = found.pool("cluster")
            serving = found.serving() if port.protocol == UDP else ()
            if serving == cluster.targets:
                serving = cluster.targets  # one copy in memory
            pools = Pools(cluster, found.pool("local") if has_local else cluster, serving)
            groups.append(Group(port, family, number, found, pools))
        return Grouped(groups, members, is_cut)


def _first_endpoints(offered: Sequence[Offer], most: int) -> list[Offer]:
    kept: list[Offer] = []
    for offer in offered:
        if len(offer.part.endpoints) >= most:
            return [*kept, replace(offer, part=replace(offer.part, endpoints=offer.part.endpoints[:most]))]
        kept.append(offer)
        most -= len(offer.part.endpoints)
    return kept
