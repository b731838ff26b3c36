"""Fixtures. Each pytest process, so each xdist worker, has one lab and one API server of its own."""

import signal

import pytest

from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.lab.proxy import Proxy
from e2e.lab.seal import LabError, require_seal


def pytest_addoption(parser):
    parser.addoption(
        "--proxy",
        choices=("nftables", "ipvs", "kube-proxy"),
        default="nftables",
        help="what runs on the node: kpx in one of its modes, or kube-proxy in nftables mode",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "proxies(*kinds): the values of --proxy that a test is for")
    config.addinivalue_line("markers", "slow_in_vm: under emulation, left to `make test-vm`")
    config.addinivalue_line("markers", "image: needs the built image, so it runs only under `-m image`")
    try:
        require_seal()
    except LabError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_collection_modifyitems(config, items):
    """Leave out the tests that are for other proxies. An unmarked test is for both of kpx's modes."""

    def applies(item):
        if item.get_closest_marker("image") and config.getoption("-m") != "image":
            return False
        marker = item.get_closest_marker("proxies")
        return config.getoption("--proxy") in (marker.args if marker else ("nftables", "ipvs"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def proxy_kind(request):
    return request.config.getoption("--proxy")


@pytest.fixture(scope="session")
def net():
    with Network() as network:
        yield network


@pytest.fixture(scope="session")
def _cluster(net):
    with Cluster(net) as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    """The API server, with the plain Node and no Services of earlier tests."""
    _cluster.reset()
    return _cluster


class SharedProxy:
    """Keeps a proxy running from one test to the next while the flags stay the same: starts are slow."""

    def __init__(self, node, kind):
        self._node, self._kind = node, kind
        self._proxy = None

    def get(self, kubeconfig, flags):
        proxy = self._proxy
        if not (proxy and proxy.process.running and proxy.flags == list(flags)):
            if proxy:
                proxy.stop()
            proxy = self._proxy = Proxy(self._node, kubeconfig, self._kind, flags)
            proxy.start()
        return proxy

    def remove(self):
        if proxy := self._proxy:
            self._proxy = None
            proxy.stop()
            proxy.cleanup()


@pytest.fixture(scope="session")
def _shared(net, proxy_kind):
    shared = SharedProxy(net.node, proxy_kind)
    yield shared
    shared.remove()


@pytest.fixture
def shared_proxy(_shared, cluster):
    """shared_proxy(*flags) gives a running proxy that earlier tests may have used."""
    used = []

    def get(*flags):
        used.append((proxy := _shared.get(cluster.kubeconfig, flags), len(proxy.logs())))
        return proxy

    yield get
    for proxy, seen in used:
        print(proxy.logs()[seen:][-8000:])


@pytest.fixture
def proxy(shared_proxy):
    """A running proxy with the default flags."""
    return shared_proxy()


@pytest.fixture
def node(net, _shared):
    """The node with no proxy and no rules. A test that programs it by hand cleans up after itself."""
    _shared.remove()
    return net.node


@pytest.fixture
def start_proxy(node, cluster, proxy_kind):
    """start_proxy(*flags) starts a proxy of this test's own, on a clean node, and cleans up afterwards."""
    started = []

    def start(*flags, kind=proxy_kind, kubeconfig=cluster.kubeconfig, env=None, wait=True):
        started.append(Proxy(node, kubeconfig, kind, flags, env))
        return started[-1].start(wait)

    yield start
    for proxy in started:
        print(proxy.report())
        proxy.stop(signal.SIGKILL)
    for proxy in {proxy.is_kpx: proxy for proxy in started}.values():
        proxy.cleanup()
