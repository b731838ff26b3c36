"""Awkward Services and busy neighbours: none of them may stall the node or fill the kernel's memory."""

import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from e2e.bench import changes, wide
from e2e.bench.calls import do_all
from e2e.bench.figures import Unit, megabytes, number, seconds
from e2e.bench.parts import Result, scrape
from e2e.bench.prober import Capped
from e2e.bench.sizes import TARGET_PORT, App, Target, dotted
from e2e.bench.trial import Trial
from e2e.bench.usage import kernel_memory, settle
from e2e.flips import FLIPS, flip
from e2e.lab import objects
from e2e.lab.api import Object
from e2e.lab.network import Network
from e2e.lab.writer import busy_writer

_RANGES, _BALANCER, _CLIENT = 5000, "198.19.200.1", "10.244.1.2/32"
# Ports, endpoints and the Service's fields. Each comes close to the limit on slots.
_HUGE: dict[str, tuple[int, int, Object]] = {
    "maglev": (14, 300, {"annotations": {"kpx/scheduler": "maglev"}}),
    "round-robin": (2000, 100, {"annotations": {"kpx/scheduler": "round-robin"}}),
    "affinity": (2000, 100, {"sessionAffinity": "ClientIP"}),
}
_NEIGHBOURS_SET = 200_000


def _metric(trial: Trial, name: str) -> float:
    return float(re.findall(rf"^kubeproxy_sync_{name}\S* (\S+)", scrape(trial), re.MULTILINE)[0])


@contextmanager
def _kernel_growth() -> Iterator[list[int]]:
    """After the block, the list holds the most by which the kernel's memory grew in it."""
    before, growth, stopping = kernel_memory(), [0], threading.Event()

    def sample() -> None:
        while not stopping.wait(0.01):
            growth[0] = max(growth[0], kernel_memory() - before)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield growth
    finally:
        stopping.set()
        thread.join()


def _until(trial: Trial, target: Target, began: float, *, connects: bool) -> float:
    """The prober knows a probe by its source port, which masquerading changes."""
    while (waited := time.perf_counter() - began) < trial.limit:
        with socket.socket() as sock:
            sock.settimeout(0.005)
            connected = not sock.connect_ex(target[:2])
        trial.site.prober.accept_all()
        if connected == connects:
            return waited
        time.sleep(0.002)
    raise Capped(trial.limit)


def source_ranges(trial: Trial) -> Result:
    """Replacing thousands of source ranges, and deleting their Service. Only the new allow the client."""

    def ranges(first: int) -> list[str]:
        return [f"{dotted(first + 4 * n)}/{31 + n % 2}" for n in range(_RANGES)]

    trial.ensure_serving()
    app, cluster, target = trial.lab.new_app(2), trial.lab.cluster, Target(_BALANCER)
    fields = {"loadBalancerSourceRanges": ranges(0x64400000), "allocateLoadBalancerNodePorts": False}
    cluster.apply(objects.endpoint_slice(app.name, list(map(dotted, app.addresses))))
    cluster.apply(objects.service(app.name, app.cluster_ips, ingress=[{"ip": _BALANCER}], **fields))
    settle()
    began = time.perf_counter()
    cluster.patch("Service", app.name, {"spec": {"loadBalancerSourceRanges": [_CLIENT, *ranges(0x64500000)]}})
    replaced = _until(trial, target, began, connects=True)
    settle()
    began = time.perf_counter()
    cluster.delete("Service", app.name)
    return {"replace": replaced, "delete": _until(trial, target, began, connects=False)}


def _huge_slices(app: App, ports: int, addresses: range) -> list[Object]:
    """A slice has at most 100 ports. Maglev gets a table for each target port."""
    listed = [{"name": f"p{n}", "port": TARGET_PORT + (ports - 1 - n) * (ports < 100)} for n in range(ports)]
    endpoints = list(map(dotted, addresses))
    return [
        objects.endpoint_slice(app.name, endpoints, listed[start : start + 100], f"{app.name}-{start}")
        for start in range(0, ports, 100)
    ]


def huge_services(trial: Trial) -> Result:
    """The slowest update of a small Service, while a huge one is added, changed and deleted."""
    trial.ensure_serving()
    lab, result = trial.lab, {}

    def meanwhile(change: Callable[[], object], is_done: Callable[[], bool]) -> None:
        thread, began = threading.Thread(target=change), time.perf_counter()
        thread.start()
        while (thread.is_alive() or not is_done()) and time.perf_counter() - began < trial.limit:
            delays.append(trial.time(caller, changes.replace_endpoint(lab)))
            time.sleep(0.02)
        thread.join()

    def serves(addresses: range) -> Callable[[], bool]:
        def is_done() -> bool:
            return trial.site.prober.ask(last_port, 0.002) in map(dotted, addresses) and not _waiting(trial)

        return is_done

    for kind, (ports, endpoints, fields) in _HUGE.items():
        app, others, delays = lab.new_app(endpoints), lab.new_addresses(endpoints), []
        last_port = Target(app.cluster_ips[0], ports)
        front = [{"name": f"p{n}", "port": n + 1} for n in range(ports)]
        lab.cluster.apply(*_huge_slices(app, ports, app.addresses))
        service, moved = (
            objects.service(app.name, app.cluster_ips, front, **fields),
            _huge_slices(app, ports, others),
        )
        with lab.caller() as caller, _kernel_growth() as growth:
            meanwhile(lambda: lab.cluster.apply(service), serves(app.addresses))  # noqa: B023
            meanwhile(lambda: lab.cluster.apply(*moved), serves(others))  # noqa: B023
            swept = time.perf_counter() + 5
            meanwhile(lambda: lab.cluster.delete("Service", app.name), lambda: time.perf_counter() > swept)  # noqa: B023
        result |= {kind: max(delays), f"{kind} kernel": growth[0]}
        settle(trial.limit)
    return result


