"""Tokens that rotate or lack permissions, and a pod's own credentials."""

import shutil
from pathlib import Path

import pytest

from e2e.faults.deployment import (
    STEADY,
    change_everything,
    health,
    must_answer,
    sees_every_change,
    unharmed,
)
from e2e.lab.addresses import API_SERVER
from e2e.lab.api import URL
from e2e.lab.controlplane import PORT
from e2e.lab.wait import until

pytestmark = [pytest.mark.usefixtures("deployment"), pytest.mark.slow_in_vm]


def test_a_rotated_token_is_read_again_and_never_logged(net, cluster, relay, account, start_proxy, tmp_path):
    user = account("rotating")
    user.bind("system:node-proxier")
    tokens = [user.token(), "a-token-that-has-expired", user.token()]
    file = tmp_path / "token"
    file.write_text(tokens[0])
    proxy = start_proxy(
        "--v=9", kubeconfig=relay.write_kubeconfig(tmp_path / "config", {"tokenFile": "token"})
    )
    with unharmed(net):
        file.write_text(tokens[1])
        relay.hang_up()
        until(lambda: "rejected kpx's credentials (401)" in proxy.logs(), "the 401 to be logged")
        change_everything(cluster)
        file.write_text(tokens[2])
        sees_every_change(net)
    shown = proxy.logs() + net.node.get("127.0.0.1:10249", "/configz").text
    assert not any(token[-20:] in shown for token in tokens)


def test_a_403_names_the_permission_and_kpx_goes_on_once_it_is_granted(
    net, cluster, account, start_proxy, tmp_path
):
    user = account("limited")
    user.allow(["list", "watch"], "services")
    proxy = start_proxy(
        kubeconfig=cluster.write_kubeconfig(tmp_path / "config", {"token": user.token()}), wait=False
    )
    for missing in ("endpointslices.discovery.k8s.io", "nodes"):
        line = f"missing permission to list {missing}"
        until(lambda line=line: line in proxy.logs(), line)
    assert health(net.node, "/readyz") == 503
    user.allow(["list", "watch"], "endpointslices")
    proxy.wait_ready()  # Nodes and ServiceCIDRs are still forbidden
    with unharmed(net):
        change_everything(cluster)
        sees_every_change(net)
    assert proxy.logs().count("missing permission to list endpointslices") == 1


@pytest.fixture
def mounted_account(cluster, account):
    """What the kubelet mounts into a pod. /var/run is the seal's own tmpfs."""
    directory = Path("/var/run/secrets/kubernetes.io/serviceaccount")
    assert directory.resolve().is_relative_to("/run")
    user = account("in-cluster")
    user.bind("system:node-proxier")
    directory.mkdir(parents=True)
    (directory / "token").write_text(user.token())
    (directory / "ca.crt").write_text(cluster.certificates)
    yield
    shutil.rmtree(directory)


@pytest.mark.usefixtures("mounted_account")
def test_in_cluster_credentials_work_by_environment_and_with_master(net, cluster, start_proxy):
    env = {"KUBERNETES_SERVICE_HOST": API_SERVER, "KUBERNETES_SERVICE_PORT": str(PORT)}
    first = start_proxy("--kubeconfig=", env=env)
    must_answer(net, STEADY)
    with unharmed(net):
        first.stop()
        start_proxy("--kubeconfig=", f"--master={URL}", env=env | {"KUBERNETES_SERVICE_HOST": "10.96.0.1"})
        change_everything(cluster)
        sees_every_change(net)
