"""A program may read and set the numbers of Metrics, as it could in 0.1.0, and a scrape then reports them."""

import copy
import json
import operator
from collections import Counter

import pytest
from prometheus_client import generate_latest

from kpx.serve import Metrics
from kpx.serve.collectors import METRICS, Scrape

RULES = "kubeproxy_sync_proxy_rules_"


def scraped(metrics):
    return set(generate_latest(Scrape(metrics, METRICS)).decode().splitlines())


def test_the_recorded_numbers_can_be_read_back():
    metrics = Metrics()
    metrics.changes(services=3, slices=4)
    metrics.synced(0.004, full=False)
    metrics.changes(services=1, slices=0)
    metrics.conntrack_cleaned(4, 7, 0.1)
    metrics.sync_failed()
    metrics.probed("livez", 503)
    assert (metrics.changes_seen, metrics.changes_pending) == (
        {"service": 4, "endpoint": 4},
        {"service": 1, "endpoint": 0},
    )
    assert (metrics.conntrack_deleted, metrics.sync_failures, metrics.drift_repairs) == ({4: 7, 6: 0}, 1, 0)
    assert metrics.probes == {"healthz": {}, "livez": {503: 1}}
    assert metrics.last_synced > metrics.last_queued == 0
    syncs, runs = metrics.syncs, metrics.conntrack_runs[4]
    assert (syncs.bounds[:3], syncs.counts, syncs.total) == (
        (0.001, 0.002, 0.004),
        [0, 0, 1, *[0] * 13],
        0.004,
    )
    assert (len(runs.bounds), sum(runs.counts), runs.total) == (15, 1, 0.1)


def test_numbers_that_a_program_sets_are_scraped():
    metrics = Metrics()
    metrics.sync_failed()
    metrics.sync_failures += 2
    metrics.drift_repairs = 4
    metrics.last_queued, metrics.last_synced = 5.5, 6.5
    metrics.changes_seen["service"] += 7
    metrics.changes_pending = {"service": 0, "endpoint": 8}
    metrics.conntrack_deleted[6] = 9
    metrics.probes["livez"][503] += 10
    assert {
        RULES + 'nftables_sync_failures_total{ip_family="IPv4"} 3.0',
        RULES + 'iptables_restore_failures_total{ip_family="IPv6"} 3.0',
        "kpx_drift_repairs_total 4.0",
        RULES + 'last_queued_timestamp_seconds{ip_family="IPv4"} 5.5',
        RULES + 'last_timestamp_seconds{ip_family="IPv4"} 6.5',
        RULES + "service_changes_total 7.0",
        RULES + "endpoint_changes_pending 8.0",
        'kubeproxy_conntrack_reconciler_deleted_entries_total{ip_family="IPv6"} 9.0',
        'kubeproxy_proxy_livez_total{code="503"} 10.0',
    } - scraped(metrics) == set()


def test_counts_can_be_set_back_and_then_count_on():
    metrics = Metrics()
    metrics.sync_failed()
    metrics.changes(services=5, slices=5)
    metrics.probed("healthz", 200)
    metrics.sync_failures = 0
    metrics.changes_seen = {"service": 2, "endpoint": 0}
    metrics.probes = {"healthz": {}, "livez": {200: 1}}
    metrics.changes(services=1, slices=1)
    metrics.probed("livez", 200)
    numbers = [metrics.sync_failures, metrics.changes_seen, metrics.probes]
    assert json.dumps(numbers) == '[0, {"service": 3, "endpoint": 1}, {"healthz": {}, "livez": {"200": 2}}]'


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda numbers: numbers.copy()])
def test_a_copy_of_the_numbers_changes_no_metric(copied):
    metrics = Metrics()
    copied(metrics.changes_seen)["service"] = 1
    copied(metrics.probes["livez"])[200] = 1
    assert (metrics.changes_seen["service"], metrics.probes["livez"][200]) == (0, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda seen, _: seen.update({"service": 0}, endpoint=9),
        lambda seen, _: operator.ior(seen, {"service": 1}),
        lambda _, probes: probes["livez"].update([200, 200, 503]),
        lambda _, probes: probes["healthz"].update({200: 4}),
        lambda _, probes: probes["livez"].subtract([503]),
        lambda _, probes: probes["livez"].clear(),
        lambda _, probes: (probes["livez"].pop(503), probes["livez"].pop(404, None)),
        lambda _, probes: probes["livez"].popitem(),
        lambda _, probes: probes["livez"].setdefault(200, 3),
        lambda _, probes: operator.delitem(probes["livez"], 503),
        lambda _, probes: operator.setitem(probes, "livez", Counter({200: 2})),
        lambda _, probes: probes.update(livez=Counter()),
    ],
)
def test_every_change_to_a_dictionary_of_numbers_does_what_it_does_to_a_plain_one(change):
    metrics = Metrics()
    metrics.changes(services=5, slices=6)
    metrics.probed("livez", 503)
    plain = {"service": 5, "endpoint": 6}, {"healthz": Counter(), "livez": Counter({503: 1})}
    assert change(metrics.changes_seen, metrics.probes) == change(*plain)
    assert (metrics.changes_seen, metrics.probes) == plain
