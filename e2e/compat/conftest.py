import pytest

from e2e.compat.lab import (
    FAR1,
    HEALTH,
    LOCAL,
    POD1,
    SELF,
    WEB,
    Lab,
)
from e2e.lab.addresses import both
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.lab.objects import endpoint_slice, service


@pytest.fixture(scope="package")
def _lab(proxy_kind):
    with Network() as net, Cluster(net) as cluster:
        ports = [{"name": protocol.lower(), "protocol": protocol} for protocol in ("TCP", "UDP")]
        front, back = ([{**port, "port": number} for port in ports] for number in (80, 8080))
        local = {"externalTrafficPolicy": "Local", "healthCheckNodePort": HEALTH}
        cluster.apply(
            service("web", both(WEB), [{**port, "nodePort": 30080} for port in front], type="NodePort"),
            service(
                "local", both(LOCAL), [{**front[0], "nodePort": 30081}], [{"ip": "203.0.113.9"}], **local
            ),
            service("self", both(SELF), front),
            *(endpoint_slice("web", [address], back) for address in both(FAR1)),
            *(endpoint_slice(name, [address], back) for name in ("local", "self") for address in both(POD1)),
        )
        yield Lab(net, cluster, proxy_kind)


@pytest.fixture
def lab(_lab):
    yield _lab
    _lab.wipe()
