# An ordinary Service: two ready pods, and one that is not ready and gets nothing.
apiVersion: v1
kind: Service
metadata: {name: web, namespace: demo}
spec:
  clusterIP: 10.96.0.10
  ports: [{name: http, port: 80}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  namespace: demo
  labels: {kubernetes.io/service-name: web}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints:
  - {addresses: [10.244.1.2], nodeName: n1}
  - {addresses: [10.244.2.2], nodeName: n2}
  - {addresses: [10.244.2.3], nodeName: n2, conditions: {ready: false}}
