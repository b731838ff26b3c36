"""The IPVS back end. In nftables mode it only drains and removes what IPVS mode left."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing

from kpx.config.settings import Settings
from kpx.dataplane.interface import Changes, Difference, Outcome, Source, TargetTraffic
from kpx.dataplane.ipvs import views
from kpx.dataplane.ipvs.control import Control
from kpx.dataplane.ipvs.link import ensure_link, remove_link_if_bare
from kpx.dataplane.ipvs.policy import Policy
from kpx.dataplane.ipvs.prepare import check_scheduler, prepare_node
from kpx.dataplane.ipvs.resources import Resources
from kpx.dataplane.nftables.backend import Nftables
from kpx.dataplane.nftables.writer import live_keys
from kpx.dataplane.takeover.detect import kube_proxy_uses_ipvs
from kpx.errors import KpxError
from kpx.frontend import Frontend, Key, NodeRules, Pool, Traffic

log = logging.getLogger(__name__)


class Ipvs:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._settings, self._enabled = settings, settings.mode == "ipvs"
        self._nftables = Nftables(source, settings.sync_period, under_ipvs=self._enabled)
        self._frontends: dict[Key, Frontend] = {}
        self._rules = NodeRules()
        self._policy = Policy(settings, self._rules)
        self._resources: Resources | None = None
        self._meter = views.Meter()
        self._stale = True
        self._inherits = False
        self._retired = False  # in nftables mode: nothing of IPVS is left to look after

    def check(self) -> None:
        self._nftables.check()
        with Control() as channel:
            shared = kube_proxy_uses_ipvs(self._settings)
            if shared and self._enabled:
                raise KpxError(
                    "kube-proxy is running in IPVS mode on this node, and deletes virtual servers that it "
                    "does not know. Stop it first, or use --proxy-mode nftables"
                )
            if self._enabled:
                check_scheduler(channel, self._settings.ipvs.scheduler)
        self._retired = shared
        self._inherits = self._settings.remove_kube_proxy_rules and not self._settings.service_proxy_name

    def apply(self, rules: NodeRules, changes: Changes, deadline: float | None = None) -> Outcome:
        if self._retired:
            return self._nftables.apply(rules, changes)
        resources = self._resources = self._resources or Resources(
            self._frontends, self._settings.sync_period
        )
        frontends, reload = self._frontends, self._stale
        served = {key for key in changes if key in frontends}
        for key, frontend in changes.items():
            if frontend:
                frontends[key] = frontend
            else:
                frontends.pop(key, None)
        self._stale = True  # until every step below has worked
        servers: set[Key] = set()
        if reload or rules != self._rules:
            self._rules, self._policy = rules, Policy(self._settings, rules)
            served = live_keys(self._nftables.kernel)
            changes = {**changes, **frontends}
            servers.update(resources.servers.wanted, resources.servers.held)
        servers.update(server for key in changes for server in self._policy.server_keys(key))
        resources.want(servers, self._policy)
        if reload:
            if self._enabled:
                prepare_node(resources.servers.channel, self._settings.ipvs)
                ensure_link(rules.families)
            resources.adopt(rules, self._policy, self._inherits)
            servers.update(resources.servers.held)
        outcome = self._program(resources, changes, servers, served)
        if reload:
            resources.ownership.listen()
        self._stale = self._inherits = False
        outcome.reloaded |= reload
        return outcome

    def _program(
        self, resources: Resources, changes: Changes, servers: set[Key], served: set[Key]
    ) -> Outcome:
        """A frontend already `served` gets its server first; a new one gets its source filter first."""
        policy, wanted, held = self._policy, resources.servers.wanted, resources.servers.held
        owners = {
            key: owner for key in servers if key in wanted and (owner := policy.owner(key, self._frontends))
        }
        # While the kernel swaps a server's scheduler it refuses connections, so nftables stands in.
        standing_in = {
            owner.key
            for key, owner in owners.items()
            if key in held and held[key].options.scheduler != wanted[key].options.scheduler
        }
        early = {key for key, owner in owners.items() if owner.key in served and owner.key not in standing_in}
        failed = resources.grow(list(early), policy)
        plain = standing_in | {owners[key].key for key in failed}
        first = {k: policy.for_nftables(f) if f and k not in plain else f for k, f in changes.items()}
        outcome = self._nftables.apply(self._rules, first | {key: self._frontends[key] for key in plain})

        late = [key for key, owner in owners.items() if key not in early and owner.key not in outcome.refused]
        failed |= resources.grow(late, policy)
        # What IPVS refused stays with nftables until it next changes. It works, so health is not failed.
        for service, reason in {owners[key].service: reason for key, reason in failed.items()}.items():
            log.warning("IPVS refused Service %s (%s), so nftables serves it", service, reason)
        second = {key: policy.for_nftables(self._frontends[key]) for key in standing_in}
        second |= {owners[key].key: owners[key] for key in failed}
        if second:
            outcome.refused |= self._nftables.apply(self._rules, second).refused
        resources.shrink(servers, policy)
        return outcome

    def tend(self) -> str | None:
        drift, resources = self._nftables.tend(), self._resources
        if resources is None or self._stale:
            return drift
        self._stale = True
        if own := resources.drift():
            return drift or own
        resources.drain(self._policy)
        self._stale = False
        self._retire_if_drained(resources)
        return drift

    def _retire_if_drained(self, resources: Resources) -> None:
        if self._enabled or resources.servers.held:
            return
        with closing(resources):
            self._retired, self._resources = True, None
            self._frontends.clear()
            remove_link_if_bare()
            resources.ownership.remove()
        log.info("the last IPVS connection has ended, and what IPVS mode left is removed")

    def finish(self) -> None:
        self._nftables.finish()
        if self._resources:
            self._resources.drain(self._policy, everything=True)
            self._retire_if_drained(self._resources)

    def close(self) -> None:
        self._nftables.close()
        if self._resources:
            self._resources.close()
            self._resources = None

    def _split(
        self, rules: NodeRules, frontends: Mapping[Key, Frontend]
    ) -> tuple[Policy, dict[Key, Frontend]]:
        policy = Policy(self._settings, rules)
        return policy, {key: policy.for_nftables(frontend) for key, frontend in frontends.items()}

    def render(self, rules: NodeRules, frontends: Mapping[Key, Frontend]) -> Iterator[str]:
        policy, front = self._split(rules, frontends)
        yield from self._nftables.render(rules, front)
        yield from views.render(policy, rules, frontends)

    def compare(
        self, rules: NodeRules, frontends: Mapping[Key, Frontend], only: Collection[Key] | None = None
    ) -> list[Difference]:
        policy, front = self._split(rules, frontends)
        found = views.compare(policy, frontends, self._nftables.compare(rules, front, only))
        return [d for d in found if only is None or d.key is None or d.key in only]

    def shares(self, rules: NodeRules, frontend: Frontend, pool: Pool) -> dict[bytes, float]:
        policy = Policy(self._settings, rules)
        if pool != frontend.pool or not policy.is_virtual(frontend):
            return self._nftables.shares(rules, frontend, pool)
        weights = policy.virtual(frontend).reals
        total = sum(weights.values())
        return {target: weight / total for target, weight in weights.items() if weight}

    def traffic(self) -> Iterable[Traffic]:
        """nftables sees every new connection on its way to IPVS, so that count covers both."""
        counted = self._nftables.traffic()
        if not self._enabled:
            return counted
        flowing = self._meter.read(self._policy, self._frontends.copy())
        ports = {(t.service, t.port_name, t.protocol): t.connections for t in counted}
        return [Traffic(*port, count, *flowing[port]) for port, count in ports.items() if port in flowing]

    def target_traffic(self, rules: NodeRules, frontend: Frontend) -> dict[bytes, TargetTraffic]:
        policy = Policy(self._settings, rules)
        counts = self._nftables.target_traffic(rules, policy.for_nftables(frontend))
        views.add_target_traffic(policy.server_keys(frontend.key), counts)
        return counts
