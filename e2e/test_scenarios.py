"""Every scenario in e2e/scenarios, against the proxy that --proxy names."""

import pytest

from e2e.lab.addresses import GATEWAY, both, twin
from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import probe
from e2e.lab.proxy import Proxy
from e2e.lab.wait import until
from e2e.runner import expand, schema
from e2e.runner.explained import Explainer
from e2e.runner.play import Player
from e2e.runner.trial import Mismatch


def as_parameter(scenario):
    kinds = [scenario.only] if scenario.only else ["nftables", "ipvs"]
    marks = [pytest.mark.proxies(*kinds, *([] if scenario.kpx_only else ["kube-proxy"]))]
    if scenario.slow_in_vm:
        marks.append(pytest.mark.slow_in_vm)
    return pytest.param(scenario, id=scenario.name, marks=marks)


@pytest.fixture
def observers(net, proxy_kind):
    """What else looks at each settled probe: see e2e.runner.play.Observer."""
    return [] if proxy_kind == "kube-proxy" else [Explainer(net)]


# In order of their flags, so that the proxy restarts as seldom as it can.
@pytest.mark.parametrize("scenario", [as_parameter(s) for s in sorted(schema.load(), key=lambda s: s.flags)])
def test_scenario(scenario, net, cluster, shared_proxy, observers, request):
    proxy = shared_proxy(*map(expand.flag, scenario.flags))
    if scenario.better and not proxy.is_kpx:
        request.applymarker(pytest.mark.xfail(reason=scenario.better, raises=Mismatch, strict=True))
    Player(scenario, net, cluster, proxy, observers).play()


@pytest.mark.slow_in_vm
@pytest.mark.proxies("nftables", "ipvs", "kube-proxy")
def test_a_node_with_ipv6_switched_off_serves_the_ipv4_half_of_a_service(net, cluster, proxy_kind):
    node = net.add_lan_host("ipv4-only", "192.168.50.9")
    node.sysctl("net.ipv6.conf.all.disable_ipv6", "1")
    node.sysctl("net.ipv6.conf.default.disable_ipv6", "1")
    node.ip(f"route add default via {GATEWAY}")
    cluster.apply(
        service("web", both("10.96.1.1")),
        endpoint_slice("web", ["192.168.50.2"]),
        endpoint_slice("web", [twin("192.168.50.2")]),
    )
    proxy = Proxy(node, cluster.kubeconfig, proxy_kind).start(wait=False)
    try:
        until(lambda: probe(node, "10.96.1.1:80").endpoint == "192.168.50.2:8080", "the Service to answer")
        assert node.get("127.0.0.1:10256", "/livez").status == 200
    finally:
        proxy.stop()
        print(proxy.logs())
