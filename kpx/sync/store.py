"""The objects as last seen, and which Services each change touched."""

from collections.abc import Mapping
from operator import attrgetter

from kpx.kube.objects import (
    Changed,
    Listed,
    Lookup,
    Node,
    Object,
    ObjectKind,
    Question,
    Service,
    ServiceCidr,
    Slice,
    Snapshot,
    Unusable,
)
from kpx.kube.objects.labels import Selector
from kpx.plan.names import by_family, resolved

_ID = attrgetter("id")


class Store:
    def __init__(self) -> None:
        self.services: dict[str, Service] = {}
        self.slices: dict[str, Slice] = {}
        self.nodes: dict[str, Node] = {}
        self.service_cidrs: dict[str, ServiceCidr] = {}
        self.unusable: dict[tuple[ObjectKind, str], Unusable] = {}
        self.touched: set[str] = set()  # Services to plan again; the reader clears it
        self.with_names: set[str] = set()  # Services that have, or until their last plan had, names
        self._by_service: dict[str, dict[str, Slice]] = {}

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Store":
        store = cls()
        store.absorb(Listed("Service", [*snapshot.services]))
        store.absorb(Listed("EndpointSlice", [*snapshot.slices]))
        store.absorb(Listed("Node", [snapshot.node] if snapshot.node else []))
        store.absorb(Listed("ServiceCIDR", [*snapshot.service_cidrs]))
        store.unusable = {(broken.kind, broken.id): broken for broken in snapshot.unusable}
        return store

    @property
    def node(self) -> Node | None:
        return next(iter(self.nodes.values()), None)

    def slices_of(self, service: str) -> list[Slice]:
        """In the order of their names. What FQDN slices resolve to comes as ordinary slices."""
        parts = self._by_service.get(service, {})
        ordered = sorted(parts.values(), key=_ID)
        return [own for part in ordered for own in by_family(part)] if service in self.with_names else ordered

    def named_slices(self, service: str) -> list[Slice]:
        return [part for _, part in sorted(self._by_service.get(service, {}).items()) if part.names]

    def put_lookups(self, service: str, lookups: Mapping[Question, Lookup]) -> None:
        """For a Service that is about to be planned."""
        if not (parts := self.named_slices(service)):
            self.with_names.discard(service)
        for part in resolved(parts, lookups):
            self.slices[part.id] = self._by_service[service][part.id] = part

    def select(self, namespace: str | None, selector: Selector | None) -> list[Service]:
        return [
            service
            for name, service in sorted(self.services.items())
            if namespace in (None, name.partition("/")[0])
            and (not selector or selector.matches(service.labels))
        ]

    def absorb(self, event: Listed | Changed) -> None:
        if isinstance(event, Changed):
            self._put(event.kind, event.id, event.new)
            return
        known = {
            "Service": self.services.keys(),
            "EndpointSlice": self.slices.keys(),
            "Node": self.nodes.keys(),
            "ServiceCIDR": self.service_cidrs.keys(),
        }[event.kind] | {name for kind, name in self.unusable if kind == event.kind}
        for name in known.difference([found.id for found in event.objects]):
            self._put(event.kind, name, None)
        for found in event.objects:
            self._put(event.kind, found.id, found)

    def _put(self, kind: ObjectKind, name: str, new: Object | None) -> None:
        if isinstance(new, Unusable):
            self.unusable[kind, name] = new
        elif self.unusable:
            self.unusable.pop((kind, name), None)
        match kind:
            case "EndpointSlice":
                self._put_slice(name, new if isinstance(new, Slice) else None)
            case "Service" if isinstance(new, Service):
                if self.services.get(name) != new:
                    self.services[name] = new
                    self.touched.add(name)
            case "Service":
                if self.services.pop(name, None):
                    self.touched.add(name)
            case "Node" if isinstance(new, Node):
                self.nodes[name] = new
            case "Node":
                pass  # a Node that is re-registering keeps its addresses and pods, so its last state stands
            case "ServiceCIDR" if isinstance(new, ServiceCidr):
                self.service_cidrs[name] = new
            case "ServiceCIDR":
                self.service_cidrs.pop(name, None)

    def _put_slice(self, name: str, new: Slice | None) -> None:
        old = self.slices.get(name)
        if old == new:
            return
        if old and old.service:
            self.touched.add(old.service)
            siblings = self._by_service[old.service]
            del siblings[name]
            if not siblings:
                del self._by_service[old.service]
        if new is None:
            del self.slices[name]
            return
        self.slices[name] = new
        if new.service:
            self.touched.add(new.service)
            self._by_service.setdefault(new.service, {})[name] = new
            if new.names:
                self.with_names.add(new.service)
