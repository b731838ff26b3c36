"""What kpx owes to the other programs on a node. `--proxy kube-proxy` proves the expectations."""
