"""What can go wrong with a request to the API server, and one log line for each outage."""

import logging
import threading
import time

import msgspec

from kpx.errors import KpxError
from kpx.text import printable

log = logging.getLogger(__name__)


class ApiError(KpxError):
    """A failed request. `status` is the HTTP code, or 0 when there was no usable answer."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(printable(message))
        self.status = status
        self.retry_after = retry_after


class _Details(msgspec.Struct, rename="camel"):
    retry_after_seconds: int = 0


class Status(msgspec.Struct):
    code: int = 0
    message: str = ""
    details: _Details | None = None

    @classmethod
    def parse(cls, body: bytes | msgspec.Raw) -> "Status":
        try:
            return msgspec.json.decode(body, type=cls)
        except (ValueError, RecursionError):
            return cls()  # a load balancer's error page


def refusal(status: Status, server: str, action: str) -> ApiError:
    """`action` is what was asked, in RBAC's words: "list services"."""
    code, said = status.code, f" ({status.message[:400]})" if status.message else ""
    if code == 401:
        text = f"{server} rejected kpx's credentials (401): renew the token or client certificate"
    elif code == 403:
        text = f"missing permission to {action} (403){said}: grant it in the ClusterRole bound to kpx's user"
    elif code == 429:
        text = f"{server} is overloaded (429){said}: check its API Priority and Fairness limits"
    elif code >= 500:
        text = f"{server} failed to {action} ({code}){said}: check the health of the API server and etcd"
    else:
        text = f"{server} refused to {action} ({code}){said}: check that it is a Kubernetes API server"
    return ApiError(text, code, status.details.retry_after_seconds if status.details else 0)


class Outage:
    """Shared by the watches of one client, which all fail together and many times over."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failing: set[str] = set()
        self._reported: set[tuple[int, str]] = set()
        self._began = 0.0

    def failed(self, kind: str, error: ApiError) -> None:
        cause = (error.status, kind if error.status == 403 else "")
        with self._lock:
            if not self._failing:
                self._began = time.monotonic()
            self._failing.add(kind)
            level = logging.DEBUG if cause in self._reported else logging.WARNING
            self._reported.add(cause)
        log.log(level, "%s. The current rules keep serving while kpx retries", error)

    def recovered(self, kind: str) -> None:
        with self._lock:
            if kind not in self._failing:
                return
            self._failing.remove(kind)
            if not self._failing:
                self._reported.clear()
                log.info("watching the API server again after %.1f s", time.monotonic() - self._began)
