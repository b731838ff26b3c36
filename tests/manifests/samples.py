import yaml

SERVICE = """\
apiVersion: v1
kind: Service
metadata:
  name: db
spec:
  clusterIP: 10.96.0.20
  ports:
    - name: sql
      port: 3306
"""
SLICE = """\
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: db-1
  labels: {kubernetes.io/service-name: db}
addressType: IPv4
ports: [{name: sql, port: 3307}]
endpoints:
  - addresses: [172.20.0.5]
"""
ENDPOINTS = """\
apiVersion: v1
kind: Endpoints
metadata: {name: db}
subsets:
  - addresses: [{ip: 172.20.0.7, nodeName: n1}, {ip: "fd00::7"}]
    notReadyAddresses: [{ip: 172.20.0.8}]
    ports: [{name: sql, port: 3308}]
"""
BOTH = SERVICE + "---\n" + SLICE
OBJECTS = list(yaml.safe_load_all(BOTH))
LIST = {"apiVersion": "v1", "items": OBJECTS, "kind": "List"}
