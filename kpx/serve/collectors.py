"""What a scrape collects: the instruments, and the values that are worked out only when asked for."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kpx.net import PROTOCOL_NAMES
from kpx.serve.metrics import RULES, Metrics

log = logging.getLogger(__name__)

Samples = Mapping[Any, float]  # by label value, or by a tuple of them
Part = Callable[[Metrics], Iterable[Metric]]


class Scrape(Collector):
    def __init__(self, metrics: Metrics, parts: Iterable[Part]) -> None:
        self._metrics, self._parts = metrics, parts

    def collect(self) -> Iterator[Metric]:
        for part in self._parts:
            try:
                yield from list(part(self._metrics))
            except Exception as error:  # the rest of the scrape is what would show that kpx is in trouble
                log.warning("some metrics are left out of this scrape: %s", error)


def _as_in_go(registry: Collector) -> Iterator[Metric]:
    """kube-proxy has no _created series, and queries match its le="1", which Python writes as 1.0."""
    for metric in registry.collect():
        metric.samples = [sample for sample in metric.samples if sample.name != f"{metric.name}_created"]
        for sample in metric.samples:
            if "le" in sample.labels:
                sample.labels["le"] = sample.labels["le"].removesuffix(".0")
        yield metric


def _instruments(m: Metrics) -> Iterator[Metric]:
    for metric in _as_in_go(m.registry):
        if metric.name == "rest_client_requests":
            for (code, host), count in m.api_requests().items():
                metric.add_sample(
                    f"{metric.name}_total", {"code": code, "host": host, "method": "GET"}, count
                )
        yield metric


def _syncs(m: Metrics) -> Iterator[Metric]:
    for metric in _as_in_go(m.sync_registry):
        metric.samples = [
            sample._replace(labels={"ip_family": f"IPv{family}", **sample.labels})
            for family in m.families
            for sample in metric.samples
        ]
        yield metric


def _slis(m: Metrics) -> Iterator[Metric]:
    yield from _as_in_go(m.sli_registry)
    yield from (
        metric for metric in PROCESS_COLLECTOR.collect() if metric.name == "process_start_time_seconds"
    )


def _fill(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for key, value in list(samples.items()):
        family.add_metric([str(label) for label in (key if isinstance(key, tuple) else (key,))], value)
    return family


def _counter(name: str, text: str, labels: str, samples: Samples) -> Metric:
    return _fill(CounterMetricFamily(name, text, labels=labels.split()), samples)


def _gauge(name: str, text: str, labels: str, samples: Samples) -> Metric:
    return _fill(GaugeMetricFamily(name, text, labels=labels.split()), samples)


def _no_local_endpoints(m: Metrics) -> Iterator[Metric]:
    counts = m.no_local_endpoints()
    samples = {(f"IPv{f}", p): counts.get((f, p), 0) for f in m.families for p in ("internal", "external")}
    text = "Service ports with a Local policy and no endpoint on this node"
    yield _gauge(RULES + "no_local_endpoints_total", text, "ip_family traffic_policy", samples)


def _watches(m: Metrics) -> Iterator[Metric]:
    yield _gauge("kpx_watch_age_seconds", "Time since the API server was last heard", "kind", m.watch_ages())


def _frontends(m: Metrics) -> Iterator[Metric]:
    yield _gauge("kpx_frontends", "Frontends that are pending, programmed or refused", "state", m.frontends())


def _endpoints(m: Metrics) -> Iterator[Metric]:
    failing, ejected = m.failing_endpoints()
    yield GaugeMetricFamily("kpx_endpoints_failing", "Endpoints whose connections fail", failing)
    yield GaugeMetricFamily("kpx_endpoints_ejected", "Failing endpoints that get no new connections", ejected)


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


METRICS = (_syncs, _instruments, _no_local_endpoints, _watches, _frontends, _endpoints, _findings, _traffic)
SLIS = (_slis,)
