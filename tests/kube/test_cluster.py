import pytest

from kpx.errors import KpxError
from kpx.kube import listing
from kpx.kube.cluster import read_cluster
from tests.kube.scripted import page, refuse, stream


def serve(server, **answers):
    server.respond = lambda seen: answers[seen.path.rpartition("/")[2]]


def test_a_snapshot_sorts_the_kinds_and_sets_bad_objects_aside(server):
    serve(
        server,
        services=page("a", "b"),
        endpointslices=page("no-address-type", kind="EndpointSlice"),
        nodes=page("n1", kind="Node"),
        servicecidrs=refuse(404),
    )
    counts = {}
    found = read_cluster(
        server.client(), "n1", service_proxy_name=None, namespace="a/b", progress=counts.__setitem__
    )
    assert [service.id for service in found.services] == ["default/a", "default/b"]
    assert [bad.id for bad in found.unusable] == ["default/no-address-type"]
    assert (found.node.id, found.service_cidrs) == ("n1", [])
    assert counts == {"Service": 2, "EndpointSlice": 1, "Node": 1}
    queries = {seen.path: seen.query for seen in server.seen}
    assert queries["/api/v1/namespaces/a%2Fb/services"] == {"limit": "500"}
    assert queries["/api/v1/nodes"]["fieldSelector"] == "metadata.name=n1"


def test_one_failure_ends_the_read_without_waiting_for_the_rest(server):
    serve(server, services=refuse(403), endpointslices=stream(then="silence"), servicecidrs=refuse(404))
    with pytest.raises(KpxError, match="permission to list services"):
        read_cluster(server.client(), "", service_proxy_name="")


def test_heavy_objects_come_in_smaller_pages(server, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_BYTES", 100_000)
    heavy = page(*[f"{n:01000}" for n in range(500)], more="next")

    def respond(seen):
        if "endpointslices" in seen.path:
            return page(kind="EndpointSlice")
        return page() if "continue" in seen.query else heavy

    server.respond = respond
    read_cluster(server.client(), "", service_proxy_name="kpx")
    [second] = [seen for seen in server.seen if "continue" in seen.query]
    assert 80 < int(second.query["limit"]) < 100
