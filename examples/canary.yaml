# Weights 90 and 10, taken in turn: exactly one connection in ten goes to the canary.
apiVersion: v1
kind: Service
metadata:
  name: search
  namespace: demo
  annotations: {kpx/scheduler: round-robin}
spec:
  clusterIP: 10.96.0.40
  ports: [{name: http, port: 80}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: search-stable
  namespace: demo
  labels: {kubernetes.io/service-name: search}
  annotations: {kpx/weight: "90"}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints: [{addresses: [10.244.2.4], nodeName: n2}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: search-canary
  namespace: demo
  labels: {kubernetes.io/service-name: search}
  annotations: {kpx/weight: "10"}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints: [{addresses: [10.244.2.5], nodeName: n2}]
