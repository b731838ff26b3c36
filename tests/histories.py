"""Random sequences of changes to a few objects, drawn from so few values that they keep colliding."""

from kpx.frontend import Scheduler
from kpx.kube.objects import (
    Changed,
    Endpoint,
    Ingress,
    Node,
    Service,
    ServiceCidr,
    ServicePort,
    Slice,
    SlicePort,
)
from kpx.net import SCTP, TCP, UDP, Cidr, parse_address

SERVICES = [f"shop/s{n}" for n in range(5)]
PORTS = [("a", TCP, 80), ("b", UDP, 80), ("c", TCP, 81), ("d", SCTP, 80)]
SHARED = [parse_address(a) for a in ("203.0.113.1", "203.0.113.2", "10.96.0.1", "2001:db8::1", "192.168.7.1")]
RANGES = [Cidr.parse(c) for c in ("10.0.0.0/8", "10.1.0.0/16", "0.0.0.0/0", "192.168.7.1/32", "fd00::/8")]
NODE_ADDRESSES = [parse_address(a) for a in ("192.168.7.1", "192.168.7.2", "fd07::1")]


def few(rng, values, most=2):
    return tuple(rng.sample(values, rng.randint(0, most)))


def random_service(rng, name):
    number = SERVICES.index(name) + 1
    ips = [parse_address(f"10.96.0.{number}"), parse_address(f"fd96::{number}")]
    return Service(
        id=name,
        created=rng.choice(["2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"]),
        cluster_ips=few(rng, ips) or tuple(ips),
        proxy_name="other" if rng.random() < 0.05 else None,
        ports=tuple(ServicePort(*p, rng.choice([0, 30000 + p[2], 30100 + p[2]])) for p in few(rng, PORTS, 3)),
        external_ips=few(rng, SHARED),
        ingress=tuple(Ingress(address, rng.random() < 0.3) for address in few(rng, SHARED)),
        source_ranges=few(rng, RANGES, 3),
        internal_local=rng.random() < 0.3,
        external_local=rng.random() < 0.4,
        health_port=rng.choice([0, 31000 + number]),
        affinity=rng.choice([0, 0, 0, 60, 600]),
        scheduler=rng.choices([None, "nonsense", *Scheduler], [24, 2, 4, 8, 4, 1, 4])[0],
        masquerade=rng.choice([None, None, "true"]),
        eject=rng.choice([None, None, "true", "maybe"]),
        drain=rng.choice([None, None, None, "10.244.0.2, fd44::3"]),
    )


def random_slice(rng, name, large):
    ipv6 = rng.random() < 0.3
    count = rng.choice([0, 1, 2, 3, 9, *([70, 400, 400] if large else [])])
    endpoints = tuple(
        Endpoint(
            parse_address(f"fd44::{n:x}" if ipv6 else f"10.244.{n >> 8}.{n & 255}"),
            ready=rng.random() < 0.8,
            serving=rng.random() < 0.8,
            terminating=rng.random() < 0.3,
            node=rng.choice(["n1", "n2", None]),
            for_zones=(rng.choice("xy"),) if count < 3 else (),
        )
        for n in rng.sample(range(1, count + 5), count)
    )
    return Slice(
        id=name,
        service=rng.choice([*SERVICES, SERVICES[0], None]),
        address_type="IPv6" if ipv6 else "IPv4",
        ports=tuple(SlicePort(p[0], p[1], rng.choice([8080, 8081])) for p in PORTS if rng.random() < 0.85),
        endpoints=endpoints,
        weight=rng.choice([None, None, None, None, "0", "25", "lots"]),
        backup=rng.choice([None, None, None, "true"]),
    )


def random_change(rng, large=False):
    roll, deleted = rng.random(), rng.random() < 0.15
    if roll < 0.35:
        name = rng.choice(SERVICES)
        return Changed("Service", name, None if deleted else random_service(rng, name))
    if roll < 0.96:
        name = f"shop/e{rng.randrange(10)}"
        return Changed("EndpointSlice", name, None if deleted else random_slice(rng, name, large))
    if roll < 0.99:
        return Changed("Node", "n1", Node("n1", rng.choice("xy"), few(rng, NODE_ADDRESSES)))
    return Changed("ServiceCIDR", "c", None if deleted else ServiceCidr("c", (Cidr.parse("10.96.0.0/16"),)))
