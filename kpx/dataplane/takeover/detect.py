"""Finds a kube-proxy in IPVS mode, which deletes every virtual server that it does not know."""

import glob
import http.client
import os
from collections.abc import Iterator
from contextlib import closing, suppress

from kpx.config.settings import Settings


def kube_proxy_commands() -> Iterator[list[str]]:
    """The command line of each kube-proxy in this network namespace. A container sees only its own."""
    here = os.readlink("/proc/self/ns/net")
    for process in glob.glob("/proc/[0-9]*"):
        with suppress(OSError), open(f"{process}/cmdline", errors="replace") as file:
            words = file.read().split("\0")
            if os.path.basename(words[0]) == "kube-proxy" and os.readlink(f"{process}/ns/net") == here:
                yield words


def announced_mode(port: int = 10249) -> str | None:
    """What answers on kube-proxy's metrics port. kpx answers there too, so ask before serving."""
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
            connection.request("GET", "/proxyMode")
            answer = connection.getresponse()
            return answer.read(32).decode(errors="replace").strip() if answer.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None


def kube_proxy_uses_ipvs(settings: Settings) -> bool:
    if any("--proxy-mode=ipvs" in "=".join(words) for words in kube_proxy_commands()):
        return True
    ports = {10249, settings.metrics_address[1] if settings.metrics_address else 10249}
    return any(announced_mode(port) == "ipvs" for port in ports)
