{{- if ne .Values.run "cleanup" }}
{{- $proxy := eq .Values.run "proxy" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kpx.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ include "kpx.name" . }}}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ $proxy | ternary "10%" "100%" }}, maxSurge: 0}
  {{- if $proxy }}
  minReadySeconds: 5
  {{- end }}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ include "kpx.name" . }}}
      annotations:
        checksum/settings: {{ include "kpx.variables" . | sha256sum }}
    spec:
      serviceAccountName: {{ include "kpx.name" . }}
      {{- include "kpx.hostPod" . | nindent 6 }}
      {{- $labelled := and $proxy .Values.trial | ternary (dict "kpx/enabled" "true") dict }}
      nodeSelector: {{ merge $labelled .Values.nodeSelector | toJson }}
      volumes:
        {{- include "kpx.nodeVolumes" . | nindent 8 }}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
      {{- if $proxy }}
      priorityClassName: system-node-critical
      {{- if .Values.unprivileged }}
      initContainers:
        - name: sysctls
          command: [kpx, run, --init-only]
          {{- include "kpx.container" . | nindent 10 }}
          securityContext: {{ include "kpx.privileged" . }}
      {{- end }}
      containers:
        - name: kpx
          command: [kpx, run]
          {{- include "kpx.container" . | nindent 10 }}
          securityContext:
            {{- include "kpx.securityContext" . | nindent 12 }}
          ports:
            - name: healthz
              containerPort: {{ include "kpx.port" (dict "root" . "variable" "KPX_HEALTHZ_BIND_ADDRESS" "default" 10256) }}
            {{- if .Values.monitoring }}
            - name: metrics
              containerPort: {{ include "kpx.port" (dict "root" . "variable" "KPX_METRICS_BIND_ADDRESS" "default" 10249) }}
            {{- end }}
          livenessProbe:
            httpGet: {path: /livez, port: healthz}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: healthz}
            periodSeconds: 5
            timeoutSeconds: 5
      {{- else }}
      terminationGracePeriodSeconds: 2
      initContainers:
        - name: preflight
          command: [kpx, doctor, --preflight]
          {{- include "kpx.container" . | nindent 10 }}
          securityContext:
            {{- include "kpx.securityContext" . | nindent 12 }}
      containers:
        {{- include "kpx.done" . | nindent 8 }}
      {{- end }}
{{- end }}
