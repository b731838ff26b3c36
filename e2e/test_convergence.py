"""Any sequence of changes leaves the kernel as a fresh sync would. nft, ipvsadm and ip are the judges."""

import json
import random
import re
from contextlib import closing

import pytest

from e2e.lab.host import Host
from e2e.lab.wait import IN_VM
from kpx.config.settings import Settings
from kpx.dataplane.backends import for_writing
from kpx.kube.objects import Snapshot
from kpx.plan.node import Host as HostFacts
from kpx.sync.flows import FlowCleaner
from kpx.sync.model import Model
from kpx.sync.reconciler import Reconciler
from kpx.sync.store import Store
from tests.histories import NODE_ADDRESSES, random_change

FACTS = HostFacts(addresses=frozenset(NODE_ADDRESSES))


@pytest.fixture
def hosts(request):
    made = [Host(name, f"converge-{request.node.callspec.id}") for name in ("changed", "fresh")]
    for host in made:
        host.ip("link set lo up")
    yield made
    for host in made:
        host.close()


def canonical(value):
    """Without handles, generation numbers and the order of elements."""
    if isinstance(value, dict):
        if "elem" in value and "name" in value:
            value = value | {
                "elem": sorted(map(str, without_large_slots(value["name"], canonical(value["elem"]))))
            }
        return {key: canonical(part) for key, part in value.items() if key not in ("handle", "comment")}
    if isinstance(value, list):
        return [canonical(part) for part in value]
    return re.sub(r"(?<=[a-z0-9])\.[123]$", "", value) if isinstance(value, str) and "-" in value else value


def without_large_slots(name, elements):
    """In a pool of over 256 endpoints each keeps the slot that it got, so only the two sets must agree."""
    if "-endpoints" not in name:
        return elements
    pairs = [(key["concat"], target) for key, target in elements]
    large = {str(key[:-1]) for key, _ in pairs if key[-1] == 256}
    return [
        part
        for key, target in pairs
        for part in ((key, (key[:-1], target)) if str(key[:-1]) in large else ((key, target),))
    ]


def kernel_state(host, mode):
    objects = json.loads(host.run("nft", "-j", "list", "ruleset").stdout)["nftables"]
    state, rules = [], {}
    for found in json.loads(re.sub(r'(?<=[a-z])\.[123]"', '"', json.dumps(canonical(objects)))):
        if rule := found.get("rule"):
            rules.setdefault((rule["family"], rule["table"], rule["chain"]), []).append(rule["expr"])
        else:
            state.append(str(found))
    state += map(str, rules.items())
    if mode == "ipvs":
        # A terminating UDP endpoint stays at weight 0 only if it had flows to keep.
        state += [
            line for line in host.run("ipvsadm", "-Sn").stdout.splitlines() if not line.endswith("-w 0")
        ]
        for listing in ("-4 rule", "-6 rule", "-4 route show table all", "-6 route show table all"):
            state += host.run("ip", *listing.split()).stdout.splitlines()
        state += host.run("ip", "-br", "address", "show", "kube-ipvs0").stdout.split()
    return sorted(state)


@pytest.mark.parametrize("seed", range(2 if IN_VM else 6))
def test_any_history_leaves_the_kernel_as_a_fresh_sync_would(hosts, proxy_kind, seed):
    rng, settings = random.Random(seed), Settings("n1", mode=proxy_kind, metrics_address=None)
    model = Model(settings, Store(), FACTS)
    with hosts[0].entered(), closing(for_writing(settings, "files")) as dataplane:
        reconciler = Reconciler(model, dataplane, FlowCleaner())
        for step in range(25 if IN_VM else 60):
            for _ in range(rng.randint(1, 4)):
                model.store.absorb(random_change(rng, large=seed % 2 and not IN_VM))
            reconciler.plan()
            assert reconciler.commit().newly_refused == {}
            if step % 3 == 0:
                assert dataplane.tend() is None
            if step % 12 == 0:
                assert dataplane.compare(model.rules, model.frontends) == []
        dataplane.finish()
        assert dataplane.compare(model.rules, model.frontends) == []

    store = model.store
    objects = (
        [*store.services.values()],
        [*store.slices.values()],
        store.node,
        [*store.service_cidrs.values()],
    )
    with hosts[1].entered(), closing(for_writing(settings, "files")) as dataplane:
        reconciler = Reconciler(
            Model(settings, Store.of(Snapshot(*objects)), FACTS), dataplane, FlowCleaner()
        )
        reconciler.plan()
        assert reconciler.commit().changed == len(model.frontends) > 0
    changed, fresh = (kernel_state(host, proxy_kind) for host in hosts)
    assert [line[:300] for line in set(changed) ^ set(fresh)] == []
    assert changed == fresh
