"""The second half of `make demo`: one of three endpoints is cut off, under kube-proxy and under kpx."""

import sys
from collections import Counter

from e2e.lab import objects
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.lab.outage import Outage, burst
from e2e.lab.probe import probe
from e2e.lab.proxy import Proxy
from e2e.lab.seal import LabError
from e2e.lab.wait import until

ENDPOINTS = ["10.244.1.2", "10.244.1.3", "10.244.2.2"]  # the last is on another node
TARGET = "10.96.0.50:80"
CONNECTIONS, SECONDS, TIMEOUT = 300, 5, 5


def failed_connections(net: Network, cluster: Cluster, kind: str, title: str) -> int:
    with Proxy(net.node, cluster.kubeconfig, kind) as proxy, Outage(net.remote) as outage:
        until(lambda: probe(net.pod3, TARGET).kind == "answered", f"{title} to serve the Service")
        outage.set("silent", ENDPOINTS[-1:])
        outcomes = burst(net.pod3, TARGET, CONNECTIONS, SECONDS, TIMEOUT)
        said = [line for line in proxy.logs().splitlines() if "ejected" in line]
    proxy.cleanup()
    failed = sum(outcome.kind != "answered" for outcome in outcomes)
    print(f"\n{title}: {failed} of {CONNECTIONS} connections failed")
    for fate, count in sorted(Counter(outcome.endpoint or "timed out" for outcome in outcomes).items()):
        print(f"  {count:4} x {fate}")
    for line in said:
        print(f"  Its log: {line}")
    return failed


def main() -> int:
    print("\nA Service with kpx/eject has three ready endpoints, and the node of one is cut off.")
    print(
        f"A pod opens {CONNECTIONS} connections in {SECONDS} s, each with a timeout of {TIMEOUT} s.",
        flush=True,
    )
    with Network() as net, Cluster(net) as cluster:
        service = objects.service("orders", TARGET.partition(":")[0], annotations={"kpx/eject": "true"})
        cluster.apply(service, objects.endpoint_slice("orders", ENDPOINTS))
        failed_connections(net, cluster, "kube-proxy", "kube-proxy")
        return int(failed_connections(net, cluster, "nftables", "kpx") > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as error:
        sys.exit(f"demo: {error}")
