"""Turns kernel counters, which start again whenever their object is replaced, into ones that only rise."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from kpx.frontend import Frontend

T = TypeVar("T", bound=Hashable)
ServicePort = tuple[str, str, int]  # Service, port name, protocol


def service_port(frontend: Frontend) -> ServicePort:
    return frontend.service, frontend.port_name, frontend.key.protocol


class Totals(Generic[T]):
    def __init__(self) -> None:
        self._last: dict[T, int] = {}
        self._totals: dict[ServicePort, int] = {}

    def advance(self, readings: Mapping[T, tuple[ServicePort, int | None]]) -> dict[ServicePort, int]:
        """Give every live counter, with None for one that was not read. Other ports are forgotten."""
        totals = {port: self._totals.get(port, 0) for port, _ in readings.values()}
        last = {}
        for counter, (port, now) in readings.items():
            before = self._last.get(counter, 0)
            last[counter] = before if now is None else now
            if now is not None:
                totals[port] += now - before if now >= before else now
        self._last, self._totals = last, totals
        return totals
