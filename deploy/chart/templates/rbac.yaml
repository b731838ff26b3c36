{{- if ne .Values.run "cleanup" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kpx.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kpx.name" . }}
  labels: {app.kubernetes.io/name: {{ include "kpx.name" . }}}
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "kpx.name" . }}
  labels: {app.kubernetes.io/name: {{ include "kpx.name" . }}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "kpx.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kpx.name" . }}
    namespace: {{ .Release.Namespace }}
{{- end }}
