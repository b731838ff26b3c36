"""Everything kpx owns for IPVS: servers, their delivery and the ownership table, changed in a safe order."""

import time
from collections.abc import Iterable, Iterator, Mapping

from kpx.dataplane.ipvs.control import Control
from kpx.dataplane.ipvs.delivery import Bound, Delivery, Part, parts
from kpx.dataplane.ipvs.ownership import Ownership, Record
from kpx.dataplane.ipvs.policy import Policy, Reach, reach_of
from kpx.dataplane.ipvs.servers import Servers
from kpx.frontend import Frontend, Key, NodeRules

_NODE_PORTS = range(30000, 32768)  # Kubernetes' default
_AUDIT_SHARE = 0.004  # of one core
_AUDIT_LEAST = 64  # servers in each period, whatever they cost
_DRAIN_SHARE = 0.05


class Resources:
    def __init__(self, frontends: Mapping[Key, Frontend], audit_period: float) -> None:
        self._frontends, self._audit_period = frontends, audit_period
        self.servers, self.delivery, self.ownership = Servers(Control()), Delivery(), Ownership()
        self._lost: str | None = None
        self._unaudited: Iterator[Key] = iter(())
        self._audit_at = self._drain_at = 0.0

    def close(self) -> None:
        for part in (self.servers.channel, self.delivery, self.ownership):
            part.close()

    def want(self, keys: Iterable[Key], policy: Policy) -> None:
        for key in keys:
            owner = policy.owner(key, self._frontends)
            if owner and policy.is_virtual(owner):
                self.servers.wanted[key] = policy.virtual(owner)
            else:
                self.servers.wanted.pop(key, None)

    def adopt(self, rules: NodeRules, policy: Policy, from_kube_proxy: bool) -> None:
        """Ours is what the ownership table names, what is wanted, and on request what kube-proxy left."""
        self.ownership.open(rules.families)
        self._lost = None
        found, records, wanted = self.delivery.read(), self.ownership.records, self.servers.wanted

        def is_ours(key: Key) -> bool:
            if policy.is_excluded(key.address):
                return False
            if key in records or key in wanted:
                return True
            node_port = key.address in rules.host_addresses and key.port in _NODE_PORTS
            return from_kube_proxy and bool(
                node_port or Bound(key.address) in found or policy.owner(key, self._frontends)
            )

        def owns(part: Part) -> bool:
            if not isinstance(part, Bound):
                return True
            return (from_kube_proxy or part.address in records) and not policy.is_excluded(part.address)

        self.servers.adopt(is_ours)
        self.delivery.adopt(set(filter(owns, found)))
        kept: set[Record] = {
            *self.servers.held,
            *(p.address for p in self.delivery.present if isinstance(p, Bound)),
        }
        self.ownership.erase(records - kept)
        self.ownership.record(kept)
        reaches: tuple[Reach, ...] = ("steered", "bound")
        for key in self.servers.held:
            self.delivery.assign(key, next((r for r in reaches if parts(key, r)[0] in found), "own"))

    def grow(self, keys: list[Key], policy: Policy) -> dict[Key, str]:
        """Returns the servers that cannot take traffic, with the reason."""
        owners = {key: owner for key in keys if (owner := policy.owner(key, self._frontends))}
        reaches = {key: reach_of(owner) for key, owner in owners.items()}
        self.ownership.record([*keys, *(key.address for key, reach in reaches.items() if reach == "bound")])
        refused = self.servers.grow(keys)
        for key, reach in reaches.items():
            if key not in refused:
                self.delivery.assign(key, reach)
        if lacking := self.delivery.add_missing():
            for key, reach in reaches.items():
                if error := next((lacking[part] for part in parts(key, reach) if part in lacking), None):
                    refused.setdefault(key, f"cannot {error.doing}: {error.reason}")
                    self.delivery.assign(key, None)
        return refused

    def shrink(self, keys: Iterable[Key], policy: Policy) -> None:
        held = [key for key in keys if key in self.servers.held]
        evicted = set()
        for key in held:
            if key in self.servers.wanted:
                continue
            owner = policy.owner(key, self._frontends)
            # An external address that is no frontend any more is someone else's at once.
            if policy.forbids_server(owner) if owner else self.delivery.reach.get(key) == "steered":
                evicted.add(key)
            elif owner:
                self.delivery.assign(key, reach_of(owner))
        self.delivery.add_missing()
        self.servers.shrink(held, evicted)
        self._release(keys)

    def _release(self, keys: Iterable[Key]) -> None:
        gone = [key for key in keys if key not in self.servers.held]
        for key in gone:
            self.delivery.assign(key, None)
        removed = self.delivery.remove_unused()
        self.ownership.erase([*gone, *(part.address for part in removed if isinstance(part, Bound))])
        if removed:  # hear our own removals now, before the same part is wanted again
            self._lost = self._lost or self.delivery.lost()

    def drain(self, policy: Policy, *, everything: bool = False) -> None:
        began = time.monotonic()
        if not self.servers.draining or (began < self._drain_at and not everything):
            return
        checked = []
        for key in list(self.servers.draining):
            # Until a deleted Service's server goes, its address is refused rather than unallocated.
            self.servers.drain(key, patient=policy.owner(key, self._frontends) is not None)
            checked.append(key)
            if not everything and time.monotonic() - began > 0.005:
                break
        self._release(checked)
        self._drain_at = began + (time.monotonic() - began) / _DRAIN_SHARE

    def drift(self) -> str | None:
        return self._lost or self.ownership.drift() or self.delivery.lost() or self._audit()

    def _audit(self) -> str | None:
        """IPVS announces no changes. One server shows a flush at once, and all are read in turn."""
        held, channel, began = self.servers.held, self.servers.channel, time.monotonic()
        if (first := next(iter(held), None)) and channel.options(first) is None:
            return f"virtual server {first} is gone"
        if began < self._audit_at or not held:
            return None
        count = 0
        while count < len(held) and (not count or time.monotonic() - began < 0.001):
            key = next(self._unaudited, None)
            if key is None:
                self._unaudited = iter(list(held))
            elif key in held and channel.virtual(key) != held[key]:
                return f"virtual server {key} was changed"
            count += key is not None
        longest = self._audit_period * count / min(len(held), _AUDIT_LEAST)
        self._audit_at = began + min((time.monotonic() - began) / _AUDIT_SHARE, longest)
        return None
