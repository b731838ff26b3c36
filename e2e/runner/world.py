"""The objects that a scenario has put in the cluster, and a way to know that the proxy has seen them."""

import itertools

from e2e.lab import objects
from e2e.lab.api import Object
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.proxy import Proxy
from e2e.lab.wait import until
from e2e.runner import expand
from e2e.runner.schema import Fields, Scenario, Step

_SENTINEL = "10.99.255.1"
_sentinel_ports = itertools.count(20000)


class World:
    def __init__(self, scenario: Scenario, net: Network, cluster: Cluster, proxy: Proxy) -> None:
        self._scenario, self._net, self._cluster, self._proxy = scenario, net, cluster, proxy
        self._fields: dict[tuple[str, str], Fields] = {}
        self._made: dict[tuple[str, str], list[Object]] = {}

    def change(self, step: Step) -> None:
        if step.node is not None:
            self._cluster.apply(objects.node(**step.node))
        slices = dict(step.slices)
        for name, fields in step.services.items():
            if fields and "endpoints" in fields:  # Short for a slice of the same name.
                fields = dict(fields)
                scope: Fields = {key: fields[key] for key in ("namespace", "labels") if key in fields}
                slices[name] = {"endpoints": fields.pop("endpoints"), **scope}
            self._merge("Service", name, fields)
        for name, fields in slices.items():
            self._merge("EndpointSlice", name, fields)
        for manifest in step.objects:
            self._put((manifest["kind"], manifest["metadata"]["name"]), [manifest])
        for reference in step.delete:
            kind, name = reference.split("/")
            self._put((kind, name), [])

    def close(self) -> None:
        """Delete the kinds that Cluster.reset() leaves."""
        for key in self._made:
            if key[0] not in ("Service", "EndpointSlice"):
                self._put(key, [])

    def settle(self) -> None:
        """Wait until the kernel has every earlier change to a Service or a slice.

        Watches keep their order, so it is enough to see a later change of both kinds take effect.
        Without this, "nothing changes" would hold before the proxy had even looked.
        """
        port = next(_sentinel_ports)
        served = [flag.partition("=")[2] for flag in self._scenario.flags if "service-proxy-name" in flag]
        labels = {"service.kubernetes.io/service-proxy-name": served[0]} if served else {}
        families = self._scenario.families
        service = {"clusterIP": _SENTINEL, "ports": [{"name": f"p{port}", "port": port}], "labels": labels}
        ports = [{"name": f"p{port}", "port": expand.ENDPOINT_PORT}]
        self._cluster.apply(
            *expand.slices(
                "sentinel", {"endpoints": ["pod1"], "ports": ports, "labels": labels}, families, ["UDP"]
            ),
            expand.service("sentinel", service, families, ["UDP"]),
        )

        def arrived() -> bool:
            self._proxy.process.require_running()
            targets = (expand.target(f"{_SENTINEL}:{port}", family) for family in families)
            return all(probe(self._net.pod3, to, "UDP", timeout=TIMEOUT / 5).host == "pod1" for to in targets)

        until(arrived, "the proxy to apply the changes")
        if "maglev" in repr(self._scenario):  # Later changes overtake one whose table is being built.
            until(self._nothing_pending, "the proxy to write its Maglev tables")

    def _nothing_pending(self) -> bool:
        reply = self._net.node.get("127.0.0.1:10249", "/metrics")
        return bool(reply and 'kpx_frontends{state="pending"} 0' in reply.text)

    def _merge(self, kind: str, name: str, changes: Fields | None) -> None:
        key = (kind, name)
        if changes is None:
            del self._fields[key]
            self._put(key, [])
            return
        fields = self._fields[key] = self._fields.get(key, {}) | changes
        families, protocols = self._scenario.families, self._scenario.protocols
        if kind == "Service":
            self._put(key, [expand.service(name, fields, families, protocols)])
        else:
            self._put(key, expand.slices(name, fields, families, protocols))

    def _put(self, key: tuple[str, str], manifests: list[Object]) -> None:
        earlier = self._made.get(key, [])
        if not manifests:
            for metadata in (manifest["metadata"] for manifest in earlier):
                self._cluster.delete(key[0], metadata["name"], metadata.get("namespace", "default"))
        elif manifests != earlier:
            self._cluster.apply(*manifests)
        self._made[key] = manifests
