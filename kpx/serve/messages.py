"""What a route is given, and what it answers."""

from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

import msgspec


class Request(NamedTuple):
    path: str
    takes_gzip: bool = False


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()

    @classmethod
    def plain(cls, status: int) -> "Response":
        return cls(status, HTTPStatus(status).phrase.encode() + b"\n")

    @classmethod
    def json(cls, ok: bool, value: object, *headers: tuple[str, str]) -> "Response":
        return cls(200 if ok else 503, msgspec.json.encode(value), "application/json", headers)


# A handler that would hold up other clients returns a function instead, which is called on another thread.
Handler = Callable[[Request], Response | Callable[[], Response]]
