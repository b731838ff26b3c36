# Where a packet goes, and what its source becomes.

- name: a ClusterIP keeps a pod's address and masquerades other clients
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, endpoints: [pod1, far1]}
      expect:
        - {from: pod3, to: 10.96.1.1:80, reach: [pod1, far1], source: kept}
        - {from: [client, node, external], to: 10.96.1.1:80, reach: [pod1, far1], source: masqueraded}

- name: internalTrafficPolicy Local uses this node's endpoints or drops, and leaves external addresses alone
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, internalTrafficPolicy: Local, endpoints: [pod1, pod2, far1]}
      expect:
        - {from: pod3, to: 10.96.1.1:80, reach: [pod1, pod2], source: kept}
        - {from: [client, node], to: 10.96.1.1:80, reach: [pod1, pod2], source: masqueraded}
    - services:
        web: {endpoints: [far1]}
      expect:
        - {from: [pod3, client, node], to: 10.96.1.1:80, outcome: dropped}
        - {from: [pod3, client], to: node:30080, reach: [far1]}

- name: externalTrafficPolicy Cluster masquerades every client
  steps:
    - services:
        web:
          {clusterIP: 10.96.1.1, nodePort: 30080, ingress: [203.0.113.10], externalIPs: [198.51.100.10], endpoints: [pod1, far1]}
      expect:
        - from: [client, pod3, node]
          to: [node:30080, 203.0.113.10:80, 198.51.100.10:80]
          reach: [pod1, far1]
          source: masqueraded

- name: externalTrafficPolicy Local keeps outside clients on this node, and gives pods and the node every endpoint
  steps:
    - services:
        web:
          clusterIP: 10.96.1.1
          nodePort: 30080
          ingress: [203.0.113.10]
          externalIPs: [198.51.100.10]
          externalTrafficPolicy: Local
          endpoints: [pod1, far1]
      expect:
        - {from: client, to: &external [node:30080, 203.0.113.10:80, 198.51.100.10:80], reach: [pod1], source: kept}
        - {from: pod3, to: *external, reach: [pod1, far1], source: kept}
        - {from: node, to: *external, reach: [pod1, far1], source: masqueraded}
        - {from: client, to: 10.96.1.1:80, reach: [pod1, far1], source: masqueraded}
    - services:
        web: {endpoints: [far1]}
      expect:
        - {from: client, to: *external, outcome: dropped}
        - {from: [pod3, node], to: *external, reach: [far1]}
    - services:
        web: {externalTrafficPolicy: Cluster}
      expect:
        - {from: client, to: *external, reach: [far1], source: masqueraded}

- name: with both policies Local, pods still get every endpoint at an external address
  steps:
    - services:
        web:
          {clusterIP: 10.96.1.1, ingress: [203.0.113.10], internalTrafficPolicy: Local, externalTrafficPolicy: Local, endpoints: [far1]}
      expect:
        - {from: [pod3, node], to: 203.0.113.10:80, reach: [far1]}
        - {from: [pod3, node], to: 10.96.1.1:80, outcome: dropped}

- name: with no endpoint anywhere every address rejects, whatever the policy
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, ingress: [203.0.113.10], externalIPs: [198.51.100.10]}
        local:
          {clusterIP: 10.96.1.2, nodePort: 30081, ingress: [203.0.113.11], internalTrafficPolicy: Local, externalTrafficPolicy: Local}
      listen: [{host: node, port: 30080}]
      expect:
        - from: [client, pod3, node]
          to: [10.96.1.1:80, node:30080, 203.0.113.10:80, 198.51.100.10:80, 10.96.1.2:80, node:30081, 203.0.113.11:80]
          outcome: rejected

