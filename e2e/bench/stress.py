"""The measurements of kpx alone: under load, at rest, and while it starts."""

import itertools
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from statistics import median

from e2e.bench import changes, manifests
from e2e.bench.calls import Call, do_all, write
from e2e.bench.parts import Result, bare_watch, repeat, scrape, summary
from e2e.bench.prober import Capped
from e2e.bench.sizes import FIRST_CLIENT, App, dotted
from e2e.bench.trial import Trial
from e2e.bench.usage import cpu_seconds, settle
from e2e.lab.seal import LabError

_PAUSE = 0.02
_WITNESSES = 200  # the clients, of all that were sent, whose fate is followed


@contextmanager
def _meanwhile(action: Callable[[], object], pause: float) -> Iterator[None]:
    def run() -> None:
        while not stopping.wait(pause):
            action()

    stopping, thread = threading.Event(), threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _write_slices(trial: Trial, addresses: range, report: Connection) -> None:
    """Replace one endpoint after another at the wanted rate, or as fast as the API server goes."""
    began, sent = time.monotonic(), 0

    def calls() -> Iterator[Call]:
        nonlocal sent
        for address, app in zip(addresses, itertools.cycle(trial.lab.apps[1:-1])):
            time.sleep(max(began + sent / trial.effort.rate - time.monotonic(), 0))
            if time.monotonic() - began > trial.effort.seconds:
                return
            sent += 1
            kept = app.addresses[1 : manifests.SLICE_LIMIT]
            yield write("PUT", manifests.endpoint_slice(app, [address, *kept]))

    do_all(trial.lab.network.switch, trial.lab.cluster.certificates, calls())
    report.send(sent / (time.monotonic() - began))


