"""What a scenario file may say. A misspelt key is an error, so no expectation is silently lost."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

Family = Literal["IPv4", "IPv6"]
Protocol = Literal["TCP", "UDP", "SCTP"]
Fields = dict[str, Any]

DIRECTORY = Path(__file__).parent.parent / "scenarios"


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Check(_Strict):
    """One expectation, tried for each client, target, family and protocol."""

    # What to try: new connections, a held flow, an HTTP request, or the proxy's log.
    clients: str | list[str] = msgspec.field(name="from", default="client")
    to: str | list[str] = []
    flow: str = ""
    status: int = 0
    logged: list[str] = []

    address: str = ""  # the client's own, out of 198.18.0.0/15
    crowd: int = 0  # or this many such addresses
    families: list[Family] | None = None
    protocols: list[Protocol] | None = None
    hold: str = ""  # keep one flow open under this name

    reach: list[str] = []  # all of these, and no other
    within: list[str] = []  # any of these
    outcome: Literal["answered", "passed", "rejected", "dropped"] = "answered"
    source: Literal["kept", "masqueraded"] | None = None
    shares: dict[str, int] = {}  # in percent
    exact: bool = False
    sticky: bool = False  # each client always gets one endpoint, on all the targets
    remember: str = ""  # each client's endpoint, under this name
    since: str = ""  # compare with those; `moved` bounds the percentage that left an endpoint still in use
    moved: tuple[int, int] = (0, 0)
    tracked: bool = False  # the held flow's conntrack entry still exists

    ipvs: Fields = {}  # `because`, and the fields that differ on IPVS; with none, it is not checked there

    def __post_init__(self) -> None:
        if sum(map(bool, (self.to, self.flow, self.logged))) != 1:
            raise ValueError("a check needs one of to, flow and logged")
        expects = self.reach or self.within or self.shares or self.status or self.logged
        if bool(expects) != (self.outcome == "answered"):
            raise ValueError("a check needs either an outcome or what answers")
        if self.ipvs and "because" not in self.ipvs:
            raise ValueError("an IPVS exception needs its reason")

    def on(self, proxy_kind: str) -> "Check | None":
        if proxy_kind != "ipvs" or not self.ipvs:
            return self
        changes = {key: value for key, value in self.ipvs.items() if key != "because"}
        return msgspec.convert(msgspec.to_builtins(self) | changes, Check) if changes else None


class Command(_Strict):
    """A shell command on the node, and the one that undoes it when the scenario ends."""

    run: str
    undo: str = ""


class Listener(_Strict):
    host: str
    port: int
    address: str = ""


class Step(_Strict):
    """Changes, made in this order, and then what must hold."""

    steady: str = ""  # a target that must answer every new connection meanwhile
    wait: float = 0
    commands: list[Command] = []
    listen: list[Listener] = []
    node: Fields | None = None
    services: dict[str, Fields | None] = {}  # merged over the earlier fields; null deletes
    slices: dict[str, Fields | None] = {}
    objects: list[Fields] = []  # whole manifests
    delete: list[str] = []  # of those, as Kind/name
    restart: bool = False
    flood: str = ""  # a target that gets one datagram from each of 70,000 clients
    expect: list[Check] = []


class Scenario(_Strict):
    name: str
    steps: list[Step]
    flags: list[str] = []
    families: tuple[Family, ...] = ("IPv4", "IPv6")
    protocols: tuple[Protocol, ...] = ("TCP", "UDP", "SCTP")
    better: str = ""  # what kube-proxy does instead: the scenario must fail there
    kpx_only: str = ""  # why kube-proxy cannot play it
    only: Literal["nftables", "ipvs"] | None = None  # for a feature that one back end lacks
    slow_in_vm: bool = False

    def __post_init__(self) -> None:
        if not any(step.expect for step in self.steps):
            raise ValueError("a scenario needs an expectation")


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def load() -> list[Scenario]:
    scenarios = []
    for path in sorted(DIRECTORY.glob("*.yaml")):
        try:
            scenarios += msgspec.convert(yaml.load(path.read_text(), yaml.CSafeLoader), list[Scenario])
        except msgspec.ValidationError as error:
            raise ValueError(f"{path}: {error}") from None
    return scenarios
