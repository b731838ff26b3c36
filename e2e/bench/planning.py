"""How long one large Service holds the sync thread in the planner. It needs no lab."""

import gc
import time
from collections.abc import Iterator

from msgspec.structs import replace

from e2e.bench.figures import seconds, table, verdict
from e2e.bench.parts import Result
from kpx.config.settings import Settings
from kpx.kube.objects import Changed, Endpoint, Ingress, Service, ServicePort, Slice, SlicePort, Snapshot
from kpx.net import TCP, Cidr
from kpx.plan import limits
from kpx.plan.node import Host
from kpx.sync.model import Model
from kpx.sync.store import Store

_LONGEST, _REPEATS = 0.4, 3
Case = tuple[Service, list[Slice]]


def _addresses(first: int, count: int, start: int = 0) -> tuple[bytes, ...]:
    return tuple((first << 24 | n + 1).to_bytes(4) for n in range(start, start + count))


def _case(ports: int, endpoints: int, external_ips: int = 0, prefix: str = "p") -> Case:
    """Each port has its own target port, which is the most work."""
    service = Service(
        "shop/big",
        cluster_ips=_addresses(9, 1),
        ports=tuple(ServicePort(f"p{n}", TCP, n + 1) for n in range(ports)),
        external_ips=_addresses(8, external_ips),
    )
    offered = tuple(SlicePort(f"{prefix}{n}", TCP, n + 1) for n in range(ports))
    pages = (_addresses(10, min(1000, endpoints - start), start) for start in range(0, endpoints, 1000))
    return service, [
        Slice(f"shop/big-{n}", service.id, ports=offered, endpoints=tuple(map(Endpoint, page)))
        for n, page in enumerate(pages)
    ]


def _cases() -> Iterator[tuple[str, Case]]:
    for ports in (2500, 5000, 10_000):
        yield f"{ports:,} ports, 2 endpoints", _case(ports, 2)
    yield "10,000 ports, all with the wrong name", _case(10_000, 2, prefix="q")
    yield "3,000 ports and 3,000 externalIPs", _case(3000, 2, 3000)
    yield "The most endpoints and slots: 7 ports, 4 addresses, 32,768 endpoints", _case(7, 32_768, 3)
    yield "The most ports: 20,000, with 12 endpoints", _case(limits.MAX_FRONTENDS, 12)
    service, slices = _case(limits.MAX_FRONTENDS // 2, 25)
    ranges = tuple(map(Cidr.of, _addresses(11, limits.MAX_SOURCE_RANGES)))
    filtered = replace(service, ingress=(Ingress(_addresses(8, 1)[0]),), source_ranges=ranges)
    yield "The most frontends, endpoints and source ranges", (filtered, slices)


def _time(service: Service, slices: list[Slice]) -> tuple[float, float]:
    """Processor seconds to plan it for the first time, and again with one endpoint less."""
    model = Model(Settings("n1"), Store.of(Snapshot([service], slices)), Host())
    gc.collect()
    began = time.thread_time()
    model.plan()
    middle = time.thread_time()
    smaller = replace(slices[-1], endpoints=slices[-1].endpoints[:-1])
    model.store.absorb(Changed("EndpointSlice", smaller.id, smaller))
    model.plan()
    return middle - began, time.thread_time() - middle


def measure(_: object = None) -> Result:
    usual = gc.get_threshold()
    gc.set_threshold(50_000, 10, 100)  # as the daemon does
    timed = {label: [_time(*case) for _ in range(_REPEATS)] for label, case in _cases()}
    gc.set_threshold(*usual)
    return {label: list(map(min, zip(*runs, strict=True))) for label, runs in timed.items()}


def markdown(result: Result) -> str:
    rows = [
        [label, *map(seconds, times), f"under {seconds(_LONGEST)}", verdict(max(times) < _LONGEST)]
        for label, times in result.items()
        if isinstance(times, list)
    ]
    return table("Planning one Service", ["", "First", "An update", "Target", "Result"], rows)


if __name__ == "__main__":
    print(markdown(measure()))
