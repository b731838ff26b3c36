# For the Prometheus operator. The metrics have no authentication: firewall port 10249 on public addresses.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: kpx
    namespace: kube-system
    behavior: merge
    literals:
      - KPX_METRICS_BIND_ADDRESS=0.0.0.0:10249
patches:
  - target: {kind: DaemonSet, name: kpx}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: metrics, containerPort: 10249}
