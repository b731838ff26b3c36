"""What a deployed kpx must do, in the scenarios' words. Nothing here knows whether it runs in kind."""

import json
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from e2e.lab.addresses import split
from e2e.lab.wait import until
from e2e.runner import expand
from e2e.runner.schema import Protocol

CLIENT = Path(__file__).with_name("client.py").read_text()
PROTOCOLS: tuple[Protocol, ...] = ("TCP", "UDP")
_SAMPLES = 30  # a fair pick misses one of two endpoints once in 10**9 tries


@dataclass
class Site:
    """pod1 and pod3 are on `node`, and far1 is on another. `client` and db1 are outside the cluster."""

    addresses: Mapping[str, str]
    node_names: Mapping[str, str]  # of the pods
    python: Mapping[str, Sequence[str]]  # for pod1, pod3 and client: the command that runs Python there
    kubectl: Sequence[str]
    restart_kpx: Callable[[], None]

    def serve(self, name: str, cluster_ip: str, endpoints: Sequence[str], **fields: Any) -> None:
        placed = [{"at": self.addresses[each], "nodeName": self.node_names.get(each)} for each in endpoints]
        items = [
            expand.service(name, {"clusterIP": cluster_ip, **fields}, ["IPv4"], PROTOCOLS),
            *expand.slices(name, {"endpoints": placed}, ["IPv4"], PROTOCOLS),
        ]
        self.apply(*items)
        if status := items[0].get("status"):
            patch = json.dumps({"status": status})
            self.run("patch", "service", name, "--subresource=status", "--type=merge", f"--patch={patch}")

    def apply(self, *items: Mapping[str, Any]) -> None:
        self.run("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    def run(self, *arguments: str, stdin: str = "") -> str:
        return subprocess.check_output([*self.kubectl, *arguments], input=stdin, text=True, timeout=600)

    def client(self, where: str, to: str, protocol: str, count: int) -> list[str]:
        host, port = split(to)
        target = [self.addresses.get(host, host), str(port), protocol, str(count)]
        return [*self.python[where], "-I", "-c", CLIENT, *target]

    def expect(
        self, where: str, to: str, reach: Sequence[str] = (), outcome: str = "", source: str = ""
    ) -> None:
        """`reach` is all of these and no other; `source` is kept or masqueraded."""
        wanted = {self.addresses[name] for name in reach} or {outcome}
        seen: list[str] = []

        def holds(protocol: str) -> bool:
            command = self.client(where, to, protocol, _SAMPLES)
            seen[:] = subprocess.check_output(command, input="", text=True, timeout=300).splitlines()
            answers = [line.split() for line in seen]
            if {split(words[1])[0] if words[1:] else words[0] for words in answers} != wanted:
                return False
            kept = {words[2] == self.addresses[where] for words in answers if words[1:]}
            return not source or kept == {source == "kept"}

        for protocol in PROTOCOLS:
            try:
                until(lambda: holds(protocol), "", 60)  # noqa: B023
            except TimeoutError:
                problem = f"{where} -> {to}/{protocol}: expected {wanted} {source}, got {seen[-4:]}"
                raise AssertionError(problem) from None


def cluster_ip(site: Site) -> None:
    site.serve("web", "10.96.1.1", ["pod1", "far1"])
    site.expect("pod3", "10.96.1.1:80", reach=["pod1", "far1"], source="kept")
    site.expect("pod1", "10.96.1.1:80", reach=["pod1", "far1"])


def cluster_dns(site: Site) -> None:
    site.serve("named", "10.96.1.2", ["far1"])
    site.expect("pod3", "named.default.svc.cluster.local:80", reach=["far1"])


def node_port(site: Site) -> None:
    site.serve("exposed", "10.96.1.3", ["pod1", "far1"], nodePort=30080)
    site.expect("client", "node:30080", reach=["pod1", "far1"], source="masqueraded")


def local_policy(site: Site) -> None:
    local = {"nodePort": 30081, "externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local"}
    site.serve("local", "10.96.1.4", ["pod1", "far1"], **local)
    site.expect("client", "node:30081", reach=["pod1"], source="kept")
    site.expect("pod3", "10.96.1.4:80", reach=["pod1"])
    site.serve("local", "10.96.1.4", ["far1"], **local)
    site.expect("client", "node:30081", outcome="dropped")


def selectorless_external_endpoint(site: Site) -> None:
    site.serve("database", "10.96.1.5", ["db1"])
    site.expect("pod3", "10.96.1.5:80", reach=["db1"])


def ip_mode(site: Site) -> None:
    """db1 stands in for the real load balancer."""
    for mode, answering in (("VIP", "pod1"), ("Proxy", "db1")):
        ingress = [{"ip": site.addresses["db1"], "ipMode": mode}]
        site.serve("balanced", "10.96.1.6", ["pod1"], ingress=ingress, allocateLoadBalancerNodePorts=False)
        site.expect("pod3", "db1:80", reach=[answering])


def rolling_restart(site: Site) -> None:
    site.serve("steady", "10.96.1.7", ["pod1", "far1"], nodePort=30082)
    paths = [("pod3", "10.96.1.7:80"), ("client", "node:30082")]
    for path in paths:
        site.expect(*path, reach=["pod1", "far1"])
    with ExitStack() as stack:
        commands = [site.client(*path, protocol, 0) for path in paths for protocol in PROTOCOLS]
        clients = [
            stack.enter_context(subprocess.Popen(c, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))
            for c in commands
        ]
        first = [client.stdout.readline() for client in clients if client.stdout]
        with ThreadPoolExecutor(len(clients)) as readers:  # a full pipe would pause its client
            rest = [readers.submit(client.stdout.read) for client in clients if client.stdout]
            try:
                site.restart_kpx()
                outlasted = [client.poll() is None for client in clients]
            finally:
                for client in clients:
                    assert client.stdin
                    client.stdin.close()
    assert all(outlasted), "the traffic ended before the restart did"
    answers = b"".join([*first, *(each.result() for each in rest)]).decode().splitlines()
    failures = [answer for answer in answers if " " not in answer]
    assert not failures, f"{len(failures)} of {len(answers)} connections failed: {set(failures)}"


CHECKS = (
    cluster_ip,
    cluster_dns,
    node_port,
    local_policy,
    selectorless_external_endpoint,
    ip_mode,
    rolling_restart,
)
