"""The cluster's nodes, pods and outside containers as lab hosts, so that the lab's probes work from them."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from e2e.lab.host import Host
from e2e.lab.seal import LabError


class Joined(Host):
    """The network namespace of a running process. Commands are this machine's, not the container's."""

    def __init__(self, name: str, pid: int, addresses: Sequence[str]) -> None:
        self.name, self.addresses, self.pid = name, list(addresses), pid
        self._descriptor = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)

    def close(self) -> None:
        os.close(self._descriptor)

    def command(self, *argv: str | Path) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, argv)]


def pid_of(pod: str) -> int:
    """A process of the pod. The nodes' PID namespaces are inside the seal's, so it shows here."""
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):
            if f"HOSTNAME={pod}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                return pid
    raise LabError(f"the pod {pod} has no running process")
