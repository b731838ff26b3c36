# Load balancer addresses. The gateway stands in for the real load balancer: "passed" means it was reached.

- name: ipMode is per address, and flips live
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          nodePort: 30080
          ingress: [{hostname: lb.example.com}, 203.0.113.10, {ip: 203.0.113.11, ipMode: Proxy}]
          endpoints: [pod1]
      expect:
        - {from: &all [client, pod3, node], to: [203.0.113.10:80, node:30080], reach: [pod1]}
        - {from: *all, to: 203.0.113.11:80, outcome: passed}
    - services:
        web: {ingress: [{ip: 203.0.113.10, ipMode: Proxy}, {ip: 203.0.113.11, ipMode: VIP}]}
      expect:
        - {from: *all, to: 203.0.113.10:80, outcome: passed}
        - {from: *all, to: 203.0.113.11:80, reach: [pod1]}

- name: a Proxy address gets no filter, reject, drop or clean-up, and the health port works as usual
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          nodePort: 30080
          healthCheckNodePort: 30081
          externalTrafficPolicy: Local
          ingress: [{ip: 203.0.113.11, ipMode: Proxy}]
          loadBalancerSourceRanges: [198.18.0.0/24]
      expect:
        - {from: *all, to: 203.0.113.11:80, outcome: passed}
        - {from: pod3, to: 203.0.113.11:80, protocols: [UDP], outcome: passed, hold: direct}
    - services:
        web: {endpoints: [far1]}
      expect:
        - {flow: direct, protocols: [UDP], tracked: true, outcome: passed}
        - {from: *all, to: 203.0.113.11:80, outcome: passed}
        - {to: node:30081, status: 503}
    - services:
        web: {endpoints: [pod1]}
      expect:
        - {to: node:30080, reach: [pod1], source: kept}
        - {to: node:30081, status: 200}

- name: source ranges drop other clients at the load balancer's address and port only
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          nodePort: 30080
          ingress: [203.0.113.10]
          externalIPs: [198.51.100.10]
          loadBalancerSourceRanges: [198.18.0.0/24]
          endpoints: [pod1]
        open: {clusterIP: 10.96.1.2, port: 8080, ingress: [203.0.113.10], endpoints: [pod2]}
      expect:
        - {address: 198.18.0.9, to: 203.0.113.10:80, reach: [pod1]}
        - {from: *all, to: 203.0.113.10:80, outcome: dropped}
        - {to: [10.96.1.1:80, node:30080, 198.51.100.10:80], reach: [pod1]}
        - {to: 203.0.113.10:8080, reach: [pod2]}
        - {to: 203.0.113.10:81, outcome: passed}
    - services:
        web: {loadBalancerSourceRanges: [192.168.60.2/32, 10.244.1.4/32]}
      expect:
        - {address: 198.18.0.9, to: 203.0.113.10:80, outcome: dropped}
        - {from: [client, pod3], to: 203.0.113.10:80, reach: [pod1]}
    - services:
        web: {endpoints: []}
      expect:
        - {address: 198.18.0.9, to: 203.0.113.10:80, outcome: dropped}
        - {to: 203.0.113.10:80, outcome: rejected}
    - services:
        web: {loadBalancerSourceRanges: [], endpoints: [pod1]}
      expect:
        - {address: 198.18.0.9, to: 203.0.113.10:80, reach: [pod1]}

- name: source ranges are per protocol
  protocols: [TCP, UDP]
  steps:
    - services:
        tcp:
          clusterIP: 10.96.1.1
          ports: [{name: main-tcp, port: 80, protocol: TCP}]
          ingress: [203.0.113.10]
          loadBalancerSourceRanges: [198.18.0.0/24]
          endpoints: [pod1]
        udp:
          {clusterIP: 10.96.1.2, ports: [{name: main-udp, port: 80, protocol: UDP}], ingress: [203.0.113.10], endpoints: [pod2]}
      expect:
        - {to: 203.0.113.10:80, protocols: [TCP], outcome: dropped}
        - {to: 203.0.113.10:80, protocols: [UDP], reach: [pod2]}

