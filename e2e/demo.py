"""`make demo`: program the manifests in examples/ on a lab node, and show where real packets go."""

import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

from e2e.lab.addresses import CLUSTER_CIDR, NODE, NODE_NAME
from e2e.lab.network import Network
from e2e.lab.probe import TIMEOUT, Outcome, probe
from e2e.lab.seal import ROOT, LabError

CONNECTIONS = 40
REFUSED = "refused"


@dataclass(frozen=True)
class Exhibit:
    title: str
    client: str
    target: str
    expected: set[str]


EXHIBITS = (
    Exhibit(
        "Load balancing over the ready pods", "pod3", "10.96.0.10:80", {"10.244.1.2:8080", "10.244.2.2:8080"}
    ),
    Exhibit(
        "A canary with a weight of 10 against 90",
        "pod3",
        "10.96.0.40:80",
        {"10.244.2.4:8080", "10.244.2.5:8080"},
    ),
    Exhibit("A database outside the cluster", "pod3", "10.96.0.20:3306", {"172.20.0.5:3307"}),
    Exhibit("Another, over IPv6", "pod3", "[fd00::a60:16]:3306", {"[fd00::ac14:5]:3306"}),
    Exhibit("The port name mismatch reported above", "pod3", "10.96.0.21:3306", {REFUSED}),
    Exhibit("ipMode VIP: straight to a pod", "pod3", "203.0.113.10:443", {"10.244.1.3:8443"}),
    Exhibit(
        "ipMode Proxy: unchanged, to the load balancer", "pod3", "203.0.113.11:443", {"203.0.113.11:443"}
    ),
    Exhibit("The NodePort, from outside", "client", f"{NODE}:30443", {"10.244.1.3:8443"}),
)
_PLACES = {"remote": "a pod on another node", "external": "an outside host", "gateway": "the load balancer"}


def _destination(outcome: Outcome) -> str:
    return outcome.endpoint or (REFUSED if outcome.kind == "rejected" else str(outcome))


def _describe(outcome: Outcome) -> str:
    if not outcome.endpoint:
        return _destination(outcome)
    return (
        f"{outcome.endpoint:21} {_PLACES.get(outcome.host, 'a pod on this node')}, which saw {outcome.source}"
    )


def show(net: Network, exhibit: Exhibit) -> bool:
    """Send the connections, print where they went, and return whether that is right."""
    client = net.hosts[exhibit.client]
    print(f"\n{exhibit.title}\n  {client.address('[' in exhibit.target)} ({client}) -> {exhibit.target}")
    outcomes: list[Outcome] = []
    while len(outcomes) < CONNECTIONS and all(_destination(each) in exhibit.expected for each in outcomes):
        outcomes.append(probe(client, exhibit.target, timeout=10 * TIMEOUT))
    for description, count in sorted(Counter(map(_describe, outcomes)).items()):
        print(f"  {count:4} x {description}")
    right = set(map(_destination, outcomes)) == exhibit.expected
    if not right:
        print(f"  WRONG: expected {', '.join(sorted(exhibit.expected))}")
    return right


def main() -> int:
    print("Making a node, its pods and their neighbours in sealed network namespaces.\n")
    with Network() as net:
        flags = ["--hostname-override", NODE_NAME, "--cluster-cidr", CLUSTER_CIDR]
        sync = ["kpx", "sync", "--once", "-f", "examples", *flags]
        print(f"$ {shlex.join(sync)}", flush=True)
        if code := subprocess.run(net.node.command(*sync), cwd=ROOT).returncode:
            return code
        if not all([show(net, exhibit) for exhibit in EXHIBITS]):  # noqa: C419 (show them all)
            return 1
    print("\nEvery connection went where it should. This machine's own rules were not touched.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as error:
        sys.exit(f"demo: {error}")
