# Take every setting from kubeadm's kube-proxy ConfigMap. Set the mode and the metrics address there too.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: kpx
    namespace: kube-system
    behavior: merge
    literals:
      - KPX_CONFIG=/var/lib/kube-proxy/config.conf
