apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kpx-cleanup
  labels: {app.kubernetes.io/name: kpx-cleanup}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kpx-cleanup}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kpx-cleanup}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true # to leave a running kube-proxy's virtual servers alone
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # It fails, and is tried again, while kpx still runs on the node. A ready pod means a clean node.
      initContainers:
        - name: cleanup
          image: kpx
          command: [kpx, cleanup]
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        - name: done
          image: kpx
          command: [sleep, infinity]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
