"""Reads what `kpx explain` is asked about."""

import re
from difflib import get_close_matches
from typing import NamedTuple

from kpx.diagnose.clients import KINDS
from kpx.diagnose.report import ClientKind
from kpx.errors import InputError
from kpx.frontend import Key
from kpx.kube.objects import Service
from kpx.net import ANY, PROTOCOLS, parse_address
from kpx.sync.store import Store
from kpx.text import some

_ADDRESS = re.compile(
    r"(?:\[(?P<six>[^\]]*)\]|(?P<four>[\d.]*)):(?P<port>\w{1,16})(?:/(?P<protocol>\w*))?", re.ASCII
)
_NAME = re.compile(r"(?:(?P<namespace>[\w-]+)/)?(?P<name>[\w-]+)", re.ASCII)
_DNS_NAME = re.compile(r"(?P<name>[a-z][\w-]*)\.(?P<namespace>[\w-]+)(?:\.svc(?:\.[\w.-]*)?)?", re.ASCII)
_FORMS = (
    "NAMESPACE/NAME, ADDRESS:PORT[/PROTOCOL] or :NODEPORT, such as shop/db, 10.96.0.10:53/udp or [fd00::1]:80"
)


class Name(NamedTuple):
    namespace: str | None
    name: str


def parse_target(text: str, namespace: str | None = None) -> Key | Name:
    text = text.strip()
    if found := _ADDRESS.fullmatch(text):
        host, port, protocol = found["six"] or found["four"], found["port"], found["protocol"] or "TCP"
        if not port.isdigit() or not 0 < int(port) < 65536:
            raise InputError(f"{port!r} is not a port: give a number from 1 to 65535")
        if protocol.upper() not in PROTOCOLS:
            raise InputError(f"{protocol[:64]!r} is not a protocol: give TCP, UDP or SCTP")
        try:
            return Key(parse_address(host) if host else ANY[4], PROTOCOLS[protocol.upper()], int(port))
        except ValueError as error:
            raise InputError(str(error)) from None
    if len(text) < 320 and (found := _NAME.fullmatch(text) or _DNS_NAME.fullmatch(text)):
        if namespace and found["namespace"] not in (None, namespace):
            raise InputError(f"{text} is not in namespace {namespace[:64]}: leave out -n")
        return Name(found["namespace"] or namespace, found["name"])
    raise InputError(f"cannot explain {text[:64]!r}: give {_FORMS}")


def parse_source(text: str) -> ClientKind | bytes:
    for kind in KINDS:
        if text.strip().lower() == kind:
            return kind
    try:
        return parse_address(text.strip().removeprefix("[").removesuffix("]"))
    except ValueError as error:
        raise InputError(f"--from: {error}, nor one of {', '.join(KINDS)}") from None


def find_service(store: Store, wanted: Name) -> Service:
    """A name without a namespace will do when only one Service has it."""
    title = "/".join(filter(None, wanted))
    namesakes = sorted(name for name in store.services if name.partition("/")[2] == wanted.name)
    if title in store.services:
        return store.services[title]
    if broken := store.unusable.get(("Service", title)):
        raise InputError(f"Service {title} cannot be read, so kpx leaves it out: {broken.reason}")
    if not wanted.namespace and len(namesakes) == 1:
        return store.services[namesakes[0]]
    if not wanted.namespace and namesakes:
        raise InputError(f"several Services are named {title}: choose from {some(namesakes)}")
    near = namesakes or get_close_matches(title, store.services, 3, 0.75 if wanted.namespace else 0.5)
    hint = f"Did you mean {some(near)}?" if near else "`kpx list` shows them all"
    raise InputError(f"there is no Service {title}. {hint}")
