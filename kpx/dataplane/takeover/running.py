"""Whether a kube-proxy is running on this node."""

import http.client
from contextlib import closing

from kpx.dataplane.takeover.detect import kube_proxy_commands

_DEFAULT_HEALTH = ("127.0.0.1", 10256)


def running_kube_proxy(health_address: tuple[str, int] | None) -> str | None:
    """How it was recognised. A container may not see the process, and k3s has no process of that name."""
    if any(kube_proxy_commands()):
        return "its process is there"
    for host, port in {_DEFAULT_HEALTH, health_address or _DEFAULT_HEALTH}:
        if _answers("127.0.0.1" if host in ("0.0.0.0", "::") else host, port):
            return f"it answers on port {port}"
    return None


def _answers(host: str, port: int) -> bool:
    """Both proxies have /healthz, but only kpx reports `ready`."""
    try:
        return b'"ready"' not in _get(host, port, "/readyz") and b"lastUpdated" in _get(
            host, port, "/healthz"
        )
    except TimeoutError:  # a busy one, perhaps
        return True
    except (OSError, http.client.HTTPException):
        return False


def _get(host: str, port: int, path: str) -> bytes:
    with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read(4096)
