"""The Service proxy on the lab's node: kpx, or the real kube-proxy."""

import os
import re
import signal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from e2e.lab.addresses import CLUSTER_CIDR, NODE_NAME, both
from e2e.lab.host import Host
from e2e.lab.process import Process, tool
from e2e.lab.seal import SCRATCH, LabError
from e2e.lab.wait import until

# Each kind's command and --proxy-mode.
KINDS = {
    "nftables": (("kpx", "run"), "nftables"),
    "ipvs": (("kpx", "run"), "ipvs"),
    "kube-proxy": (("kube-proxy",), "nftables"),
    "kube-proxy-iptables": (("kube-proxy",), "iptables"),
    "kube-proxy-ipvs": (("kube-proxy",), "ipvs"),
}


def _legacy_iptables(directory: Path) -> str:
    """A PATH on which iptables means the legacy one, kube-proxy's fastest."""
    for family in ("iptables", "ip6tables"):
        for suffix in ("", "-save", "-restore"):
            (directory / f"{family}{suffix}").symlink_to(tool("xtables-legacy-multi"))
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


class Proxy:
    """A flag replaces the default of the same name, and `--name=` with no value removes it."""

    def __init__(
        self,
        node: Host,
        kubeconfig: Path,
        kind: str = "nftables",
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.node = node
        self.kind = kind
        self.flags = list(flags)
        self._kubeconfig = kubeconfig
        self._directory = Path(tempfile.mkdtemp(dir=SCRATCH, prefix="proxy-"))
        self._env = dict(env or {})
        self._process: Process | None = None
        if kind in ("kube-proxy-iptables", "kube-proxy-ipvs"):
            self._env["PATH"] = _legacy_iptables(self._directory)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_kpx(self) -> bool:
        return KINDS[self.kind][0][0] == "kpx"

    @property
    def process(self) -> Process:
        """The latest run: its pid, signal(), wait() and running."""
        if self._process is None:
            raise LabError("the proxy was never started")
        return self._process

    def arguments(self) -> list[str]:
        """The flags it runs with."""
        defaults = [
            f"--kubeconfig={self._kubeconfig}",
            f"--hostname-override={NODE_NAME}",
            f"--proxy-mode={KINDS[self.kind][1]}",
            f"--cluster-cidr={','.join(both(CLUSTER_CIDR))}",
            "--conntrack-max-per-core=0",  # The limit is the whole machine's.
        ]
        given = {flag.partition("=")[0] for flag in self.flags}
        kept = [flag for flag in defaults if flag.partition("=")[0] not in given]
        return kept + [flag for flag in self.flags if not flag.endswith("=")]

    def start(self, wait: bool = True) -> Self:
        argv = [*KINDS[self.kind][0], *self.arguments()]
        self._process = Process(self.node, argv, self._directory / "log", self._env)
        if wait:
            self.wait_ready()
        return self

    def wait_ready(self, timeout: float = 60) -> None:
        """Wait for the first sync. It is asked on the default health or metrics port."""
        until(self._is_ready, f"the first sync of {self.kind}", timeout)

    def stop(self, number: int = signal.SIGTERM) -> int:
        return self.process.stop(number)

    def restart(self, number: int = signal.SIGTERM) -> None:
        self.stop(number)
        self.start()

    def logs(self) -> str:
        """The output of the latest run."""
        return self.process.logs()

    def report(self) -> str:
        """For a failed test's output: a crash leaves nothing in the log."""
        state = "still running" if self.process.running else f"exited {self.process.wait()}"
        return f"--- {self.kind}, {state}\n{self.logs()[-8000:]}"

    def cleanup(self) -> None:
        """Remove its rules with its own command."""
        if self.is_kpx:
            self.node.run("kpx", "cleanup")
        else:
            # It exits 1 over the modes that this kernel lacks.
            path = self._env.get("PATH", os.environ["PATH"])
            self.node.run("env", f"PATH={path}", "kube-proxy", "--cleanup", check=False)

    def _is_ready(self) -> bool:
        self.process.require_running()
        if self.is_kpx:
            reply = self.node.get("127.0.0.1:10256", "/readyz")
            return reply is not None and reply.status == 200
        reply = self.node.get("127.0.0.1:10249", "/metrics")
        synced = r"^kubeproxy_sync_proxy_rules_last_timestamp_seconds\S* [1-9]"
        return reply is not None and len(re.findall(synced, reply.text, re.MULTILINE)) == 2
