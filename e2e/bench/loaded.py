"""A lab whose API server holds the objects of one size."""

import base64
import http.client
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from e2e.bench import manifests, protobuf
from e2e.bench.calls import Caller, do_all, write
from e2e.bench.sizes import App, apps_of, dotted
from e2e.bench.usage import settle
from e2e.lab.api import Object, path_of
from e2e.lab.cluster import Cluster
from e2e.lab.host import Host
from e2e.lab.network import Network
from e2e.lab.seal import LabError
from e2e.lab.wait import IN_VM

_ETCD_PREFIXES = {"Service": "/registry/services/specs", "EndpointSlice": "/registry/endpointslices"}
_TRANSACTION_PUTS, _TRANSACTION_BYTES = 128, 1_000_000  # within etcd's default limits
_FIRST_BALANCER = 0xC6130000  # 198.19.0.0


class Lab:
    def __init__(self, size: str, network: Network, cluster: Cluster) -> None:
        self.size, self.network, self.cluster = size, network, cluster
        self.apps = apps_of(size)
        self._next_address, self._next_number = self.apps[-1].addresses.stop, len(self.apps)

    def caller(self) -> closing[Caller]:
        return closing(Caller(self.network.switch, self.cluster.certificates))

    def new_addresses(self, count: int) -> range:
        self._next_address += count
        return range(self._next_address - count, self._next_address)

    def new_app(self, endpoints: int, **traits: Any) -> App:
        self._next_number += 1
        return App(self._next_number, self.new_addresses(endpoints).start, endpoints, **traits)


@contextmanager
def loaded(size: str) -> Iterator[Lab]:
    with Network() as network, Cluster(network) as cluster:
        network.node.ip("link set eth0 down")  # each Site brings a node of its own
        lab = Lab(size, network, cluster)
        for name in sorted({replace(lab.apps[0], number=n).namespace for n in range(100)}):
            cluster.request("POST", path_of("Namespace"), {"metadata": {"name": name}})
        # Writing to etcd is many times faster. But the VM cannot reach it, and node ports need allocating.
        direct = [app for app in lab.apps if app.type == "ClusterIP" and not IN_VM]
        if direct:
            cluster.stop()
            _put_all(network.hosts["control"], _records(direct))
            cluster.start()
            for app in {(app.affinity, app.dual_stack, app.protocol): app for app in direct}.values():
                _check_as_if_posted(lab, app)
        _post_all(lab, [app for app in lab.apps if app.type != "ClusterIP" or IN_VM])
        for kind in _ETCD_PREFIXES:  # these wait for the server's caches
            cluster.request("GET", f"{path_of(kind, namespace='default')}?resourceVersion=1")
        settle()
        yield lab


def _objects(app: App) -> list[Object]:
    return [manifests.service(app), *manifests.slices(app)]


def _post_all(lab: Lab, apps: list[App]) -> None:
    calls = (write("POST", manifest) for app in apps for manifest in _objects(app))
    do_all(lab.network.switch, lab.cluster.certificates, calls)
    for app in apps:
        if app.type == "LoadBalancer":
            status = {"loadBalancer": {"ingress": [{"ip": dotted(_FIRST_BALANCER + app.number)}]}}
            lab.cluster.patch("Service", f"{app.name}/status", {"status": status}, app.namespace)


def _records(apps: list[App]) -> Iterator[tuple[str, bytes]]:
    for app in apps:
        for manifest in _objects(app):
            key = f"{_ETCD_PREFIXES[manifest['kind']]}/{app.namespace}/{manifest['metadata']['name']}"
            yield key, protobuf.encode(manifests.as_stored(manifest))
        for address in app.cluster_ips:
            yield f"/registry/ipaddresses/{address}", msgspec.json.encode(manifests.ip_address(app, address))


def _transactions(records: Iterable[tuple[str, bytes]]) -> Iterator[list[Object]]:
    puts: list[Object] = []
    size = 0
    for key, value in records:
        puts.append({"requestPut": {"key": base64.b64encode(key.encode()).decode(), "value": value}})
        size += len(value)
        if len(puts) == _TRANSACTION_PUTS or size > _TRANSACTION_BYTES:
            yield puts
            puts, size = [], 0
    yield puts


def _put_all(control: Host, records: Iterable[tuple[str, bytes]]) -> None:
    def finish() -> None:
        reply = etcd.getresponse()
        if (text := reply.read()) and reply.status != 200:
            raise LabError(f"etcd refused the objects: {text!r}")

    with control.entered(), closing(http.client.HTTPConnection("127.0.0.1", 2379)) as etcd:
        for number, puts in enumerate(_transactions(records)):
            if number:  # etcd worked on the one before while this one was encoded
                finish()
            etcd.request("POST", "/v3/kv/txn", msgspec.json.encode({"success": puts}))
        finish()


def _check_as_if_posted(lab: Lab, app: App) -> None:
    """What was written to etcd must be served just as the same object would be after a POST."""

    def served(manifest: Object) -> Object:
        found = lab.cluster.get(manifest["kind"], manifest["metadata"]["name"], app.namespace)
        for key in ("uid", "resourceVersion", "creationTimestamp"):
            del found["metadata"][key]
        del found["metadata"]["managedFields"][0]["time"]
        return found

    with lab.caller() as caller:
        for manifest in _objects(app)[:2]:
            direct = served(manifest)
            caller.do(write("DELETE", manifest), write("POST", manifest))
            if direct != (posted := served(manifest)):
                raise LabError(f"an object written to etcd is served as\n{direct}\nand not as\n{posted}")
