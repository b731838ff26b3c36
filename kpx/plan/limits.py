"""How large one Service may be.

A Service past a limit is served in part, not dropped or frozen: it keeps following its endpoints,
and gets the same rules after a restart.
"""

from collections.abc import Sequence

from kpx.kube.objects import Service, Slice
from kpx.plan.findings import Finding, about

MAX_FRONTENDS = 20_000
MAX_SLOTS = 1_000_000
MAX_PORT_ENDPOINTS = 250_000  # each port's endpoints, added up
MAX_SOURCE_RANGES = 10_000
MAX_ENTRIES = 100_000  # the ports and endpoints in its slices
MAX_FINDINGS = 100  # about its addresses, and about its slices: each is a log line and an Event
_SLICE_ENTRIES = 10  # what a slice costs to plan even when it is empty


def too_large(service: Service, limit: int, what: str, effect: str) -> Finding:
    cause = f"It has more than the {limit:,} {what} that one Service may have, so {effect}."
    return about(service, "service-too-large", "error", cause, "Split the Service, or make it smaller.")


def too_many_entries(service: Service) -> Finding:
    return too_large(service, MAX_ENTRIES, "entries in slices", "some endpoints are not used")


def slices_within_limit(
    service: Service, slices: Sequence[Slice], findings: list[Finding]
) -> Sequence[Slice]:
    entries = 0
    for count, part in enumerate(slices):
        entries += _SLICE_ENTRIES + len(part.ports) + len(part.endpoints)
        if entries > MAX_ENTRIES:
            findings.append(too_many_entries(service))
            return slices[:count]
    return slices
