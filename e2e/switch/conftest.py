import pytest

from e2e.lab.addresses import both
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.switch.lab import BALANCER, GONE, LATE, WEB, Lab


@pytest.fixture(scope="package")
def _lab():
    with Network() as net, Cluster(net) as cluster:
        yield Lab(net, cluster)


@pytest.fixture
def lab(_lab):
    _lab.cluster.reset()
    _lab.serve("web", WEB, node_port=30080, ingress=[{"ip": ip} for ip in both(BALANCER)])
    _lab.serve("late", LATE, pods=[])
    _lab.serve("gone", GONE)
    yield _lab
    _lab.wipe()
