"""Background connections, to show that something causes no gap in service."""

import threading
import time
from collections import Counter
from typing import Self

from e2e.lab.host import Host
from e2e.lab.probe import TIMEOUT, Outcome, probe
from e2e.lab.wait import SLOWDOWN, until


class Traffic:
    """New connections, one after another, from before the block starts until after it ends.

    It stops by itself after `limit` seconds. TCP resends a lost SYN within the timeout, so use UDP to
    count every lost packet.
    """

    def __init__(
        self, host: Host, target: str, protocol: str = "TCP", interval: float = 0.01, limit: float = 120
    ) -> None:
        self.endpoints: Counter[str] = Counter()
        self.failures: list[Outcome] = []
        self.sent = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._send, args=(host, target, protocol, interval, limit), daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        self.wait_for(1)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self.wait_for(2)
        finally:
            self._stop.set()
            self._thread.join()

    def wait_for(self, more: int) -> None:
        """Wait until this many more connections have been tried."""
        goal = self.sent + more
        until(lambda: self.sent >= goal, f"{more} more connections")

    def _send(self, host: Host, target: str, protocol: str, interval: float, limit: float) -> None:
        deadline = time.monotonic() + limit * SLOWDOWN
        while not self._stop.wait(interval * SLOWDOWN) and time.monotonic() < deadline:
            outcome = probe(host, target, protocol, timeout=6 * TIMEOUT)
            if outcome.kind == "answered":
                self.endpoints[outcome.endpoint] += 1
            else:
                self.failures.append(outcome)
            self.sent += 1
