"""Starts the daemon's threads. One that lacked a thread would go stale in silence, so it stops instead."""

import logging
import threading
from collections.abc import Callable

from kpx.errors import KpxError

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, stop: Callable[[KpxError], None]) -> None:
        self._stop = stop

    def start(self, name: str, work: Callable[[], None], *, finite: bool = False) -> None:
        """Only `finite` work may return."""
        threading.Thread(target=self._run, args=(name, work, finite), name=name, daemon=True).start()

    def _run(self, name: str, work: Callable[[], None], finite: bool) -> None:
        try:
            work()
            if finite:
                return
        except KpxError as error:
            self._stop(error)
            return
        except BaseException:
            log.exception("the %s failed", name)
        self._stop(KpxError(f"the {name} stopped, so kpx stops to be restarted. The rules stay"))
