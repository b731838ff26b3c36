"""Runs every check. One that fails to look never stops the others."""

from collections.abc import Callable, Iterable

from kpx.diagnose.doctor import api, firewall, node
from kpx.diagnose.report import Diagnosis, Result
from kpx.diagnose.scene import Viewpoint
from kpx.errors import KpxError

Check = Callable[[Viewpoint], Iterable[Result]]

# Each with its name, and whether it needs to read nftables.
_CHECKS: tuple[tuple[str, Check, bool], ...] = (
    ("binding", node.binding, False),
    ("kernel", node.features, True),
    ("ipvs", node.ipvs, True),
    ("rules", node.rules, True),
    ("forwarding", node.forwarding, False),
    ("bridge", node.bridge, False),
    ("conntrack", node.conntrack, False),
    ("firewall", firewall.firewall, True),
    ("other-proxies", node.other_proxies, True),
    ("api", api.access, False),
)


def diagnose(view: Viewpoint) -> Diagnosis:
    results = [node.privileges()]
    for name, check, privileged in _CHECKS:
        if privileged and results[0].status != "ok":
            results.append(Result(name, "skipped", "nftables cannot be read"))
            continue
        try:
            for result in check(view):
                results.append(result)
        except (KpxError, OSError) as error:
            results.append(Result(name, "error", str(error)))
    return Diagnosis(context=view.context(view.settings.node_name), results=results)
