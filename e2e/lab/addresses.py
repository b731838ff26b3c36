"""The lab's address plan. Every IPv4 address has an IPv6 twin: the same 32 bits after fd00::/96."""

import ipaddress

NODE_NAME = "n1"
NODE = "192.168.50.1"
NODE_SECONDARY = "192.168.60.1"
POD_GATEWAY = "10.244.1.1"
CLIENT = "192.168.60.2"
API_SERVER = "192.168.50.5"
GATEWAY = "192.168.50.254"

CLUSTER_CIDR = "10.244.0.0/16"
POD_CIDR = "10.244.1.0/24"
REMOTE_POD_CIDR = "10.244.2.0/24"
SERVICE_CIDR = "10.96.0.0/14"
BALANCER_CIDR = "203.0.113.0/24"
EXTERNAL_IP_CIDR = "198.51.100.0/24"
# The client may send from any of these, to play many clients.
CROWD_CIDR = "198.18.0.0/15"

_SPECIAL_TWINS = {"0.0.0.0/0": "::/0", "127.0.0.1": "::1", "127.0.0.0/8": "::1/128"}


def twin(address: str) -> str:
    """The IPv6 twin of an IPv4 address or CIDR."""
    if address in _SPECIAL_TWINS:
        return _SPECIAL_TWINS[address]
    host, _, length = address.partition("/")
    mapped = str(ipaddress.IPv6Address(f"fd00::{host}"))
    return f"{mapped}/{int(length) + 96}" if length else mapped


def both(*addresses: str) -> list[str]:
    """Each IPv4 address or CIDR, followed by its twin."""
    return [each for address in addresses for each in (address, twin(address))]


def join(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def split(target: str) -> tuple[str, int]:
    address, _, port = target.rpartition(":")
    return address.strip("[]"), int(port)


def node_of(address: str) -> str | None:
    """The node whose pod range holds the address."""
    for name, cidr in ((NODE_NAME, POD_CIDR), ("n2", REMOTE_POD_CIDR)):
        if any(ipaddress.ip_address(address) in ipaddress.ip_network(each) for each in both(cidr)):
            return name
    return None
