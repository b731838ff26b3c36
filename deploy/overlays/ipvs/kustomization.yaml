# The IPVS back end.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: kpx
    namespace: kube-system
    behavior: merge
    literals:
      - KPX_PROXY_MODE=ipvs
      - KPX_IPVS_SCHEDULER=rr
      - KPX_IPVS_STRICT_ARP=true # or every node answers ARP for every load balancer address
