# Databases outside the cluster, behind Services with no selector.
# billing: the slice's port, 3307, is the target.
apiVersion: v1
kind: Service
metadata: {name: billing, namespace: demo}
spec:
  clusterIP: 10.96.0.20
  ports: [{name: mysql, port: 3306}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: billing-1
  namespace: demo
  labels: {kubernetes.io/service-name: billing}
addressType: IPv4
ports: [{name: mysql, port: 3307}]
endpoints: [{addresses: [172.20.0.5]}]
---
# reports is broken on purpose. Ports are matched by name, and only its slice names the port.
apiVersion: v1
kind: Service
metadata: {name: reports, namespace: demo}
spec:
  clusterIP: 10.96.0.21
  ports: [{port: 3306}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: reports-1
  namespace: demo
  labels: {kubernetes.io/service-name: reports}
addressType: IPv4
ports: [{name: mysql, port: 3306}]
endpoints: [{addresses: [172.20.0.6]}]
---
# history is IPv6, and written the old way, with an Endpoints object.
apiVersion: v1
kind: Service
metadata: {name: history, namespace: demo}
spec:
  clusterIP: fd00::a60:16
  ports: [{port: 3306}]
---
apiVersion: v1
kind: Endpoints
metadata: {name: history, namespace: demo}
subsets:
  - addresses: [{ip: "fd00::ac14:5"}]
    ports: [{port: 3306}]
