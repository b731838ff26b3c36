"""Metrics in Prometheus's text format. Imported at the first scrape: prometheus_client is slow to load."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from kpx import __version__
from kpx.net import PROTOCOL_NAMES, Family
from kpx.serve.metrics import Histogram, Metrics

log = logging.getLogger(__name__)

_RULES = "kubeproxy_sync_proxy_rules_"
Samples = Mapping[Any, float]  # by label value, or by a tuple of them


def render(metrics: Metrics) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Scrape(metrics))
    return generate_latest(registry)


class _Scrape(Collector):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        parts: list[Callable[[Metrics], Iterable[Metric]]]
        parts = [_syncs, _progress, _no_local_endpoints, _api, _own, _findings, _traffic]
        for part in parts:
            try:
                yield from list(part(self._metrics))
            except Exception as error:  # the rest of the scrape is what would show that kpx is in trouble
                log.warning("some metrics are left out of this scrape: %s", error)
        yield from PROCESS_COLLECTOR.collect()


def _fill(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for key, value in list(samples.items()):
        family.add_metric([str(label) for label in (key if isinstance(key, tuple) else (key,))], value)
    return family


def _counter(name: str, text: str, labels: str, samples: Samples) -> Metric:
    return _fill(CounterMetricFamily(name, text, labels=labels.split()), samples)


def _gauge(name: str, text: str, labels: str, samples: Samples) -> Metric:
    return _fill(GaugeMetricFamily(name, text, labels=labels.split()), samples)


def _histogram(name: str, text: str, by_family: Mapping[Family, Histogram]) -> Metric:
    metric = HistogramMetricFamily(f"kubeproxy_{name}_duration_seconds", text, labels=["ip_family"])
    for family, histogram in by_family.items():
        bounds = [f"{bound:g}" for bound in histogram.bounds] + ["+Inf"]  # le="1" as Go has it, not "1.0"
        counts = accumulate(histogram.counts.copy())
        metric.add_metric([f"IPv{family}"], list(zip(bounds, counts, strict=True)), histogram.total)
    return metric


def _syncs(m: Metrics) -> Iterator[Metric]:
    for name, text, histogram in (
        ("sync", "Time to apply changes", m.syncs),
        ("sync_full", "Time to program every Service", m.full_syncs),
        ("sync_partial", "Time to program only the Services that changed", m.partial_syncs),
    ):
        yield _histogram(f"{name}_proxy_rules", text, dict.fromkeys(m.families, histogram))
    yield _histogram("network_programming", "Time from a pod's change to its rules", m.programming)
    yield _histogram("conntrack_reconciler_sync", "Time to clear stale UDP flows", m.conntrack_runs)
    deleted = {f"IPv{family}": count for family, count in m.conntrack_deleted.items()}
    yield _counter("kubeproxy_conntrack_reconciler_deleted_entries", "Flows cleared", "ip_family", deleted)


def _progress(m: Metrics) -> Iterator[Metric]:
    def each(value: float) -> Samples:
        return {f"IPv{family}": value for family in m.families}

    yield _gauge(
        _RULES + "last_timestamp_seconds", "When rules last committed", "ip_family", each(m.last_synced)
    )
    queued = each(m.last_queued)
    yield _gauge(_RULES + "last_queued_timestamp_seconds", "When a change last arrived", "ip_family", queued)
    # Alerts written for the iptables and IPVS modes watch the second name.
    for name in ("nftables_sync_failures", "iptables_restore_failures"):
        yield _counter(_RULES + name, "Syncs that the kernel refused", "ip_family", each(m.sync_failures))
    for kind, seen in m.changes_seen.items():
        yield _counter(f"{_RULES}{kind}_changes", f"All {kind} changes seen", "", {(): seen})
        pending = {(): m.changes_pending[kind]}
        yield _gauge(f"{_RULES}{kind}_changes_pending", f"The {kind} changes not yet applied", "", pending)
    for route, counts in m.probes.items():
        yield _counter(f"kubeproxy_proxy_{route}", f"Answers to /{route}", "code", counts)


def _no_local_endpoints(m: Metrics) -> Iterator[Metric]:
    counts = m.no_local_endpoints()
    samples = {(f"IPv{f}", p): counts.get((f, p), 0) for f in m.families for p in ("internal", "external")}
    text = "Service ports with a Local policy and no endpoint on this node"
    yield _gauge(_RULES + "no_local_endpoints_total", text, "ip_family traffic_policy", samples)


def _api(m: Metrics) -> Iterator[Metric]:
    requests = {(code, host, "GET"): count for (code, host), count in m.api_requests().items()}
    yield _counter("rest_client_requests", "Requests to the API server", "code host method", requests)
    yield _gauge("kpx_watch_age_seconds", "Time since the API server was last heard", "kind", m.watch_ages())


def _own(m: Metrics) -> Iterator[Metric]:
    yield _gauge("kpx_build_info", "Always 1", "version", {__version__: 1})
    yield _counter(
        "kpx_drift_repairs",
        "Times that others' changes to kpx's rules were undone",
        "",
        {(): m.drift_repairs},
    )


def _findings(m: Metrics) -> Iterator[Metric]:
    yield _gauge("kpx_findings", "Current problems with Services", "code severity", m.findings())


def _traffic(m: Metrics) -> Iterator[Metric]:
    ports = {(*t.service.split("/", 1), t.port_name, PROTOCOL_NAMES[t.protocol]): t for t in m.traffic()}
    for make, name, field, text in (
        (_counter, "connections", "connections", "New connections"),
        (_gauge, "active_connections", "active", "Established connections"),
        (_counter, "received_bytes", "bytes_in", "Bytes from clients"),
        (_counter, "sent_bytes", "bytes_out", "Bytes to clients"),
    ):
        if samples := {key: value for key, t in ports.items() if (value := getattr(t, field)) is not None}:
            yield make(f"kpx_service_{name}", text, "namespace service port protocol", samples)
