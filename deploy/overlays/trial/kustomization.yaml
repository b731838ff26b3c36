# Run only on nodes labelled kpx/enabled=true. On the others, kpx-cleanup removes any rules that kpx left,
# so that taking the label off gives a node back to kube-proxy.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - ../../cleanup/base
patches:
  - target: {kind: DaemonSet, name: kpx}
    patch: |
      - {op: add, path: /spec/template/spec/nodeSelector/kpx~1enabled, value: "true"}
  - target: {kind: DaemonSet, name: kpx-cleanup}
    patch: |
      - op: add
        path: /spec/template/spec/affinity
        value:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: kpx/enabled, operator: NotIn, values: ["true"]}
