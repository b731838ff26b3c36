"""deploy/systemd: the unit is valid, and the command that it starts serves."""

import configparser
import shlex
import subprocess

import pytest

from e2e.lab import objects
from e2e.lab.probe import probe
from e2e.lab.process import Process, tool
from e2e.lab.seal import ROOT
from e2e.lab.wait import until

pytestmark = pytest.mark.proxies("nftables")

DIRECTORY = ROOT / "deploy/systemd"


@pytest.fixture
def unit():
    """With the checkout's kpx as its program."""
    return (DIRECTORY / "kpx.service").read_text().replace("/opt/kpx/bin/kpx", tool("kpx"))


def verify(directory, text):
    """systemd-analyze exits 0 on an unknown key, so what it says of the unit counts too."""
    (file := directory / "kpx.service").write_text(text)
    done = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    return done.returncode, [line for line in done.stderr.splitlines() if file.name in line]


def test_systemd_analyze_accepts_the_unit_and_not_a_misspelt_one(unit, tmp_path):
    assert verify(tmp_path, unit) == (0, [])
    assert "Restrat" in verify(tmp_path, unit.replace("Restart=", "Restrat="))[1][0]


def test_the_units_command_serves_and_leaves_its_rules_when_stopped(unit, net, node, cluster, tmp_path):
    (parser := configparser.ConfigParser(interpolation=None)).read_string(unit)
    (assignment,) = shlex.split((DIRECTORY / "kpx.env").read_text(), comments=True)
    name, _, flags = assignment.replace("/etc/kpx/kubeconfig", str(cluster.kubeconfig)).partition("=")
    command = parser["Service"]["ExecStart"].replace(f"${name}", flags).split()
    cluster.apply(
        objects.service("web", ["10.96.1.1"], [{"port": 80}]),
        objects.endpoint_slice("web", [objects.endpoint("10.244.1.2")], [{"port": 8080}]),
    )
    # The conntrack limit is the whole machine's.
    process = Process(
        node, [*command, "--hostname-override=n1", "--conntrack-max-per-core=0"], tmp_path / "log"
    )
    try:
        until(
            lambda: process.require_running() or probe(net.pod3, "10.96.1.1:80").host == "pod1",
            "an answer",
            60,
        )
        assert process.stop() == 0
        assert probe(net.pod3, "10.96.1.1:80", timeout=5).host == "pod1"
    finally:
        process.stop()
        node.run("kpx", "cleanup")
