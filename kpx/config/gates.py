"""kube-proxy's feature gates: those that kpx obeys, and those whose effect in kpx is fixed."""

from collections.abc import Iterator, Mapping

EXTERNAL_IPS = "AllowServiceExternalIPs"
LOCALHOST_NODE_PORTS = "KubeProxyNFTablesLocalhostNodePorts"

# kpx always behaves as kube-proxy does with these values.
_FIXED = {
    "AllAlpha": False,
    "ComponentFlagz": False,
    "ComponentStatusz": False,
    "KubeProxyDrainingTerminatingNodes": True,
    "KubeProxyIPVS": True,
    "LoadBalancerIPMode": True,
    "MultiCIDRServiceAllocator": True,
    "NFTablesProxyMode": True,
    "PreferSameTrafficDistribution": True,
    "ProxyTerminatingEndpoints": True,
    "ServiceInternalTrafficPolicy": True,
    "ServiceTrafficDistribution": True,
    "TopologyAwareHints": True,
}


def gate_warnings(gates: Mapping[str, bool]) -> Iterator[str]:
    """One for each gate that kpx cannot honour."""
    for name, wanted in gates.items():
        if name not in (EXTERNAL_IPS, LOCALHOST_NODE_PORTS) and _FIXED.get(name) != wanted:
            opposite = f"kpx always acts as if it were {str(not wanted).lower()}"
            reason = opposite if name in _FIXED else "kpx has no such gate"
            yield f"the feature gate {name[:100]}={str(wanted).lower()} is ignored: {reason}"
