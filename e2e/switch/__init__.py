"""kpx and the real kube-proxy on one node."""
