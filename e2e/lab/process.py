"""A long-running program on a lab host, with its output in a file."""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from e2e.lab.host import Host
from e2e.lab.seal import LabError
from e2e.lab.wait import SLOWDOWN


def tool(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise LabError(f"{name} is not on PATH: `make setup` installs it")


class Process:
    def __init__(
        self, host: Host, argv: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self._name = argv[0]
        self._log = log
        with log.open("wb") as output:
            self._popen = subprocess.Popen(
                host.command(tool(argv[0]), *argv[1:]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
            )
        self.pid = self._popen.pid

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def logs(self) -> str:
        return self._log.read_text(errors="replace")

    def require_running(self) -> None:
        if not self.running:
            raise LabError(f"{self._name} exited {self._popen.returncode}:\n{self.logs()[-4000:]}")

    def wait(self, timeout: float = 30) -> int:
        return self._popen.wait(timeout * SLOWDOWN)

    def stop(self, number: int = signal.SIGTERM) -> int:
        """End the process and return its exit code. One that ignores the signal is killed."""
        self.signal(number)
        try:
            return self.wait(15)
        except subprocess.TimeoutExpired:
            self.signal(signal.SIGKILL)
            return self.wait()

    def signal(self, number: int) -> None:
        self._popen.send_signal(number)