def _waiting(trial: Trial) -> bool:
    return bool(re.search(r'^kpx_frontends\{state="pending"\} [1-9]', scrape(trial), re.MULTILINE))


def mass_update(trial: Trial) -> Result:
    """Every Service gets new endpoints while kpx is paused, so that it meets them all at once."""
    trial.ensure_serving()
    lab, process = trial.lab, trial.proxy.process
    moves = [changes.move(lab, app) for app in lab.apps[:-1]]
    process.signal(signal.SIGSTOP)
    try:
        do_all(lab.network.switch, lab.cluster.certificates, (move.call for move in moves))
        settle()
    finally:
        process.signal(signal.SIGCONT)
    with _kernel_growth() as growth:
        took = trial.site.prober.wait_for(
            moves[-1].target, time.perf_counter(), trial.limit, moves[-1].endpoints
        )
        settle()
    return {"seconds": took, "kernel": growth[0]}


def neighbour(trial: Trial) -> Result:
    """Another program loads a large set, flushes the ruleset, and writes without pause during a start."""
    trial.ensure_serving()
    node, target = trial.site.node, trial.lab.apps[-1].targets()[0]
    members = ", ".join(dotted(0x64400000 + n) for n in range(_NEIGHBOURS_SET))
    with _kernel_growth() as growth:
        node.run(
            "nft",
            "-f",
            "-",
            stdin=f"table ip other {{ set s {{ type ipv4_addr; elements = {{ {members} }}; }}; }}",
        )
        settle()
    node.run("nft", "delete table ip other")
    settle()
    code = "from kpx.kernel.nftables.library import run; run('flush ruleset')"  # nft would list it all first
    subprocess.run(node.command(sys.executable, "-c", code), check=True)
    repaired = trial.site.prober.wait_for(target, time.perf_counter(), trial.limit)
    trial.new_node()
    with busy_writer(trial.site.node):
        trial.cold_start()
        time.sleep(5)
        reloads = _metric(trial, "full_proxy_rules_duration_seconds_count") - 1
    return {"kernel": growth[0], "flush": repaired, "reloads": reloads}


def service_cidr(trial: Trial) -> Result:
    """The time that kpx spends syncing when a ServiceCIDR is added."""
    trial.ensure_serving()
    before = _metric(trial, "proxy_rules_duration_seconds_sum")
    metadata, spec = {"name": "more"}, {"cidrs": ["10.100.0.0/24"]}
    trial.lab.cluster.apply(
        {"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": metadata, "spec": spec}
    )
    settle()
    took = _metric(trial, "proxy_rules_duration_seconds_sum") - before
    trial.lab.cluster.delete("ServiceCIDR", "more")
    return {"seconds": took}


def flips(trial: Trial) -> Result:
    """First packets that met half of a change, over a thousand flips of every kind."""
    trial.close()
    packets = wrong = 0
    with Network() as net:
        for change in FLIPS.values():
            seen, allowed = flip(net, change, 1000)
            packets += seen.total()
            wrong += sum(count for fate, count in seen.items() if fate not in allowed)
    return {"wrong": wrong, "packets": packets, "kinds": len(FLIPS)}


PARTS: dict[str, Callable[[Trial], Result]] = {
    "ranges": source_ranges,
    "cidr": service_cidr,
    "mass": mass_update,
    "wide": wide.measure,  # first, or it would count the deletion of what the huge Services leave behind
    "huge": huge_services,
    "neighbour": neighbour,
    "flips": flips,
}
# The part, its result's key, the words for it, the limit and the unit.
LINES: list[tuple[str, str, str, float, Unit]] = [
    ("ranges", "replace", f"Replacing {_RANGES:,} source ranges", 1, seconds),
    ("ranges", "delete", "Deleting their Service", 1, seconds),
    *(
        ("huge", kind, f"The slowest small update beside a huge {kind} Service", 0.5, seconds)
        for kind in _HUGE
    ),
    *(
        ("huge", f"{kind} kernel", f"Kernel memory for that {kind} Service", 200e6, megabytes)
        for kind in _HUGE
    ),
    *(
        (
            "wide",
            kind,
            f"CPU for one slice of a {kind} Service of {wide.ENDPOINTS:,} endpoints",
            most,
            seconds,
        )
        for kind, most in wide.KINDS.items()
    ),
    ("wide", "few", f"The same for a plain Service of {wide.FEW} endpoints", wide.KINDS["plain"], seconds),
    ("mass", "kernel", "Kernel memory when every Service changes at once", 200e6, megabytes),
    (
        "neighbour",
        "kernel",
        f"Kernel memory when a neighbour loads {_NEIGHBOURS_SET:,} elements",
        100e6,
        megabytes,
    ),
    ("neighbour", "flush", "Repairing a flushed ruleset", 1, seconds),
    ("neighbour", "reloads", "Needless reloads in a start beside a busy writer", 1, number),
    ("cidr", "seconds", "Syncing a new ServiceCIDR", 0.05, seconds),
    ("flips", "wrong", "First packets that met half of a change", 1, number),
]
