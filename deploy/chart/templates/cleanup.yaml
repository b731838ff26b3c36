{{- $trial := and (eq .Values.run "proxy") .Values.trial }}
{{- if or $trial (eq .Values.run "cleanup") }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kpx-cleanup
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: kpx-cleanup}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kpx-cleanup}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kpx-cleanup}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      {{- include "kpx.hostPod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- if $trial }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kpx/enabled, operator: NotIn, values: ["true"]}
      {{- end }}
      terminationGracePeriodSeconds: 2
      initContainers:
        - name: cleanup
          image: {{ include "kpx.image" . }}
          command: [kpx, cleanup, --wait]
          securityContext: {{ include "kpx.privileged" . }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "kpx.nodeMounts" . | nindent 12 }}
      containers:
        {{- include "kpx.done" . | nindent 8 }}
      volumes:
        {{- include "kpx.nodeVolumes" . | nindent 8 }}
{{- end }}