- name: an endpoint that reaches itself is masqueraded
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, ingress: [203.0.113.10], externalTrafficPolicy: Local, endpoints: [pod1]}
        sticky: {clusterIP: 10.96.1.2, sessionAffinity: ClientIP, endpoints: [pod1]}
      expect:
        - {from: pod1, to: [10.96.1.1:80, 203.0.113.10:80, 10.96.1.2:80], reach: [pod1], source: masqueraded}
        - {from: pod2, to: [10.96.1.1:80, 203.0.113.10:80, 10.96.1.2:80], reach: [pod1], source: kept}
    - services:
        sticky: {endpoints: [pod2]}
      expect:
        - {from: pod1, to: 10.96.1.1:80, reach: [pod1], source: masqueraded}

- name: an endpoint with no nodeName can reach itself too
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, endpoints: [{at: pod1, nodeName: null}]}
      expect:
        - {from: pod1, to: 10.96.1.1:80, reach: [pod1], source: masqueraded}

- name: an endpoint may be the node itself
  steps:
    - listen: [{host: node, port: 9090}]
      services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, externalTrafficPolicy: Local}
      slices:
        web: {port: 9090, endpoints: [{at: node, nodeName: n1}]}
      expect:
        - {from: [pod3, client, node], to: [10.96.1.1:80, node:30080], reach: [node:9090]}
        - {from: client, to: node:30080, reach: [node:9090], source: kept}

- name: an undefined port of a ClusterIP is rejected, even one that the node listens on
  steps:
    - listen: [{host: node, port: 81}]
      services:
        web: {clusterIP: 10.96.1.1, endpoints: [pod1]}
        tcp: {clusterIP: 10.96.1.2, ports: [{name: main-tcp, port: 80, protocol: TCP}], endpoints: [pod1]}
      expect:
        - {from: [client, pod3, node], to: 10.96.1.1:81, outcome: rejected}
        - {from: [client, pod3, node], to: 10.96.1.2:80, protocols: [UDP, SCTP], outcome: rejected}

- name: an unallocated address in a ServiceCIDR is dropped, unless a Service translates it first
  protocols: [TCP, UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, externalIPs: [10.96.1.3], endpoints: [pod1]}
      expect:
        - {from: [client, pod3, node], to: 10.96.1.2:80, outcome: dropped}
        - {from: [client, pod3, node], to: 10.96.1.3:80, reach: [pod1]}

- name: ServiceCIDRs come and go
  better: kube-proxy's next sync does not pick up a new ServiceCIDR
  protocols: [TCP]
  steps:
    - objects:
        - {kind: ServiceCIDR, metadata: {name: more}, spec: {cidrs: [198.51.100.128/25, "fd00::c633:6480/121"]}}
      expect:
        - {to: 198.51.100.130:80, outcome: dropped}
    - delete: [ServiceCIDR/more]
      expect:
        - {to: 198.51.100.130:80, outcome: passed}

- name: a ServiceCIDR within the pods' range is dropped too
  better: kube-proxy's next sync does not pick up a new ServiceCIDR
  protocols: [TCP]
  steps:
    - objects:
        - {kind: ServiceCIDR, metadata: {name: inner}, spec: {cidrs: [10.244.2.0/24, "fd00::af4:200/120"]}}
      expect:
        - {from: pod3, to: far1:8080, outcome: dropped}
    - delete: [ServiceCIDR/inner]
      expect:
        - {from: pod3, to: far1:8080, reach: [far1]}

- name: other ports of an external address are left alone, also when it is a node's
  steps:
    - listen: [{host: node, port: 81}]
      services:
        web: {clusterIP: 10.96.1.1, ingress: [203.0.113.10], externalIPs: [198.51.100.10, node, remote], endpoints: [pod1]}
      expect:
        - {from: [client, pod3, node], to: [node:80, remote:80], reach: [pod1]}
        - {from: [client, pod3, node], to: [203.0.113.10:81, 198.51.100.10:81], outcome: passed}
        - {from: [client, pod3, node], to: node:81, reach: [node:81], source: kept}
        - {from: [client, pod3, node], to: remote:81, reach: [remote:81], source: kept}

