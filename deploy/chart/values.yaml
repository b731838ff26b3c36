# docs/helm.md explains how to install, upgrade and remove the chart.

# Where you pushed the image that `make image` builds.
image:
  repository: localhost/kpx
  tag: dev
imagePullSecrets: []

# The API server's own address, such as https://192.0.2.10:6443: its ClusterIP works only once kpx runs.
# Empty takes it from kubeadm's kube-proxy ConfigMap.
master: ""
# The pods' range, or one of each IP family with a comma between, so that kpx can tell their traffic apart.
clusterCIDR: ""
# Any other flag of `kpx run`, such as {masquerade-all: true}. A change restarts the pods.
flags: {}

# The IPVS back end. Choose a scheduler with the flag ipvs-scheduler.
ipvs: false
# Metrics on every address, a PodMonitor, alerts and a dashboard, for the Prometheus operator.
monitoring: false
# kube-prometheus-stack selects them by the name of its Helm release: `helm list -A` shows yours.
prometheusRelease: kube-prometheus-stack
# Take kube-proxy's settings from kubeadm's ConfigMap, the mode and the metrics address too.
kubeadm: false
# Remove kube-proxy's rules from a node once kpx's are live there and kube-proxy has stopped.
switch: false
# Run only on nodes labelled kpx/enabled=true, and remove kpx's rules from the others.
trial: false
# Run beside kube-proxy, for Services labelled service.kubernetes.io/service-proxy-name=kpx.
beside: false
# CAP_NET_ADMIN alone and no host PIDs. A privileged init container sets the sysctls.
unprivileged: false

# No limits: a throttled or killed proxy leaves every Service on the node stale.
resources:
  requests: {cpu: 50m, memory: 128Mi}
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists

# What the release runs: the proxy, the preflight check or the cleanup. The last two are releases of their own.
run: proxy
