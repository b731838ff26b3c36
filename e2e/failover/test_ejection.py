"""Which endpoints are ejected, and which are not."""

import json
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from e2e.failover.lab import (
    BALANCER,
    EJECT,
    FAR,
    PATIENCE,
    POD1,
    POD2,
    SHORT,
    VIP,
    A,
    B,
    C,
    failures,
    metric,
    publish,
    reasons,
    wait_for_ejected,
    wait_for_pool,
    watch_syns,
)
from e2e.lab import objects
from e2e.lab.addresses import CLIENT, NODE, both, join, twin
from e2e.lab.outage import Outage, burst
from e2e.lab.probe import hold, probe
from e2e.lab.traffic import Traffic
from e2e.lab.wait import SLOWDOWN, until


@pytest.mark.parametrize("how", ["refuse", "silent", "unreachable"])
def test_no_connection_fails_while_one_of_three_endpoints_does(net, serve, outage, how):
    serve(type="NodePort", ports=[{"port": 80, "nodePort": 30080}])
    ways = [(net.pod3, VIP, 80), (net.node, VIP, 80), (net.client, NODE, 30080)]
    ways += [(client, twin(address), port) for client, address, port in ways]
    with ExitStack() as stack:
        held = (stack.enter_context(hold(net.pod3, join(VIP, 80))) for _ in range(100))
        established = next(flow for flow, first in held if first.endpoint == join(A, 8080))
        outage.set(how, both(A))
        with ThreadPoolExecutor(len(ways)) as pool:
            begun = [pool.submit(burst, c, join(a, p), 50, 3, PATIENCE) for c, a, p in ways]
        assert failures(outcome for each in begun for outcome in each.result()) == {}
        wait_for_ejected(net, 2)
        for client, address, port in ways:
            wait_for_pool(client, join(address, port), [twin(a) if ":" in address else a for a in (B, C)])
        assert established.ask().endpoint == join(A, 8080)
    outage.end()
    wait_for_ejected(net, 0)
    wait_for_pool(net.pod3, join(VIP, 80), FAR)


@pytest.mark.parametrize("family", [4, 6])
def test_an_error_that_comes_after_the_ejection_of_a_vanished_host_is_hidden(net, cluster, serve, family):
    """The node holds SYNs while it asks for the host's link address, and then reports each as unreachable."""
    spec = {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30080}]}
    name, own = serve([A], **spec), str if family == 4 else twin
    ways = [(net.pod3, join(own(VIP), 80)), (net.client, join(own(NODE), 30080))]
    pause = f"net.ipv{family}.neigh.eth0.retrans_time_ms"
    usual = net.node.sysctl(pause)
    try:
        net.node.sysctl(pause, "900")  # three of these end between the ejection and the next SYNs
        publish(cluster, name, [A, "192.168.50.77"], EJECT, **spec)
        until(lambda: probe(*ways[0], timeout=0.1 * SLOWDOWN).kind != "answered", "the new endpoint")
        with ThreadPoolExecutor(len(ways)) as pool:
            begun = [pool.submit(burst, *way, 60, 3, PATIENCE) for way in ways]
    finally:
        net.node.sysctl(pause, usual)
    assert failures(outcome for each in begun for outcome in each.result()) == {}
    wait_for_ejected(net, 1)


@pytest.mark.slow_in_vm
def test_without_ejection_an_endpoint_is_never_probed_and_each_outage_is_reported(
    net, cluster, proxy, serve, outage
):
    name = serve(annotations={})
    probes = watch_syns(net.remote, NODE)
    outage.set("refuse", [A])
    assert set(failures(probe(net.pod3, join(VIP, 80), timeout=PATIENCE) for _ in range(60))) == {"rejected"}
    until(lambda: probe(net.pod3, join(VIP, 80)) and metric(net, "kpx_endpoints_failing") == 1, "the metric")
    assert metric(net, "kpx_endpoints_ejected") == 0
    until(lambda: f"Service default/{name}: endpoint {A}:8080 refuses connections" in proxy.logs(), "the log")
    events = until(lambda: cluster.events(name), "an Event", 60)
    assert [(e["reason"], f"{A}:8080" in e["message"]) for e in events] == [("EndpointFailing", True)]
    outage.end()
    wait_for_pool(net.pod3, join(VIP, 80), FAR)
    until(lambda: metric(net, "kpx_endpoints_failing") == 0, "the recovery")
    until(lambda: reasons(cluster, name) == {"EndpointFailing": 1, "EndpointRecovered": 1}, "its Event")
    outage.set("refuse", [A])
    until(
        lambda: probe(net.pod3, join(VIP, 80)) and reasons(cluster, name)["EndpointFailing"] == 2, "a renewal"
    )
    assert probes() == {}


