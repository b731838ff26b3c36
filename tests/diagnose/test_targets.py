"""Asking about pods and addresses, and asking in kubectl's way."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from e2e.lab.objects import endpoint, endpoint_slice, service


def pod(name, address, **fields):
    return endpoint(address, targetRef={"kind": "Pod", "name": name}, **fields)


@pytest.fixture
def kpx(kpx, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/nonexistent")
    ports = [{"name": "http", "port": 80}, {"name": "admin", "port": 81}]
    kpx.write(
        service("web", "10.96.0.1", ports, namespace="shop", labels={"app": "web", "tier": "front"}),
        endpoint_slice(
            "web",
            [pod("web-0", "10.244.1.2"), pod("web-1.a", "10.244.1.3", ready=False)],
            [{"name": "http", "port": 8080}, {"name": "admin", "port": 8081}],
            namespace="shop",
        ),
        service("canary", "10.96.0.2", namespace="shop", labels={"app": "web"}),
        endpoint_slice("canary", [pod("web-0", "10.244.1.2")], namespace="shop"),
        service("web", "10.96.0.3", namespace="blog"),
        endpoint_slice("web", [pod("web-0", "10.244.2.2")], namespace="blog"),
        service("db", "10.96.0.4", namespace="svc"),
        service("db", "10.96.0.5", namespace="shop", labels={"app": "db"}),
    )
    return kpx


@pytest.fixture
def kubeconfig(tmp_path):
    contexts = [{"name": name, "context": {"cluster": "c", "namespace": name}} for name in ("shop", "blog")]
    clusters = [{"name": "c", "cluster": {"server": "https://192.0.2.1"}}]
    path = tmp_path / "kubeconfig"
    path.write_text(yaml.safe_dump({"current-context": "shop", "contexts": contexts, "clusters": clusters}))
    return f"--kubeconfig={path}"


def leads(report):
    return [(x["service"], x["port"], [f["port"] for f in x["frontends"]]) for x in report["leads"]]


def test_a_bare_cluster_ip_gives_each_of_its_ports(kpx):
    assert [route["portName"] for route in kpx.json("explain", "10.96.0.1")["routes"]] == ["http", "admin"]


@pytest.mark.parametrize("target", [["10.244.1.2"], ["pod/web-0", "-n", "shop"]])
def test_an_endpoint_or_its_pod_gives_the_services_that_lead_there(kpx, target):
    expected = [("shop/canary", 8080, [80]), ("shop/web", 8080, [80]), ("shop/web", 8081, [81])]
    assert leads(kpx.json("explain", *target)) == expected


def test_an_endpoints_port_narrows_that(kpx):
    assert leads(kpx.json("explain", "10.244.1.2:8081")) == [("shop/web", 8081, [81])]


def test_a_pod_that_gets_no_traffic_is_told_why(kpx):
    row = kpx.run("explain", "pod/web-1.a")[1].splitlines()[1].split()
    assert row == ["10.244.1.3:8080/TCP", "web-1.a", "shop/web", "http", "nothing", "not", "ready"]


def test_endpoints_are_shown_with_their_pods(kpx):
    assert "10.244.2.2:8080 (web-0)" in kpx.run("explain", "blog/web")[1]
    assert "10.244.2.2:8080 (web-0)" in kpx.run("list")[1]
    assert kpx.json("list", "-n", "blog")["frontends"][0]["pods"] == {"10.244.2.2:8080": "web-0"}


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["web"], "shop/web"),
        (["svc/web"], "shop/web"),
        (["service/web", "--context", "blog"], "blog/web"),
        (["web", "-n", "blog"], "blog/web"),
        (["canary", "--context", "blog"], "shop/canary"),
        (["svc/db"], "svc/db"),  # a namespace of that name comes first
        (["svc/db", "-n", "shop"], "shop/db"),
    ],
)
def test_a_name_is_resolved_as_kubectl_would(kpx, kubeconfig, arguments, meant):
    assert kpx.json("explain", *arguments, kubeconfig)["routes"][0]["service"] == meant


def test_the_kubeconfigs_namespace_picks_among_pods_unless_all_are_asked_for(kpx, kubeconfig):
    assert len(kpx.json("explain", "pod/web-0", "--context=blog", kubeconfig)["leads"]) == 1
    assert len(kpx.json("explain", "pod/web-0", "-A", kubeconfig)["leads"]) == 4
    code, _, error = kpx.run("explain", "web", "-A", kubeconfig)
    assert code == 2 and "several Services are named web" in error


@pytest.mark.parametrize(
    ("arguments", "listed"),
    [
        (["-l", "app=web"], {"shop/canary", "shop/web"}),
        (["-l", "app=web,!tier"], {"shop/canary"}),
        (["-n", "blog", "-A", "-l", "app in (db)"], {"shop/db"}),
    ],
)
def test_labels_choose_the_services(kpx, arguments, listed):
    assert {row["service"] for row in kpx.json("list", *arguments)["frontends"]} == listed
    assert kpx.json("check", *arguments)["services"] == len(listed)


def test_check_reports_only_on_the_chosen_services(kpx):
    assert [finding["object"] for finding in kpx.json("check", "-l", "app=db")["findings"]] == ["shop/db"]
    assert "No Service has those labels" in kpx.run("check", "-l", "app=wbe")[2]
    code, _, error = kpx.run("check", "-l", "app=a b")
    assert code == 2 and "label selector" in error


def test_the_plugin_is_the_same_program_under_kubectls_name():
    plugin = Path(sys.executable).with_name("kubectl-kpx")
    assert subprocess.check_output([plugin, "list", "-h"], text=True).startswith("Usage: kubectl kpx list")