def churn(trial: Trial) -> Result:
    """The delay of updates, and memory over time, while a separate process writes to all other slices."""
    trial.ensure_serving()
    lab, (rate, report) = trial.lab, multiprocessing.Pipe(duplex=False)
    addresses = lab.new_addresses(int(trial.effort.rate * trial.effort.seconds))
    writer = multiprocessing.get_context("fork").Process(
        target=_write_slices, args=(trial, addresses, report), daemon=True
    )
    writer.start()
    delays, events, memory = [], [], []
    with lab.caller() as caller, bare_watch(lab) as time_event:
        while writer.is_alive():
            delays.append(trial.time(caller, changes.replace_endpoint(lab)))
            time.sleep(_PAUSE)
            events.append(time_event(caller))
            memory.append(trial.memory.now)
            time.sleep(_PAUSE)
    if writer.exitcode:
        raise LabError("the process that writes the slices failed")
    course = [memory[(len(memory) - 1) * tenth // 10] for tenth in range(11)]
    return summary(delays) | {"rate": rate.recv(), "watch_p99": summary(events)["p99"], "course": course}


def _client(number: int, port: int = 40000) -> tuple[str, int]:
    return dotted(FIRST_CLIENT + number), port


@contextmanager
def crowded(trial: Trial, app: App, clients: int) -> Iterator[None]:
    """A UDP Service that so many clients have each sent to."""
    node, prober, (target,) = trial.site.node, trial.site.prober, app.targets()
    # This timeout is the namespace's own. The limit is the whole machine's, and is only read.
    node.sysctl("net.netfilter.nf_conntrack_udp_timeout", "900")
    if int(node.sysctl("net.netfilter.nf_conntrack_max")) < clients * 1.1:
        raise LabError(f"nf_conntrack_max leaves no room for {clients} flows: lower --flows and --pins")
    node.run("conntrack", "-F")
    objects = [manifests.service(app), *manifests.slices(app)]
    with trial.lab.caller() as caller:
        caller.do(*(write("POST", each) for each in objects))
        try:
            prober.wait_for(target, time.perf_counter(), trial.limit)
            for number in range(clients):
                prober.ask(target, source=_client(number))
            yield
        finally:
            caller.do(*(write("DELETE", each) for each in objects))
            node.run("conntrack", "-F")


def _move_crowd(trial: Trial, app: App, clients: int) -> Result:
    """Replace its endpoints, and time updates of another Service until its clients have followed."""
    settle()
    change, prober = changes.move(trial.lab, app), trial.site.prober
    waiting = list(range(0, clients, max(clients // _WITNESSES, 1)))
    delays, memory, moved = [], [trial.memory.now], 0.0
    with trial.lab.caller() as caller:
        began = time.perf_counter()
        caller.do(change.call)
        while waiting or time.perf_counter() - began < moved + 1:
            delays.append(trial.time(caller, changes.replace_endpoint(trial.lab)))
            while waiting and prober.ask(change.target, source=_client(waiting[-1])) in change.endpoints:
                waiting.pop()
                moved = time.perf_counter() - began
            if time.perf_counter() - began > trial.limit:
                raise Capped(trial.limit)
            memory.append(trial.memory.now)
            time.sleep(_PAUSE)
    return summary(delays) | {"moved": moved, "growth": max(memory) - memory[0]}


def flows(trial: Trial) -> Result:
    trial.ensure_serving()
    app, clients = trial.lab.new_app(4, protocol="UDP"), trial.effort.flows
    with crowded(trial, app, clients):
        entries = int(trial.site.node.sysctl("net.netfilter.nf_conntrack_count"))
        return _move_crowd(trial, app, clients) | {"entries": entries}


def pins(trial: Trial) -> Result:
    trial.ensure_serving()
    app, clients = trial.lab.new_app(4, protocol="UDP", affinity=True), trial.effort.pins
    with crowded(trial, app, clients):
        for number in range(0, clients, max(clients // _WITNESSES, 1)):
            sources = [_client(number, port) for port in range(40000, 40004)]
            if len({trial.site.prober.ask(app.targets()[0], 1, source) for source in sources} - {None}) != 1:
                raise LabError(f"client {number} of {clients} is not pinned")
        trial.site.node.run("conntrack", "-F")  # so that only the pins are left
        return _move_crowd(trial, app, clients) | {"entries": clients}


def idle(trial: Trial) -> Result:
    trial.ensure_serving()
    before = cpu_seconds(trial.proxy.process.pid)
    time.sleep(trial.effort.seconds)
    used = cpu_seconds(trial.proxy.process.pid) - before
    return {"share": used / trial.effort.seconds, "over": trial.effort.seconds}


def health(trial: Trial) -> Result:
    """/livez, asked throughout a cold start of its own."""
    answers: list[tuple[float, float, bool]] = []

    def ask() -> None:
        asked = time.perf_counter()
        reply = trial.site.node.get("127.0.0.1:10256", "/livez")
        if reply or answers:
            answers.append((asked, time.perf_counter() - asked, reply is not None and reply.status == 200))

    trial.new_node()
    with _meanwhile(ask, 0.05):
        began = time.perf_counter()
        seconds = trial.cold_start()
        time.sleep(0.2)
    # Later answers would time this process's own check of every Service.
    during = [answer for answer in answers if answer[0] <= began + seconds] or answers[:1]
    if not during:
        raise LabError("/livez never answered")
    result = summary([took for _, took, _ in during])
    return result | {"first": during[0][0] - began, "failures": sum(not good for _, _, good in during)}


def scraping(trial: Trial) -> Result:
    """A scrape of /metrics, and updates while one scrape follows another."""

    def timed_scrape() -> None:
        began = time.perf_counter()
        scrape(trial)
        scrapes.append(time.perf_counter() - began)

    def measure(_: int) -> float:
        time.sleep(_PAUSE)
        return trial.time(caller, changes.update(trial.lab))

    trial.ensure_serving()
    scrapes: list[float] = []
    size = len(scrape(trial))
    with trial.lab.caller() as caller, _meanwhile(timed_scrape, 0.001):
        result = repeat(trial, 100, measure)
    return result | {"scrape": median(scrapes), "bytes": size, "memory": trial.memory.peak}
