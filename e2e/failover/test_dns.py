"""Ejection of DNS servers, with a real one, and of the other UDP ports of a silent host."""

import signal
import socket
from contextlib import ExitStack

import dns.message
import pytest

from e2e.failover.lab import EJECT, PATIENCE, VIP, A, B, metric, wait_for_ejected, wait_for_pool
from e2e.lab import objects
from e2e.lab.addresses import both, join, twin
from e2e.lab.outage import burst
from e2e.lab.probe import Flow, probe
from e2e.lab.process import Process
from e2e.lab.wait import SLOWDOWN, until

SERVERS = ONE, TWO = "172.20.0.5", "172.20.0.6"
PORT = 1053


@pytest.fixture
def servers(net, tmp_path):
    """Each gives its own address for every name."""
    running = {}
    for address in SERVERS:
        options = f"-d -C /dev/null -R -h -z -p {PORT} -a {address} -a {twin(address)} -A /test/{address}"
        running[address] = Process(net.external, ["dnsmasq", *options.split()], tmp_path / address)
    try:
        for process in running.values():
            until(lambda process=process: process.require_running() or "started" in process.logs(), "dnsmasq")
        yield running
    finally:
        for process in running.values():
            process.stop(signal.SIGKILL)


def serve_dns(cluster, annotations):
    ports = [{"name": "dns", "protocol": "UDP", "port": PORT}]
    slices = [objects.endpoint_slice("dns", each, ports) for each in (SERVERS, list(map(twin, SERVERS)))]
    cluster.apply(
        *slices, objects.service("dns", both(VIP), [ports[0] | {"port": 53}], annotations=annotations)
    )


def flow_to(host, address):
    with host.entered():
        sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    sock.connect((address, 53))
    return sock


def ask(sock):
    sock.settimeout(0.3 * SLOWDOWN)
    try:
        sock.send(dns.message.make_query("a.test", "A").to_wire())
        return dns.message.from_wire(sock.recv(512)).answer[0][0].address
    except (OSError, IndexError, dns.exception.DNSException):
        return None


def answerers(host, address, count=20):
    found = set()
    for _ in range(count):
        with flow_to(host, address) as sock:
            found.add(ask(sock))
        if None in found:
            break
    return found


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "dead"])
def test_queries_and_flows_leave_a_dns_server_that_does_not_answer(net, cluster, proxy, servers, number):
    serve_dns(cluster, EJECT)
    with ExitStack() as stack:
        flows = []
        for address in both(VIP):
            until(lambda address=address: answerers(net.pod3, address) == set(SERVERS), "both to answer")
            opened = (stack.enter_context(flow_to(net.pod3, address)) for _ in range(100))
            flows.append(next(sock for sock in opened if ask(sock) == ONE))
        servers[ONE].signal(number)
        until(lambda: [ask(flow) for flow in flows] == [TWO, TWO], "the flows to move")
        assert [answerers(net.pod3, address) for address in both(VIP)] == [{TWO}, {TWO}]
        assert f"{ONE}:{PORT} does not answer DNS queries, and is ejected" in proxy.logs()
    if number == signal.SIGSTOP:
        servers[ONE].signal(signal.SIGCONT)
        until(lambda: answerers(net.pod3, VIP) == set(SERVERS), "it to serve again")


@pytest.mark.slow_in_vm
def test_a_dns_server_that_freezes_before_its_first_probe_is_ejected_for_masqueraded_clients(
    net, cluster, start_proxy, servers
):
    serve_dns(cluster, EJECT | {"kpx/masquerade": "true"})
    proxy = start_proxy()
    proxy.process.signal(signal.SIGSTOP)
    try:
        until(lambda: answerers(net.pod3, VIP) == set(SERVERS), "both to answer")
        servers[ONE].signal(signal.SIGSTOP)
    finally:
        proxy.process.signal(signal.SIGCONT)
    until(lambda: answerers(net.pod3, VIP) == {TWO}, "new queries to leave it")


@pytest.mark.slow_in_vm
def test_the_dns_check_needs_no_traffic(net, cluster, proxy, servers):
    until(lambda: metric(net, "kpx_endpoints_failing") == 0, "earlier tests' endpoints to be forgotten")
    servers[ONE].signal(signal.SIGSTOP)
    serve_dns(cluster, {"kpx/health-check": "dns", "kpx/health-check-interval": "1s"})
    wait_for_ejected(net, 2)
    until(lambda: answerers(net.pod3, VIP) == {TWO}, "the other to serve alone")
    servers[ONE].signal(signal.SIGCONT)
    wait_for_ejected(net, 0)


@pytest.mark.parametrize(("how", "leaves"), [("silent", True), ("refuse", False)])
def test_other_udp_ports_leave_a_host_that_is_silent_on_tcp(net, cluster, proxy, outage, how, leaves):
    offered = [{"name": p.lower(), "protocol": p, "port": 8080} for p in ("TCP", "UDP")]
    ports = [port | {"port": 80} for port in offered]
    cluster.apply(
        objects.endpoint_slice(how, [A, B], offered), objects.service(how, VIP, ports, annotations=EJECT)
    )
    target = join(VIP, 80)
    wait_for_pool(net.pod3, target, [A, B])
    with ExitStack() as stack:
        opened = (stack.enter_context(Flow(net.pod3, target, "UDP")) for _ in range(100))
        flow = next(each for each in opened if each.ask(PATIENCE).endpoint == join(A, 8080))
        outage.set(how, [A])
        burst(net.pod3, target, 20, 0.5, PATIENCE)
        wait_for_pool(net.pod3, target, [B])
        until(lambda: flow.ask().endpoint == join(B if leaves else A, 8080), "the flow's endpoint")
        reached = {probe(net.pod3, target, "UDP", timeout=PATIENCE).endpoint for _ in range(30)}
        assert (join(A, 8080) not in reached) == leaves
