"""Notices that a file which kpx read at start-up has gone. kpx runs on without it, but could not restart."""

import os
import time
from collections.abc import Callable

from kpx.config.settings import Settings
from kpx.plan.findings import Finding

_POLL = 5
_KUBEADM_DIRECTORY = "/var/lib/kube-proxy"


class StartupFiles:
    def __init__(self, settings: Settings, api_url: str) -> None:
        self._node = settings.node_name
        others = {
            settings.kubeconfig: f"give the API server's address, {api_url}, as --master (KPX_MASTER)",
            settings.config_file: "give its settings, which /configz shows, as flags",
        }
        self._instead = {path: instead for path, instead in others.items() if os.path.isfile(path)}

    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._finding(path) for path in self._instead if not os.path.exists(path))

    def _finding(self, path: str) -> Finding:
        source = "the ConfigMap kube-proxy" if os.path.dirname(path) == _KUBEADM_DIRECTORY else "the file"
        cause = f"{path} has gone. kpx still runs, but its next start on this node will fail."
        fix = f"Restore {source}, or {self._instead[path]}."
        return Finding("startup-file-missing", "error", "Node", self._node, "", None, cause, fix)

    def run(self, report: Callable[[tuple[Finding, ...]], None]) -> None:
        """Returns only if there is nothing to watch."""
        last: tuple[Finding, ...] = ()
        while self._instead:
            time.sleep(_POLL)
            if (now := self.findings()) != last:
                report(last := now)
