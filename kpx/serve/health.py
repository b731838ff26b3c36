"""Whether the kernel's rules keep up with the changes that kpx has seen."""

import threading
import time


class Health:
    """Any thread may call any method."""

    def __init__(self, sync_period: float) -> None:
        self.node_eligible = True
        self.last_updated: float | None = None  # Unix time
        self._patience = 2 * sync_period
        self._waiting_since: float | None = None
        self._lock = threading.Lock()

    def queued(self) -> None:
        """A change is waiting. The oldest one counts."""
        with self._lock:
            if self._waiting_since is None:
                self._waiting_since = time.monotonic()

    def updated(self) -> None:
        """Everything that was waiting is committed."""
        with self._lock:
            self._waiting_since = None
            self.last_updated = time.time()

    @property
    def ready(self) -> bool:
        return self.last_updated is not None

    @property
    def healthy(self) -> bool:
        since = self._waiting_since
        return since is None or time.monotonic() - since < self._patience
