# Which endpoints get traffic.

- name: ready endpoints are used whatever else they say, and absent conditions mean ready
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          endpoints:
            - pod1
            - {at: pod2, ready: true, serving: false, terminating: true}
            - {at: far1, ready: false}
            - {at: far2, ready: false, serving: true, terminating: true}
      expect:
        - {to: 10.96.1.1:80, reach: [pod1, pod2]}

- name: with none ready, traffic goes to those that are serving and terminating
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          endpoints:
            - {at: pod1, ready: false, serving: true, terminating: true}
            - {at: far1, ready: false, terminating: true}
            - {at: far2, ready: false, serving: false, terminating: true}
            - {at: far3, ready: false, serving: true}
      expect:
        - {to: 10.96.1.1:80, reach: [pod1, far1]}
    - services:
        web: {endpoints: [{at: far2, ready: false, serving: false, terminating: true}, {at: far3, ready: false}]}
      expect:
        - {to: 10.96.1.1:80, outcome: rejected}

- name: the local pool falls back to terminating endpoints by itself
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          nodePort: 30080
          externalTrafficPolicy: Local
          endpoints: [{at: pod1, ready: false, serving: true, terminating: true}, far1]
      expect:
        - {to: node:30080, reach: [pod1], source: kept}
        - {from: pod3, to: [10.96.1.1:80, node:30080], reach: [far1]}
    - services:
        web: {endpoints: [{at: pod1, ready: false, serving: true, terminating: true}, pod2, far1]}
      expect:
        - {to: node:30080, reach: [pod2]}

- name: local means that nodeName is this node, wherever the address is
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          internalTrafficPolicy: Local
          endpoints: [{at: db1, nodeName: n1}, {at: pod1, nodeName: n2}, {at: pod2, nodeName: null}]
      expect:
        - {from: pod3, to: 10.96.1.1:80, reach: [db1]}

- name: zone hints narrow the pool when every ready endpoint has one and one names our zone
  protocols: [TCP]
  steps:
    - node: {labels: {topology.kubernetes.io/zone: east}}
      services:
        web:
          clusterIP: 10.96.1.1
          nodePort: 30080
          endpoints: [{at: far1, forZones: [east]}, {at: far2, forZones: [west]}, {at: far3, ready: false}]
        partial: {clusterIP: 10.96.1.2, endpoints: [{at: far1, forZones: [east]}, far2]}
        elsewhere: {clusterIP: 10.96.1.3, endpoints: [{at: far1, forZones: [north]}, {at: far2, forZones: [west]}]}
        draining:
          clusterIP: 10.96.1.4
          endpoints:
            - {at: far1, forZones: [east], ready: false, terminating: true}
            - {at: far2, forZones: [west], ready: false, terminating: true}
        local:
          clusterIP: 10.96.1.5
          internalTrafficPolicy: Local
          endpoints: [{at: pod1, forZones: [east]}, {at: pod2, forZones: [west]}]
      expect:
        - {to: [10.96.1.1:80, node:30080], reach: [far1]}
        - {to: [10.96.1.2:80, 10.96.1.3:80, 10.96.1.4:80], reach: [far1, far2]}
        - {to: 10.96.1.5:80, reach: [pod1, pod2]}
    - node: {labels: {topology.kubernetes.io/zone: west}}
      expect:
        - {to: [10.96.1.1:80, 10.96.1.3:80], reach: [far2]}
    - node: {}
      expect:
        - {to: 10.96.1.1:80, reach: [far1, far2]}

- name: node hints come before zone hints, on the same terms
  protocols: [TCP]
  steps:
    - node: {labels: {topology.kubernetes.io/zone: east}}
      services:
        web:
          clusterIP: 10.96.1.1
          endpoints: [{at: far1, forNodes: [n1], forZones: [west]}, {at: far2, forNodes: [n2], forZones: [east]}]
        partial:
          clusterIP: 10.96.1.2
          endpoints: [{at: far1, forNodes: [n1], forZones: [west]}, {at: far2, forZones: [east]}]
        elsewhere:
          clusterIP: 10.96.1.3
          endpoints: [{at: far1, forNodes: [n3], forZones: [west]}, {at: far2, forNodes: [n2], forZones: [east]}]
      expect:
        - {to: 10.96.1.1:80, reach: [far1]}
        - {to: [10.96.1.2:80, 10.96.1.3:80], reach: [far2]}

- name: a pool grows and shrinks without losing a connection
  protocols: [TCP]
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, endpoints: [pod1]}
    - steady: 10.96.1.1:80
      services:
        web: {endpoints: [pod1, pod2, far1, far2, far3, far4, far5, far6, far7]}
      expect:
        - {to: 10.96.1.1:80, reach: [pod1, pod2, far1, far2, far3, far4, far5, far6, far7]}
    - steady: 10.96.1.1:80
      services:
        web: {endpoints: [far2, far8, pod2]}
      expect:
        - {to: 10.96.1.1:80, reach: [pod2, far2, far8]}
    - steady: 10.96.1.1:80
      services:
        web: {endpoints: [db1]}
      expect:
        - {to: 10.96.1.1:80, reach: [db1]}
