"""The Helm chart gives the same objects as the Kustomize manifests, and refuses bad values."""

import json
import os
import re
import subprocess

import pytest
import yaml

from e2e.kind.manifests import render
from e2e.lab.seal import ROOT, search_path
from kpx import __version__

CHART = ROOT / "deploy/chart"
OVERLAYS = re.findall(r"# - overlays/(\w+)", (ROOT / "deploy/kustomization.yaml").read_text())
COMBINATIONS = [
    [],
    *([name] for name in OVERLAYS),
    ["monitoring", "kubeadm", "switch", "trial", "unprivileged"],
    ["ipvs", "beside", "unprivileged"],
]


@pytest.fixture(autouse=True)
def _tools(monkeypatch):
    monkeypatch.setitem(os.environ, "PATH", search_path())


def helm(values, release="kpx", namespace="kube-system"):
    command = ["helm", "template", release, CHART, f"--namespace={namespace}", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def templated(values, release="kpx"):
    done = helm(values, release)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def comparable(objects):
    """Kustomize restarts pods by a hash in the ConfigMap's name, and the chart by an annotation."""
    text = json.dumps(objects)
    for each in objects:
        if each["kind"] == "ConfigMap" and "KPX_MASTER" in each["data"]:
            name = each["metadata"]["name"]
            text = text.replace(name, "kpx-preflight" if "preflight" in name else "kpx")
    objects = json.loads(text)
    for each in objects:
        if each["kind"] == "ConfigMap" and "KPX_MASTER" in each["data"]:
            each["metadata"].pop("labels", None)
        if each["kind"] == "DaemonSet":
            each["spec"]["template"]["metadata"].pop("annotations", None)
            each["spec"]["template"]["spec"]["volumes"].sort(key=lambda volume: volume["name"])
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def test_every_overlay_is_offered_and_is_a_value():
    assert sorted(OVERLAYS) == sorted(path.name for path in (ROOT / "deploy/overlays").iterdir())
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    assert [name for name, value in defaults.items() if value is False] == OVERLAYS


@pytest.mark.parametrize("overlays", COMBINATIONS, ids=" ".join)
def test_the_chart_equals_the_overlays(overlays):
    values = dict.fromkeys(overlays, True) | {
        "image": {"repository": "example.com/kpx", "tag": "7"},
        "master": "https://192.0.2.10:6443",
        "clusterCIDR": "10.244.0.0/16,fd00::/56",
        "flags": {"conntrack-min": 2_000_000, "traffic-metrics": True, "scheduler": "maglev"},
    }
    settings = {
        "KPX_MASTER": values["master"],
        "KPX_CLUSTER_CIDR": values["clusterCIDR"],
        "KPX_CONNTRACK_MIN": "2000000",
        "KPX_TRAFFIC_METRICS": "true",
        "KPX_SCHEDULER": "maglev",
    }
    assert comparable(templated(values)) == comparable(render(overlays, settings, "example.com/kpx:7"))


@pytest.mark.parametrize("overlays", [[], *COMBINATIONS[-2:]], ids=" ".join)
def test_the_charts_preflight_equals_the_manifest(overlays):
    chart = templated(dict.fromkeys(overlays, True) | {"run": "preflight"}, "kpx-preflight")
    assert comparable(chart) == comparable(render(overlays, directory="../preflight"))


def test_the_charts_cleanup_equals_the_manifest():
    chart = templated({"run": "cleanup", "trial": True}, "kpx-cleanup")
    assert comparable(chart) == comparable(render(directory="cleanup"))


def test_a_flag_restarts_the_pods_and_moves_the_probes():
    def pod(**flags):
        return next(e for e in templated({"flags": flags}) if e["kind"] == "DaemonSet")["spec"]["template"]

    plain, moved = pod(), pod(**{"healthz-bind-address": "[::]:9000"})
    assert plain["metadata"]["annotations"] != moved["metadata"]["annotations"]
    assert moved["spec"]["containers"][0]["ports"] == [{"name": "healthz", "containerPort": 9000}]


@pytest.mark.parametrize(
    ("values", "namespace", "named"),
    [
        ({"trail": True}, "kube-system", "trail"),
        ({"switch": "yes"}, "kube-system", "switch"),
        ({"master": "192.0.2.10:6443"}, "kube-system", "master"),
        ({"clusterCIDR": "10.244.0.0"}, "kube-system", "clusterCIDR"),
        ({"flags": {"--masquerade-all": True}}, "kube-system", "--masquerade-all"),
        ({"beside": True, "kubeadm": True}, "kube-system", "kube-proxy's ports"),
        ({"ipvs": True, "kubeadm": True}, "kube-system", "the mode comes from"),
        ({"run": "cleanup"}, "kube-system", "a release of its own"),
        ({}, "default", "-n kube-system"),
    ],
)
def test_bad_values_are_refused_by_name(values, namespace, named):
    done = helm(values, namespace=namespace)
    assert done.returncode == 1
    assert named in done.stderr


def test_the_chart_lints_and_has_kpxs_version():
    subprocess.run(["helm", "lint", "--strict", "--namespace=kube-system", CHART], check=True)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)
