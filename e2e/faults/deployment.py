"""What the fault tests share: a Service that must never fail, and ways to change and observe others."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from e2e.lab import objects
from e2e.lab.addresses import twin
from e2e.lab.api import Api, Object
from e2e.lab.host import Host
from e2e.lab.network import Network
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.proxy import Proxy
from e2e.lab.traffic import Traffic
from e2e.lab.wait import until

A, B, C = "10.244.1.3", "10.244.2.2", "10.244.2.3"  # endpoints
STEADY = "10.96.1.1"
WEB, EXTRA, DOOMED = "10.96.1.2", "10.96.1.3", "10.96.1.4"


def service(name: str, address: str, *endpoints: str, **spec: Any) -> list[Object]:
    """A dual-stack Service on TCP and UDP port 80, after its slices."""

    def ports(number: int) -> list[Object]:
        return [
            {"name": protocol.lower(), "protocol": protocol, "port": number} for protocol in ("TCP", "UDP")
        ]

    return [
        objects.endpoint_slice(name, endpoints, ports(8080), addressType="IPv4"),
        objects.endpoint_slice(name, [*map(twin, endpoints)], ports(8080), addressType="IPv6"),
        objects.service(name, [address, twin(address)], ports(80), **spec),
    ]


def reaches(net: Network, address: str, endpoint: str, port: int = 80) -> None:
    """Wait until the Service's only endpoint is this one."""
    until(
        lambda: all(probe(net.pod1, f"{address}:{port}").endpoint == f"{endpoint}:8080" for _ in range(3)),
        f"{address} to reach {endpoint}",
    )


def answers(net: Network, address: str) -> bool:
    return probe(net.pod1, f"{address}:80").kind == "answered"


def must_answer(net: Network, address: str) -> None:
    """One connection, with time enough for a busy machine."""
    outcome = probe(net.pod1, f"{address}:80", timeout=10 * TIMEOUT)
    assert outcome.kind == "answered", f"{address}: {outcome}"


@contextmanager
def unharmed(net: Network) -> Iterator[None]:
    """No connection to the steady Service may fail inside the block. UDP shows even one lost packet."""
    until(lambda: answers(net, STEADY) and answers(net, f"[{twin(STEADY)}]"), "the steady Service")
    with (
        Traffic(net.pod1, f"{STEADY}:80", "UDP", limit=86400) as udp,
        Traffic(net.client, f"[{twin(STEADY)}]:80", "TCP", interval=0.03, limit=86400) as tcp,
    ):
        yield
    assert not udp.failures + tcp.failures, f"of {udp.sent + tcp.sent}: {(udp.failures + tcp.failures)[:5]}"


def change_everything(api: Api) -> None:
    """One change of each sort, to what the `deployment` fixture made."""
    api.apply(*service("web", WEB, B), *service("extra", EXTRA, C))
    api.delete("Service", "doomed")


def sees_every_change(net: Network) -> None:
    reaches(net, WEB, B)
    reaches(net, EXTRA, C)
    until(lambda: not answers(net, DOOMED), "the deleted Service to go")


def health(node: Host, route: str) -> int | None:
    reply = node.get("127.0.0.1:10256", route)
    return reply.status if reply else None


def metric(node: Host, name: str) -> float:
    """The sum over all its labels."""
    reply = node.get("127.0.0.1:10249", "/metrics")
    assert reply, "the metrics port does not answer"
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", reply.text, re.MULTILINE)
    assert values, f"there is no metric {name}"
    return sum(map(float, values))


def differences(proxy: Proxy) -> str:
    """What `kpx diff` prints, or nothing when the kernel is as it should be."""
    done = proxy.node.run("kpx", "diff", *proxy.arguments(), check=False)
    return f"exit {done.returncode}: {done.stdout}{done.stderr}" if done.returncode else ""
