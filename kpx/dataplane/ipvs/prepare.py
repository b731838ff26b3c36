"""What IPVS mode needs of the node before any server is made."""

from math import ceil

from kpx.config.settings import Ipvs
from kpx.dataplane import sysctl
from kpx.dataplane.ipvs.control import Control
from kpx.errors import KpxError


def check_scheduler(channel: Control, name: str) -> None:
    if not channel.has_scheduler(name):
        raise KpxError(
            f"this kernel has no IPVS scheduler {name!r}. "
            "Load its ip_vs_* module on the host, or set --ipvs-scheduler to one such as rr, lc or sh"
        )


def prepare_node(channel: Control, config: Ipvs) -> None:
    """The names are those of the kernel's Documentation/networking/ipvs-sysctl.rst and ip-sysctl.rst."""
    if not sysctl.write("net.ipv4.vs.conntrack", 1):
        raise KpxError(
            "IPVS cannot masquerade without net.ipv4.vs.conntrack=1. Run kpx privileged, or set it"
        )
    sysctl.write("net.ipv4.vs.expire_nodest_conn", 1)  # a flow to a removed server ends, and starts afresh
    sysctl.write("net.ipv4.vs.expire_quiescent_template", 1)  # a pin ends when its server starts to drain
    sysctl.write("net.ipv4.ip_forward", 1)
    if config.strict_arp:
        sysctl.write("net.ipv4.conf.all.arp_ignore", 1)
        sysctl.write("net.ipv4.conf.all.arp_announce", 2)
    timeouts = [ceil(seconds) for seconds in (config.tcp_timeout, config.tcp_fin_timeout, config.udp_timeout)]
    if any(timeouts):
        channel.set_timeouts(*timeouts)
