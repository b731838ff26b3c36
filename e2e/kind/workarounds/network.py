"""The pod network and DNS for the node image of build-node-image, which cannot have kindnet's image.

It is what kindnet sets up: the ptp and portmap plugins, a route to each other node's pods, and
masquerading for traffic that leaves the pods' range.
"""

import json
import re

from e2e.kind.cluster import NODES, POD_CIDRS, Cluster
from e2e.lab.wait import until


def connect_pods(cluster: Cluster) -> None:
    ranges = {node: _pod_ranges(cluster, node) for node in NODES}
    addresses = {node: cluster.host(node).addresses for node in NODES}
    for node in NODES:
        script = [
            f"ip route replace {cidr} via {via}"
            for other in NODES
            if other != node
            for cidr, via in zip(ranges[other], addresses[other], strict=True)
        ] + [
            f"{iptables} -t nat -A POSTROUTING ! -d {cidr} -m addrtype ! --dst-type LOCAL -j MASQUERADE"
            for iptables, cidr in zip(("iptables", "ip6tables"), POD_CIDRS, strict=True)
        ]
        # init runs the script again after a restart.
        cluster.on(node, "sh", "-c", "tee /etc/pod-network | sh -e", stdin="\n".join(script))
        ipam = {
            "type": "host-local",
            "dataDir": "/run/cni-ipam-state",
            "ranges": [[{"subnet": cidr}] for cidr in ranges[node]],
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        }
        plugins = [{"type": "ptp", "ipam": ipam}, {"type": "portmap", "capabilities": {"portMappings": True}}]
        config = json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": plugins})
        # Written in place, because containerd 1.6 misses a file that is renamed.
        cluster.on(node, "tee", "/etc/cni/net.d/10-pods.conflist", stdin=config)


def _pod_ranges(cluster: Cluster, node: str) -> list[str]:
    return until(lambda: cluster.get("node", node)["spec"].get("podCIDRs"), f"{node}'s pod ranges", 120)


def adapt_dns(cluster: Cluster) -> None:
    """conda-forge's CoreDNS 1.8 does not know kubeadm's cache options. And a sealed cluster has no
    upstream server: with the node's loopback resolver as its forwarder, CoreDNS finds a loop and exits."""
    corefile = cluster.get("-n", "kube-system", "configmap", "coredns")["data"]["Corefile"]
    patch = {"data": {"Corefile": re.sub(r" *(forward|cache) [^{]*\{[^}]*\}\n", "", corefile)}}
    cluster.kubectl("-n", "kube-system", "patch", "configmap", "coredns", "--patch", json.dumps(patch))
