"""Picks the Services that a question needs, so that the answer is small whatever the cluster's size."""

from collections.abc import Iterator, Mapping

from kpx.kube.objects import Service, Slice
from kpx.query.protocol import GetServices


def select(question: GetServices, services: Mapping[str, Service], slices: Mapping[str, Slice]) -> set[str]:
    """Those asked about, and those that share an address or a NodePort with them or with their endpoints."""
    chosen = set()
    if question.name:
        ending = f"/{question.name}"
        chosen = {name for name in services if name.endswith(ending)}
    if question.pod or question.address:
        chosen |= services.keys() & {
            part.service or ""
            for part in slices.values()
            for e in part.endpoints
            if e.address == question.address or (e.pod and e.pod == question.pod)
        }
    if question.address:
        chosen |= _naming(services, {question.address}, {question.port})
    addresses = {address for name in chosen for address in _addresses(services[name])}
    addresses |= {e.address for part in slices.values() if part.service in chosen for e in part.endpoints}
    return chosen | _naming(services, addresses, {p.node_port for n in chosen for p in services[n].ports})


def _addresses(service: Service) -> Iterator[bytes]:
    yield from service.cluster_ips
    yield from service.external_ips
    yield from (ingress.address for ingress in service.ingress if ingress.address)


def _naming(services: Mapping[str, Service], addresses: set[bytes], node_ports: set[int]) -> set[str]:
    node_ports.discard(0)
    return {
        name
        for name, s in services.items()
        if not addresses.isdisjoint(_addresses(s) if s.external_ips or s.ingress else s.cluster_ips)
        or (node_ports and any(port.node_port in node_ports for port in s.ports))
    }
