"""Finds virtual servers that another program has changed. IPVS announces no changes."""

import time
from collections.abc import Callable, Iterator

from kpx.dataplane.ipvs.servers import Servers
from kpx.frontend import Key

_SHARE = 0.004  # of one core
_LEAST = 64  # servers in each period, whatever they cost
_SLICE = 0.001  # seconds for which an update may have to wait


class Audit:
    def __init__(self, servers: Servers, period: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._servers, self._period, self._clock = servers, period, clock
        self._unread: Iterator[Key] = iter(())
        self._due = 0.0

    def drift(self) -> str | None:
        """One server shows a flush at once, and all are read in turn."""
        held, channel, began = self._servers.held, self._servers.channel, self._clock()
        if (first := next(iter(held), None)) and channel.options(first) is None:
            return f"virtual server {first} is gone"
        if began < self._due or not held:
            return None
        count = 0
        while count < len(held) and (not count or self._clock() - began < _SLICE):
            key = next(self._unread, None)
            if key is None:
                self._unread = iter(list(held))
            elif key in held and channel.virtual(key) != held[key]:
                return f"virtual server {key} was changed"
            count += key is not None
        longest = self._period * count / min(len(held), _LEAST)
        self._due = began + min((self._clock() - began) / _SHARE, longest)
        return None
