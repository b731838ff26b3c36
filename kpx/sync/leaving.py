"""Services that have lost this proxy's label, and that it goes on serving until kube-proxy has them.

kube-proxy takes a second or more to notice. Its rules come before those of a named proxy, so it takes
over by itself as soon as it has any.
"""

import logging
import time

from msgspec.structs import replace

from kpx.kube.objects import Service

log = logging.getLogger(__name__)


class Leaving:
    def __init__(self, proxy_name: str, grace: float) -> None:
        self._proxy_name, self._grace = proxy_name, grace
        self._deadlines: dict[str, float] = {}

    def as_ours(self, name: str, service: Service | None, served: bool) -> Service | None:
        """The Service with its former label, while its grace period lasts. `served`: it has frontends."""
        if not (self._proxy_name and served and service and service.proxy_name is None):
            self._deadlines.pop(name, None)
            return None
        now = time.monotonic()
        if name not in self._deadlines:
            log.info("Service %s has lost its label; it is served for %g s more", name, self._grace)
        if now < self._deadlines.setdefault(name, now + self._grace):
            return replace(service, proxy_name=self._proxy_name)
        del self._deadlines[name]
        return None

    def expired(self) -> list[str]:
        now = time.monotonic()
        return [name for name, deadline in self._deadlines.items() if deadline <= now]
