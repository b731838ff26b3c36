import signal
import sys

import pytest
import yaml

from e2e.faults import launcher
from e2e.faults.deployment import DOOMED, STEADY, WEB, A, B, service
from e2e.faults.relay import Relay
from e2e.lab.api import path_of
from e2e.lab.process import Process
from e2e.lab.proxy import Proxy
from e2e.lab.seal import ROOT


@pytest.fixture
def deployment(cluster):
    """Three Services: one that no test touches, one to change and one to delete."""
    cluster.apply(*service("steady", STEADY, A, B), *service("web", WEB, A), *service("doomed", DOOMED, A))


@pytest.fixture
def relay(net, cluster):
    with Relay(net.switch, cluster) as relay:
        yield relay


class Account:
    """A ServiceAccount in the default namespace."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})

    def token(self):
        return self.cluster.token(self.name)

    def bind(self, role):
        self._rbac(
            "ClusterRoleBinding",
            role,
            roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            subjects=[{"kind": "ServiceAccount", "namespace": "default", "name": self.name}],
        )

    def allow(self, verbs, *resources):
        role = "-".join([*verbs, *resources]).replace("/", "-")
        self._rbac("ClusterRole", role, rules=[{"apiGroups": ["*"], "resources": resources, "verbs": verbs}])
        self.bind(f"{self.name}-{role}")

    def bind_shipped_role(self):
        documents = yaml.safe_load_all((ROOT / "deploy/base/rbac.yaml").read_text())
        self._rbac(
            "ClusterRole", "kpx", rules=next(d["rules"] for d in documents if d["kind"] == "ClusterRole")
        )
        self.bind(f"{self.name}-kpx")

    def _rbac(self, kind, suffix, **fields):
        metadata = {"name": f"{self.name}-{suffix}", "labels": {"fault-test": "yes"}}
        self.cluster.apply({"kind": kind, "metadata": metadata, **fields})


@pytest.fixture
def account(cluster):
    """account(name) has no permissions yet."""
    yield lambda name: Account(cluster, name)
    cluster.request("DELETE", path_of("ClusterRoleBinding") + "?labelSelector=fault-test")


class FaultyProxy(Proxy):
    """kpx behind launcher.py."""

    def switch(self, fault, value="on"):
        """An empty value turns the fault off."""
        (self._directory / "next").write_text(str(value))
        (self._directory / "next").rename(self._directory / fault)

    def is_on(self, fault):
        return (self._directory / fault).exists()

    def start(self, wait=True):
        argv = [sys.executable, "-P", launcher.__file__, self._directory, "run", *self.arguments()]
        self._process = Process(self.node, argv, self._directory / "log")
        if wait:
            self.wait_ready()
        return self


@pytest.fixture
def faulty(node, cluster, proxy_kind):
    """Not started yet."""
    proxy = FaultyProxy(node, cluster.kubeconfig, proxy_kind)
    yield proxy
    print(proxy.report())
    proxy.stop(signal.SIGKILL)
    proxy.cleanup()
