# The chart and overlays/monitoring share these files. They are here because Helm reads only inside a chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: kpx-dashboard
    namespace: kube-system
    files: [kpx.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {app.kubernetes.io/name: kpx, grafana_dashboard: "1"}
