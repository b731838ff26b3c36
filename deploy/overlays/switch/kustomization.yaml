# Remove kube-proxy's rules from a node once kpx's are live there and kube-proxy has stopped.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: kpx
    namespace: kube-system
    behavior: merge
    literals:
      - KPX_REMOVE_KUBE_PROXY_RULES=true
