"""What this node's probes found out about a Service's endpoints: one more input to the planner."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Literal

from kpx.kube.objects import Service
from kpx.net import format_target
from kpx.plan.findings import Finding, about

# A recovering endpoint answers again, but not yet for long enough.
Fault = Literal["refused", "silent", "recovering"]
Failing = Mapping[bytes, Fault]  # by target; TCP only

NONE_FAILING: Failing = MappingProxyType({})
DOWN = ("refused", "silent")
DESCRIPTIONS: dict[Fault, str] = {
    "refused": "refuses connections",
    "silent": "does not answer",
    "recovering": "failed, and has only just begun to answer again",
}
_NAMED = 3


def failing_findings(service: Service, failing: Failing, ejects: bool) -> Iterator[Finding]:
    """Each wording becomes an Event. So there are few, and none depends on the node or the moment."""
    causes = [f"Its endpoint {format_target(t)} fails TCP handshakes." for t in sorted(failing)[:_NAMED]]
    if len(failing) > _NAMED:
        causes = [f"More than {_NAMED} of its endpoints fail TCP handshakes; `kpx explain` names them."]
    fix = 'Repair what fails, or annotate the Service with kpx/eject: "true" to route around it.'
    if ejects:
        fix = "Repair what fails. Nodes route around it while another endpoint works."
    return (about(service, "endpoint-failing", "warning", cause, fix) for cause in causes)
