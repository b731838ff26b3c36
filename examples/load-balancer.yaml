# A load balancer with one address of each ipMode. The node short-circuits the VIP address.
# The Proxy address belongs to a balancer that does work of its own, such as TLS, so packets go to it.
apiVersion: v1
kind: Service
metadata: {name: checkout, namespace: demo}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.30
  ports: [{name: https, port: 443, nodePort: 30443}]
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.10, ipMode: VIP}
      - {ip: 203.0.113.11, ipMode: Proxy}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: checkout-1
  namespace: demo
  labels: {kubernetes.io/service-name: checkout}
addressType: IPv4
ports: [{name: https, port: 8443}]
endpoints: [{addresses: [10.244.1.3], nodeName: n1}]
