# Patches to kubeadm's configuration, for the node image of build-node-image.
kind: ClusterConfiguration
etcd:
  local:
    imageTag: 3.4.0-0 # kubeadm chooses etcd's flags by this version
---
kind: InitConfiguration
patches:
  directory: /kind
---
kind: KubeletConfiguration
cgroupDriver: cgroupfs # there is no systemd
