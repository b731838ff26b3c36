# Removes kpx's rules from each node, once kpx has left it and kube-proxy serves it again.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
images:
  - name: kpx
    newName: localhost/kpx
    newTag: dev
components:
  # - ../overlays/unprivileged  # without the host's PIDs
