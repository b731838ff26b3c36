"""Builds values from libyaml's events.

PyYAML's loader is several times slower, recurses without bound, and cannot limit alias expansion.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import yaml
from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent

from kpx.documents.scalars import Scalar, as_key, resolve
from kpx.documents.tree import (
    MAX_ALIASED,
    MAX_ALIASED_TEXT,
    MAX_DEPTH,
    Document,
    Located,
    Malformed,
    too_deep,
)

_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}


def parse_yaml(text: str) -> Iterator[Document]:
    try:
        yield from _Builder(text).documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
        if "nesting depth" in str(error.problem):  # newer libyaml has a limit too, and looks ahead
            raise too_deep(line, column) from None
        reason = f"{error.problem} {error.context or ''}".strip()
        if error.context_mark and error.context_mark.line + 1 != line:
            reason += f" that starts on line {error.context_mark.line + 1}"
        raise Malformed(line, column, f"not valid YAML: {reason}") from None
    except yaml.reader.ReaderError as error:
        before = text[: max(text.find(chr(error.character)), 0)]
        reason = f"not valid YAML: character U+{error.character:04X} is not allowed"
        raise Malformed(before.count("\n") + 1, len(before) - before.rfind("\n"), reason) from None
    except UnicodeError:
        raise Malformed(1, 1, "not valid YAML: a tag or an escape is not Unicode") from None


def _at(event: Any) -> tuple[int, int]:
    return event.start_mark.line + 1, event.start_mark.column + 1


class _Builder:
    def __init__(self, text: str) -> None:
        self._next = _Parser(text).get_event
        self._plain: dict[str, Scalar] = {}  # also shares one string among all its repeats
        self._anchors: dict[str, Any] = {}
        self._aliased = self._aliased_text = 0
        self._document = Document(1)

    def documents(self) -> Iterator[Document]:
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                first = self._next()
                self._anchors.clear()
                self._document = Document(_at(first)[0])
                self._document.value = self._value(first, 1)
                yield self._document

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        value: Any
        if kind is ScalarEvent:
            value = text = event.value
            if (event.tag is None and not event.style) or event.tag in _TYPED_TAGS:
                try:
                    value = self._plain[text]
                except KeyError:
                    value = self._plain[text] = resolve(text)
        elif kind is AliasEvent:
            if event.anchor not in self._anchors:
                raise Malformed(*_at(event), f"alias *{event.anchor[:64]} has no complete anchor before it")
            self._charge(self._anchors[event.anchor], depth, event)
            return self._anchors[event.anchor]
        elif depth > MAX_DEPTH:
            raise too_deep(*_at(event))
        elif kind is MappingStartEvent:
            value = self._mapping(event, depth)
        else:
            value = []
            while type(item := self._next()) is not SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, start: Any, depth: int) -> Located:
        mapping = Located()
        mapping.line = start.start_mark.line + 1
        while type(event := self._next()) is not MappingEndEvent:
            key = self._value(event, depth + 1)
            if type(key) is not str:
                if isinstance(key, dict | list):
                    raise Malformed(*_at(event), "a key must be text")
                key = as_key(key)
            value = self._value(self._next(), depth + 1)
            if key == "<<" and not getattr(event, "style", None):
                _merge(mapping, value, event)
                continue
            if depth == 1 and key in mapping:
                self._document.repeated.append((key, _at(event)[0]))
            mapping[key] = value
        return mapping

    def _charge(self, value: Any, depth: int, alias: Any) -> None:
        """Count what an alias expands to, since whoever reads the value will walk all of it."""
        level = [value]
        while level:
            self._aliased += len(level)
            self._aliased_text += sum([len(item) for item in level if type(item) is str])
            if self._aliased > MAX_ALIASED or self._aliased_text > MAX_ALIASED_TEXT:
                limits = f"{MAX_ALIASED:,} values or {MAX_ALIASED_TEXT >> 20} MiB"
                raise Malformed(*_at(alias), f"aliases expand to more than {limits}")
            nested = [item for item in level if isinstance(item, dict | list)]
            if nested and depth > MAX_DEPTH:
                raise too_deep(*_at(alias))
            level = [child for item in nested for child in item]
            level += [child for item in nested if isinstance(item, dict) for child in item.values()]
            depth += 1


def _merge(mapping: Located, value: Any, event: Any) -> None:
    """As in kubectl, a merge replaces the keys written before it, and the first of several wins."""
    for other in reversed(value) if isinstance(value, list) else [value]:
        if not isinstance(other, dict):
            raise Malformed(*_at(event), "<< takes a mapping or a list of mappings")
        mapping.update(other)


def locate(text: str, line: int, path: Sequence[str | int]) -> int:
    """The line of a field inside the mapping that starts on `line`, or of the nearest one above it.

    It parses again, so it is for reporting an error.
    """
    try:
        events = yaml.parse(text, _Parser)
        event: Any = next(e for e in events if type(e) is MappingStartEvent and _at(e)[0] >= line)
        for step in path:
            if not isinstance(event, yaml.CollectionStartEvent):
                break
            keyed, index = type(event) is MappingStartEvent, 0
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                event = next(events) if keyed else child
                if step == (getattr(child, "value", None) if keyed else index):
                    line = _at(child)[0]
                    break
                _skip(event, events)
                index += 1
            else:
                break
    except (yaml.YAMLError, StopIteration):
        pass  # JSON that is not also YAML
    return line


def _skip(event: Any, events: Iterator[Any]) -> None:
    depth = int(isinstance(event, yaml.CollectionStartEvent))
    while depth:
        event = next(events)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
