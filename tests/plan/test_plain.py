import random

import pytest
from msgspec.structs import replace

from kpx.frontend import Scheduler
from kpx.kube.objects import Endpoint, Service, ServicePort, Slice, SlicePort
from kpx.net import TCP, UDP, parse_address
from kpx.plan import service as planner
from kpx.plan.node import NodeView
from kpx.plan.plain import plain_frontends
from tests.histories import PORTS, SERVICES, random_service, random_slice

NODES = [
    *[NodeView("n1", "x")] * 12,
    NodeView("n1", families=(4,)),
    NodeView("n1", eject=True),
    NodeView("n1", scheduler=Scheduler.MAGLEV),
    NodeView("n1", mode="ipvs", missing_schedulers=frozenset(["rr"])),
]


def nearly_plain(rng):
    """A plain Service and its slice, which may each get one field of a random one."""

    def seldom():
        return rng.random() < 0.04

    def changed(plain, other):
        field = rng.choice(other.__struct_fields__)
        return replace(plain, **{field: getattr(other, field)}) if rng.random() < 0.5 else plain

    family, prefix = rng.choice([("IPv4", "10.0.0."), ("IPv6", "fd00::")])
    ports = [
        ("a" if seldom() else name, protocol, 80 if seldom() else number)
        for name, protocol, number in rng.sample(PORTS, rng.randint(1, 4))
    ]
    offered = [
        SlicePort(name, rng.choice([TCP, UDP]) if seldom() else protocol, None if seldom() else 8000 + number)
        for name, protocol, number in rng.sample(ports, len(ports))
    ]
    endpoints = [
        Endpoint(
            parse_address(f"{prefix}{rng.randint(2, 40)}"),
            *(not seldom(), not seldom(), seldom()),
            node=rng.choice(["n1", "n2"]),
            for_zones=("x",) * seldom(),
            for_nodes=("n1",) * seldom(),
        )
        for _ in range(rng.randint(0, 4))
    ]
    service = Service(
        SERVICES[0], cluster_ips=(parse_address(f"{prefix}1"),), ports=tuple(ServicePort(*p) for p in ports)
    )
    part = Slice("shop/e", SERVICES[0], family, tuple(offered), tuple(endpoints))
    return changed(service, random_service(rng, SERVICES[0])), [changed(part, random_slice(rng, "e", False))]


@pytest.mark.parametrize("seed", range(5))
def test_the_short_way_gives_the_plan_that_the_long_way_gives(seed, monkeypatch):
    rng = random.Random(seed)
    cases = [(*nearly_plain(rng), rng.choice(NODES)) for _ in range(1000)]
    plain = [case for case in cases if plain_frontends(*case)]
    assert 100 < len(plain) < 900
    plans = [planner.plan_service(*case) for case in plain]
    monkeypatch.setattr(planner, "plain_frontends", lambda *_: ())
    assert plans == [planner.plan_service(*case) for case in plain]
