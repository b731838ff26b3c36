"""The settings of the kpx that runs on this node, so that a command can look as it does.

A daemon tells them on its socket. They are read from /proc only for 0.1.0, and for one that is frozen.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from kpx.config.load import Flags, load_settings
from kpx.config.settings import Settings

_LOCK = "@kpx/lock"
# The settings that each flag decides, for those flags that a config file would otherwise silence.
OVERRIDES = {
    "kubeconfig": "kubeconfig",
    "proxy-mode": "mode iptables_mode localhost_node_ports",
    "cluster-cidr": "cluster_cidrs",
    "detect-local-mode": "detect_local",
    "pod-bridge-interface": "pod_bridge_interface",
    "pod-interface-name-prefix": "pod_interface_prefix",
    "nodeport-addresses": "node_port_addresses node_port_primary",
    "iptables-localhost-nodeports": "localhost_node_ports",
    "feature-gates": "external_ips",
    "bind-address": "bind_address",
    "masquerade-all": "masquerade_all",
    "iptables-masquerade-bit": "masquerade_bit",
    "ipvs-scheduler": "ipvs.scheduler",
    "ipvs-exclude-cidrs": "ipvs.exclude_cidrs",
}
# The same for the other flags that shape the plan.
PLAIN_OVERRIDES = {
    "master": "master",
    "hostname-override": "node_name",
    "service-proxy-name": "service_proxy_name",
    "scheduler": "scheduler",
    "eject-failing-endpoints": "eject_failing_endpoints",
    "drop-out-of-window": "drop_out_of_window",
    "traffic-metrics": "traffic_metrics",
    "iptables-accept-rules": "accept_rules",
    "iptables-mark-masq-chain": "mark_masq_chain",
}


class Daemon(NamedTuple):
    pid: int
    arguments: list[str]  # those after `run`


def lock_sockets() -> set[str]:
    """The node lock, as /proc names it. Connecting would ask too, but fills a queue that nobody empties."""
    with suppress(OSError):
        rows = map(str.split, Path("/proc/thread-self/net/unix").read_text(errors="replace").split("\n"))
        return {f"socket:[{row[6]}]" for row in rows if row[7:] == [_LOCK]}
    return set()


def find_daemon() -> Daemon | None:
    sockets = lock_sockets()
    for process in Path("/proc").glob("[0-9]*") if sockets else ():
        with suppress(OSError):
            words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")[:-1]
            # Any user can take the lock, and a kubeconfig can name a program to run.
            if "run" in words and _user(process) in (0, os.geteuid()) and sockets & _open_files(process):
                return Daemon(int(process.name), words[words.index("run") + 1 :])
    return None


def _user(process: Path) -> int:
    """The real user. The directory's owner is not proof: a process can make that root."""
    return int((process / "status").read_bytes().partition(b"\nUid:")[2].split()[0])


def _open_files(process: Path) -> set[str]:
    names = set()
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            names.add(os.readlink(descriptor))
    return names


def inherit(pid: int, theirs: Flags, ours: Mapping[str, Sequence[str]], own: Settings) -> Settings:
    """The daemon's settings, except where one of our flags, which gave `own`, says otherwise."""
    directory = os.readlink(f"/proc/{pid}/cwd")
    flags = {**theirs, **ours}
    if "config" in theirs and "config" not in ours:
        flags["config"] = [f"/proc/{pid}/root{os.path.join(directory, theirs['config'][-1])}"]
    settings = load_settings(flags)
    path = settings.kubeconfig and os.path.join(directory, settings.kubeconfig)
    return _overridden(replace(settings, kubeconfig=path), OVERRIDES, ours, own)


def adopt(theirs: Settings, ours: Flags, own: Settings) -> Settings:
    """The same, for settings that came from the daemon's socket."""
    if "config" in ours:
        theirs = replace(own, node_name=theirs.node_name, service_proxy_name=theirs.service_proxy_name)
    return _overridden(theirs, OVERRIDES | PLAIN_OVERRIDES, ours, own)


def _overridden(settings: Settings, fields: Mapping[str, str], ours: Flags, own: Settings) -> Settings:
    if not os.access(settings.kubeconfig, os.R_OK) and not own.kubeconfig:
        # From outside the daemon's container its credentials are out of reach.
        settings = replace(settings, kubeconfig="")
    for field in (field for flag in ours.keys() & fields.keys() for field in fields[flag].split()):
        section, _, name = field.rpartition(".")
        if section:
            settings = replace(settings, ipvs=replace(settings.ipvs, **{name: getattr(own.ipvs, name)}))
        else:
            settings = replace(settings, **{name: getattr(own, name)})
    if own.kubeconfig:  # the daemon's --master belongs with its own credentials
        settings = replace(settings, master=own.master)
    return settings
