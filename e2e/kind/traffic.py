"""Traffic of every kind through the workers' proxies, to show that something causes no failure."""

import functools
import itertools
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

from e2e.kind.cluster import DNS, WORKERS, Cluster, service
from e2e.lab.host import Host
from e2e.lab.probe import Flow, Outcome, probe
from e2e.lab.wait import until

CLUSTER_IP, NODE_PORT = "10.96.0.100", 30000
# Always there, with one endpoint on each worker.
SERVICE = service("traffic", {"app": "traffic"}, NODE_PORT, clusterIP=CLUSTER_IP)
ENDPOINTS = ("pod1", "far1")
CLIENTS = ("pod3", "far2")  # one on each worker
TIMEOUT = 5
# A port that the kernel picked twice would follow the conntrack entry of the earlier query.
_source_ports = itertools.cycle(range(10000, 30000))

Attempt = Callable[[], Outcome]


def labels(pod: str) -> dict[str, str]:
    return {"app": "traffic"} if pod in ENDPOINTS else {}


def resolve(host: Host, name: str = "kubernetes.default.svc.cluster.local", port: int = 0) -> Outcome:
    """One query to the cluster's DNS. A resolver would try again, and so hide a lost packet."""
    question = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    with host.entered():
        sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with sock:
        sock.settimeout(TIMEOUT)
        try:
            sock.bind(("", port or next(_source_ports)))
            sock.connect((DNS, 53))
            sock.send(struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + question + struct.pack("!BHH", 0, 1, 1))
            reply = sock.recv(512)
        except OSError as error:
            return Outcome("failed", error=str(error))
    if not struct.unpack_from("!H", reply, 6)[0]:
        return Outcome("failed", error=f"no address, response code {reply[3] & 15}")
    return Outcome("answered", "dns", socket.inet_ntoa(reply[-4:]))


class Traffic:
    """Each path is tried over and over on its own thread, from before the block until after it.

    From a pod on each worker there are new connections to the ClusterIP, DNS queries and one long-lived TCP
    connection; from outside, new connections to each worker's NodePort. TCP resends a lost SYN, so it is
    UDP that shows every lost packet. Entering waits until every path works. It stops by itself after
    `limit` seconds.
    """

    def __init__(
        self,
        cluster: Cluster,
        name: str = "traffic",
        protocols: Sequence[str] = ("TCP", "UDP"),
        workers: Sequence[str] = WORKERS,
        long_lived: bool = True,
        dns: bool = True,
        interval: float = 0.05,
        limit: float = 900,
    ) -> None:
        self.sent: Counter[str] = Counter()  # by path
        self.endpoints: Counter[str] = Counter()  # by the address and port that answered
        self.failures: list[str] = []  # each with its time, path and outcome
        self._interval, self._limit = interval, limit
        self._stop, self._stack, self._lock = threading.Event(), ExitStack(), threading.Lock()
        self._paths: dict[str, Attempt] = {}
        self._long_lived: dict[str, tuple[Host, str]] = {}
        spec, outside = cluster.get("service", name)["spec"], cluster.host("client")
        port, node_port = spec["ports"][0]["port"], spec["ports"][0].get("nodePort")
        for worker in workers:
            pod = cluster.host(CLIENTS[WORKERS.index(worker)])
            targets = {"ClusterIP": (pod, f"{spec['clusterIP']}:{port}")}
            if node_port:
                targets["NodePort"] = (outside, f"{cluster.host(worker).address()}:{node_port}")
            for kind, (host, target) in targets.items():
                for protocol in protocols:
                    attempt = functools.partial(probe, host, target, protocol, timeout=TIMEOUT)
                    self._paths[f"{worker} {kind} {protocol}"] = attempt
            if dns:
                self._paths[f"{worker} DNS"] = functools.partial(resolve, pod)
            if long_lived:
                self._long_lived[f"{worker} long-lived"] = targets["ClusterIP"]

    def __enter__(self) -> Self:
        for path, attempt in self._paths.items():
            until(lambda: all(attempt().kind == "answered" for _ in range(10)), f"{path} to work", 120)  # noqa: B023
        for path, (host, target) in self._long_lived.items():
            self._paths[path] = functools.partial(self._stack.enter_context(Flow(host, target)).ask, TIMEOUT)
        for path in self._paths:
            thread = threading.Thread(target=self._send, args=(path,), daemon=True)
            thread.start()
            self._stack.callback(thread.join)
        self._stack.callback(self._stop.set)
        self.wait_for(1)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._stack:
            if error is None:
                self.wait_for(2)

    def wait_for(self, more: int) -> None:
        """Wait until every path has been tried this many more times."""
        goals = {path: self.sent[path] + more for path in self._paths}
        reached = lambda: all(self.sent[path] >= goal for path, goal in goals.items())  # noqa: E731
        until(reached, f"{more} more connections on every path", 60 + more * TIMEOUT)

    def assert_no_failures(self) -> None:
        summary = f"{len(self.failures)} of {self.sent.total()} failed"
        assert not self.failures, "\n".join([summary, *self.failures[:30]])

    def _send(self, path: str) -> None:
        deadline = time.monotonic() + self._limit
        while not self._stop.wait(self._interval) and time.monotonic() < deadline:
            began = time.time()
            outcome = self._paths[path]()
            with self._lock:
                if outcome.kind != "answered":
                    clock = time.strftime("%T", time.gmtime(began))
                    self.failures.append(f"{clock}.{int(began % 1 * 1000):03} {path}: {outcome}")
                elif outcome.host != "dns":
                    self.endpoints[outcome.endpoint] += 1
                self.sent[path] += 1
