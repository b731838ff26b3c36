apiVersion: v1
kind: ServiceAccount
metadata:
  name: kpx
  labels: {app.kubernetes.io/name: kpx}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kpx
  labels: {app.kubernetes.io/name: kpx}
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
  name: kpx
  labels: {app.kubernetes.io/name: kpx}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kpx
subjects:
  - kind: ServiceAccount
    name: kpx
    namespace: kube-system
