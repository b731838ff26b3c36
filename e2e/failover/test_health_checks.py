"""kpx/health-check, against servers whose answers the test sets."""

import signal
import socket
import ssl
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from e2e.failover.lab import FAR, VIP, A, B, C, metric, publish, reasons, wait_for_pool
from e2e.lab import objects
from e2e.lab.addresses import both, join
from e2e.lab.probe import Flow, probe
from e2e.lab.traffic import Traffic
from e2e.lab.wait import until

TARGET = join(VIP, 80)
PRIMARY = {"kpx/health-check": "http://:8008/primary", "kpx/health-check-interval": "500ms"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        own = self.connection.getsockname()[0].removeprefix("::ffff:")
        self.server.asked[own] += 1
        self.send_response(self.server.statuses.get(own, 503) if self.path == "/primary" else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


class Roles(ThreadingHTTPServer):
    """Answers as Patroni does: 200 on the primary, and 503 on the others."""

    address_family, statuses = socket.AF_INET6, None

    def handle_error(self, *_):
        pass

    def promote(self, *addresses, status=200):
        self.statuses = dict.fromkeys(both(*addresses), status)


@contextmanager
def serving_roles(host, tls=None):
    with host.entered():
        server = Roles(("::", 8008), Handler)
    server.asked, server.statuses = Counter(), {}
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def roles(net):
    with serving_roles(net.remote) as server:
        server.promote(A)
        yield server


def wait_for_checks(roles, address, count):
    wanted = roles.asked[address] + count
    until(lambda: roles.asked[address] >= wanted, f"{count} more checks")


def test_the_check_decides_even_against_the_last_endpoint_and_operators_see_it(net, cluster, proxy, roles):
    publish(cluster, "db", FAR, PRIMARY)
    for address, own in zip(both(VIP), both(A), strict=True):
        wait_for_pool(net.pod3, join(address, 80), [own])
    assert metric(net, "kpx_endpoints_failing") == 0  # a replica's no is no fault
    roles.promote(B)
    wait_for_pool(net.pod3, TARGET, [B])
    roles.promote(B, status=302)
    until(lambda: probe(net.pod3, TARGET).kind == "rejected", "the last one to be left too")
    until(lambda: "NoHealthyEndpoints" in reasons(cluster, "db"), "the finding's Event", 60)
    assert "last health check: HTTP 302" in net.node.run("kpx", "explain", "db", check=False).stdout
    assert f"{B}:8008 (HTTP 200; in use)" in net.node.run("kpx", "history", "db").stdout
    assert net.node.run("kpx", "diff", check=False).returncode == 0


@pytest.mark.slow_in_vm
def test_when_no_check_is_answered_nothing_changes(net, cluster, proxy, roles, outage):
    publish(cluster, "db", FAR, PRIMARY)
    wait_for_pool(net.pod3, TARGET, [A])
    outage.set("refuse", both(*FAR), only="tcp dport 8008")
    until(lambda: "HealthCheckUnanswered" in reasons(cluster, "db"), "the finding's Event", 60)
    with Traffic(net.pod3, TARGET) as traffic:
        outage.set("refuse", [A], only="tcp dport 8008")  # it takes three answered rounds to leave it
        outage.end()
        wait_for_checks(roles, A, 4)
    assert (traffic.failures, set(traffic.endpoints)) == ([], {join(A, 8080)})


def test_no_connection_reaches_a_replica_because_kpx_or_the_check_is_new(net, cluster, start_proxy, roles):
    publish(cluster, "db", FAR, PRIMARY)
    proxy, reached = start_proxy(wait=False), set()
    until(
        lambda: reached.add(probe(net.pod3, TARGET, timeout=0.1).endpoint) or join(A, 8080) in reached,
        "A",
        60,
    )
    assert reached & {join(B, 8080), join(C, 8080)} == set()
    with Traffic(net.pod3, TARGET) as traffic:
        proxy.stop(signal.SIGKILL)
        proxy.start()
        wait_for_checks(roles, A, 2)
        cluster.apply(objects.endpoint_slice("db", [*FAR, "10.244.2.5"]))
        wait_for_checks(roles, "10.244.2.5", 2)
    assert (traffic.failures, set(traffic.endpoints)) == ([], {join(A, 8080)})


def test_adding_a_check_drops_no_connection(net, cluster, proxy, roles):
    publish(cluster, "db", [A], {})
    wait_for_pool(net.pod3, TARGET, [A])
    with Traffic(net.pod3, TARGET) as traffic:
        cluster.patch("Service", "db", {"metadata": {"annotations": PRIMARY}})
        wait_for_checks(roles, A, 2)
    assert traffic.failures == []


@pytest.mark.slow_in_vm
def test_https_takes_any_certificate_and_udp_flows_follow_the_check(net, cluster, proxy, tmp_path):
    pem, tls = tmp_path / "server.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    made = (
        f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db -keyout {pem} -out {pem}"
    )
    subprocess.run(["openssl", *made.split()], check=True, capture_output=True)
    tls.load_cert_chain(pem)
    with serving_roles(net.remote, tls) as roles, Flow(net.pod3, TARGET, "UDP") as flow:
        roles.promote(A)
        cluster.apply(
            objects.endpoint_slice("db", FAR, [{"port": 8080, "protocol": "UDP"}]),
            objects.service(
                "db",
                VIP,
                [{"port": 80, "protocol": "UDP"}],
                annotations=PRIMARY | {"kpx/health-check": "https://:8008/primary"},
            ),
        )
        until(lambda: flow.ask().endpoint == join(A, 8080), "the flow to reach the primary")
        roles.promote(B)
        until(lambda: flow.ask().endpoint == join(B, 8080), "the flow to move")


@pytest.mark.slow_in_vm
def test_the_tcp_check_needs_no_traffic_and_is_never_accepted(net, cluster, proxy):
    with net.remote.entered():
        listener = socket.create_server((A, 8009))
    with listener:
        publish(cluster, "db", [A, B], PRIMARY | {"kpx/health-check": "tcp://:8009"})
        until(lambda: metric(net, "kpx_endpoints_ejected") == 1, "the other one to be ejected")
        wait_for_pool(net.pod3, TARGET, [A])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow_in_vm
def test_in_a_large_cluster_a_node_checks_seldom_until_traffic_comes(net, cluster, start_proxy, roles):
    names = [f"idle{n}" for n in range(500)]
    cluster.apply(*[{"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}} for name in names])
    try:
        start_proxy()
        net.node.run("conntrack", "--flush")  # earlier tests' connections would count as traffic
        publish(cluster, "db", FAR, PRIMARY)
        began = time.monotonic()
        wait_for_checks(roles, A, 1)
        time.sleep(3)
        assert roles.asked[A] <= 1 + (time.monotonic() - began) * 50 / len(names)
        roles.promote(B)
        wait_for_pool(net.pod3, TARGET, [B])
        asked = roles.asked[A]
        until(lambda: roles.asked[A] >= asked + 5, "checks at the interval", 20)  # idle, they take 50 s
    finally:
        for name in names:
            cluster.delete("Node", name)


def test_checks_reach_an_endpoint_whose_check_port_another_service_has_taken(net, cluster, serve, roles):
    serve(FAR, PRIMARY)
    wait_for_pool(net.pod3, TARGET, [A])
    cluster.apply(objects.service("squatter", both("10.96.7.2"), [{"port": 8008}], externalIPs=both(B)))
    until(lambda: probe(net.pod3, join(B, 8008)).kind == "rejected", "the other Service to refuse")
    roles.promote(B)
    wait_for_pool(net.pod3, TARGET, [B])
