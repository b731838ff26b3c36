"""Services as Helm leaves them, and slices as the EndpointSlice controller writes them."""

import hashlib
from collections.abc import Sequence

from e2e.bench.sizes import PORT, TARGET_PORT, TELLTALE_PORT, App, dotted
from e2e.lab.addresses import twin
from e2e.lab.api import Object

SLICE_LIMIT = 100
_CREATED = "2025-01-01T00:00:00Z"
_READY = {"ready": True, "serving": True, "terminating": False}
_LABELS = ("app.kubernetes.io/name", "app.kubernetes.io/instance")


def _uid(seed: object) -> str:
    digits = hashlib.sha1(str(seed).encode()).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


def _fields(*names: str) -> Object:
    return {name if name == "." else f"f:{name}": {} for name in names}


def _port_names(telltale: bool) -> dict[str, int]:
    return {"main": PORT, "telltale": TELLTALE_PORT} if telltale else {"main": PORT}


def service(app: App) -> Object:
    spec: Object = {
        "type": app.type,
        "selector": {_LABELS[0]: app.name},
        "ports": [
            {"name": name, "protocol": app.protocol, "port": port, "targetPort": TARGET_PORT}
            for name, port in _port_names(app.telltale).items()
        ],
        "clusterIP": app.cluster_ips[0],
        "clusterIPs": app.cluster_ips,
        "ipFamilies": ["IPv4", "IPv6"][: 1 + app.dual_stack],
        "ipFamilyPolicy": "RequireDualStack" if app.dual_stack else "SingleStack",
        "sessionAffinity": "ClientIP" if app.affinity else "None",
        "internalTrafficPolicy": "Cluster",
    }
    if app.affinity:
        spec["sessionAffinityConfig"] = {"clientIP": {"timeoutSeconds": 10800}}
    metadata = {
        "name": app.name,
        "namespace": app.namespace,
        "labels": dict.fromkeys(_LABELS, app.name),
        "annotations": {
            "meta.helm.sh/release-name": app.name,
            "meta.helm.sh/release-namespace": app.namespace,
        },
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def _endpoint(app: App, address: int, ipv6: bool) -> Object:
    uid = _uid(address)
    pod = f"{app.name}-7d9c5b6f84-{uid[:5]}"
    return {
        "addresses": [twin(dotted(address)) if ipv6 else dotted(address)],
        "conditions": _READY,
        "targetRef": {"kind": "Pod", "namespace": app.namespace, "name": pod, "uid": uid},
        "nodeName": f"worker-{address % 999:03}.region-1.internal",
        "zone": f"region-1{'abc'[address % 3]}",
    }


def endpoint_slice(app: App, addresses: Sequence[int], suffix: str = "v4-00", ipv6: bool = False) -> Object:
    owner = {"apiVersion": "v1", "kind": "Service", "name": app.name, "uid": _uid(app.name)}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": f"{app.name}-{suffix}",
            "generateName": f"{app.name}-",
            "namespace": app.namespace,
            "labels": {
                **dict.fromkeys(_LABELS, app.name),
                "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
                "kubernetes.io/service-name": app.name,
            },
            "annotations": {"endpoints.kubernetes.io/last-change-trigger-time": _CREATED},
            "ownerReferences": [{**owner, "controller": True, "blockOwnerDeletion": True}],
        },
        "addressType": "IPv6" if ipv6 else "IPv4",
        "endpoints": [_endpoint(app, address, ipv6) for address in addresses],
        "ports": [
            {"name": name, "protocol": app.protocol, "port": TARGET_PORT}
            for name in _port_names(suffix == "telltale")
        ],
    }


def slices(app: App) -> list[Object]:
    addresses = app.addresses[:-1] if app.telltale else app.addresses
    found = [
        endpoint_slice(app, addresses[start : start + SLICE_LIMIT], f"v{family}-{page:02}", family == 6)
        for family in (4, 6)[: 1 + app.dual_stack]
        for page, start in enumerate(range(0, len(addresses), SLICE_LIMIT))
    ]
    return [*found, endpoint_slice(app, app.addresses[-1:], "telltale")] if app.telltale else found


def as_stored(manifest: Object) -> Object:
    """With what the API server adds to an object that it creates."""
    metadata = manifest["metadata"]
    owned = {f"f:{key}": _fields(".", *metadata[key]) for key in ("annotations", "labels")}
    added: Object = {"uid": _uid(metadata["name"]), "creationTimestamp": _CREATED}
    if spec := manifest.get("spec"):
        port = _fields(".", "name", "port", "protocol", "targetPort")
        ports = {f'k:{{"port":{p["port"]},"protocol":"{p["protocol"]}"}}': port for p in spec["ports"]}
        manager, fields = "helm", {"f:spec": _fields(*spec) | {"f:ports": {".": {}, **ports}}}
        if "sessionAffinityConfig" in spec:
            affinity = {".": {}, "f:clientIP": _fields(".", "timeoutSeconds")}
            fields["f:spec"]["f:sessionAffinityConfig"] = affinity
    else:
        owner = f'k:{{"uid":"{metadata["ownerReferences"][0]["uid"]}"}}'
        owned |= {"f:generateName": {}, "f:ownerReferences": {".": {}, owner: {}}}
        manager, fields = "kube-controller-manager", _fields("addressType", "endpoints", "ports")
        added["generation"] = 1
    entry = {"manager": manager, "operation": "Update", "apiVersion": manifest["apiVersion"]}
    entry |= {"time": _CREATED, "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": owned, **fields}}
    return {**manifest, "metadata": {**metadata, **added, "managedFields": [entry]}}


def ip_address(app: App, address: str) -> Object:
    """The record of an allocated cluster IP. Without it the API server would be busy repairing."""
    labels = {
        "ipaddress.kubernetes.io/ip-family": "IPv6" if ":" in address else "IPv4",
        "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
    }
    parent = {"group": "", "resource": "services", "namespace": app.namespace, "name": app.name}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {"name": address, "uid": _uid(address), "creationTimestamp": _CREATED, "labels": labels},
        "spec": {"parentRef": parent},
    }
