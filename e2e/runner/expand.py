"""From a scenario's short, IPv4-only wording to objects for each family and protocol."""

import re
from collections.abc import Sequence

from e2e.lab import objects
from e2e.lab.addresses import NODE, both, join, split, twin
from e2e.lab.api import Object
from e2e.runner.schema import Family, Fields, Protocol

ENDPOINT_PORT = 8080
NAMES = {
    **{f"pod{n}": f"10.244.1.{n + 1}" for n in (1, 2, 3)},
    **{f"far{n}": f"10.244.2.{n + 1}" for n in range(1, 9)},
    "db1": "172.20.0.5",
    "db2": "172.20.0.6",
    "island": "172.21.0.5",
    "node": NODE,
    "remote": "192.168.50.2",
}


def address(text: str, family: Family) -> str:
    """An address, CIDR or name from NAMES, in the family."""
    ipv4 = NAMES.get(text, text)
    return twin(ipv4) if family == "IPv6" else ipv4


def target(text: str, family: Family) -> str:
    """The same with a port, which for an endpoint may be left out."""
    host, port = split(text) if ":" in text else (text, ENDPOINT_PORT)
    return join(address(host, family), port)


def flag(text: str) -> str:
    return re.sub(r"[\d.]+/\d+", lambda cidr: ",".join(both(cidr[0])), text)


def _ports(fields: Fields, default: int, protocols: Sequence[Protocol]) -> list[Fields] | None:
    """Take the ports out of the fields. One that names no protocol stands for one of each."""
    short = {"port": default} | {key: fields.pop(key) for key in ("port", "nodePort") if key in fields}
    ports = fields.pop("ports", [short])
    if ports is None:
        return None
    return [port for port in ports if "protocol" in port] + [
        {**port, "protocol": protocol, "name": f"{port.get('name', 'main')}-{protocol.lower()}"}
        for port in ports
        if "protocol" not in port
        for protocol in protocols
    ]


def service(name: str, short: Fields, families: Sequence[Family], protocols: Sequence[Protocol]) -> Object:
    """`families` in the fields narrows the ClusterIPs alone, and `spec` is taken as it is."""
    fields = dict(short)
    own_families, cluster_ip = fields.pop("families", families), fields.pop("clusterIP", None)
    ips = [address(cluster_ip, family) for family in own_families] if cluster_ip else []
    if "nodePort" in fields and "ingress" not in fields:
        fields.setdefault("type", "NodePort")
    for key in ("externalIPs", "loadBalancerSourceRanges"):
        if key in fields:
            fields[key] = [address(each, family) for each in fields[key] for family in families]
    ingress = [{"ip": entry} if isinstance(entry, str) else entry for entry in fields.pop("ingress", [])]
    ingress = [entry for entry in ingress if "ip" not in entry] + [
        {**entry, "ip": address(entry["ip"], family)}
        for entry in ingress
        if "ip" in entry
        for family in families
    ]
    ports = _ports(fields, 80, protocols) or []
    literal = fields.pop("spec", {})
    return objects.service(name, ips, ports, ingress, **(fields | literal))


def _endpoint(short: str | Fields, family: Family) -> Object:
    fields = {"at": short} if isinstance(short, str) else dict(short)
    at = fields.pop("at")
    addresses = [address(each, family) for each in ([at] if isinstance(at, str) else at)]
    hints = {
        key: [{"name": name} for name in fields.pop(key)] for key in ("forZones", "forNodes") if key in fields
    }
    return objects.endpoint(addresses[0], addresses=addresses, hints=hints or None, **fields)


def slices(
    name: str, short: Fields, families: Sequence[Family], protocols: Sequence[Protocol]
) -> list[Object]:
    """One slice a family. Unless `service` says otherwise, they belong to the Service of their name."""
    fields = dict(short)
    owner, endpoints = fields.pop("service", name), fields.pop("endpoints")
    own_families = fields.pop("families", families)
    ports = _ports(fields, ENDPOINT_PORT, protocols)
    return [
        objects.endpoint_slice(
            owner,
            endpoints and [_endpoint(each, family) for each in endpoints],
            ports,
            f"{name}-{family.lower()}",
            addressType=family,
            **fields,
        )
        for family in own_families
    ]
