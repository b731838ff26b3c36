# Removes kpx's rules from the nodes, after kpx has left them. kube-proxy will not.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources:
  - daemonset.yaml
images:
  - name: kpx
    newName: localhost/kpx
    newTag: dev
