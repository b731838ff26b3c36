# What happens to flows that already exist.

- name: a TCP connection outlives its endpoint's removal
  protocols: [TCP]
  steps:
    - services:
        web: {clusterIP: 10.96.3.1, nodePort: 30080, ingress: [203.0.113.10], endpoints: [pod1]}
      expect:
        - {from: pod3, to: 10.96.3.1:80, reach: [pod1], hold: inside}
        - {from: node, to: 10.96.3.1:80, reach: [pod1], hold: own}
        - {to: node:30080, reach: [pod1], hold: node-port}
        - {to: 203.0.113.10:80, reach: [pod1], hold: outside}
    - services:
        web: {endpoints: [far1]}
      expect:
        - {to: [10.96.3.1:80, node:30080], reach: [far1]}
        - &inside {flow: inside, reach: [pod1]}
        - &own {flow: own, reach: [pod1]}
        - &node-port {flow: node-port, reach: [pod1]}
        - &outside {flow: outside, reach: [pod1]}
    - services:
        web: {endpoints: []}
      expect: [{to: [10.96.3.1:80, node:30080], outcome: rejected}, *inside, *own, *node-port, *outside]
    - services:
        web: {endpoints: [pod1]}
      expect: [{to: 10.96.3.1:80, reach: [pod1]}, *inside, *own, *node-port, *outside]

- name: a restart keeps connections, UDP flows and pins
  protocols: [TCP, UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.3.2, nodePort: 30080, endpoints: [pod1]}
        sticky: {clusterIP: 10.96.3.3, sessionAffinity: ClientIP, endpoints: [far1, far2, far3]}
      expect:
        - {from: pod3, to: 10.96.3.2:80, reach: [pod1], hold: inside}
        - {to: node:30080, reach: [pod1], hold: outside}
        - {to: 10.96.3.3:80, crowd: 12, within: [far1, far2, far3], remember: before}
    - steady: 10.96.3.2:80
      services:
        web: {endpoints: [pod1, far1, far2, far3, far4, far5, far6, far7]}
      restart: true
      expect:
        - {flow: inside, reach: [pod1]}
        - {flow: outside, reach: [pod1]}
        - {to: 10.96.3.3:80, crowd: 12, within: [far1, far2, far3], since: before}

- name: a UDP flow moves when its endpoint is replaced, if only by another port
  protocols: [UDP]
  steps:
    - services:
        dns: {clusterIP: 10.96.3.4, nodePort: 30080, ingress: [203.0.113.10], externalIPs: [198.51.100.10], endpoints: [pod1]}
      expect:
        - {from: pod3, to: 10.96.3.4:80, reach: [pod1], hold: cluster-ip}
        - {from: node, to: 10.96.3.4:80, reach: [pod1], hold: own}
        - {to: node:30080, reach: [pod1], hold: node-port}
        - {to: 203.0.113.10:80, reach: [pod1], hold: balancer}
        - {to: 198.51.100.10:80, reach: [pod1], hold: external-ip}
    - services:
        dns: {endpoints: [far1]}
      expect:
        - {flow: cluster-ip, reach: [far1]}
        - {flow: own, reach: [far1]}
        - {flow: node-port, reach: [far1]}
        - {flow: balancer, reach: [far1]}
        - {flow: external-ip, reach: [far1]}
    - slices:
        dns: {port: 8081}
      expect:
        - {flow: cluster-ip, reach: [far1:8081]}
        - {flow: node-port, reach: [far1:8081]}

- name: a UDP flow finds the first endpoint, even if it is older than the Service
  protocols: [UDP]
  steps:
    - services:
        empty: {clusterIP: 10.96.3.5}
      listen: [{host: node, port: 30082}]
      expect:
        - {from: pod3, to: 10.96.3.5:80, outcome: rejected, hold: refused}
        - {from: pod3, to: 198.51.100.10:80, outcome: passed, hold: early}
        - {to: node:30082, reach: [node:30082], hold: early-node-port}
    - services:
        empty: {endpoints: [pod1]}
        late: {clusterIP: 10.96.3.6, nodePort: 30082, externalIPs: [198.51.100.10], endpoints: [pod2]}
      expect:
        - {flow: refused, reach: [pod1]}
        - {flow: early, reach: [pod2]}
        - {flow: early-node-port, reach: [pod2]}

- name: UDP flows to serving endpoints, and flows that only look alike, are left alone
  protocols: [UDP]
  steps:
    - services:
        dns: {clusterIP: 10.96.3.7, externalIPs: [198.51.100.10], endpoints: [pod1]}
        twin: {clusterIP: 10.96.3.8, endpoints: [pod1]}
      expect:
        - {from: pod3, to: 10.96.3.7:80, reach: [pod1], hold: own}
        - {from: pod3, to: 10.96.3.8:80, reach: [pod1], hold: other-service}
        - {from: pod3, to: 198.51.100.10:81, outcome: passed, hold: other-port}
        - {from: pod3, to: pod1:8080, reach: [pod1], hold: direct}
    - services:
        dns: {endpoints: [pod1, far1, far2, far3]}
      expect:
        - {flow: own, tracked: true, reach: [pod1]}
    - services:
        dns: {endpoints: [{at: pod1, ready: false, serving: true, terminating: true}, far1]}
      expect:
        - {flow: own, tracked: true, reach: [pod1]}
        - {to: 10.96.3.7:80, reach: [far1]}
    - services:
        dns: {endpoints: [{at: pod1, ready: false, serving: false, terminating: true}, far1]}
      expect:
        - {flow: own, reach: [far1]}
        - {flow: other-service, tracked: true, reach: [pod1]}
        - {flow: other-port, tracked: true, outcome: passed}
        - {flow: direct, tracked: true, reach: [pod1]}

- name: a UDP flow through the node to a NodePort's number on another host is left alone
  better: kube-proxy matches NodePort flows by their port alone
  protocols: [UDP]
  steps:
    - listen: [{host: remote, port: 30083}]
      expect:
        - {from: pod3, to: remote:30083, reach: [remote:30083], hold: transit}
    - services:
        dns: {clusterIP: 10.96.3.11, nodePort: 30083, endpoints: [pod1]}
      expect:
        - {flow: transit, tracked: true, reach: [remote:30083]}

- name: a UDP flow ends when its Service scales to zero
  better: kube-proxy keeps sending it to the endpoint that is gone
  protocols: [UDP]
  steps:
    - services:
        dns: {clusterIP: 10.96.3.9, endpoints: [pod1]}
      expect:
        - {from: pod3, to: 10.96.3.9:80, reach: [pod1], hold: query}
    - services:
        dns: {endpoints: []}
      expect:
        - {flow: query, outcome: rejected}

- name: a UDP flow ends when its Service is deleted
  better: kube-proxy keeps sending it to the old endpoint
  protocols: [UDP]
  steps:
    - services:
        dns: {clusterIP: 10.96.3.10, externalIPs: [198.51.100.10], endpoints: [pod1]}
      expect:
        - {from: pod3, to: 10.96.3.10:80, reach: [pod1], hold: cluster-ip}
        - {from: pod3, to: 198.51.100.10:80, reach: [pod1], hold: external-ip}
    - services: {dns: null}
      expect:
        - {flow: cluster-ip, outcome: dropped}
        - {flow: external-ip, outcome: passed}
