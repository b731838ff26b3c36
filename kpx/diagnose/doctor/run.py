"""Runs every check. One that fails to look never stops the others."""

from collections.abc import Callable, Iterable

from kpx.diagnose.desired import Inputs
from kpx.diagnose.doctor import api, daemon, firewall, marks, network, node, preflight
from kpx.diagnose.report import Diagnosis, Result
from kpx.errors import KpxError

Check = Callable[[Inputs], Iterable[Result]]

# Each with its name, and whether it needs to read nftables.
_CHECKS: tuple[tuple[str, Check, bool], ...] = (
    ("binding", node.binding, False),
    ("kernel", node.features, True),
    ("ipvs", node.ipvs, True),
    ("rules", node.rules, True),
    ("daemon", daemon.daemon, False),
    ("forwarding", node.forwarding, False),
    ("bridge", node.bridge, False),
    ("network", network.network, False),
    ("mark", marks.masquerade_bit, True),
    ("conntrack", node.conntrack, False),
    ("firewall", firewall.firewall, True),
    ("other-proxies", node.other_proxies, True),
    ("api", api.access, False),
)


# They judge a node that kpx has taken over.
_AFTER_THE_SWITCH = ("rules", "daemon", "other-proxies")


def diagnose(inputs: Inputs) -> Diagnosis:
    return _run(inputs, _CHECKS)


def diagnose_switch(inputs: Inputs) -> Diagnosis:
    before = [check for check in _CHECKS if check[0] not in _AFTER_THE_SWITCH]
    return _run(inputs, [*before, ("kube-proxy", preflight.switch, False)])


def _run(inputs: Inputs, checks: Iterable[tuple[str, Check, bool]]) -> Diagnosis:
    results = [node.privileges()]
    for name, check, privileged in checks:
        if privileged and results[0].status != "ok":
            results.append(Result(name, "skipped", "nftables cannot be read"))
            continue
        try:
            for result in check(inputs):
                results.append(result)
        except (KpxError, OSError) as error:
            results.append(Result(name, "error", str(error)))
    return Diagnosis(context=inputs.context(inputs.settings.node_name), results=results)