def test_a_silent_endpoint_is_noticed_from_a_single_syn(net, serve, outage):
    serve()
    outage.set("silent", [A])
    time.sleep(0.5)  # first SYNs are not followed just after an answer
    until(lambda: probe(net.pod3, join(VIP, 80), timeout=0.2).kind == "dropped", "a connection to draw it")
    wait_for_ejected(net, 1)


@pytest.mark.parametrize("masquerade", ["false", "true"])
def test_an_endpoint_that_dies_before_its_first_probe_is_ejected(
    net, cluster, start_proxy, outage, masquerade
):
    publish(cluster, "db", [A, B], EJECT | {"kpx/masquerade": masquerade})
    proxy, target = start_proxy(), join(VIP, 80)
    proxy.process.signal(signal.SIGSTOP)
    try:
        until(lambda: probe(net.pod3, target).endpoint == join(A, 8080), "it to serve a client")
        outage.set("silent", [A])
    finally:
        proxy.process.signal(signal.SIGCONT)
    assert failures(burst(net.pod3, target, 30, 3, 2 * PATIENCE)) == {}
    wait_for_ejected(net, 1)


def test_when_every_endpoint_fails_none_is_ejected_and_refusals_are_not_held_back(net, serve, outage):
    serve()
    outage.set("refuse", FAR)
    assert probe(net.pod3, join(VIP, 80), timeout=PATIENCE).kind == "rejected"
    until(lambda: probe(net.pod3, join(VIP, 80)) and metric(net, "kpx_endpoints_failing") == 3, "all three")
    wait_for_ejected(net, 0)
    assert failures(probe(net.pod3, join(VIP, 80), timeout=SHORT) for _ in range(30)) == {"rejected": 30}


@pytest.mark.parametrize(("how", "fate"), [("refuse", "rejected"), ("silent", "dropped")])
@pytest.mark.slow_in_vm
def test_a_client_that_is_kept_out_gets_no_endpoint_ejected(net, proxy, serve, outage, how, fate):
    name = serve()
    outage.set(how, FAR, only=f"ip saddr {net.pod3.address()}")
    assert failures(burst(net.pod3, join(VIP, 80), 30, 1, 4)) == {fate: 30}
    assert f"{name}: endpoint" not in proxy.logs()
    wait_for_pool(net.pod2, join(VIP, 80), FAR)


@pytest.mark.parametrize("how", ["refuse", "silent"])
@pytest.mark.slow_in_vm
def test_a_stranger_whom_a_policy_keeps_out_with_the_node_moves_nobody(
    net, cluster, start_proxy, outage, how
):
    outage.set(how, [A], only=f"ip saddr {NODE}")
    publish(cluster, "db", [A], {}, [B], type="NodePort", ports=[{"port": 80, "nodePort": 30080}])
    proxy, target = start_proxy(), join(VIP, 80)
    wait_for_pool(net.pod3, target, [A])
    assert len(failures(burst(net.client, join(NODE, 30080), 10, 1, 4))) == 1  # while nobody else connects
    with Traffic(net.pod2, target) as traffic:
        assert sum(failures(burst(net.client, join(NODE, 30080), 10, 1, 3)).values()) == 10
    assert (traffic.failures, set(traffic.endpoints)) == ([], {join(A, 8080)})
    assert "db: endpoint" not in proxy.logs()


