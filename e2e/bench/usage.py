"""Memory and CPU of a process and its children, from /proc."""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

_TICK = 1 / os.sysconf("SC_CLK_TCK")


def _stats() -> dict[int, list[str]]:
    """For each process, the fields of proc_pid_stat(5) that follow its name."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat") as file:
            found[int(name)] = file.read().rpartition(")")[2].split()
    return found


def family(pid: int) -> list[int]:
    """The process, then its descendants."""
    stats, members = _stats(), [pid]
    for member in members:
        members += [child for child, fields in stats.items() if int(fields[1]) == member]
    return members


def cpu_seconds(pid: int | None = None) -> float:
    """Used by a process and its children, living or not; or else by everything in the lab."""
    members = family(pid) if pid else None
    stats = [fields for each, fields in _stats().items() if members is None or each in members]
    return sum(int(ticks) for fields in stats for ticks in fields[11:15]) * _TICK


def settle(limit: float = 30, window: float = 0.3) -> None:
    """Wait until the lab's other processes are nearly idle, so that one measurement does not tax the next."""

    def others() -> float:
        return cpu_seconds() - time.process_time()

    deadline, before = time.monotonic() + limit, others()
    while time.monotonic() < deadline:
        time.sleep(window)
        if (now := others()) - before < 0.15 * window:
            return
        before = now


def _memory(pid: int) -> tuple[int, int]:
    """Resident bytes now, and at their highest."""
    with suppress(OSError):
        found = dict(re.findall(r"Vm(RSS|HWM):\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))
        return int(found.get("RSS", 0)) * 1024, int(found.get("HWM", 0)) * 1024
    return 0, 0


def kernel_memory() -> int:
    """The whole machine's, so it means something only as a difference, with nothing else running."""
    sizes = re.findall(
        r"^(?:SUnreclaim|VmallocUsed|Percpu):\s*(\d+)", Path("/proc/meminfo").read_text(), re.M
    )
    return sum(map(int, sizes)) * 1024


class MemoryWatch:
    """Samples resident memory. The kernel's high-water marks cover the time between samples."""

    def __init__(self, pid: int, kernel_before: int) -> None:
        self.peak = self.now = self.kernel_peak = 0
        self._pid, self._kernel_before = pid, kernel_before
        self._seen: set[int] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        pause = 0.05
        while not self._stopping.wait(pause):
            began = time.thread_time()
            self._sample()
            pause = max(0.05, 50 * (time.thread_time() - began))

    def _sample(self) -> None:
        children = set(family(self._pid)[1:])
        own, own_peak = _memory(self._pid)
        sizes = [_memory(child) for child in children if child in self._seen or self._has_execed(child)]
        self._seen = children
        self.kernel_peak = max(self.kernel_peak, kernel_memory() - self._kernel_before)
        self.now = own + sum(now for now, _ in sizes)
        self.peak = max(self.peak, own_peak, own + sum(peak for _, peak in sizes))

    def _has_execed(self, child: int) -> bool:
        """Until then a child shows its parent's memory as its own."""
        with suppress(OSError):
            return os.readlink(f"/proc/{child}/exe") != os.readlink(f"/proc/{self._pid}/exe")
        return False
