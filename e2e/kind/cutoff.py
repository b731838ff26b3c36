"""A worker is cut off under traffic: how many connections fail? `make bench-cluster` measures it."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from e2e.bench.plan import PEERS
from e2e.bench.results import DIRECTORY, Results
from e2e.kind.cluster import WORKER2, Cluster, run, service
from e2e.kind.traffic import TIMEOUT
from e2e.lab.addresses import join
from e2e.lab.probe import probe
from e2e.lab.wait import until

RATE = 10  # new connections a second, whatever becomes of the earlier ones
_LIMIT = 180


class Counts(NamedTuple):
    connections: int
    failed: int
    slowest: float  # of those that were answered
    seconds: float


@contextmanager
def cut_off(cluster: Cluster, node: str) -> Iterator[None]:
    """Unplug the node from the bridge, so that nothing answers for it, not even ARP."""
    (own,) = json.loads(cluster.host(node).run("ip", "-json", "link", "show", "eth0").stdout)
    links = json.loads(run("ip", "-json", "link", "show"))
    (port,) = (link for link in links if link["ifindex"] == own["link_index"])
    run("ip", "link", "set", port["ifname"], "nomaster")
    try:
        yield
    finally:
        run("ip", "link", "set", port["ifname"], "master", port["master"])


class Experiment:
    """A pod on one worker connects to a Service that has an endpoint on each, and asks kpx to eject."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._client = cluster, cluster.host("pod3")
        ejecting = service("cutoff", {"app": "traffic"})
        ejecting["metadata"]["annotations"] = {"kpx/eject": "true"}
        cluster.apply(ejecting)
        self._target = join(cluster.get("service", "cutoff")["spec"]["clusterIP"], 80)
        self.wait_for_both_endpoints()

    def wait_for_both_endpoints(self) -> None:
        def both() -> bool:
            return {probe(self._client, self._target).host for _ in range(20)} == {"pod1", "far1"}

        until(both, "both endpoints to answer", _LIMIT)

    def kubernetes_has_noticed(self) -> bool:
        slices = self._cluster.get("endpointslices", "--selector=kubernetes.io/service-name=cutoff")["items"]
        endpoints = [endpoint for each in slices for endpoint in each["endpoints"]]
        return not any(each["conditions"]["ready"] for each in endpoints if each["nodeName"] == WORKER2)

    def count(self, finished: Callable[[float], bool]) -> Counts:
        """Cut off the other worker and connect until `finished`, which gets the seconds so far, says so."""

        def connect() -> float | None:
            began = time.monotonic()
            answered = probe(self._client, self._target, timeout=TIMEOUT).kind == "answered"
            return time.monotonic() - began if answered else None

        attempts = []
        with cut_off(self._cluster, WORKER2), ThreadPoolExecutor(2 * RATE * TIMEOUT) as pool:
            began = time.monotonic()
            for seconds in itertools.count(1):
                for _ in range(RATE):
                    time.sleep(max(0, began + len(attempts) / RATE - time.monotonic()))
                    attempts.append(pool.submit(connect))
                if finished(seconds):
                    break
                if seconds > _LIMIT:
                    raise TimeoutError(f"the experiment did not finish in {_LIMIT} s")
        times = [taken for attempt in attempts if (taken := attempt.result()) is not None]
        return Counts(len(attempts), len(attempts) - len(times), max(times, default=0), seconds)


def until_kubernetes_notices(cluster: Cluster) -> Counts:
    """Under the proxy that is running, for as long as the EndpointSlice calls the lost endpoint ready."""
    experiment = Experiment(cluster)
    counts = experiment.count(lambda _: experiment.kubernetes_has_noticed())
    until(lambda: not experiment.kubernetes_has_noticed(), "the node to come back", _LIMIT)
    cluster.kubectl("wait", "--for=condition=Ready", "pods", "--all", f"--timeout={_LIMIT}s")
    experiment.wait_for_both_endpoints()
    return counts


def main() -> None:
    """The arguments, if any, name the proxies to measure."""
    cluster, results = Cluster(), Results(DIRECTORY / "full")
    for proxy in sys.argv[1:] or (*PEERS, "kpx"):
        if proxy == "kpx":
            cluster.use_kpx()
        else:
            cluster.use_kube_proxy(proxy.removeprefix("kube-proxy-"))
        results.put("kind", proxy, "cutoff", until_kubernetes_notices(cluster)._asdict())


if __name__ == "__main__":
    main()
