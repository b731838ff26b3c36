"""Reads and writes KubeProxyConfiguration v1alpha1."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import yaml

from kpx.config import values
from kpx.config.table import BY_FIELD
from kpx.documents.source import TextFile, read_file
from kpx.documents.tree import Document
from kpx.errors import InputError
from kpx.text import printable

API_VERSION = "kubeproxy.config.k8s.io/v1alpha1"
KIND = "KubeProxyConfiguration"
MAX_BYTES = 1 << 20

_SECTIONS = {field.rsplit(".", n)[0] for field in BY_FIELD for n in range(1, field.count(".") + 1)}
_ZEROS: tuple[object, ...] = (0, "0", "0s", [], {})


class ConfigFile:
    """`given` holds the checked fields that do not just ask for the default."""

    def __init__(self, path: str) -> None:
        self.data = read_file(path, MAX_BYTES)
        self.given: dict[str, Any] = {}
        self._source = TextFile(path, self.data)
        self._document = document = self._find()
        self.warnings = [
            f"{path}:{line}: {key} is given again; the last counts" for key, line in document.repeated
        ]
        for field, value in self._fields(document.value, ""):
            if field in BY_FIELD:
                self._take(field, value)
            elif field not in ("apiVersion", "kind"):
                self.warnings.append(f"{path}: unknown field {field[:100]} is ignored{_suggest(field)}")

    def error(self, field: str, reason: str) -> InputError:
        return self._source.error(self._document.line, f"{field}: {reason}", field.split("."))

    def _find(self) -> Document:
        """kubeadm's own files hold several kinds of document."""
        documents = list(self._source.documents())
        found = [d for d in documents if isinstance(d.value, dict) and d.value.get("kind") == KIND]
        if not found:
            raise self._source.error(documents[0].line if documents else 1, f"found no `kind: {KIND}`")
        if len(found) > 1:
            raise self._source.error(found[1].line, f"a second {KIND}; keep one")
        if found[0].value.get("apiVersion") != API_VERSION:
            raise self._source.error(found[0].line, f"apiVersion must be {API_VERSION}", ["apiVersion"])
        return found[0]

    def _fields(self, section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            field = prefix + (repr(name) if "." in name else name)
            if field not in _SECTIONS:
                yield field, value
            elif isinstance(value, dict):
                yield from self._fields(value, field + ".")
            elif value is not None:
                raise self.error(field, "must be a mapping of fields")

    def _take(self, field: str, value: Any) -> None:
        option = BY_FIELD[field]
        if value is None or value == "" or (option.ignored and value in _ZEROS):
            return
        try:
            # A zero period asks for the default. A zero conntrack timeout does not: it means "leave it".
            if option.type is values.PERIOD and not values.DURATION.read(value):
                return
            option.type.read(value)
        except ValueError as error:
            raise self.error(field, str(error)) from None
        self.given[field] = value


def _suggest(field: str) -> str:
    from difflib import get_close_matches

    known = {name.lower(): name for name in (*BY_FIELD, *_SECTIONS)}
    close = get_close_matches(field[:100].lower(), known, 1, 0.8)
    return f"; did you mean {known[close[0]]}?" if close else ""


def write_config(path: str, chosen: Mapping[str, Any]) -> None:
    document: dict[str, Any] = {"apiVersion": API_VERSION, "kind": KIND}
    for field, option in BY_FIELD.items():
        if not option.ignored:
            *sections, name = field.split(".")
            section = document
            for step in sections:
                section = section.setdefault(step, {})
            value = chosen.get(field, option.default)
            section[name] = copy(value)  # a shared list would be written as an alias
    try:
        with open(path, "w", encoding="utf-8") as file:
            yaml.safe_dump(document, file)
    except OSError as error:
        raise InputError(printable(f"cannot write {path}: {error.strerror}")) from None
