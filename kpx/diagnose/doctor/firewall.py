"""Reports firewall chains that drop whatever they do not name. kpx adds no accept rules to get round them."""

from collections.abc import Iterator

from kpx.dataplane.firewall import legacy_default_drops, nftables_default_drops
from kpx.dataplane.takeover.legacy import Legacy
from kpx.diagnose.desired import Inputs
from kpx.diagnose.report import Result
from kpx.errors import KpxError
from kpx.net import FAMILIES


def firewall(inputs: Inputs) -> Iterator[Result]:
    chains = list(nftables_default_drops())
    for legacy in map(Legacy, FAMILIES):
        try:
            chains += legacy_default_drops(legacy)
        except KpxError as error:
            yield Result("firewall", "skipped", f"{legacy.name} cannot be read: {error}")
    for chain in chains:
        detail = f"{chain.place} drops what it does not accept, which may include "
        if chain.hook == "forward":
            remedy = f"If the network plugin does not already accept it, run: {chain.opening}"
            yield Result("firewall", "warning", f"{detail}forwarded Service and NodePort traffic", remedy)
        else:
            ports = "health checks and endpoints on the host's network"
            if inputs.settings.mode == "ipvs":
                ports = "all Service and NodePort traffic, which IPVS takes as input"
            remedy = "Accept there the NodePort range, the health port, and traffic for Service addresses."
            yield Result("firewall", "warning", detail + ports, remedy)
    if not chains:
        yield Result("firewall", "ok", "no chain drops Service traffic by default")
