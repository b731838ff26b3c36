"""Builds Maglev tables on another thread, because a large one takes a good part of a second."""

from collections.abc import Container, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from kpx.dataplane import slots
from kpx.dataplane.interface import Changes
from kpx.frontend import Frontend, Key, Pool, Scheduler


def unbuilt(frontend: Frontend | None) -> list[Pool]:
    if frontend is None or frontend.scheduler != Scheduler.MAGLEV or frontend.reject:
        return []
    pools = filter(None, (frontend.pool, frontend.inside_pool))
    return [pool for pool in pools if slots.takes_long(frontend.scheduler, pool)]


class Builder:
    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "Maglev")
        self._tables: dict[Pool, Future[Sequence[bytes]]] = {}  # a result keeps its table in the cache
        self._waiting: dict[Key, Frontend] = {}  # a caller may bring its changes in several parts

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def want(self, changes: Changes, deferred: Container[Key]) -> None:
        """Build the tables of deferred frontends, the smallest first, and give up those of the others."""
        for key, frontend in changes.items():
            if frontend and frontend.scheduler == Scheduler.MAGLEV and key in deferred:
                self._waiting[key] = frontend
            else:
                self._waiting.pop(key, None)
        waiting = self._waiting.values()
        pools = {pool for frontend in waiting for pool in (frontend.pool, frontend.inside_pool)}
        for pool in self._tables.keys() - pools:
            self._tables.pop(pool).cancel()
        missing = {pool for frontend in waiting for pool in unbuilt(frontend)}
        # One at a time, so that a small table waits for one large one at most.
        if missing and all(table.done() for table in self._tables.values()):
            for table in self._tables.values():
                table.result()
            pool = min(missing, key=lambda pool: len(pool.targets))
            self._tables[pool] = self._worker.submit(slots.table, Scheduler.MAGLEV, pool)

    def wait(self, seconds: float) -> None:
        wait([table for table in self._tables.values() if not table.done()], seconds, FIRST_COMPLETED)
