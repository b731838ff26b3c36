"""As much HTTP as probes and scrapers need: one request to a connection, and no request bodies."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

import msgspec

MAX_REQUEST_BYTES = 16384

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r?")
_PATH = re.compile(r"(?:https?://[^/]*)?([^?]*).*")
_GZIP = re.compile(rb"^accept-encoding:.*\bgzip *(?:,|\r?$)", re.IGNORECASE | re.MULTILINE)


class Request(NamedTuple):
    method: str
    path: str
    takes_gzip: bool = False


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[str, ...] = ()

    @classmethod
    def plain(cls, status: int) -> "Response":
        return cls(status, HTTPStatus(status).phrase.encode() + b"\n")

    @classmethod
    def json(cls, ok: bool, value: object, *headers: str) -> "Response":
        return cls(200 if ok else 503, msgspec.json.encode(value), "application/json", headers)

    def encode(self, with_body: bool = True) -> bytes:
        lines = (
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}",
            f"Content-Type: {self.content_type}",
            f"Content-Length: {len(self.body)}",
            "X-Content-Type-Options: nosniff",
            "Connection: close",
            *self.headers,
        )
        return "\r\n".join(lines).encode() + b"\r\n\r\n" + (self.body if with_body else b"")


# A handler that would hold up the loop returns a function instead, which is called on another thread.
Handler = Callable[[Request], Response | Callable[[], Response]]


def parse_request(data: bytes) -> Request | Response | None:
    """The request, or its refusal, or None while more is to come."""
    end = _END_OF_HEAD.search(data, 0, MAX_REQUEST_BYTES)
    if end is None:
        return Response.plain(431) if len(data) >= MAX_REQUEST_BYTES else None
    line = _REQUEST_LINE.fullmatch(data.lstrip().partition(b"\n")[0])
    if line is None:
        return Response.plain(400)
    path = _PATH.sub(r"\1", line[2].decode("latin-1"), count=1)
    return Request(line[1].decode(), path, bool(_GZIP.search(data, 0, end.end())))
