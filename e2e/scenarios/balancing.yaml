# Schedulers, weights and kpx/masquerade.

- name: round-robin is exact for each frontend, and random is fair
  kpx_only: &ours kube-proxy has no such feature
  families: [IPv4]
  protocols: [TCP]
  steps:
    - services:
        web: {clusterIP: 10.96.4.1, nodePort: 30080, annotations: {kpx/scheduler: round-robin}, endpoints: [pod1, far1, far2, far3]}
        dice: {clusterIP: 10.96.4.2, annotations: {kpx/scheduler: random}, endpoints: [pod1, far1]}
      expect:
        - {to: [10.96.4.1:80, node:30080], exact: true, shares: {pod1: 25, far1: 25, far2: 25, far3: 25}}
        - {to: 10.96.4.2:80, shares: {pod1: 50, far1: 50}}

- name: round-robin is exact with weights too
  kpx_only: *ours
  families: [IPv6]
  protocols: [UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.4.3, annotations: {kpx/scheduler: round-robin}}
      slices:
        main: {service: web, annotations: {kpx/weight: "60"}, endpoints: [far1]}
        canary: {service: web, annotations: {kpx/weight: "20"}, endpoints: [far2, far3]}
      expect:
        - {to: 10.96.4.3:80, exact: true, shares: {far1: 60, far2: 20, far3: 20}}

- name: source-hash keeps each client on one endpoint, and spreads the clients
  kpx_only: *ours
  steps:
    - services:
        web: {clusterIP: 10.96.4.4, annotations: {kpx/scheduler: source-hash}, endpoints: [pod1, far1, far2]}
      expect:
        - {to: 10.96.4.4:80, crowd: 24, sticky: true, reach: [pod1, far1, far2]}

- name: maglev picks the same whatever the order of the slices, and a removal moves few other clients
  kpx_only: *ours
  protocols: [UDP]
  steps:
    - services:
        web: {clusterIP: 10.96.4.5, annotations: {kpx/scheduler: maglev}}
      slices:
        a: {service: web, endpoints: [far1, far2]}
        b: {service: web, endpoints: [far3, far4, far5]}
      expect:
        - to: 10.96.4.5:80
          crowd: 150
          shares: {far1: 20, far2: 20, far3: 20, far4: 20, far5: 20}
          remember: first
    - services: {web: null}
      slices: {a: null, b: null}
    - slices:
        a: {service: web, endpoints: [far5, far3]}
      services:
        web: {clusterIP: 10.96.4.5, annotations: {kpx/scheduler: maglev}}
    - slices:
        b: {service: web, endpoints: [far4, far2, far1]}
      expect:
        - {to: 10.96.4.5:80, crowd: 150, reach: [far1, far2, far3, far4, far5], since: first}
    - slices:
        b: {endpoints: [far4, far1]}
      expect:
        - {to: 10.96.4.5:80, crowd: 150, reach: [far1, far3, far4, far5], since: first, moved: [0, 10]}

- name: least-connections avoids the endpoint that is busy
  kpx_only: *ours
  only: ipvs
  protocols: [TCP]
  steps:
    - services:
        web: {clusterIP: 10.96.4.6, annotations: {kpx/scheduler: least-connections}, endpoints: [far1]}
      expect:
        - {to: 10.96.4.6:80, reach: [far1], hold: busy}
    - services:
        web: {endpoints: [far1, far2]}
      expect:
        - {to: 10.96.4.6:80, crowd: 12, reach: [far2]}

- name: least-connections on nftables falls back to the default, with a finding
  kpx_only: *ours
  only: nftables
  protocols: [TCP]
  steps:
    - services:
        least: {clusterIP: 10.96.4.6, annotations: {kpx/scheduler: least-connections}, endpoints: [far1, far2]}
      expect:
        - {to: 10.96.4.6:80, reach: [far1, far2]}
        - {logged: [default/least, least-connections]}

