{{- if and .Values.monitoring (eq .Values.run "proxy") }}
{{- range $file := list "podmonitor.yaml" "alerts.yaml" }}
{{- $object := $.Files.Get (printf "monitoring/%s" $file) | fromYaml }}
{{- $_ := set $object.metadata "namespace" $.Release.Namespace }}
{{- $_ := set $object.metadata.labels "release" $.Values.prometheusRelease }}
---
{{ toYaml $object }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kpx-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: kpx, grafana_dashboard: "1"}
data:
  kpx.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
