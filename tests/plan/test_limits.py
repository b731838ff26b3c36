import random

import pytest
from msgspec.structs import replace

from kpx.dataplane import slots
from kpx.frontend import Kind, Pool, Scheduler, slot_count
from kpx.kube.objects import Endpoint, Ingress, Service, ServicePort, Slice, SlicePort
from kpx.net import TCP, UDP, Cidr
from kpx.plan import limits
from kpx.plan.failing import Verdicts
from kpx.plan.node import NodeView
from kpx.plan.service import candidates, plan_service
from tests.histories import SERVICES, random_service, random_slice

NODE = NodeView("n1", zone="x")


def addresses(first, count):
    return tuple((first << 24 | n + 1).to_bytes(4) for n in range(count))


def service(ports, protocol=TCP, **fields):
    listed = tuple(ServicePort(f"p{n}", protocol, n + 1) for n in range(ports))
    return Service("shop/big", cluster_ips=addresses(9, 1), ports=listed, **fields)


def part(ports, endpoints, protocol=TCP, prefix="p", name="shop/big-1"):
    listed = tuple(SlicePort(f"{prefix}{n}", protocol, n + 1) for n in range(ports))
    return Slice(name, "shop/big", ports=listed, endpoints=tuple(map(Endpoint, addresses(10, endpoints))))


def causes(plan):
    assert {(f.code, f.severity) for f in plan.findings} <= {("service-too-large", "error")}
    return " ".join(f.cause for f in plan.findings)


def slots_of(plan):
    pools = [(f.scheduler, pool) for f in plan.frontends for pool in (f.pool, f.inside_pool) if pool]
    return sum(slot_count(*each) for each in pools)


@pytest.mark.parametrize("scheduler", [None, *Scheduler])
@pytest.mark.parametrize("size", [0, 1, 2, 15, 16, 255, 256, 257, 1100])
def test_slots_are_counted_as_the_back_end_builds_them(scheduler, size):
    rng, targets = random.Random(size), tuple(address + b"\0P" for address in addresses(10, size))
    for weights in (None, tuple(rng.choice([10, 35, 100]) for _ in targets) or None):
        pool = Pool("cluster", targets, weights)
        assert slot_count(scheduler, pool) == len(slots.table(scheduler, pool))


@pytest.mark.parametrize("seed", range(60))
def test_ports_that_share_work_get_what_each_would_get_alone(seed):
    rng = random.Random(seed)
    wanted = random_service(rng, SERVICES[0])
    slices = [random_slice(rng, f"shop/e{n}", False) for n in range(rng.randint(1, 3))]
    targets = [e.address + p.port.to_bytes(2) for s in slices for e in s.endpoints for p in s.ports]
    faults = {target: "refused" for target in targets if seed % 2 and rng.random() < 0.1}
    failing = Verdicts(faults, frozenset(faults))
    for frontend in plan_service(wanted, slices, NODE, failing).frontends:
        [port] = [port for port in wanted.ports if port.name == frontend.port_name]
        alone = candidates(port, frontend.key.family, slices, NODE, wanted, failing)
        assert frontend.pool == alone.pool(frontend.pool.scope)
        assert frontend.inside_pool in (None, alone.pool("cluster"))
        assert frontend.serving == (alone.serving() if port.protocol == UDP else ())


def test_ten_thousand_ports_are_within_the_limits_and_their_frontends_share_pools():
    plan = plan_service(service(10_000, external_ips=addresses(8, 1)), [part(10_000, 3)], NODE)
    assert (len(plan.frontends), plan.findings) == (20_000, ())
    assert len({id(f.pool) for f in plan.frontends}) == 10_000
    assert all(f.pool.targets[2] == b"\n\0\0\3" + f.key.port.to_bytes(2) for f in plan.frontends)


def test_past_the_limit_on_frontends_the_cluster_ip_is_still_served():
    plan = plan_service(service(3000, external_ips=addresses(8, 3000)), [part(3000, 2)], NODE)
    assert len(plan.frontends) == limits.MAX_FRONTENDS
    assert sum(f.kind == Kind.ClusterIP and not f.reject for f in plan.frontends) == 3000
    assert "20,000 frontends" in causes(plan)


def test_a_maglev_service_that_grows_past_the_limit_on_slots_keeps_every_endpoint():
    wanted = service(20, scheduler="maglev")
    before, after = (plan_service(wanted, [part(20, count)], NODE) for count in (256, 257))
    assert (before.frontends[0].scheduler, before.findings) == (Scheduler.MAGLEV, ())
    assert {(f.scheduler, len(f.pool.targets)) for f in after.frontends} == {(None, 257)}
    assert "the default scheduler replaces maglev" in causes(after)


