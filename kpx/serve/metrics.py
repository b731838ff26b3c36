"""The numbers behind /metrics. Recording one is a few additions; a scrape reads them without the lock."""

import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable

from kpx.frontend import Traffic
from kpx.net import FAMILIES, Family

# kube-proxy's buckets
_DOUBLING = tuple(2**n / 1000 for n in range(15))
_PROGRAMMING = (0, 0.25, 0.5, *range(1, 60), *range(60, 120, 5), *range(120, 301, 30))


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Metrics:
    """Any thread may call any method. The callbacks run on the scrape's own thread."""

    def __init__(self) -> None:
        self.watch_ages: Callable[[], dict[str, float]] = dict
        self.findings: Callable[[], dict[tuple[str, str], int]] = dict  # by code and severity
        self.no_local_endpoints: Callable[[], dict[tuple[Family, str], int]] = dict
        self.traffic: Callable[[], Iterable[Traffic]] = tuple
        self.api_requests: Callable[[], dict[tuple[str, str], int]] = dict  # by status code and host
        self.families: tuple[Family, ...] = FAMILIES  # one sync serves them all, and is reported for each

        self.syncs = Histogram(_DOUBLING)
        self.full_syncs = Histogram(_DOUBLING)
        self.partial_syncs = Histogram(_DOUBLING)
        self.programming = {family: Histogram(_PROGRAMMING) for family in FAMILIES}
        self.conntrack_runs = {family: Histogram(_DOUBLING) for family in FAMILIES}
        self.conntrack_deleted = dict.fromkeys(FAMILIES, 0)
        self.changes_seen = {"service": 0, "endpoint": 0}
        self.changes_pending = dict(self.changes_seen)
        self.probes: dict[str, Counter[int]] = {"healthz": Counter(), "livez": Counter()}
        self.last_queued = self.last_synced = 0.0
        self.sync_failures = self.drift_repairs = 0
        self._lock = threading.Lock()

    def queued(self) -> None:
        self.last_queued = time.time()

    def changes(self, services: int, slices: int) -> None:
        """These count as pending until the next sync."""
        with self._lock:
            for counts in (self.changes_seen, self.changes_pending):
                counts["service"] += services
                counts["endpoint"] += slices

    def synced(self, seconds: float, full: bool) -> None:
        with self._lock:
            self.syncs.observe(seconds)
            (self.full_syncs if full else self.partial_syncs).observe(seconds)
            self.changes_pending = dict.fromkeys(self.changes_pending, 0)
            self.last_synced = time.time()

    def sync_failed(self) -> None:
        with self._lock:
            self.sync_failures += 1

    def programmed(self, latency_seconds: float, family: Family = 4) -> None:
        """From a slice's trigger time to its commit. A clock behind the control plane's gives 0."""
        with self._lock:
            self.programming[family].observe(max(latency_seconds, 0))

    def conntrack_cleaned(self, family: Family, deleted: int, seconds: float) -> None:
        with self._lock:
            self.conntrack_runs[family].observe(seconds)
            self.conntrack_deleted[family] += deleted

    def drift_repaired(self) -> None:
        with self._lock:
            self.drift_repairs += 1

    def probed(self, route: str, status: int) -> None:
        with self._lock:
            self.probes[route][status] += 1