@pytest.mark.slow_in_vm
def test_an_endpoint_that_the_node_may_not_probe_is_ejected_and_returns(net, cluster, start_proxy, outage):
    outage.set("silent", FAR, only=f"ip saddr {NODE}")
    publish(cluster, "db", FAR, EJECT)
    proxy = start_proxy()
    wait_for_pool(net.pod3, join(VIP, 80), FAR)
    with Outage(net.remote, "second") as dead:
        dead.set("refuse", [A])
        assert failures(burst(net.pod3, join(VIP, 80), 60, 3, 2 * PATIENCE)) == {}
        assert "endpoint 10.244.2.2:8080 refuses connections, and is ejected" in proxy.logs()
    wait_for_pool(net.pod3, join(VIP, 80), FAR)


@pytest.mark.parametrize("how", ["refuse", "silent"])
def test_no_pin_moves_when_all_endpoints_fail_and_return_together(net, proxy, serve, outage, how):
    name, target = serve(sessionAffinity="ClientIP"), join(VIP, 80)
    clients = [f"198.18.0.{n}" for n in range(1, 21)]
    before = [probe(net.client, target, source=client, timeout=PATIENCE).endpoint for client in clients]
    outage.set(how, FAR)
    with ThreadPoolExecutor(len(clients)) as pool:
        begun = pool.map(
            lambda client: probe(net.client, target, source=client, timeout=2 * PATIENCE), clients
        )
        time.sleep(2)
        outage.end()
        list(begun)
    until(lambda: probe(net.client, target, timeout=PATIENCE).kind == "answered", "the end of the outage")
    assert [
        probe(net.client, target, source=client, timeout=PATIENCE).endpoint for client in clients
    ] == before
    assert not re.search(f"{name}: .* is ejected", proxy.logs())


@pytest.mark.slow_in_vm
def test_endpoints_that_shed_load_are_not_ejected(net, proxy, serve, outage):
    name = serve()
    outage.set("refuse", FAR, only="numgen inc mod 3 == 0")
    failed = failures(burst(net.pod3, join(VIP, 80), 150, 3, PATIENCE))
    assert sum(failed.values()) < 50  # which is what fails without ejection
    assert not re.search(f"{name}: .* is ejected", proxy.logs())


def test_probes_reach_an_endpoint_whose_address_another_service_has_taken(net, cluster, serve, outage):
    name = serve()
    outage.set("refuse", both(A))
    for address in both(VIP):
        assert failures(burst(net.pod3, join(address, 80), 30, 0.5, PATIENCE)) == {}
    wait_for_ejected(net, 2)
    cluster.apply(objects.service("squatter", both("10.96.7.2"), [{"port": 8080}], externalIPs=both(A)))
    outage.end()
    until(lambda: probe(net.pod3, join(twin(A), 8080)).kind == "rejected", "the other Service to refuse")
    wait_for_ejected(net, 0)
    wait_for_pool(net.pod3, join(VIP, 80), FAR)
    attempts = json.loads(net.node.run("kpx", "probe", name, "-o", "json").stdout)["attempts"]
    assert [a["outcome"] for a in attempts if a["step"] == "endpoint"] == ["ok"] * 6


@pytest.mark.parametrize(
    "spec",
    [
        {"sessionAffinity": "ClientIP"},
        *(
            pytest.param({"annotations": EJECT | {"kpx/scheduler": name}}, id=name)
            for name in ("round-robin", "source-hash", "maglev")
        ),
    ],
)
def test_a_client_that_is_tied_to_the_failing_endpoint_moves(net, serve, outage, spec):
    serve(**spec)
    target = join(VIP, 80)
    first = probe(net.client, target, timeout=PATIENCE).endpoint
    outage.set("refuse", [first.partition(":")[0]])
    moved = [probe(net.client, target, timeout=PATIENCE) for _ in range(6)]
    assert failures(moved) == {}
    if "sessionAffinity" in spec:
        outage.end()
        wait_for_ejected(net, 0)
        moved.append(probe(net.client, target, timeout=PATIENCE))
        assert len({outcome.endpoint for outcome in moved} - {first}) == 1
        assert moved[-1].endpoint != first


