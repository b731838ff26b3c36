"""Something that keeps a Service from working as its author meant."""

from typing import Literal

from msgspec import Struct

from kpx.kube.objects import Service, Slice, Unusable

Severity = Literal["error", "warning", "info"]


class Finding(Struct, frozen=True):
    code: str  # stable: users filter and alert on it
    severity: Severity
    kind: str  # the object to edit
    id: str
    origin: str  # its "file:line", if it came from a file
    service: str | None  # the Service that suffers
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.kind} {self.id}: {self.cause} {self.fix} [{self.code}]"


def about(subject: Service | Slice, code: str, severity: Severity, cause: str, fix: str) -> Finding:
    if isinstance(subject, Service):
        return Finding(code, severity, "Service", subject.id, subject.origin, subject.id, cause, fix)
    return Finding(code, severity, "EndpointSlice", subject.id, subject.origin, subject.service, cause, fix)


def unusable(broken: Unusable) -> Finding:
    service = broken.id if broken.kind == "Service" else None
    cause = f"It cannot be read, so it is left out: {broken.reason}."
    fix = "Correct that field."
    return Finding("unusable-object", "error", broken.kind, broken.id, broken.origin, service, cause, fix)