- name: by default a NodePort answers on the Node's primary addresses, and never on loopback
  protocols: [TCP, UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, endpoints: [pod1]}
      expect:
        - {from: [client, remote], to: node:30080, reach: [pod1]}
        - to: 192.168.60.1:30080
          outcome: rejected
          ipvs: {because: "as in kube-proxy, this mode's default is every address", outcome: answered, reach: [pod1]}
        - {from: node, to: 127.0.0.1:30080, outcome: rejected}
        - {from: [client, node], to: [remote:30080, 10.96.1.1:30080], outcome: rejected}
    - services:
        web: {nodePort: 30081}
      expect:
        - {to: node:30080, outcome: rejected}
        - {to: node:30081, reach: [pod1]}

- name: a load balancer may go without NodePorts
  protocols: [TCP, UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, ingress: [203.0.113.10], allocateLoadBalancerNodePorts: false, endpoints: [pod1]}
      expect:
        - {to: [10.96.1.1:80, 203.0.113.10:80], reach: [pod1]}
        - {to: node:80, outcome: rejected}

- name: untracked packets reach a local cache that listens on a ClusterIP
  protocols: [TCP, UDP]
  steps:
    - services:
        dns: {clusterIP: 10.96.0.10, port: 53, endpoints: [far1]}
      expect:
        - {from: [pod3, node], to: 10.96.0.10:53, reach: [far1]}
    - commands:
        - run: |
            ip link add nodelocaldns type bridge
            ip address add 10.96.0.10/32 dev nodelocaldns
            ip address add fd00::10.96.0.10/128 dev nodelocaldns nodad
            ip link set nodelocaldns up
          undo: ip link delete nodelocaldns
        - run: |
            for hook in prerouting output; do nft "table inet cache { chain $hook {
              type filter hook $hook priority raw
              ip daddr 10.96.0.10 th dport 53 notrack; ip6 daddr fd00::a60:a th dport 53 notrack
              ip saddr 10.96.0.10 th sport 53 notrack; ip6 saddr fd00::a60:a th sport 53 notrack
            }; }"; done
          undo: nft delete table inet cache
      listen: [{host: node, address: 10.96.0.10, port: 53}]
      expect:
        - {from: [pod3, node], to: 10.96.0.10:53, reach: [10.96.0.10:53], source: kept}
    - services:
        dns: {endpoints: []}
      expect:
        - {from: [pod3, node], to: 10.96.0.10:53, reach: [10.96.0.10:53], source: kept}

- name: masquerading leaves the other bits of the mark alone
  steps:
    - commands:
        - run: |
            nft 'table inet cni {
              chain first { type filter hook prerouting priority raw; iifname "eth1" meta mark set 0x80002001; }
              chain last {
                type filter hook postrouting priority 300
                oifname "veth-pod2" th dport 8080 meta mark & 0xffffbfff != 0x80002001 drop
              }
            }'
          undo: nft delete table inet cni
      services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, ingress: [203.0.113.10], endpoints: [pod2]}
      expect:
        - {to: [10.96.1.1:80, node:30080, 203.0.113.10:80], reach: [pod2], source: masqueraded}

- name: no Service can take the API server's address from the node
  kpx_only: kube-proxy would lock itself out for good
  families: [IPv4]
  protocols: [TCP]
  steps:
    - services:
        thief: {clusterIP: 10.96.1.1, port: 6443, externalIPs: [192.168.50.5]}
      expect:
        - {from: node, to: 192.168.50.5:6443, status: 400}
    - services:
        thief: {endpoints: [pod1]}
      expect:
        - {from: node, to: 192.168.50.5:6443, status: 400}
    - services:
        thief: {ingress: [192.168.50.5], loadBalancerSourceRanges: [198.18.0.0/24]}
      expect:
        - {from: node, to: 192.168.50.5:6443, status: 400}
        - {to: 10.96.1.1:6443, reach: [pod1]}