def test_the_endpoints_that_remain_keep_their_weights(net, cluster, serve, outage):
    name = serve([A, B], EJECT | {"kpx/scheduler": "round-robin"})
    light = objects.endpoint_slice(name, [C])
    light["metadata"] |= {"name": f"{name}-light", "annotations": {"kpx/weight": "25"}}
    cluster.apply(light)
    target = join(VIP, 80)
    wait_for_pool(net.pod3, target, FAR)
    outage.set("refuse", [A])
    assert failures(burst(net.pod3, target, 30, 0.5, PATIENCE)) == {}
    wait_for_ejected(net, 1)
    wait_for_pool(net.pod3, target, [B, C])
    shares = Counter(probe(net.pod3, target, timeout=PATIENCE).endpoint for _ in range(50))
    assert shares == {join(B, 8080): 40, join(C, 8080): 10}


def test_a_local_policy_ejects_and_its_health_check_counts_what_works(net, serve):
    spec = {"ingress": [{"ip": BALANCER}], "externalTrafficPolicy": "Local", "healthCheckNodePort": 30061}
    serve([POD1, POD2, A], **spec)

    def health():
        reply = net.client.get(join(NODE, 30061))
        return reply and (reply.status, json.loads(reply.text)["localEndpoints"])

    target = join(BALANCER, 80)
    wait_for_pool(net.client, target, [POD1, POD2])
    with Outage(net.pod1) as one, Outage(net.pod2) as two:
        one.set("refuse", [POD1])
        outcomes = burst(net.client, target, 30, 0.5, PATIENCE)
        assert failures(outcomes) == {}
        assert {(outcome.host, outcome.source) for outcome in outcomes} == {("pod2", CLIENT)}
        until(lambda: health() == (200, 1), "the health check to count one")
        two.set("refuse", [POD2])
        assert probe(net.client, target, timeout=PATIENCE).kind == "rejected"
        until(lambda: health() == (503, 0), "the health check to fail")
    until(lambda: health() == (200, 2), "the health check to recover")


def test_an_endpoint_on_the_node_itself_is_ejected_too(net, serve):
    with net.listening(net.node, 8080):
        serve([NODE, A])
    for client in (net.pod3, net.node):
        assert {outcome.host for outcome in burst(client, join(VIP, 80), 20, 0.1, PATIENCE)} == {"remote"}
    wait_for_ejected(net, 1)


def test_an_unused_port_does_not_fail_the_health_check_and_a_drained_last_pod_still_serves(
    net, cluster, proxy
):
    spec = {"ingress": [{"ip": BALANCER}], "externalTrafficPolicy": "Local", "healthCheckNodePort": 30062}
    offered = [{"name": "used", "port": 8080}, {"name": "unused", "port": 9}]
    ports = [{"name": "used", "port": 80}, {"name": "unused", "port": 81}]
    cluster.apply(
        objects.endpoint_slice("gateway", [POD1, A], offered),
        objects.service("gateway", VIP, ports, annotations=EJECT, **spec),
    )
    wait_for_pool(net.client, join(BALANCER, 80), [POD1])
    with net.listening(net.remote, 9):
        until(lambda: probe(net.pod3, join(VIP, 81)) and "gateway: endpoint" in proxy.logs(), "a verdict")
        assert net.client.get(join(NODE, 30062)).status == 200
    cluster.patch("Service", "gateway", {"metadata": {"annotations": {"kpx/drain": POD1}}})
    until(lambda: net.client.get(join(NODE, 30062)).status == 503, "the load balancer to be told")
    wait_for_pool(net.pod3, join(VIP, 80), [A])
    assert probe(net.client, join(BALANCER, 80), timeout=PATIENCE).host == "pod1"


def test_a_drained_endpoint_keeps_its_connections_and_takes_no_new_ones(net, cluster, serve):
    name, target = serve([A], annotations={}), join(VIP, 80)
    with hold(net.pod3, target) as (flow, _):
        named = objects.endpoint(A, targetRef={"kind": "Pod", "name": "db-0"})
        cluster.apply(objects.endpoint_slice(name, [named, B, C]))
        cluster.patch("Service", name, {"metadata": {"annotations": {"kpx/drain": f"db-0, {B}"}}})
        wait_for_pool(net.pod3, target, [C])
        assert flow.ask().endpoint == join(A, 8080)
