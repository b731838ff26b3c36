"""Findings about how a Service and its slices fit together. They hold on every node alike."""

from collections.abc import Iterator, Sequence

from kpx.kube.objects import Service, ServicePort, Slice, SlicePort
from kpx.net import PROTOCOL_NAMES, Family, family_of, format_address
from kpx.plan.findings import Finding, Severity, about
from kpx.text import some


def describe_port(port: ServicePort | SlicePort) -> str:
    number = f"{port.port or 'no number'}/{PROTOCOL_NAMES[port.protocol]}"
    return f'port "{port.name}" ({number})' if port.name else f"unnamed port ({number})"


def slice_findings(service: Service, slices: Sequence[Slice]) -> Iterator[Finding]:
    families = {f"IPv{family_of(a)}" for a in service.cluster_ips} or set(service.ip_families)
    wanted = {(port.name, port.protocol) for port in service.ports}
    for part in slices:
        for problem in part.problems:
            yield about(part, "invalid-value", "error", f"{problem}, so it is left out.", "Correct it.")
        if part.address_type == "FQDN":
            cause = "Its addressType is FQDN, and no Service proxy resolves names."
            fix = "List IP addresses, or make the Service an ExternalName."
            yield about(part, "fqdn-slice", _gravity(slices, families), cause, fix)
        elif not part.endpoints:
            continue
        elif families and part.address_type not in families:
            cause = (
                f"Its endpoints are {part.address_type}, but Service {service.id} is {some(families)} only."
            )
            fix = f"List {some(families)} endpoints, or add {part.address_type} to the Service's ipFamilies."
            yield about(part, "address-family-mismatch", _gravity(slices, families), cause, fix)
        elif missing := wanted - {(p.name, p.protocol) for p in part.ports if p.port}:
            for port in service.ports:
                if (port.name, port.protocol) in missing:
                    yield from _unserved(service, port, part, slices)


def _gravity(slices: Sequence[Slice], families: set[str]) -> Severity:
    """An ignored slice is an error only when no other can stand in for it."""
    useful = any(part.endpoints and (not families or part.address_type in families) for part in slices)
    return "warning" if useful else "error"


def _unserved(service: Service, port: ServicePort, part: Slice, slices: Sequence[Slice]) -> Iterator[Finding]:
    served = any(
        p.port and (p.name, p.protocol) == (port.name, port.protocol)
        for other in slices
        if other.endpoints and other.address_type == part.address_type
        for p in other.ports
    )
    taken = {(p.name, p.protocol) for p in service.ports}
    spare = [p for p in part.ports if (p.name, p.protocol) not in taken]
    # Slices may share a Service's ports out between them, and a controller's do in a rollout.
    if served and (service.has_selector or not spare):
        return
    severity: Severity = "warning" if served else "error"
    effect = "gets none of that slice's endpoints" if served else "has no endpoints"
    ours = f"Its {describe_port(port)} {effect}: {' '.join(part.source)} offers"
    if namesake := next((p for p in spare if p.name == port.name), None):
        cause = f"{ours} {describe_port(namesake)}, and the protocols must be equal."
        fix = f"Set protocol: {PROTOCOL_NAMES[port.protocol]} on the slice's port, or change the Service's."
        yield about(service, "port-protocol-mismatch", severity, cause, fix)
    elif spare:
        nearest = max(
            spare, key=lambda p: (p.protocol == port.protocol, p.port in (port.port, port.target_port))
        )
        cause = f"{ours} {some(map(describe_port, spare))}, and the names must be equal."
        here = f'Name the Service\'s port "{nearest.name}"' if nearest.name else "Unname the Service's port"
        there = (
            f'name the slice\'s port "{port.name}"' if port.name else "remove the name from the slice's port"
        )
        yield about(service, "port-name-mismatch", severity, cause, f"{here}, or {there}.")
    else:
        named = f" and the name {port.name!r}" if port.name else ""
        fix = f"Add it to the slice's ports, with a number{named}."
        if service.has_selector:
            fix = f"Check that the pods have a container port for targetPort {port.target_port or port.port}."
        yield about(service, "port-missing", severity, f"{ours} no such port.", fix)


def address_findings(service: Service) -> Iterator[Finding]:
    for problem in service.problems:
        yield about(service, "invalid-value", "error", f"{problem}, so it is left out.", "Correct it.")
    if service.external_ips and service.cluster_ips:
        families = set(map(family_of, service.cluster_ips))
        if ignored := [a for a in service.external_ips if family_of(a) not in families]:
            listed = some(map(format_address, ignored))
            cause = f"externalIP {listed} is ignored: the Service lacks that family."
            fix = "Remove the address, or make the Service dual-stack."
            yield about(service, "external-ip-family", "warning", cause, fix)
    if service.source_ranges:
        yield from _idle_ranges(service, {cidr.family for cidr in service.source_ranges})


def _idle_ranges(service: Service, filtered: set[Family]) -> Iterator[Finding]:
    if service.type == "LoadBalancer" and not service.ingress:
        for family in sorted(set(map(family_of, service.cluster_ips)) - filtered):
            cause = f"An IPv{family} address will be open to all: loadBalancerSourceRanges lacks that family."
            yield about(service, "source-ranges-family", "warning", cause, f"Add an IPv{family} range.")
    for entry in service.ingress:
        if entry.address is None:
            continue
        address, family = format_address(entry.address), family_of(entry.address)
        if entry.proxied:
            cause = f"No node applies loadBalancerSourceRanges to {address}, because its ipMode is Proxy."
            fix = "Check that the load balancer itself enforces them."
            yield about(service, "source-ranges-proxy", "warning", cause, fix)
        elif family not in filtered:
            cause = f"{address} is open to everyone: loadBalancerSourceRanges has no IPv{family} range."
            yield about(service, "source-ranges-family", "warning", cause, f"Add an IPv{family} range.")
