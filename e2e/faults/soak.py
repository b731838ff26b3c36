"""A seeded chaos run: `python -m e2e.faults.soak [--seconds N] [--seed N] [--proxy ipvs]`.

Services and endpoints churn among faults while traffic flows to a Service that is never touched.
The seed fixes the changes and faults; how many of them fit in the time depends on the machine.
"""

import argparse
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from e2e.faults.deployment import STEADY, A, B, differences, metric, reaches, service, unharmed
from e2e.faults.kernel_state import kernel_state
from e2e.faults.relay import Call, Relay
from e2e.lab import objects, seal
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network
from e2e.lab.proxy import Proxy
from e2e.lab.wait import until

SERVICES = 40
CHANGES_PER_ROUND = 10
MAX_GROWTH = 0.1
CANARY = "10.96.1.6"
ENDPOINTS = [f"10.244.1.{n}" for n in range(2, 5)] + [f"10.244.2.{n}" for n in range(2, 30)]


class Usage(NamedTuple):
    kilobytes: int
    files: int


class Soak:
    def __init__(self, net: Network, cluster: Cluster, relay: Relay, proxy: Proxy, seed: int) -> None:
        self._net, self._cluster, self._relay, self._proxy = net, cluster, relay, proxy
        self._random = random.Random(seed)
        self._live: dict[int, str] = {}
        self.done: Counter[str] = Counter()

    def run(self, seconds: float) -> str:
        """Raises if kpx fails the run. Restarts come first, so that one process lives through the rest."""
        self._cluster.apply(*service("steady", STEADY, A, B))
        faults = [self.server_errors, self.overload, self.cut_lines, self.gone, self.hand_edit, self.wipe]
        self._rounds(seconds * 0.3, [*faults, self.terminate, self.kill])
        self._rounds(seconds * 0.2, faults)
        before = self._usage()
        self._rounds(seconds * 0.5, faults)
        after = self._usage()
        assert after.kilobytes <= before.kilobytes * (1 + MAX_GROWTH), f"memory grew: {before} to {after}"
        assert after.files <= before.files + 8, f"files leaked: {before} to {after}"
        self._compare_with_a_fresh_sync()
        counts = ", ".join(f"{count} {name}" for name, count in self.done.most_common())
        return f"{counts}; memory {before.kilobytes:,} kB, then {after.kilobytes:,} kB"

    def _rounds(self, seconds: float, faults: list[Callable[[], None]]) -> None:
        """Each fault at least once."""
        end = time.monotonic() + seconds
        for fault in self._random.sample(faults, len(faults)):
            self._round(fault)
        while time.monotonic() < end:
            self._round(self._random.choice(faults))

    def _round(self, fault: Callable[[], None]) -> None:
        self.done[fault.__name__] += 1
        if fault == self.wipe:  # with no rules, connections do fail
            fault()
        with unharmed(self._net):
            self.churn()
            if fault != self.wipe:
                fault()
            self._catch_up()
        if self.done["changes"] % 500 < 2 * CHANGES_PER_ROUND:
            print(f"{self.done['changes']:,} changes, {self._usage().kilobytes:,} kB", flush=True)

    def churn(self) -> None:
        for _ in range(CHANGES_PER_ROUND):
            number = self._random.randrange(SERVICES)
            name, roll = self._live.get(number), self._random.random()
            if name and roll < 0.2:
                self._cluster.delete("Service", self._live.pop(number))
                for family in ("ipv4", "ipv6"):
                    self._cluster.delete("EndpointSlice", f"{name}-{family}")
            else:
                # Names are never used again, so whatever kpx forgets to forget adds up.
                self._live[number] = name or f"churn-{self.done['changes']}"
                manifests = self._random_service(self._live[number], number)
                self._cluster.apply(*(manifests[:2] if name and roll < 0.7 else manifests))
            self.done["changes"] += 1

    def _random_service(self, name: str, number: int) -> list[dict[str, Any]]:
        pick = self._random.choice
        spec: dict[str, Any] = {
            "sessionAffinity": pick(["None", "None", "ClientIP"]),
            "internalTrafficPolicy": pick(["Cluster", "Cluster", "Local"]),
        }
        if pick([True, False]):
            spec |= {
                "ingress": [{"ip": f"203.0.113.{pick(range(1, 20))}", "ipMode": pick(["VIP", "Proxy"])}],
                "externalIPs": [f"198.51.100.{pick(range(1, 20))}"],  # few, so that they are contested
                "externalTrafficPolicy": pick(["Cluster", "Local"]),
                "loadBalancerSourceRanges": pick([[], ["198.18.0.0/16"]]),
            }
        endpoints = self._random.sample(ENDPOINTS, pick([0, 1, 2, 3, 9, 20]))
        manifests = service(name, f"10.96.2.{number + 1}", *endpoints, **spec)
        for endpoint in manifests[0]["endpoints"]:
            endpoint["conditions"] = pick([{}, {}, {"ready": False, "serving": True, "terminating": True}])
        return manifests

    def _catch_up(self) -> None:
        """Each watch is in order, so once the canary's Service and slice have arrived, everything has."""
        self._relay.fault = None
        self.done["rounds"] += 1
        port = 1000 + self.done["rounds"] % 60000
        target = ENDPOINTS[3 + self.done["rounds"] % 5]
        self._cluster.apply(objects.endpoint_slice("canary", [target]))
        self._cluster.apply(objects.service("canary", CANARY, [{"port": port}]))
        reaches(self._net, CANARY, target, port)

    def server_errors(self) -> None:
        self._relay.refuse(self._random.choice([401, 500, 503]))
        self.churn()

    def overload(self) -> None:
        self._relay.refuse(429, retry_after=1)
        self.churn()

    def cut_lines(self) -> None:
        for call in self._relay.watches():
            call.cut_next = True
        self.churn()

    def gone(self) -> None:
        def forget(call: Call) -> None:
            if call.is_watch and call.resource in pending:
                pending.remove(call.resource)
                call.gone = True

        pending = {"services", "endpointslices"}
        self.server_errors()
        self._relay.fault = forget
        until(lambda: not pending, "the watches to resume")

    def hand_edit(self) -> None:
        self._drift("nft", f"insert rule ip kpx prerouting ip daddr {CANARY} drop")

    def wipe(self) -> None:
        ipvs = self._proxy.kind == "ipvs" and self._random.random() < 0.5
        self._drift(*(("ipvsadm", "-C") if ipvs else ("nft", "flush ruleset")))
        self._catch_up()

    def _drift(self, *command: str) -> None:
        node = self._net.node
        before = metric(node, "kpx_drift_repairs_total")
        node.run(*command)
        until(lambda: metric(node, "kpx_drift_repairs_total") > before, f"kpx to notice {command}")

    def terminate(self) -> None:
        self._proxy.stop()
        self.churn()
        self._proxy.start()

    def kill(self) -> None:
        self._proxy.stop(signal.SIGKILL)
        self.churn()
        self._proxy.start(wait=False)
        time.sleep(self._random.uniform(0.1, 0.6))  # to land anywhere in its start
        self._proxy.restart(signal.SIGKILL)

    def _usage(self) -> Usage:
        self._proxy.process.require_running()
        process = Path("/proc", str(self._proxy.process.pid))
        [resident] = re.findall(r"VmRSS:\s*(\d+)", (process / "status").read_text())
        # Health ports come and go with the Services.
        listeners = self._net.node.run("ss", "--no-header", "--listening", "--tcp", "--processes").stdout
        return Usage(int(resident), len(os.listdir(process / "fd")) - listeners.count(f"pid={process.name},"))

    def _is_drained(self) -> bool:
        """The canary's closed connections keep its old endpoints for minutes."""
        lines = self._net.node.run("ipvsadm", "--save", "--numeric").stdout.splitlines()
        return not any(" -t " in line and " -w 0" in line and CANARY not in line for line in lines)

    def _compare_with_a_fresh_sync(self) -> None:
        node, proxy = self._net.node, self._proxy
        assert not (found := differences(proxy)), found
        if proxy.kind == "ipvs":
            until(self._is_drained, "removed servers to drain", 60)
        proxy.stop()
        churned = kernel_state(node, proxy.kind)
        proxy.cleanup()
        node.run("kpx", "sync", "--once", *proxy.arguments())
        fresh = kernel_state(node, proxy.kind)
        assert any(f"{STEADY} " in fact for fact in fresh), "the listing of the kernel was not understood"
        left_over, missing = sorted(churned - fresh), sorted(fresh - churned)
        assert churned == fresh, "\n".join(["left over:", *left_over[:10], "missing:", *missing[:10]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--proxy", choices=("nftables", "ipvs"), default="nftables")
    options = parser.parse_args()
    if not seal.is_sealed():
        seal.exec_sealed([sys.executable, "-m", "e2e.faults.soak", *sys.argv[1:]])
    with (
        Network() as net,
        Cluster(net) as cluster,
        Relay(net.switch, cluster) as relay,
        Proxy(net.node, relay.kubeconfig, options.proxy) as proxy,
    ):
        try:
            print(
                f"seed {options.seed} passed:",
                Soak(net, cluster, relay, proxy, options.seed).run(options.seconds),
            )
        except Exception:
            print(proxy.logs()[-8000:], file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
