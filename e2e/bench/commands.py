"""The commands that ask the daemon: each from the start of its process to its end."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from statistics import median

from e2e.bench import changes
from e2e.bench.figures import megabytes, seconds, verdict
from e2e.bench.parts import Result
from e2e.bench.stress import crowded
from e2e.bench.trial import Trial
from e2e.lab.seal import LabError

_RUNS, _TARGET = 3, 1
_TIMED = ("explain", "list", "diff", "status", "history")


def _run(trial: Trial, *arguments: str) -> tuple[float, int, bytes]:
    """Seconds, peak memory and the end of the output."""
    began, tail = time.perf_counter(), b""
    command = trial.site.node.command("kpx", *arguments)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        peak = 0
        while chunk := os.read(child.stdout.fileno(), 1 << 16):
            tail, peak = (tail + chunk)[-(1 << 16) :], max(peak, _peak(child.pid))
    if child.returncode:
        raise LabError(f"kpx {' '.join(arguments)} exited {child.returncode}: {tail[-500:]!r}")
    return time.perf_counter() - began, peak, tail


def _peak(pid: int) -> int:
    with open(f"/proc/{pid}/status") as status:
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)


def commands(trial: Trial) -> Result:
    """The median time of each, and the delay of updates while `kpx list` runs."""
    trial.ensure_serving()
    app = trial.lab.apps[len(trial.lab.apps) // 2]
    targets = {"explain": [f"{app.namespace}/{app.name}"]}
    result: Result = {
        name: median(_run(trial, name, *targets.get(name, ()))[0] for _ in range(_RUNS)) for name in _TIMED
    }
    delays = []
    with trial.lab.caller() as caller:
        for _ in range(_RUNS):
            command = trial.site.node.command("kpx", "list")
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
                while child.poll() is None:
                    delays.append(trial.time(caller, changes.update(trial.lab)))
                    time.sleep(0.02)
    return result | {"seconds": median(delays), "worst": max(delays)}


def list_flows(trial: Trial) -> Result:
    """`kpx flows` over a full conntrack table."""
    trial.ensure_serving()
    app = trial.lab.new_app(2, protocol="UDP")
    with crowded(trial, app, trial.effort.flows):
        name = f"{app.namespace}/{app.name}"
        took, _, output = _run(trial, "flows", name, "-o", "json")
        each, memory, _ = _run(trial, "flows", name, "--each")
    return {"seconds": took, "each": each, "memory": memory, "entries": json.loads(output)["connections"]}


PARTS = {"commands": commands, "kpx-flows": list_flows}


def rows(asked: Result, listed: Result) -> Iterator[list[str]]:
    for name in _TIMED if "worst" in asked else ():
        yield [
            f"`kpx {name}`",
            seconds(asked[name]),
            f"under {seconds(_TARGET)}",
            verdict(asked[name] < _TARGET),
        ]
    if "worst" in asked:
        yield ["One update during `kpx list`, median", seconds(asked["seconds"]), "", ""]
        yield ["The slowest such update", seconds(asked["worst"]), "", ""]
    if "each" in listed:
        yield [f"`kpx flows`, {listed['entries']:,} connections", seconds(listed["seconds"]), "", ""]
        yield ["The same with `--each`", seconds(listed["each"]), "", ""]
        yield ["Its peak memory", megabytes(listed["memory"]), "", ""]
