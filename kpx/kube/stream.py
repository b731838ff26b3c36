"""The bytes of a watch into changes."""

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from kpx.kube.decode import decode, identify
from kpx.kube.failures import ApiError, Status, refusal
from kpx.kube.objects import Changed, ObjectKind

MAX_LINE_BYTES = 32 << 20  # etcd stores no object over 1.5 MiB unless told to


class Garbled(ApiError):
    """A whole line made no sense. Resuming would meet it again, so the answer is a new list."""


class _Event(Struct, gc=False):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _Version(Struct, rename="camel", gc=False):
    resource_version: str


class _Versioned(Struct, gc=False):
    metadata: _Version


_EVENT = msgspec.json.Decoder(_Event)
_VERSIONED = msgspec.json.Decoder(_Versioned)
_REMEDY = "check any proxy or load balancer in front of the API server"


def changes(kind: ObjectKind, chunks: Iterable[bytes]) -> Iterator[tuple[str, Changed | None]]:
    """Each event's resourceVersion and change (None for a bookmark). Raises only ApiError."""
    for line in _lines(kind, chunks):
        try:
            event = _EVENT.decode(line)
            if event.type == "ERROR":
                raise refusal(Status.parse(event.object), "the API server", f"watch {kind}s")
            version = _VERSIONED.decode(event.object).metadata.resource_version
        except (ValueError, RecursionError):
            version = ""
        if not version:
            raise Garbled(f"the {kind} watch sent a line that is not an event: {_REMEDY}")
        if event.type == "BOOKMARK":
            yield version, None
        elif event.type == "DELETED":
            yield version, Changed(kind, identify(kind, event.object), None)
        else:
            new = decode(kind, event.object)
            yield version, Changed(kind, new.id, new)


def _lines(kind: ObjectKind, chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        *whole, rest = chunk.split(b"\n")
        if whole and pending:
            whole[0] = bytes(pending) + whole[0]
            pending.clear()
        yield from (line for line in whole if line.strip())
        pending += rest
        if len(pending) > MAX_LINE_BYTES:
            raise Garbled(f"the {kind} watch sent a line of over {MAX_LINE_BYTES >> 20} MiB: {_REMEDY}")
    if pending.strip():
        raise ApiError(f"the {kind} watch was cut in the middle of an event: {_REMEDY}")
