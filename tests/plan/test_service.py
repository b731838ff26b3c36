import pytest
from msgspec.structs import replace

from kpx.frontend import MAX_TARGETS, Kind, Scheduler
from kpx.kube.objects import Endpoint, Ingress, Service, ServicePort, Slice, SlicePort
from kpx.net import TCP, UDP, Cidr, format_target, parse_address
from kpx.plan.node import NodeView
from kpx.plan.service import candidates, plan_service

NODE = NodeView("n1", zone="a", addresses=(parse_address("192.168.0.1"),))
WEB = Service("shop/web", cluster_ips=(parse_address("10.96.0.1"),), ports=(ServicePort("http", TCP, 80),))


def pod(n, **fields):
    return Endpoint(bytes((10, 0, n >> 8, n & 255)), **fields)


def part(*endpoints, name="shop/web-1", port=None, **fields):
    return Slice(
        name, "shop/web", ports=(port or SlicePort("http", TCP, 8080),), endpoints=endpoints, **fields
    )


def chosen(*slices, service=WEB):
    return [target[3] for target in plan_service(service, slices, NODE).frontends[0].pool.targets]


def codes(service, *slices):
    return [(f.code, f.severity) for f in plan_service(service, slices, NODE).findings]


@pytest.mark.parametrize(
    ("endpoints", "expected"),
    [
        ([pod(1), pod(2, ready=False)], [1]),
        ([pod(1, serving=False, terminating=True)], [1]),
        ([pod(1, ready=False, terminating=True), pod(2, ready=False)], [1]),
        ([pod(1, ready=False, serving=False, terminating=True)], []),
        ([pod(1, for_zones=("a",)), pod(2, for_zones=("b",))], [1]),
        ([pod(1, for_zones=("a",)), pod(2)], [1, 2]),
        ([pod(1, for_zones=("b",)), pod(2, for_zones=("c",))], [1, 2]),
        ([pod(1, for_zones=("a",), for_nodes=("n2",)), pod(2, for_zones=("b",), for_nodes=("n1",))], [2]),
        ([pod(1, for_zones=("a",), for_nodes=("n2",)), pod(2, for_zones=("b",), for_nodes=("n3",))], [1]),
        ([pod(1, for_zones=("a",)), pod(2, for_zones=("b",)), pod(3, ready=False)], [1]),
    ],
)
def test_conditions_and_hints_choose_the_pool(endpoints, expected):
    assert chosen(part(*endpoints)) == expected


@pytest.mark.parametrize(
    ("here", "there", "winner"),
    [
        ({"ready": False, "serving": False, "terminating": True}, {}, "n2"),
        ({"ready": False, "terminating": True}, {}, "n2"),
        ({"ready": False, "serving": False}, {"ready": False, "terminating": True}, "n2"),
        ({"ready": False}, {"ready": False, "terminating": True}, "n2"),
        ({}, {"ready": False}, "n1"),
        ({}, {}, "n1"),
    ],
)
def test_the_healthier_copy_of_an_address_wins_and_then_the_local_one(here, there, winner):
    local, remote = part(pod(1, node="n1", **here)), part(pod(1, node="n2", **there), name="shop/web-2")
    for slices in ([local, remote], [remote, local]):
        assert chosen(*slices) == [1]
        assert chosen(*slices, service=replace(WEB, internal_local=True)) == [1] * (winner == "n1")


def test_weight_0_leaves_the_pool_but_keeps_its_udp_flows():
    dns, port = replace(WEB, ports=(ServicePort("http", UDP, 53),)), SlicePort("http", UDP, 53)
    slices = [part(pod(1), port=port, weight="0"), part(pod(2), port=port, name="shop/web-2")]
    [frontend] = plan_service(dns, slices, NODE).frontends
    assert list(map(format_target, frontend.pool.targets)) == ["10.0.0.2:53"]
    assert list(map(format_target, frontend.serving)) == ["10.0.0.1:53", "10.0.0.2:53"]


@pytest.mark.parametrize("weight", ["-1", "101", "1.5", "", "٣", "9" * 5000, "1_0"])
def test_a_bad_weight_is_a_finding_and_counts_as_100(weight):
    slices = [part(pod(1), weight=weight), part(pod(2), name="shop/web-2", weight="50")]
    assert plan_service(WEB, slices, NODE).frontends[0].pool.weights == (100, 50)
    assert codes(WEB, *slices) == [("weight-invalid", "warning")]


@pytest.mark.parametrize(
    ("value", "mode", "scheduler", "code"),
    [
        (" Maglev ", "nftables", Scheduler.MAGLEV, None),
        ("least-connections", "nftables", None, "scheduler-unsupported"),
        ("least-connections", "ipvs", Scheduler.LEAST_CONNECTIONS, None),
        ("fastest", "ipvs", None, "scheduler-unknown"),
    ],
)
def test_a_scheduler_that_cannot_be_had_falls_back(value, mode, scheduler, code):
    plan = plan_service(replace(WEB, scheduler=value), [part(pod(1))], replace(NODE, mode=mode))
    assert plan.frontends[0].scheduler == scheduler
    assert [f.code for f in plan.findings] == ([code] if code else [])


def test_a_name_mismatch_names_both_sides_and_rejects():
    plan = plan_service(WEB, [part(pod(1), port=SlicePort("web", TCP, 8080))], NODE)
    [finding] = plan.findings
    assert (finding.code, finding.severity) == ("port-name-mismatch", "error")
    assert all(words in finding.cause for words in ('"http"', '"web"', "shop/web-1"))
    assert plan.frontends[0].reject


def test_slices_that_share_out_a_services_ports_are_no_finding():
    service = replace(WEB, ports=(*WEB.ports, ServicePort("dns", UDP, 53)))
    assert codes(service, part(pod(1)), part(pod(2), name="shop/web-2", port=SlicePort("dns", UDP, 53))) == []


def test_a_proxy_address_gets_no_frontend_and_is_no_allowed_source():
    vip, proxied = parse_address("203.0.113.1"), parse_address("203.0.113.2")
    ranges = (Cidr.parse("192.168.0.0/24"), Cidr.parse(" 192.168.0.9/25"))
    service = replace(
        WEB, ingress=(Ingress(vip), Ingress(proxied, True), Ingress(None)), source_ranges=ranges
    )
    [balanced] = [f for f in plan_service(service, [], NODE).frontends if f.kind != Kind.ClusterIP]
    assert balanced.key.address == vip
    assert list(map(str, balanced.sources)) == ["192.168.0.0/24", "203.0.113.1/32"]


def test_a_pool_past_the_limit_is_cut_and_says_so():
    crowd = part(*map(pod, range(MAX_TARGETS + 1)))
    assert len(chosen(crowd)) == MAX_TARGETS
    assert codes(WEB, crowd) == [("too-many-endpoints", "warning")]


def test_every_endpoint_has_its_reason():
    slices = [
        part(pod(1, node="n1"), pod(2, node="n2"), pod(3, ready=False, node="n1")),
        part(pod(4, node="n1"), name="shop/web-2", weight="0"),
    ]
    assert list(candidates(WEB.ports[0], 4, slices, NODE).reasons("local").values()) == [
        "ready",
        "the policy is Local, and it is on node n2",
        "not ready",
        "weight 0: draining",
    ]