- name: an unknown scheduler or a bad weight is a finding, and the Service keeps working
  kpx_only: *ours
  protocols: [TCP]
  steps:
    - services:
        odd: {clusterIP: 10.96.4.7, annotations: {kpx/scheduler: fastest}, endpoints: [far1]}
      slices:
        heavy: {service: odd, annotations: {kpx/weight: "101"}, endpoints: [far2]}
        wordy: {service: odd, annotations: {kpx/weight: half}, endpoints: [far3]}
      expect:
        - {to: 10.96.4.7:80, reach: [far1, far2, far3]}
        - {logged: [default/odd, fastest]}
        - {logged: [default/heavy-ipv4, kpx/weight]}
        - {logged: [default/wordy-ipv4, kpx/weight]}

- name: the scheduler changes live, without cutting or refusing a connection
  kpx_only: *ours
  protocols: [TCP]
  steps:
    - services:
        web: {clusterIP: 10.96.4.8, endpoints: [far1]}
      expect:
        - {to: 10.96.4.8:80, reach: [far1], hold: old}
    - steady: 10.96.4.8:80
      services:
        web: {annotations: {kpx/scheduler: maglev}, endpoints: [far1, far2, far3]}
      expect:
        - &old {flow: old, reach: [far1]}
        - &hashed {to: 10.96.4.8:80, crowd: 8, sticky: true, within: [far1, far2, far3]}
    - steady: 10.96.4.8:80
      services:
        web: {annotations: {kpx/scheduler: round-robin}}
      expect: [*old, &spread {to: 10.96.4.8:80, reach: [far1, far2, far3]}]
    - steady: 10.96.4.8:80
      services:
        web: {annotations: {kpx/scheduler: source-hash}}
      expect: [*old, *hashed]
    - steady: 10.96.4.8:80
      services:
        web: {annotations: {}}
      expect: [*old, *spread]

- name: weights shift traffic between two databases, and 0 drains one
  kpx_only: *ours
  protocols: [TCP, UDP]
  steps:
    - services:
        db: {clusterIP: 10.96.4.9}
      slices:
        old: {service: db, endpoints: [db1]}
        new: {service: db, annotations: {kpx/weight: "0"}, endpoints: [db2]}
      expect:
        - {from: pod3, to: 10.96.4.9:80, reach: [db1]}
        - {from: pod3, to: 10.96.4.9:80, reach: [db1], hold: session}
    - steady: 10.96.4.9:80
      slices:
        new: {annotations: {kpx/weight: "25"}}
      expect:
        - {from: pod3, to: 10.96.4.9:80, protocols: [TCP], shares: {db1: 80, db2: 20}}
    - steady: 10.96.4.9:80
      slices:
        old: {annotations: {kpx/weight: "0"}}
      expect:
        - {from: pod3, to: 10.96.4.9:80, reach: [db2]}
        - {flow: session, reach: [db1]}
    - slices:
        new: {annotations: {kpx/weight: "0"}}
      expect:
        - {from: pod3, to: 10.96.4.9:80, outcome: rejected}
        - {flow: session, reach: [db1]}

- name: weights apply to hashed clients
  kpx_only: *ours
  families: [IPv4]
  protocols: [UDP]
  steps:
    - services:
        hash: {clusterIP: 10.96.4.10, annotations: {kpx/scheduler: source-hash}, endpoints: [far1]}
        maglev: {clusterIP: 10.96.4.11, annotations: {kpx/scheduler: maglev}, endpoints: [far1]}
      slices:
        hash-canary: {service: hash, annotations: {kpx/weight: "25"}, endpoints: [far2]}
        maglev-canary: {service: maglev, annotations: {kpx/weight: "25"}, endpoints: [far2]}
      expect:
        - {to: [10.96.4.10:80, 10.96.4.11:80], crowd: 200, shares: {far1: 80, far2: 20}}

