# Run only on nodes labelled kpx/enabled=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: kpx}
    patch: |
      - {op: add, path: /spec/template/spec/nodeSelector/kpx~1enabled, value: "true"}
