# For the Prometheus operator. The metrics have no authentication: firewall port 10249 on public addresses.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - ../../chart/monitoring
configMapGenerator:
  - name: kpx
    namespace: kube-system
    behavior: merge
    literals:
      - KPX_METRICS_BIND_ADDRESS=0.0.0.0:10249
patches:
  # kube-prometheus-stack selects by the name of its Helm release. Put yours here: `helm list -A` shows it.
  - target: {group: monitoring.coreos.com}
    patch: |
      - {op: add, path: /metadata/labels/release, value: kube-prometheus-stack}
  - target: {kind: DaemonSet, name: kpx}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: metrics, containerPort: 10249}
