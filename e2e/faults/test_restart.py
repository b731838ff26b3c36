"""kpx is stopped or killed, and comes back, perhaps changed."""

import re
import signal
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest

from e2e.faults.deployment import (
    STEADY,
    WEB,
    A,
    B,
    C,
    change_everything,
    differences,
    health,
    must_answer,
    reaches,
    sees_every_change,
    service,
    unharmed,
)
from e2e.lab.addresses import twin
from e2e.lab.probe import TIMEOUT, hold, long_udp_timeout, probe
from e2e.lab.released import released_source
from e2e.lab.wait import until

pytestmark = pytest.mark.usefixtures("deployment")
STICKY, HASHED = "10.96.1.5", "10.96.1.6"
PINNED, MAGLEV = ((address, f"[{twin(address)}]") for address in (STICKY, HASHED))


@pytest.fixture(autouse=True)
def sticky(cluster):
    cluster.apply(*service("sticky", STICKY, A, B, C, sessionAffinity="ClientIP"))


@contextmanager
def undisturbed(net, steered=PINNED):
    """New connections succeed, open flows stay as they are, and each client keeps its `steered` endpoints."""

    def pins():
        return [
            probe(net.client, f"{to}:80", source=twin(s) if ":" in to else s, timeout=10 * TIMEOUT).endpoint
            for to in steered
            for s in (f"198.18.0.{n}" for n in range(1, 13))
        ]

    with unharmed(net), ExitStack() as stack:
        protocols = ["TCP", *["UDP"] * 8]
        with long_udp_timeout(net.node):
            flows = [stack.enter_context(hold(net.client, f"{STEADY}:80", each)) for each in protocols]
        pinned = pins()
        assert all(pinned)
        yield
        assert [flow.ask(10 * TIMEOUT) for flow, _ in flows] == [first for _, first in flows]
        # A different order, so that round robin cannot pass for affinity.
        probe(net.client, f"{STICKY}:80", source="198.18.1.1", timeout=10 * TIMEOUT)
        assert pins() == pinned


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, signal.SIGKILL],
    ids=["TERM", "KILL"],
)
@pytest.mark.slow_in_vm
def test_a_restart_disturbs_nothing_and_applies_what_was_missed(net, cluster, start_proxy, number):
    proxy = start_proxy()
    with undisturbed(net):
        assert proxy.stop(number) == (0 if number == signal.SIGTERM else -number)
        change_everything(cluster)
        reaches(net, WEB, A)
        proxy.start()
        sees_every_change(net)


@pytest.mark.slow_in_vm
@pytest.mark.parametrize("fault", ["kill-after-write", "terminate-after-write"])
def test_a_signal_after_any_write_of_a_sync_disturbs_nothing(net, cluster, faulty, fault):
    faulty.start()
    with undisturbed(net):
        for writes in count(1):
            faulty.stop()
            cluster.apply(*service("web", WEB, [A, B, C][writes % 3]))
            faulty.switch(fault, writes)
            faulty.start(wait=False)
            until(
                lambda: not faulty.process.running or health(net.node, "/readyz") == 200, "an end or a sync"
            )
            if faulty.process.running:
                break
            must_answer(net, WEB)
        assert writes > 2
        faulty.stop()
        faulty.switch(fault, "")
        faulty.start()
        reaches(net, WEB, [A, B, C][writes % 3])
    assert not differences(faulty)


@pytest.mark.slow_in_vm
def test_a_change_of_configuration_disturbs_nothing(net, cluster, start_proxy):
    def source():
        return probe(net.pod1, f"{WEB}:80", timeout=10 * TIMEOUT).source

    first = start_proxy()
    with undisturbed(net):
        assert source() == net.pod1.address()
        first.stop()
        change_everything(cluster)
        start_proxy("--masquerade-all", "--nodeport-addresses=0.0.0.0/0")
        sees_every_change(net)
        assert source() != net.pod1.address()


@pytest.mark.slow_in_vm
@pytest.mark.parametrize(("version", "layout"), [("0.1.0", 1), ("0.2.0", 2)])
def test_a_rollback_to_a_release_and_the_upgrade_from_it_disturb_nothing(
    net, cluster, start_proxy, version, layout
):
    def names():
        """Of sets, maps and chains, without their generation."""
        ruleset = net.node.run("nft", "--terse", "list", "ruleset").stdout
        return set(re.findall(r"^\t((?:set|map|chain) \S+?)(?:\.\d+)? \{", ruleset, re.MULTILINE))

    cluster.apply(*service("hashed", HASHED, A, B, C, annotations={"kpx/scheduler": "maglev"}))
    flags = ["--drop-out-of-window"] * (layout == 2)  # which had a set of its own there
    proxy = start_proxy(*flags)
    ours = names()
    assert ours
    # A release cannot find the pins of a later layout. IPVS keeps its own.
    with undisturbed(net, MAGLEV + PINNED * (proxy.kind == "ipvs")):
        proxy.stop()
        released = start_proxy(*flags, env={"PYTHONPATH": str(released_source(version))})
        assert f"kpx {version} on node" in released.logs()
        assert f"layout={layout}" in net.node.run("nft", "list", "chain", "ip", "kpx", "about").stdout
    with undisturbed(net, MAGLEV + PINNED):
        released.stop()
        change_everything(cluster)
        proxy.start()
        sees_every_change(net)
        until(lambda: names() == ours, "the release's layout to be removed")
        proxy.restart()
    assert not differences(proxy)


@pytest.mark.slow_in_vm
def test_a_second_writer_says_why_it_stops_and_a_dry_run_still_works(net, start_proxy):
    proxy = start_proxy()
    other_ports = ["--healthz-bind-address=127.0.0.1:20256", "--metrics-bind-address=127.0.0.1:20249"]
    flags = [*proxy.arguments(), "--masquerade-all"]
    with undisturbed(net):
        for command in (
            ["run", *flags],
            ["run", *flags, *other_ports],
            ["sync", "--once", *flags],
            ["cleanup"],
        ):
            second = net.node.run("kpx", *command, check=False)
            assert second.returncode == 1
            assert f"another kpx (pid {proxy.process.pid})" in second.stderr
        assert WEB in net.node.run("kpx", "sync", "--once", "--dry-run", *flags).stdout
    assert not differences(proxy)
