"""What one slice's change costs in a Service of very many endpoints."""

import random
import time
from pathlib import Path
from statistics import median

from e2e.bench import manifests
from e2e.bench.calls import write
from e2e.bench.parts import Result
from e2e.bench.trial import Trial
from e2e.bench.usage import settle
from e2e.lab.api import Object

ENDPOINTS, FEW, _CHANGES = 20_000, 10, 9
KINDS = {"plain": 0.010, "weighted": 0.112, "maglev": 0.198}  # with the processor time that each may take


def _processor_time(pid: int) -> float:
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def _cost(trial: Trial, kind: str, endpoints: int = ENDPOINTS) -> float:
    app, pid, size = trial.lab.new_app(endpoints), trial.proxy.process.pid, manifests.SLICE_LIMIT
    scattered = random.Random(1).sample(app.addresses, endpoints)  # as the pods of many nodes are
    pages = [scattered[start : start + size] for start in range(0, endpoints, size)]

    def page(number: int) -> Object:
        made = manifests.endpoint_slice(app, pages[number], f"v4-{number}")
        if kind == "weighted":
            made["metadata"]["annotations"]["kpx/weight"] = str(10 + number % 3 * 20)
        return made

    service, samples = manifests.service(app), []
    if kind == "maglev":
        service["metadata"]["annotations"]["kpx/scheduler"] = "maglev"
    with trial.lab.caller() as caller:
        caller.do(*(write("POST", page(number)) for number in range(len(pages))), write("POST", service))
        settle(trial.limit)
        for number in range(_CHANGES):
            changed = number % len(pages)
            pages[changed][:1] = trial.lab.new_addresses(number % 3)  # one fewer, as many, or one more
            before = _processor_time(pid)
            caller.do(write("PUT", page(changed)))
            time.sleep(0.25 if kind == "plain" else 2)  # what a change replaced is deleted later
            settle(trial.limit, 0.1)
            samples.append(_processor_time(pid) - before)
        caller.do(write("DELETE", service), *(write("DELETE", page(number)) for number in range(len(pages))))
    settle(trial.limit)
    return median(samples)


def measure(trial: Trial) -> Result:
    """The whole daemon's processor time, in every thread and in the kernel."""
    trial.ensure_serving()
    return {"few": _cost(trial, "plain", FEW)} | {kind: _cost(trial, kind) for kind in KINDS}