@pytest.mark.parametrize("protocol", [TCP, UDP])
def test_past_the_limit_on_endpoints_every_port_keeps_some(protocol):
    assert not plan_service(service(250, protocol), [part(250, 1000, protocol)], NODE).findings
    plan = plan_service(service(251, protocol), [part(251, 1000, protocol)], NODE)
    assert {len(f.pool.targets) for f in plan.frontends} == {996}
    assert "250,000 endpoints" in causes(plan)


def test_past_the_limit_on_slots_every_frontend_keeps_some_endpoints():
    within, past = (
        plan_service(service(10, external_ips=addresses(8, count)), [part(10, 1000)], NODE)
        for count in (99, 100)
    )
    assert (slots_of(within), within.findings) == (limits.MAX_SLOTS, ())
    assert {len(f.pool.targets) for f in past.frontends} == {990}
    assert "1,000,000 slots" in causes(past)


def test_source_ranges_count_once_and_those_past_their_limit_let_nobody_in():
    ranges = tuple(map(Cidr.of, addresses(11, limits.MAX_SOURCE_RANGES + 1)))
    wanted = service(1000, ingress=(Ingress(addresses(8, 1)[0]),), source_ranges=ranges[:-1])
    within = plan_service(wanted, [part(1000, 2)], NODE)
    assert (within.findings, within.frontends[-1].sources) == ((), ranges[:-1])
    assert len({id(f.sources) for f in within.frontends if f.sources}) == 1
    past = plan_service(replace(wanted, source_ranges=ranges), [part(1000, 2)], NODE)
    assert past.frontends == within.frontends
    assert "10,000 source ranges" in causes(past)
    other = plan_service(replace(wanted, source_ranges=ranges[1:]), [part(1000, 2)], NODE)
    assert other.frontends[-1] != within.frontends[-1]


def test_slices_past_the_limit_on_entries_are_not_read():
    slices = [part(5000, 1, name=f"shop/big-{n}") for n in range(21)]
    plan = plan_service(service(5000), slices, NODE)
    assert all(f.pool.targets for f in plan.frontends)
    assert "100,000 entries" in causes(plan)


def test_ports_that_each_have_other_slices_cannot_multiply_the_work():
    own = [replace(part(0, 1, name=f"shop/own-{n}"), ports=(SlicePort(f"p{n}", TCP, 9),)) for n in range(200)]
    plan = plan_service(service(200, has_selector=True), [part(200, 1000), *own], NODE)
    assert {len(f.pool.targets) for f in plan.frontends} == {500}
    assert "100,000 entries" in causes(plan)


def test_a_miswired_service_has_a_bounded_number_of_findings():
    plan = plan_service(service(10_000), [part(10_000, 1, prefix="q")], NODE)
    assert [f.code for f in plan.findings] == ["port-name-mismatch"] * limits.MAX_FINDINGS
    assert 'Name the Service\'s port "q99"' in plan.findings[-1].fix


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_service_follows_its_slices_through_moves_and_duplicates(seed):
    rng, everyone = random.Random(seed), addresses(10, 6000)
    first = rng.sample(everyone, 3000)
    slices = {
        n: replace(part(1, 0, name=f"shop/big-{n}"), endpoints=tuple(map(Endpoint, first[n::30])))
        for n in range(30)
    }
    for _ in range(40):
        n, other = rng.sample(sorted(slices), 2)
        one, *rest = slices[n].endpoints
        listed = {e.address for each in slices.values() for e in each.endpoints}
        match rng.choice(["replace", "replace", "flip", "move", "copy", "delete"]):
            case "replace":
                rest += map(Endpoint, rng.sample(sorted(set(everyone) - listed), 30))
            case "flip":
                rest.append(replace(one, ready=not one.ready))
            case "move" | "copy" as change:
                slices[other] = replace(slices[other], endpoints=(*slices[other].endpoints, one))
                if change == "copy":  # for one plan it is in both slices
                    plan_service(service(1), [*slices.values()], NODE)
            case "delete" if len(slices) > 25:
                del slices[other]
        slices[n] = replace(slices[n], endpoints=tuple(rest))
        ready = {e.address + b"\0\1" for each in slices.values() for e in each.endpoints if e.ready}
        [frontend] = plan_service(service(1), [*slices.values()], NODE).frontends
        assert frontend.pool.targets == tuple(sorted(ready))
