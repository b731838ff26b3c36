{{- if ne .Values.run "cleanup" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kpx.metadata" . | nindent 2 }}
data:
  {{- include "kpx.variables" . | indent 2 }}
{{- end }}
