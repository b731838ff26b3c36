"""One check, for one client, family and protocol: send the packets and judge what came back."""

import ipaddress
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from e2e.lab.addresses import split
from e2e.lab.host import Host
from e2e.lab.network import Network
from e2e.lab.probe import TIMEOUT, Flow, Outcome
from e2e.runner import expand
from e2e.runner.schema import Check, Family, Protocol

_CROWD = ipaddress.IPv4Address("198.18.1.1")
_SAMPLES = 4
_SHARE_SAMPLES = 200
# A fair pick misses one of N endpoints this many times N in a row about once in 10**13 trials.
_PATIENCE = 30


class Mismatch(Exception):
    """The packets did not do what the scenario says."""


@dataclass(frozen=True)
class Sample:
    """A new connection, and what became of it."""

    client: Host
    source: str | None  # None when the client's routes chose it
    source_port: int
    target: str
    protocol: Protocol
    outcome: Outcome


@dataclass
class Memory:
    """What steps leave for later ones, by name, family and protocol."""

    cleanup: ExitStack
    flows: dict[tuple[str, Family, Protocol], Flow] = field(default_factory=dict)
    picks: dict[tuple[str, Family, Protocol], dict[str | None, str]] = field(default_factory=dict)


@dataclass
class Trial:
    check: Check
    net: Network
    memory: Memory
    client: Host
    targets: list[str]
    family: Family
    protocol: Protocol
    samples: list[Sample] = field(default_factory=list)

    def __str__(self) -> str:
        what = f"flow {self.check.flow}" if self.check.flow else f"{self.client} -> {', '.join(self.targets)}"
        return f"{what} ({self.family} {self.protocol})"

    @property
    def waits(self) -> bool:
        """Whether it ends by a timeout even when all is well, and so is worth a thread."""
        return self.check.outcome in ("dropped", "rejected")

    def run(self) -> None:
        self.samples = []
        if self.check.status:
            self._request()
        elif self.check.flow:
            self._ask_again()
        else:
            self._connect()

    @property
    def _timeout(self) -> float:
        return TIMEOUT * (0.6 if self.check.outcome == "dropped" else 3)

    @property
    def _allowed(self) -> set[str]:
        names = self.check.reach or self.check.within or self.check.shares
        return {expand.target(name, self.family) for name in names}

    def _request(self) -> None:
        reply = self.client.get(self.targets[0], timeout=1)
        if reply is None or reply.status != self.check.status:
            raise Mismatch(f"expected HTTP {self.check.status}, got {reply}")

    def _ask_again(self) -> None:
        flow = self.memory.flows[self.check.flow, self.family, self.protocol]
        if self.check.tracked:
            query = ["-f", self.family.lower(), "-p", self.protocol.lower(), "--sport", str(flow.source_port)]
            if not self.net.node.run("conntrack", "-L", *query).stdout:
                raise Mismatch("its conntrack entry is gone")
        self._judge(flow.ask(self._timeout))

    def _connect(self) -> None:
        check = self.check
        for source in self._sources():
            for target in self.targets:
                self._sample(source, target)
        missing = self._allowed - self._seen().keys()
        if check.reach and missing:
            raise Mismatch(f"never reached {sorted(missing)}; saw {dict(self._seen())}")
        if check.source == "masqueraded" and all(
            s.outcome.source_port == s.source_port for s in self.samples
        ):
            raise Mismatch("masquerading kept every source port")
        if check.shares:
            self._judge_shares()
        if check.sticky or check.remember or check.since:
            self._judge_picks()

    def _sources(self) -> Iterator[str | None]:
        """The source address of each round of connections, for as long as more are needed."""
        check = self.check
        own = expand.address(check.address, self.family) if check.address else None
        if check.crowd:
            crowd = [expand.address(str(_CROWD + 7 * n), self.family) for n in range(check.crowd)]
            yield from crowd * (2 if check.sticky else 1)
        elif check.shares:
            yield from [own] * _SHARE_SAMPLES
        elif check.outcome != "answered" or check.hold:
            yield own
        else:
            yield from [own] * _SAMPLES
            while len(self._seen()) < len(check.reach) and len(self.samples) < _PATIENCE * len(check.reach):
                yield own

    def _sample(self, source: str | None, target: str) -> None:
        with ExitStack() as stack:
            flow = Flow(self.client, target, self.protocol, source)
            (self.memory.cleanup if self.check.hold else stack).enter_context(flow)
            outcome = flow.ask(self._timeout)
            sample = Sample(self.client, source, flow.source_port, target, self.protocol, outcome)
            self._judge(outcome)
            self._judge_translation(sample, flow.source_address)
        self.samples.append(sample)
        if self.check.hold:
            self.memory.flows[self.check.hold, self.family, self.protocol] = flow

    def _seen(self) -> Counter[str]:
        return Counter(sample.outcome.endpoint for sample in self.samples)

    def _judge(self, outcome: Outcome) -> None:
        wrong_endpoint = outcome.kind == "answered" and outcome.endpoint not in self._allowed
        if outcome.kind != self.check.outcome or wrong_endpoint:
            raise Mismatch(f"expected {sorted(self._allowed) or self.check.outcome}, got {outcome}")

    def _judge_translation(self, sample: Sample, own_address: str) -> None:
        outcome, source = sample.outcome, self.check.source
        if outcome.kind == "passed" and split(outcome.endpoint) != split(sample.target):
            raise Mismatch(f"expected it unchanged, got {outcome}")
        if (source == "kept" or outcome.kind == "passed") and outcome.source != own_address:
            # In IPVS mode the node's own packets start out from the Service's address, which cannot stay.
            from_service_address = own_address == split(sample.target)[0] and outcome.kind == "answered"
            if not (from_service_address and outcome.source in self.net.node.addresses):
                raise Mismatch(f"expected the source {own_address} kept, got {outcome}")
        if source == "masqueraded" and outcome.source not in self.net.node.addresses:
            raise Mismatch(f"expected a masqueraded source, got {outcome}")

    def _judge_shares(self) -> None:
        seen, total = self._seen(), len(self.samples)
        for name, percent in self.check.shares.items():
            expected = total * percent / 100
            slack = 0 if self.check.exact else 4.5 * math.sqrt(expected * (1 - percent / 100))
            if abs(seen[expand.target(name, self.family)] - expected) > slack:
                raise Mismatch(f"expected {name} to get {expected:g} ± {slack:.0f}; saw {dict(seen)}")

    def _judge_picks(self) -> None:
        check = self.check
        picks = {sample.source: sample.outcome.endpoint for sample in self.samples}
        if check.sticky and (moved := [s for s in self.samples if s.outcome.endpoint != picks[s.source]]):
            first = moved[0]
            raise Mismatch(f"{first.source} got both {first.outcome.endpoint} and {picks[first.source]}")
        if check.since:
            earlier = self.memory.picks[check.since, self.family, self.protocol]
            could_stay = [source for source, endpoint in earlier.items() if endpoint in self._allowed]
            moved = sum(picks[source] != earlier[source] for source in could_stay)
            low, high = check.moved
            if not could_stay or not low <= 100 * moved / len(could_stay) <= high:
                raise Mismatch(f"{moved} of {len(could_stay)} clients moved; expected {low} to {high}%")
        if check.remember:
            self.memory.picks[check.remember, self.family, self.protocol] = picks
