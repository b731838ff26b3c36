"""Pools on both sides of each size at which nftables draws from another range of slots."""

import pytest

from e2e.lab.objects import endpoint_slice, service
from e2e.lab.probe import TIMEOUT, probe
from e2e.lab.wait import until

pytestmark = [pytest.mark.proxies("nftables"), pytest.mark.slow_in_vm]


def test_every_endpoint_gets_its_share_as_a_pool_grows_and_shrinks(net, cluster, proxy):
    cluster.apply(service("wide", "10.96.9.1"))
    for round_, size in enumerate((8, 9, 65, 64, 1)):
        # Another port each round tells the new pool from the last.
        port = (8080, 8081)[round_ % 2]
        addresses = [f"10.244.2.{n}" for n in range(2, 2 + size)]
        cluster.apply(endpoint_slice("wide", addresses, ports=[{"port": port}]))
        until(lambda port=port: probe(net.pod1, "10.96.9.1:80").endpoint.endswith(f":{port}"), "the new pool")
        seen = [probe(net.pod1, "10.96.9.1:80", timeout=10 * TIMEOUT).endpoint for _ in range(40 * size)]
        assert set(seen) == {f"{address}:{port}" for address in addresses}
        # Chi-squared, which a fair draw exceeds less than once in a million runs.
        assert sum((seen.count(e) - 40) ** 2 / 40 for e in set(seen)) < 2 * size + 30