- name: weights and round-robin apply within each pool of a Local Service
  kpx_only: *ours
  families: [IPv4]
  protocols: [TCP]
  steps:
    - services:
        web:
          {clusterIP: 10.96.4.12, nodePort: 30081, externalTrafficPolicy: Local, annotations: {kpx/scheduler: round-robin}}
      slices:
        a: {service: web, annotations: {kpx/weight: "30"}, endpoints: [pod1]}
        b: {service: web, annotations: {kpx/weight: "10"}, endpoints: [pod2, far1]}
      expect:
        - {from: client, to: node:30081, source: kept, exact: true, shares: {pod1: 75, pod2: 25}}
        - {from: pod3, to: node:30081, source: kept, exact: true, shares: {pod1: 60, pod2: 20, far1: 20}}

- name: a pin outranks the scheduler and new weights, until its endpoint's weight is 0
  kpx_only: *ours
  protocols: [TCP]
  steps:
    - services:
        web: {clusterIP: 10.96.4.13, sessionAffinity: ClientIP, annotations: {kpx/scheduler: round-robin}}
      slices:
        a: {service: web, endpoints: [far1]}
        b: {service: web, annotations: {kpx/weight: "25"}, endpoints: [far2]}
      expect:
        - {to: 10.96.4.13:80, crowd: 20, sticky: true, exact: true, shares: {far1: 80, far2: 20}, remember: pins}
    - slices:
        a: {annotations: {kpx/weight: "1"}}
      expect:
        - {to: 10.96.4.13:80, crowd: 20, reach: [far1, far2], since: pins}
    - slices:
        a: {annotations: {kpx/weight: "0"}}
      expect:
        - {to: 10.96.4.13:80, crowd: 20, reach: [far2]}

- name: kpx/masquerade reaches an endpoint that has no route back to pods
  kpx_only: *ours
  steps:
    - services:
        db: {clusterIP: 10.96.4.14, ingress: [203.0.113.10], externalTrafficPolicy: Local, endpoints: [island]}
        neighbour: {clusterIP: 10.96.4.15, endpoints: [db1]}
      expect:
        - {from: pod3, to: &db [10.96.4.14:80, 203.0.113.10:80], outcome: dropped}
    - services:
        db: {annotations: {kpx/masquerade: "true"}}
      expect:
        - {from: [pod3, node], to: *db, reach: [island], source: masqueraded}
        - {from: pod3, to: 10.96.4.14:80, protocols: [TCP], reach: [island], hold: session}
        - {from: pod3, to: 10.96.4.15:80, reach: [db1], source: kept}
    - services:
        db: {sessionAffinity: ClientIP, annotations: {kpx/masquerade: "true", kpx/scheduler: maglev}, endpoints: [island, db1]}
      expect:
        - {from: pod3, to: 10.96.4.14:80, sticky: true, within: [island, db1], source: masqueraded}
    - services:
        db: {annotations: {}, endpoints: [island]}
      expect:
        - {from: pod3, to: 10.96.4.14:80, outcome: dropped}
        - {flow: session, protocols: [TCP], reach: [island]}

- name: a default scheduler holds for every Service that names none
  kpx_only: *ours
  flags: [--scheduler=maglev]
  slow_in_vm: true
  protocols: [TCP]
  steps:
    - services:
        web: {clusterIP: 10.96.4.16, endpoints: [far1, far2]}
        own: {clusterIP: 10.96.4.17, annotations: {kpx/scheduler: round-robin}, endpoints: [far1, far2]}
        odd: {clusterIP: 10.96.4.18, annotations: {kpx/scheduler: fastest}, endpoints: [far1, far2]}
      expect:
        - {to: 10.96.4.16:80, crowd: 20, sticky: true, reach: [far1, far2]}
        - {to: 10.96.4.18:80, crowd: 20, sticky: true, reach: [far1, far2]}
        - {to: 10.96.4.17:80, exact: true, shares: {far1: 50, far2: 50}}
