"""Whose source address is rewritten. The back ends compile this, and `kpx explain` reads it."""

from typing import Literal

from kpx.frontend import Frontend, Kind, NodeRules
from kpx.net import Family

Cause = Literal[
    "frontend",  # the planner asked for it, for every client
    "masquerade-all",
    "not-a-pod",
    "bound-source",  # under IPVS the node picks a bound ClusterIP as its own source
    "node",  # the node's own traffic to a frontend with a Local policy, which may leave the node
]


def for_cluster_ips(rules: NodeRules, family: Family, ipvs: bool) -> list[Cause]:
    """What masquerades a ClusterIP's clients when the frontend does not ask for it."""
    if rules.masquerade_all:
        return ["masquerade-all"]
    causes: list[Cause] = ["bound-source"] if ipvs else []
    return [*causes, "not-a-pod"] if rules.pods.detects(family) else causes


def cause_for(rules: NodeRules, frontend: Frontend, *, ipvs: bool, pod: bool, node: bool) -> Cause | None:
    """Why this client is masqueraded, if it is. `pod` is what the rules take it for."""
    if frontend.masquerade:
        return "frontend"
    if frontend.kind != Kind.ClusterIP:
        return "node" if node and not pod else None
    applies = {"masquerade-all": True, "bound-source": node, "not-a-pod": not pod}
    return next((c for c in for_cluster_ips(rules, frontend.key.family, ipvs) if applies[c]), None)
