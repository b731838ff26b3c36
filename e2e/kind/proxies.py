"""Which proxy serves each node of the kind cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from e2e.kind.cluster import NODES, WORKERS, Cluster, service
from e2e.kind.traffic import CLIENTS, ENDPOINTS, Traffic
from e2e.lab.probe import probe
from e2e.lab.wait import until

SYSTEM = ("-n", "kube-system")
PATIENCE = 240


@contextmanager
def no_failed_connection(cluster: Cluster) -> Iterator[None]:
    with Traffic(cluster, limit=1800) as traffic:
        yield
    print(f"{traffic.sent.total()} connections, {len(traffic.failures)} failed")
    traffic.assert_no_failures()


def with_rules(cluster: Cluster, node: str) -> set[str]:
    rules = cluster.on(node, "sh", "-c", "nft list tables; iptables-save; ip6tables-save")
    signs = {
        "kpx": ("table ip kpx", "table ip6 kpx", ":KPX-"),
        "kube-proxy": ("kube-proxy\n", "-A KUBE-SVC-"),
    }
    return {proxy for proxy, words in signs.items() if any(word in rules for word in words)}


def served_only_by(cluster: Cluster, proxy: str, nodes: Sequence[str] = NODES) -> None:
    for node in nodes:
        until(lambda: with_rules(cluster, node) == {proxy}, f"only {proxy}'s rules on {node}", PATIENCE)  # noqa: B023


def rules_follow_changes(cluster: Cluster) -> None:
    """Stale rules pass traffic too, until an endpoint changes."""
    clients = {worker: cluster.host(pod) for worker, pod in zip(WORKERS, CLIENTS, strict=True)}
    for endpoint in ENDPOINTS:
        cluster.apply(service("moving", {"pod": endpoint}, clusterIP="10.96.0.101"))
        for worker, client in clients.items():
            reached = lambda: probe(client, "10.96.0.101:80").host == endpoint  # noqa: B023, E731
            until(reached, f"{worker} to send the Service to {endpoint}", PATIENCE)


def restored_kube_proxy_follows_changes(cluster: Cluster) -> None:
    """`switch --back` ends with a rollout of kube-proxy.

    Its nftables mode refuses an endpoint that leaves just before a restart and returns just after.
    """
    cluster.rolled_out("daemonset/kube-proxy")
    rules_follow_changes(cluster)


def logs(cluster: Cluster, name: str, container: str) -> str:
    """Of every pod of this DaemonSet that has started."""
    options = (f"--selector=app.kubernetes.io/name={name}", f"--container={container}", "--tail=-1")
    return cluster.kubectl(*SYSTEM, "logs", *options, "--prefix", "--ignore-errors", check=False)


def ready_pods(cluster: Cluster, name: str) -> int:
    return int(cluster.get(*SYSTEM, "daemonset", name)["status"]["numberReady"])
