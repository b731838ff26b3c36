"""The changes that are timed. The first packet after each one shows it, whatever endpoint that picks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from e2e.bench import manifests
from e2e.bench.calls import Call, write
from e2e.bench.loaded import Lab
from e2e.bench.sizes import TELLTALE_PORT, App, Target, dotted


@dataclass(frozen=True)
class Change:
    call: Call
    target: Target
    endpoints: frozenset[str]  # it has taken effect once one of these answers
    before: tuple[Call, ...] = ()
    after: tuple[Call, ...] = ()


def move(lab: Lab, app: App) -> Change:
    """Give every endpoint of the Service's first slice a new address."""
    addresses = lab.new_addresses(min(app.endpoints, manifests.SLICE_LIMIT))
    call = write("PUT", manifests.endpoint_slice(app, addresses))
    return Change(call, app.targets()[0], frozenset(map(dotted, addresses)))


def update(lab: Lab, _: int = 0) -> Change:
    return move(lab, lab.apps[0])


def _telltale(lab: Lab, count: int) -> Change:
    app, addresses = lab.apps[-1], lab.new_addresses(count)
    call = write("PUT", manifests.endpoint_slice(app, addresses, "telltale"))
    return Change(call, Target(app.cluster_ips[0], TELLTALE_PORT), frozenset(map(dotted, addresses)))


def replace_endpoint(lab: Lab, _: int = 0) -> Change:
    return _telltale(lab, 1)


def change_count(lab: Lab, sample: int) -> Change:
    return _telltale(lab, 2 - sample % 2)


def add_service(lab: Lab, _: int = 0) -> Change:
    """Its slice is there first, so that one call is timed."""
    app = lab.new_app(2)
    service, (its_slice,) = manifests.service(app), manifests.slices(app)
    return Change(
        write("POST", service),
        app.targets()[0],
        frozenset(map(dotted, app.addresses)),
        before=(write("POST", its_slice),),
        after=(write("DELETE", service), write("DELETE", its_slice)),
    )


def replace_with_affinity(lab: Lab, _: int = 0) -> Change:
    """The one kind of change that writes chains."""
    app = lab.new_app(2, affinity=True)
    service, (its_slice,) = manifests.service(app), manifests.slices(app)
    return replace(
        move(lab, app),
        before=(write("POST", its_slice), write("POST", service)),
        after=(write("DELETE", service), write("DELETE", its_slice)),
    )


Maker = Callable[[Lab, int], Change]
KINDS: dict[str, Maker] = {
    "update": update,
    "replace": replace_endpoint,
    "count": change_count,
    "add": add_service,
    "affinity": replace_with_affinity,
}
