apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kpx
  namespace: kube-system
  labels: {app.kubernetes.io/name: kpx}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kpx}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        # kube-proxy's dashboards and alerts select this job.
        - {action: replace, targetLabel: job, replacement: kube-proxy}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
