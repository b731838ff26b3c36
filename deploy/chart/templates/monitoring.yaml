{{- if and .Values.monitoring (eq .Values.run "proxy") }}
{{- range $file := list "podmonitor.yaml" "alerts.yaml" }}
{{- $object := $.Files.Get (printf "monitoring/%s" $file) | fromYaml }}
{{- $_ := set $object.metadata "namespace" $.Release.Namespace }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
