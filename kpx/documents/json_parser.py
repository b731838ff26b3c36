"""A stream of JSON values. Only the outer object and its `items` are walked here, to learn their lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kpx.documents.scalars import real_number
from kpx.documents.tree import MAX_DEPTH, Document, Located, Malformed, too_deep

_SPACE = re.compile(r"[ \t\r\n]*")
_decode = json.JSONDecoder(parse_float=real_number, parse_constant=str).raw_decode


def parse_json(text: str) -> list[Document]:
    try:
        return list(_Cursor(text).documents())
    except json.JSONDecodeError as error:
        raise Malformed(
            error.lineno, error.colno, f"not valid JSON: {error.msg.removesuffix(' at')}"
        ) from None


class _Cursor:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = self._counted = 0
        self._lines = 1

    def documents(self) -> Iterator[Document]:
        while first := self._peek():
            document = Document(self._line())
            document.value = self._outer(document) if first == "{" else self._value(1)
            yield document

    def _outer(self, document: Document) -> Located:
        mapping = Located()
        mapping.line = document.line
        for _ in self._members("}"):
            if self._peek() != '"':
                raise json.JSONDecodeError("Expecting a name in double quotes", self._text, self._at)
            key = self._value(2)
            if key in mapping:
                document.repeated.append((key, self._line()))
            self._take(":")
            if key == "items" and self._peek() == "[":
                mapping[key] = [self._value(3) for _ in self._members("]")]
            else:
                mapping[key] = self._value(2)
        return mapping

    def _members(self, closer: str) -> Iterator[None]:
        self._at += 1
        if self._peek() != closer:
            yield
            while self._peek() != closer:
                self._take(",")
                yield
        self._at += 1

    def _value(self, depth: int) -> Any:
        self._peek()
        text, start, line = self._text, self._at, self._line()
        try:
            value, self._at = _decode(text, start)
        except RecursionError:
            raise too_deep(line, start - text.rfind("\n", 0, start)) from None
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise json.JSONDecodeError("A number is too long", text, start) from None
        brackets = text.count("{", start, self._at) + text.count("[", start, self._at)
        if depth - 1 + brackets > MAX_DEPTH and depth - 1 + _height(value) > MAX_DEPTH:
            raise too_deep(line, start - text.rfind("\n", 0, start))
        if isinstance(value, dict):
            value = Located(value)
            value.line = line
        return value

    def _peek(self) -> str:
        if space := _SPACE.match(self._text, self._at):
            self._at = space.end()
        return self._text[self._at : self._at + 1]

    def _take(self, wanted: str) -> None:
        if self._peek() != wanted:
            raise json.JSONDecodeError(f"Expecting {wanted!r}", self._text, self._at)
        self._at += 1

    def _line(self) -> int:
        self._lines += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._lines


def _height(value: Any) -> int:
    height, level = 0, [value]
    while nested := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        height += 1
    return height
