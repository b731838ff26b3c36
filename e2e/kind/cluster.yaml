kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: kpx
networking:
  ipFamily: dual
  # kubeadm's own kube-proxy is what the procedures switch from. Other tests remove it first.
  kubeProxyMode: iptables
  podSubnet: 10.244.0.0/16,fd00:10:244::/56
  serviceSubnet: 10.96.0.0/16,fd00::a60:0/112
  dnsSearch: []
nodes:
  - role: control-plane
  - role: worker
  - role: worker
kubeadmConfigPatches:
  # There is one of each, and on a busy machine they would lose their leases and exit.
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs: {leader-elect: "false"}
    scheduler:
      extraArgs: {leader-elect: "false"}
