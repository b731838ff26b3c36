"""A stream of JSON values, read by the standard library, with the line of each object.

The YAML loader would give the lines too, but it refuses surrogate pairs and streams, and is far slower.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from kpx.documents.scalars import real_number
from kpx.documents.tree import (
    MAX_DEPTH,
    MAX_OBJECTS,
    MAX_VALUES,
    Document,
    Located,
    Malformed,
    too_deep,
    too_many_objects,
    too_many_values,
)

_NOT_SPACE = re.compile(r"[^ \t\r\n]")


def parse_json(text: str) -> list[Document]:
    # The decoder cannot be stopped halfway, so the values are counted first, by their punctuation.
    if len(text) > MAX_VALUES and sum(map(text.count, ",[{")) - text.count("{}") > MAX_VALUES:
        raise too_many_values(1, 1)
    try:
        return list(_Decoder().documents(text))
    except json.JSONDecodeError as error:
        raise Malformed(
            error.lineno, error.colno, f"not valid JSON: {error.msg.removesuffix(' at')}"
        ) from None


class _Decoder(json.JSONDecoder):
    """The outer object and its `items` go through the decoder's Python half, which tells where a value is."""

    parse_object: Callable[..., tuple[list[tuple[str, Any]], int]]
    parse_array: Callable[..., tuple[list[Any], int]]

    def __init__(self) -> None:
        super().__init__(parse_float=real_number, parse_constant=str)
        self._line, self._counted, self._objects = 1, 0, 0
        self._member_lines: list[int] = []

    def documents(self, text: str) -> Iterator[Document]:
        end = 0
        while first := _NOT_SPACE.search(text, end):
            self._count(text, first.start())
            document = Document(self._line_at(text, first.start()))
            if first[0] == "{":
                self._member_lines.clear()
                pairs, end = self.parse_object((text, first.end()), True, self._member, None, list)
                document.value = Located()
                document.value.line = document.line
                for (key, value), line in zip(pairs, self._member_lines, strict=True):
                    if key in document.value:
                        document.repeated.append((key, line))
                    document.value[key] = value
            else:
                document.value, end = self._whole(text, first.start(), 1)
            yield document

    def _member(self, text: str, start: int) -> tuple[Any, int]:
        self._member_lines.append(self._line_at(text, start))
        if text.startswith("[", start) and text.endswith('"items', 0, text.rfind('"', 0, start)):
            return self.parse_array((text, start + 1), self._item)
        return self._whole(text, start, 2)

    def _item(self, text: str, start: int) -> tuple[Any, int]:
        self._count(text, start)
        return self._whole(text, start, 3)

    def _whole(self, text: str, start: int, depth: int) -> tuple[Any, int]:
        line = self._line_at(text, start)
        try:
            value, end = self.raw_decode(text, start)
        except RecursionError:
            raise too_deep(line, _column(text, start)) from None
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise json.JSONDecodeError("A number is too long", text, start) from None
        brackets = text.count("{", start, end) + text.count("[", start, end)
        if depth - 1 + brackets > MAX_DEPTH and depth - 1 + _height(value) > MAX_DEPTH:
            raise too_deep(line, _column(text, start))
        if isinstance(value, dict):
            value = Located(value)
            value.line = line
        return value, end

    def _count(self, text: str, start: int) -> None:
        self._objects += 1
        if self._objects > MAX_OBJECTS:
            raise too_many_objects(self._line_at(text, start), _column(text, start))

    def _line_at(self, text: str, start: int) -> int:
        self._line += text.count("\n", self._counted, start)
        self._counted = start
        return self._line


def _column(text: str, start: int) -> int:
    return start - text.rfind("\n", 0, start)


def _height(value: Any) -> int:
    height, level = 0, [value]
    while nested := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        height += 1
    return height
