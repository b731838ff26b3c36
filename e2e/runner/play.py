"""Play a scenario: make each step's changes, wait for the proxy, and try what the step expects."""

import ipaddress
import itertools
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2e.lab.addresses import CROWD_CIDR, split
from e2e.lab.backend import IP_PKTINFO, open_socket
from e2e.lab.cluster import Cluster
from e2e.lab.network import Network, protocols
from e2e.lab.probe import long_udp_timeout
from e2e.lab.proxy import Proxy
from e2e.lab.traffic import Traffic
from e2e.lab.wait import SLOWDOWN, until
from e2e.runner import expand
from e2e.runner.schema import Check, Scenario, Step, listed
from e2e.runner.trial import Memory, Mismatch, Sample, Trial
from e2e.runner.world import World

# Called with each step's new connections, while its objects and rules are still in place.
# It raises to fail the scenario.
Observer = Callable[[Sequence[Sample]], None]

_PATIENCE = 8 * SLOWDOWN
_FLOOD = 70_000


class Player:
    def __init__(
        self,
        scenario: Scenario,
        net: Network,
        cluster: Cluster,
        proxy: Proxy,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._scenario, self._net, self._proxy, self._observers = scenario, net, proxy, observers
        self._world = World(scenario, net, cluster, proxy)
        self._cleanup = ExitStack()
        self._memory = Memory(self._cleanup)
        self._log_start = len(proxy.logs())

    def play(self) -> None:
        with self._cleanup:
            self._cleanup.callback(self._world.close)
            if any(step.restart for step in self._scenario.steps):
                self._cleanup.enter_context(long_udp_timeout(self._net.node))
            if "ClientIP" in repr(self._scenario):
                self._world.settle()  # A proxy takes a Service that is replaced at once for the same one.
            for number, step in enumerate(self._scenario.steps, 1):
                try:
                    self._step(step)
                except Mismatch as mismatch:
                    raise Mismatch(f"step {number}:\n{mismatch}") from None

    def _step(self, step: Step) -> None:
        checks = [check for each in step.expect if (check := each.on(self._proxy.kind))]
        with ExitStack() as stack:
            steady = [
                stack.enter_context(Traffic(self._net.pod3, expand.target(step.steady, family)))
                for family in (self._scenario.families if step.steady else ())
            ]
            self._change(step)
            self._world.settle()
            if any(check.flow for check in checks):
                self._world.settle()  # Flows are cleaned up after a commit, and before the next.
        if failures := [str(failure) for traffic in steady for failure in traffic.failures]:
            raise Mismatch(f"connections to {step.steady} failed during the change: {failures}")
        trials = [trial for check in checks for trial in self._trials(check)]
        self._verify(trials)
        for check in checks:
            if check.logged and self._proxy.is_kpx:
                self._verify_log(check.logged)
        samples = [sample for trial in trials for sample in trial.samples]
        for observer in self._observers if samples else ():
            observer(samples)

    def _change(self, step: Step) -> None:
        time.sleep(step.wait)
        node = self._net.node
        for command in step.commands:
            node.run("sh", "-ec", command.run)
            if command.undo:
                self._cleanup.callback(node.run, "sh", "-c", command.undo, check=False)
        for listener in step.listen:
            addresses = [
                expand.address(listener.address, f) for f in self._scenario.families if listener.address
            ]
            for address in addresses or [""]:
                listening = self._net.listening(self._net.hosts[listener.host], listener.port, address)
                self._cleanup.enter_context(listening)
        self._world.change(step)
        if step.restart:
            self._proxy.restart()
            self._log_start = 0
        if step.flood:
            self._flood(step.flood)

    def _flood(self, target: str) -> None:
        first = int(ipaddress.IPv4Network(CROWD_CIDR).broadcast_address) - _FLOOD
        with self._net.client.entered(), open_socket(split(target)[0], "UDP") as sock:
            for source in range(first, first + _FLOOD):
                info = bytes(4) + source.to_bytes(4) + bytes(4)
                sock.sendmsg([b"?"], [(socket.IPPROTO_IP, IP_PKTINFO, info)], 0, split(target))

    def _trials(self, check: Check) -> Iterator[Trial]:
        if check.logged:
            return
        wanted = ["TCP"] if check.status else check.protocols or self._scenario.protocols
        together = check.sticky or check.flow
        for family in check.families or self._scenario.families:
            targets = [expand.target(to, family) for to in listed(check.to)]
            for group in [targets] if together else [[target] for target in targets]:
                for client in listed(check.clients):
                    host = self._net.hosts[client]
                    for protocol in self._scenario.protocols:
                        if protocol in wanted and protocol in protocols():
                            yield Trial(check, self._net, self._memory, host, group, family, protocol)

    def _verify(self, trials: list[Trial]) -> None:
        """All must hold at once. After a miss they must hold twice running, so luck cannot pass them."""
        deadline = time.monotonic() + _PATIENCE
        passes_owed = 1
        while passes_owed:
            failures = _attempt(trials)
            passes_owed = 2 if failures else passes_owed - 1
            if failures and time.monotonic() > deadline:
                raise Mismatch("\n".join(failures))
            if failures:
                time.sleep(0.1 * SLOWDOWN)

    def _verify_log(self, words: list[str]) -> None:
        def lines() -> list[str]:
            log = self._proxy.logs()[self._log_start :]
            return [line for line in log.splitlines() if all(word in line for word in words)]

        found = until(lines, f"a log line with {words}", 8)
        if len(found) > 1:
            raise Mismatch(f"expected one log line with {words}, got {found}")


def _failure(trial: Trial) -> str | None:
    try:
        trial.run()
    except Mismatch as mismatch:
        return f"  {trial}: {mismatch}"
    return None


def _attempt(trials: list[Trial]) -> list[str]:
    """The failures of one try of each. Those that do not wait run in order, and give up after a few."""
    with ThreadPoolExecutor(64) as pool:
        waiting = pool.map(_failure, [trial for trial in trials if trial.waits])
        failures = filter(None, (_failure(trial) for trial in trials if not trial.waits))
        return [*itertools.islice(failures, 6), *filter(None, waiting)]
