"""Cleans up UDP flows after a commit, away from the path that updates take."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from kpx.dataplane.conntrack import sweep
from kpx.errors import KpxError
from kpx.frontend import Frontend, Key
from kpx.net import FAMILIES, UDP, Family

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class FlowCleaner:
    def __init__(self, on_sweep: Callable[[Family, int, float], None] | None = None) -> None:
        self._on_sweep = on_sweep
        self._live: dict[Key, Frontend] = {}
        self._node: frozenset[bytes] = frozenset()
        self._due: set[Key] = set()
        self._handed_over: set[Key] = set()
        self._wake = threading.Condition()

    def hand_over(self, keys: Iterable[Key]) -> None:
        """Another proxy serves these now, so their flows stay when their removal is committed."""
        self._handed_over.update(key for key in keys if key.protocol == UDP)

    def committed(self, changes: Iterable[tuple[Key, Frontend | None]]) -> None:
        due = []
        for key, frontend in changes:
            if key.protocol != UDP:
                continue
            old = self._live.get(key)
            if frontend:
                self._live[key] = frontend
            elif old:
                del self._live[key]
            if key in self._handed_over:
                self._handed_over.remove(key)
                if not frontend:
                    continue
            if not (old and frontend and old.serving == frontend.serving):
                due.append(key)
        self._add(due)

    def check_all(self, node_port_addresses: Iterable[bytes], former: Iterable[Key] = ()) -> None:
        """Flows may have begun while the rules were missing, or lead to frontends that went meanwhile."""
        self._node = frozenset(node_port_addresses)
        self._add([*self._live, *(key for key in former if key.protocol == UDP)])

    def _add(self, keys: list[Key]) -> None:
        if keys:
            with self._wake:
                self._due.update(keys)
                self._wake.notify()

    def clean(self) -> None:
        with self._wake:
            due, self._due = self._due, set()
        try:
            for family in FAMILIES:
                if keys := [key for key in due if key.family == family]:
                    began = time.monotonic()
                    deleted = sweep(family, keys, self._live, self._node)
                    if self._on_sweep:
                        self._on_sweep(family, deleted, time.monotonic() - began)
        except KpxError:
            self._add(list(due))
            raise

    def run(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._due)
            try:
                self.clean()
            except KpxError as error:
                log.error("%s; stale UDP flows remain until it works", error)
                time.sleep(_RETRY_SECONDS)
