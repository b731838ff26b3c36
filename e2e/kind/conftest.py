"""Fixtures for the tests that need the kind cluster. They share one cluster, so they run one at a time."""

import pytest

from e2e.kind import traffic
from e2e.kind.cluster import KUBECONFIG, PODS, Cluster

# The lab's runs of e2e/ have no cluster. A file that is named outright is still collected, and fails.
collect_ignore_glob = [] if KUBECONFIG.exists() else ["test_*.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "long: left to `make e2e-kind-long`")


def delete_test_objects(cluster):
    keep = {"service/kubernetes", f"service/{traffic.SERVICE['metadata']['name']}"}
    keep |= {f"pod/{name}" for name in PODS}
    # A Service takes its Endpoints with it, and these are left only if a test wrote them.
    found = cluster.kubectl("get", "deployments,services,pods", "--output=name").split()
    by_hand = "--selector=!endpointslice.kubernetes.io/managed-by,kubernetes.io/service-name!=kubernetes"
    found += cluster.kubectl("get", "endpointslices", by_hand, "--output=name").split()
    if extra := [each for each in found if each not in keep]:
        cluster.kubectl("delete", "--ignore-not-found", "--wait=false", *extra)


@pytest.fixture(scope="session")
def kind(proxy_kind):
    """The cluster, with whichever proxy the last test left."""
    if not KUBECONFIG.exists():
        pytest.fail("these tests need the kind cluster: make e2e-kind", pytrace=False)
    cluster = Cluster(proxy_kind)
    delete_test_objects(cluster)
    return cluster


@pytest.fixture
def cluster(kind):
    """The same, and a test's objects in the default namespace are deleted after it."""
    yield kind
    kind.close()
    print(kind.kubectl("get", "pods", "--all-namespaces", "--output=wide", check=False))
    for label in ("app.kubernetes.io/name in (kpx, kpx-cleanup)", "k8s-app=kube-proxy"):
        logs = ("logs", f"--selector={label}", "--prefix", "--all-containers", "--tail=30")
        print(kind.kubectl("-n", "kube-system", *logs, check=False))
    delete_test_objects(kind)
