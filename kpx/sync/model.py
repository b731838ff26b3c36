"""The desired state of the node, kept current by planning only the Services that changed."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kpx.config.settings import Settings
from kpx.frontend import Frontend, HealthCheck, NodeRules
from kpx.kube.objects import Service, ServicePort, Snapshot
from kpx.net import Family, Key
from kpx.plan import claims
from kpx.plan.checks import Checking
from kpx.plan.endpoints import Candidates
from kpx.plan.failing import NO_VERDICTS, Decided, Fault, Standing, Verdicts
from kpx.plan.findings import Finding, about, unusable
from kpx.plan.node import Host, NodeView, node_not_found, node_rules, node_view
from kpx.plan.service import Plan, candidates, plan_service
from kpx.sync.leaving import Leaving
from kpx.sync.store import Store

log = logging.getLogger(__name__)

_NOTHING = Plan()


class EndpointChange(NamedTuple):
    service: str
    target: bytes
    state: Literal["failing", "ejected", "restored"]
    fault: Fault | None  # None once it is restored


class CheckChange(NamedTuple):
    service: str
    target: bytes  # that the check goes to
    standing: Standing
    turned: bool  # it has begun or ceased to pass


class Delta(Struct):
    """What one round of planning changed. None means that it is gone."""

    frontends: dict[Key, Frontend | None] = {}
    health: dict[str, HealthCheck | None] = {}
    raised: list[Finding] = []
    cleared: list[Finding] = []
    handed_over: list[Key] = []  # gone to another proxy, so their flows are still good
    endpoints: list[EndpointChange] = []
    checking: dict[str, Checking | None] = {}
    checked: list[CheckChange] = []


class Model:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        host: Host,
        *,
        expects_node: bool = False,
        rules: NodeRules | None = None,
        resolve: Callable[[str, Service | None, NodeView], bool] = lambda name, service, view: True,
    ) -> None:
        """Files need not have a Node, but a daemon's cluster must. `rules` replace the planned ones.

        `resolve` brings a Service's FQDN slices up to date in the store. If it returns False, the Service
        keeps its plan until it is touched again.
        """
        self.settings = settings
        self.store = store
        self.host = host
        self.view = NodeView(settings.node_name)
        self.rules = NodeRules()
        self.plans: dict[str, Plan] = {}
        self.frontends: dict[Key, Frontend] = {}  # the winning claim to each key
        self.process_findings: tuple[Finding, ...] = ()  # about the running kpx itself
        self.verdicts: dict[str, Verdicts] = {}  # by Service
        self.with_backups: set[str] = set()
        self.with_dns: set[str] = set()  # whose DNS servers can be ejected
        self.expects_node = expects_node
        self._given_rules, self._resolve = rules, resolve
        self._endpoint_states: dict[str, dict[bytes, EndpointChange]] = {}
        self._claims: dict[Key, tuple[Frontend, ...]] = {}
        self._findings: dict[str | Key | None, tuple[Finding, ...]] = {}  # by Service, key, or neither
        self._api_keys: frozenset[Key] = frozenset()
        self._surroundings: object = None
        self._leaving = Leaving(settings.service_proxy_name, settings.sync_period)

    @classmethod
    def of(cls, settings: Settings, snapshot: Snapshot, host: Host) -> "Model":
        """A planned model of one read of a cluster or of files."""
        model = cls(settings, Store.of(snapshot), host)
        model.plan()
        return model

    def findings(self) -> list[Finding]:
        return [finding for group in list(self._findings.values()) for finding in group]

    def set_verdicts(self, service: str, verdicts: Verdicts) -> None:
        """The next `plan` takes these as all that there are for the Service."""
        if verdicts == NO_VERDICTS:
            self.verdicts.pop(service, None)
        else:
            self.verdicts[service] = verdicts
        self.store.touched.add(service)

    def take(self, decided: Decided) -> None:
        for service, new in decided.by_service.items():
            old = self.verdicts.get(service, NO_VERDICTS)
            self.set_verdicts(service, replace(old, **{name: getattr(new, name) for name in decided.fields}))

    def failing_counts(self) -> tuple[int, int]:
        """How many endpoints are failing, and how many of those are ejected. For any thread."""
        states = [c.state for changes in list(self._endpoint_states.values()) for c in changes.values()]
        return len(states), states.count("ejected")

    def candidates(self, service: str, port: ServicePort, family: Family) -> Candidates:
        store, verdicts = self.store, self.verdicts.get(service, NO_VERDICTS)
        return candidates(
            port, family, store.slices_of(service), self.view, store.services[service], verdicts
        )

    @property
    def would_cut_api(self) -> bool:
        """kpx reaches the API server through its Service, and knows no endpoint to put behind that."""
        return any(
            key not in self.frontends and any(map(claims.fronts_api, self._claims.get(key, ())))
            for key in self._api_keys
        )

    def plan(self) -> Delta:
        delta = Delta()
        keys = dict.fromkeys(self._follow_node())
        touched, self.store.touched = self.store.touched, set()
        touched.update(self._leaving.expired())
        for name in sorted(touched):  # as they were listed, and so as they lie in memory
            self._plan_service(name, keys, delta)
        for key in keys:
            self._settle(key, delta)
        general = [*map(unusable, self.store.unusable.values()), *self.process_findings]
        if self.expects_node and not self.store.node:
            general.append(node_not_found(self.settings.node_name))
        self._note(None, tuple(general), delta)
        return delta

    def adopt(self, frontends: Iterable[Frontend], plans: Mapping[str, Plan]) -> None:
        """In place of `plan`: takes what another model made of the same objects, to be looked at."""
        self._follow_node()
        self.frontends = {frontend.key: frontend for frontend in frontends}
        self.plans = {name: plans.get(name, _NOTHING) for name in self.store.services}

    def _follow_node(self) -> set[Key]:
        """Returns the keys whose owner may have changed because of it."""
        store = self.store
        cidrs = [cidr for entry in store.service_cidrs.values() for cidr in entry.cidrs]
        surroundings = (store.node, self.host, cidrs)
        if surroundings == self._surroundings:
            return set()
        self._surroundings = surroundings
        view = node_view(self.settings, store.node, self.host)
        if view != self.view:
            self.view = view
            store.touched.update(store.services)
        self.rules = self._given_rules or node_rules(self.settings, store.node, self.host, cidrs)
        before, self._api_keys = self._api_keys, claims.api_keys(self.rules)
        return set(before ^ self._api_keys)

    def _plan_service(self, name: str, keys: dict[Key, None], delta: Delta) -> None:
        old, new = self.plans.get(name, _NOTHING), _NOTHING
        service = self.store.services.get(name)
        leaving = self._leaving.as_ours(name, service, served=bool(old.frontends))
        if name in self.store.with_names and not self._resolve(name, leaving or service, self.view):
            return
        if self.expects_node and service and service.health_check and not old.frontends:
            self._await_checks(name)
        if service:
            try:
                verdicts = self.verdicts.get(name, NO_VERDICTS)
                new = plan_service(leaving or service, self.store.slices_of(name), self.view, verdicts)
            except Exception as error:  # one Service must not block the others
                log.exception("Planning Service %s failed", name)
                cause = f"kpx failed on it ({error!r}), so its rules stay as they were."
                failure = about(service, "internal-error", "error", cause, "Report this as a bug.")
                new = Plan(old.frontends, (failure,), old.health)
            if leaving:  # kube-proxy needs the health check port at once
                new = replace(new, health=None)
            elif self.view.proxy_name and service.proxy_name is None:
                delta.handed_over += [frontend.key for frontend in old.frontends]
            self.plans[name] = new
        else:
            self.plans.pop(name, None)
        self._claim(name, old.frontends, new.frontends, keys)
        if old.has_backup != new.has_backup:
            self.with_backups ^= {name}
        if bool(old.dns) != bool(new.dns):
            self.with_dns ^= {name}
        if new.failing or name in self._endpoint_states:
            self._follow_endpoints(name, new, delta)
        if old.checking or new.checking or name in self.verdicts:
            self._follow_checks(name, old, new, delta)
        if old.health != new.health:
            delta.health[name] = new.health
        self._note(name, new.findings, delta)

    def _claim(
        self, name: str, old: Iterable[Frontend], new: Iterable[Frontend], keys: dict[Key, None]
    ) -> None:
        claimed = self._claims
        for frontend in old:
            key = frontend.key
            claimed[key], keys[key] = tuple([f for f in claimed[key] if f.service != name]), None
        for frontend in new:
            key = frontend.key
            claimed[key], keys[key] = (*claimed.get(key, ()), frontend), None

    def _await_checks(self, name: str) -> None:
        """A Service that has had no traffic can wait for its first checks."""
        if (verdicts := self.verdicts.get(name, NO_VERDICTS)).checks is None:
            self.verdicts[name] = replace(verdicts, checks={})

    def _follow_checks(self, name: str, old: Plan, new: Plan, delta: Delta) -> None:
        if old.checking != new.checking:
            delta.checking[name] = new.checking
        if not new.checking and self.verdicts.get(name, NO_VERDICTS).checks is not None:
            self.take(Decided({name: NO_VERDICTS}, ("checks",)))
            self.store.touched.discard(name)
        for target in new.checking.targets if new.checking else ():
            before, now = old.standings.get(target[:-2]), new.standings.get(target[:-2])
            if now and now != before:
                delta.checked.append(
                    CheckChange(name, target, now, bool(before and before.passes != now.passes))
                )

    def _follow_endpoints(self, name: str, plan: Plan, delta: Delta) -> None:
        verdicts = self.verdicts.get(name, NO_VERDICTS)
        before = self._endpoint_states.pop(name, {})
        now = {
            target: EndpointChange(name, target, "ejected" if target in plan.ejected else "failing", fault)
            for target, fault in plan.failing.items()
        }
        delta.endpoints += [c for t, c in now.items() if t not in before or before[t].state != c.state]
        if name in self.plans:
            # One that has left the slices is not restored, and neither is one that its check keeps out.
            unfit = {a for a, standing in (verdicts.checks or {}).items() if not standing.passes}
            restored = sorted(before.keys() - now.keys() - verdicts.failing.keys() - verdicts.dns.keys())
            delta.endpoints += [
                EndpointChange(name, t, "restored", None) for t in restored if t[:-2] not in unfit
            ]
        if now:
            self._endpoint_states[name] = now

    def _settle(self, key: Key, delta: Delta) -> None:
        claimants = self._claims.get(key, ())
        if not claimants:
            self._claims.pop(key, None)
        services, old = self.store.services, self.frontends.get(key)
        findings: list[Finding] = []
        if key in self._api_keys:
            findings = [
                claims.api_claim(f, services[f.service]) for f in claimants if not claims.fronts_api(f)
            ]
            claimants = tuple([f for f in claimants if claims.fronts_api(f) and f.pool.targets])
            # An API server takes itself out of its Service as it stops. Without these rules kpx
            # would never hear of its return.
            if not claimants and old and claims.fronts_api(old):
                claimants = (old,)
        winner = claimants[0] if claimants else None
        if len(claimants) > 1:
            winner, *losers = sorted(claimants, key=lambda f: claims.precedence(f, services[f.service]))
            findings += [claims.lost_claim(f, services[f.service], winner) for f in losers]
        if findings or key in self._findings:
            self._note(key, tuple(findings), delta)
        if winner != old:
            delta.frontends[key] = winner
        if winner:
            self.frontends[key] = winner
        elif old:
            del self.frontends[key]

    def _note(self, subject: str | Key | None, findings: tuple[Finding, ...], delta: Delta) -> None:
        before = self._findings.get(subject, ())
        if findings == before:
            return
        old, new = set(before), set(findings)
        delta.raised += [finding for finding in findings if finding not in old]
        delta.cleared += [finding for finding in before if finding not in new]
        if findings:
            self._findings[subject] = findings
        else:
            del self._findings[subject]
