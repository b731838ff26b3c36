"""The kpx/ annotations. A bad value never stops a Service: it gets the default, and a finding."""

from kpx.frontend import Scheduler
from kpx.kube.objects import Service, Slice
from kpx.plan.findings import Code, Finding, about
from kpx.plan.node import UNSUPPORTED, NodeView

FULL_WEIGHT = 100


def scheduler(service: Service, node: NodeView, findings: list[Finding]) -> Scheduler | None:
    if service.scheduler is None:
        return node.scheduler
    text = service.scheduler.strip().lower()
    offered = [s for s in Scheduler if s != UNSUPPORTED[node.mode]]
    if text in offered:
        return Scheduler(text)
    code: Code = "scheduler-unknown"
    cause = f"kpx/scheduler is {service.scheduler[:64]!r}, which is no scheduler"
    if text == UNSUPPORTED[node.mode]:
        code, cause = "scheduler-unsupported", f"The {node.mode} back end has no {text} scheduler"
    fix = f"Set kpx/scheduler to one of {', '.join(offered)}."
    findings.append(about(service, code, "warning", f"{cause}, so the default is used.", fix))
    return node.scheduler


def masquerade(service: Service, findings: list[Finding]) -> bool:
    if service.masquerade is None:
        return False
    text = service.masquerade.strip().lower()
    if text not in ("true", "false"):
        cause = f"kpx/masquerade is {service.masquerade[:64]!r}, so it is ignored."
        findings.append(
            about(service, "masquerade-invalid", "warning", cause, 'Set it to "true" or "false".')
        )
    return text == "true"


def weight(part: Slice, findings: list[Finding]) -> int:
    if part.weight is None:
        return FULL_WEIGHT
    text = part.weight.strip()
    if text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= FULL_WEIGHT:
        return int(text)
    cause = f"kpx/weight is {part.weight[:64]!r}, so its endpoints get the default of {FULL_WEIGHT}."
    fix = f'Set it to a whole number from "0" to "{FULL_WEIGHT}".'
    findings.append(about(part, "weight-invalid", "warning", cause, fix))
    return FULL_WEIGHT