- name: source ranges may have spaces, host bits and overlaps, or cover everything
  protocols: [TCP]
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          ingress: [203.0.113.10]
          endpoints: [pod1]
          spec:
            loadBalancerSourceRanges:
              [" 198.18.0.77/24 ", 198.18.0.0/25, 198.18.0.0/23, " fd00::c612:4d/120", "fd00::c612:0/119"]
        world: {clusterIP: 10.96.1.2, ingress: [203.0.113.11], loadBalancerSourceRanges: [0.0.0.0/0], endpoints: [pod2]}
      expect:
        - {address: 198.18.0.1, to: 203.0.113.10:80, reach: [pod1]}
        - {address: 198.18.1.254, to: 203.0.113.10:80, reach: [pod1]}
        - {address: 198.18.2.1, to: 203.0.113.10:80, outcome: dropped}
        - {from: *all, to: 203.0.113.11:80, reach: [pod2]}

- name: a range that covers the node also admits the load balancer's own address
  protocols: [TCP, UDP]
  steps:
    # The client can send from these addresses, as the node does when it holds them.
    - services:
        web: {clusterIP: 10.96.1.1, ingress: [203.0.113.10, 198.18.9.9], loadBalancerSourceRanges: [192.168.50.0/24], endpoints: [pod1]}
      expect:
        - {from: node, to: 203.0.113.10:80, reach: [pod1]}
        - {address: 198.18.9.9, to: 203.0.113.10:80, reach: [pod1]}
        - {address: 198.18.9.8, to: 203.0.113.10:80, outcome: dropped}
    - services:
        web: {loadBalancerSourceRanges: [172.20.0.0/24]}
      expect:
        - {address: 198.18.9.9, to: 203.0.113.10:80, outcome: dropped}

- name: ranges of one family leave the other family's address open
  protocols: [TCP]
  steps:
    - services:
        half-open: {clusterIP: 10.96.1.1, ingress: [203.0.113.10], spec: {loadBalancerSourceRanges: [198.18.0.0/24]}, endpoints: [pod1]}
      expect:
        - {to: 203.0.113.10:80, families: [IPv4], outcome: dropped}
        - {to: 203.0.113.10:80, families: [IPv6], reach: [pod1]}
        - {logged: [default/half-open, is open to everyone, loadBalancerSourceRanges]}

- name: a ClusterIP beats a load balancer address, which beats an externalIP, and losers take over
  kpx_only: kube-proxy has no rule for contested addresses
  steps:
    - services:
        a-external: {clusterIP: 10.96.1.2, externalIPs: [10.96.1.1], endpoints: [far1]}
      expect:
        - {to: 10.96.1.1:80, reach: [far1]}
    - services:
        b-balancer: {clusterIP: 10.96.1.3, ingress: [10.96.1.1], endpoints: [far2]}
      expect:
        - {to: 10.96.1.1:80, reach: [far2]}
        - {logged: [default/a-external, default/b-balancer, 10.96.1.1:80/TCP]}
    - services:
        c-cluster: {clusterIP: 10.96.1.1, endpoints: [far3]}
      expect:
        - {from: *all, to: 10.96.1.1:80, reach: [far3]}
        - {to: 10.96.1.2:80, reach: [far1]}
    - services: {c-cluster: null}
      expect:
        - {from: *all, to: 10.96.1.1:80, reach: [far2]}
    - services: {b-balancer: null}
      expect:
        - {to: 10.96.1.1:80, reach: [far1]}

- name: of two equal claims the older Service wins, with its own source ranges
  kpx_only: kube-proxy has no rule for contested addresses
  steps:
    - services:
        z-old: {clusterIP: 10.96.1.1, ingress: [203.0.113.10], endpoints: [far1]}
    - wait: 1 # creationTimestamp counts seconds
      services:
        a-new: {clusterIP: 10.96.1.2, ingress: [203.0.113.10], loadBalancerSourceRanges: [198.18.0.0/24], endpoints: [far2]}
      expect:
        - {to: 203.0.113.10:80, reach: [far1]}
    - services: {z-old: null}
      expect:
        - {to: 203.0.113.10:80, outcome: dropped}
        - {address: 198.18.0.9, to: 203.0.113.10:80, reach: [far2]}
