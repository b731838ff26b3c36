apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kpx
  namespace: kube-system
  labels: {app.kubernetes.io/name: kpx}
spec:
  groups:
    - name: kpx
      rules:
        - alert: KpxDown
          expr: up{job="kube-proxy", container="kpx"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: kpx does not answer on {{ $labels.node }}. Its last rules keep serving.
        - alert: KpxRulesStale
          expr: time() - kubeproxy_sync_proxy_rules_last_timestamp_seconds{container="kpx", ip_family="IPv4"} > 300
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: kpx has stopped syncing on {{ $labels.node }}. Read its log.
        - alert: KpxApiServerUnheard
          expr: max by (node) (kpx_watch_age_seconds{kind=~"Service|EndpointSlice"}) > 180
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: kpx on {{ $labels.node }} does not hear the API server, so it misses changes.
        - alert: KpxSyncsFailing
          expr: sum by (node) (increase(kubeproxy_sync_proxy_rules_nftables_sync_failures_total{container="kpx"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The kernel on {{ $labels.node }} keeps refusing rules. Run kpx doctor there.
        - alert: KpxRulesOverwritten
          expr: increase(kpx_drift_repairs_total[30m]) > 3
          labels: {severity: warning}
          annotations:
            summary: Another program keeps changing kpx's rules on {{ $labels.node }}. The log names it.
