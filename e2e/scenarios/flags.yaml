# Flags that change where packets go. Scenarios with equal flags share one run of the proxy.

- name: when pods cannot be told apart, a ClusterIP masquerades nobody and pods count as outside
  flags: &undetected [--cluster-cidr=, "--nodeport-addresses=192.168.60.0/24,192.168.70.0/24,127.0.0.0/8"]
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, ingress: [203.0.113.10], externalTrafficPolicy: Local, endpoints: [pod1, far1]}
      expect:
        - {from: [client, pod3, node], to: 10.96.1.1:80, reach: [pod1, far1], source: kept}
        - {from: [client, pod3], to: 203.0.113.10:80, reach: [pod1], source: kept}
        - {from: node, to: 203.0.113.10:80, reach: [pod1, far1], source: masqueraded}
    - services:
        web: {endpoints: [far1]}
      expect:
        - {from: pod3, to: 203.0.113.10:80, outcome: dropped}

- name: NodePorts answer on the chosen addresses, but never on loopback
  flags: *undetected
  protocols: [TCP, UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, endpoints: [pod1]}
      expect:
        - {to: 192.168.60.1:30080, reach: [pod1]}
        - {to: node:30080, outcome: rejected}
        - {from: node, to: 127.0.0.1:30080, outcome: rejected}

- name: NodePorts follow the node's addresses as they come and go
  better: kube-proxy's next sync does not pick up a new address
  flags: *undetected
  protocols: [TCP, UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, endpoints: [pod1]}
    - commands:
        - run: ip address add 192.168.70.1/32 dev eth1; ip address add fd00::192.168.70.1/128 dev eth1 nodad
          undo: &remove ip address delete 192.168.70.1/32 dev eth1; ip address delete fd00::192.168.70.1/128 dev eth1
      expect:
        - {to: 192.168.70.1:30080, reach: [pod1]}
    - commands: [{run: *remove}]
      expect:
        - {from: pod3, to: 192.168.70.1:30080, outcome: dropped}

- name: masqueradeAll masquerades pods at a ClusterIP, but not clients of a Local address
  flags: [--masquerade-all]
  slow_in_vm: true
  steps:
    - services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, externalTrafficPolicy: Local, endpoints: [pod1, far1]}
      expect:
        - {from: [client, pod3], to: 10.96.1.1:80, reach: [pod1, far1], source: masqueraded}
        - {from: client, to: node:30080, reach: [pod1], source: kept}
        - {from: pod3, to: node:30080, reach: [pod1, far1], source: kept}

- name: pods can be told by the Node's pod range
  flags: [--detect-local-mode=NodeCIDR, --cluster-cidr=]
  slow_in_vm: true
  steps: &pod3-is-a-pod
    - services:
        web: {clusterIP: 10.96.1.1, nodePort: 30080, externalTrafficPolicy: Local, endpoints: [pod1, far1]}
      expect:
        - {from: pod3, to: [10.96.1.1:80, node:30080], reach: [pod1, far1], source: kept}
        - {from: client, to: 10.96.1.1:80, reach: [pod1, far1], source: masqueraded}
        - {from: client, to: node:30080, reach: [pod1], source: kept}

- name: pods can be told by a prefix of their links' names
  flags: [--detect-local-mode=InterfaceNamePrefix, --pod-interface-name-prefix=veth-, --cluster-cidr=]
  slow_in_vm: true
  steps: *pod3-is-a-pod

- name: pods can be told by their bridge
  flags: [--detect-local-mode=BridgeInterface, --pod-bridge-interface=veth-pod3, --cluster-cidr=]
  slow_in_vm: true
  steps: *pod3-is-a-pod

- name: with another masquerade bit, bit 14 is free for the CNI
  kpx_only: in nftables mode kube-proxy takes the bit from its configuration file only
  flags: [--iptables-masquerade-bit=5]
  slow_in_vm: true
  steps:
    - commands:
        - run: |
            nft 'table inet cni {
              chain first { type filter hook prerouting priority raw; meta mark set 0x4000; }
              chain last {
                type filter hook postrouting priority 300
                oifname "veth-pod2" th dport 8080 meta mark & 0xffffffdf != 0x4000 drop
              }
            }'
          undo: nft delete table inet cni
      services:
        web: {clusterIP: 10.96.1.1, endpoints: [pod2]}
      expect:
        - {from: pod3, to: 10.96.1.1:80, reach: [pod2], source: kept}
        - {from: client, to: 10.96.1.1:80, reach: [pod2], source: masqueraded}
