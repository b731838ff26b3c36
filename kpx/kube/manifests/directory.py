"""Which files of a directory are manifests."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from kpx.documents.source import TextFile, read_file
from kpx.errors import InputError
from kpx.text import printable

SUFFIXES = (".yaml", ".yml", ".json")
RENDER = "render it first, and pipe `kustomize build` or `helm template` to -f -"
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_MAX_KUSTOMIZATION = 1 << 20
_OBJECT_KEY = re.compile(r"""\b(apiVersion|kind)["']?\s*:""")

Skip = Callable[[str, str], None]  # told a path, and why it is not read


def files_in(top: str, recursive: bool, skip: Skip, *, skip_patches: bool) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(printable(f"cannot read {error.filename}: {error.strerror}"))

    patches: set[str] = set()
    found = False
    for path, directories, names in os.walk(top, onerror=refuse):
        # Hidden files are editors' and archivers' leftovers, or a mounted ConfigMap's own links.
        directories[:] = sorted(name for name in directories if recursive and not name.startswith("."))
        if "Chart.yaml" in names and "templates" in directories:
            directories.remove("templates")
            skip(os.path.join(path, "templates"), f"a chart's templates; {RENDER}")
        for name in set(_KUSTOMIZATIONS).intersection(names) if skip_patches else ():
            patches.update(_patches(os.path.join(path, name)))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                found = True
                if os.path.normpath(file := os.path.join(path, name)) in patches:
                    skip(file, f"a kustomization's patch; {RENDER}")
                else:
                    yield file
    if not found:
        advice = "" if recursive else " (-R reads subdirectories)"
        raise InputError(printable(f"{top}: holds no .yaml, .yml or .json file{advice}"))


def _kustomization(path: str) -> dict[str, Any]:
    with suppress(InputError):  # reported when its turn comes
        for document in TextFile(path, read_file(path, _MAX_KUSTOMIZATION)).documents():
            if isinstance(document.value, dict):
                return document.value
    return {}


def _patches(path: str) -> Iterator[str]:
    """They look like manifests, but hold only the fields to change."""
    for entries in map(_kustomization(path).get, ("patches", "patchesStrategicMerge")):
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(name := entry.get("path") if isinstance(entry, dict) else entry, str):
                yield os.path.normpath(os.path.join(os.path.dirname(path), name))


def rewritten_by(path: str) -> set[str]:
    """Which of "labels" and "namespace" the file sets on those beside it, if it is a kustomization."""
    fields = _kustomization(path) if os.path.basename(path) in _KUSTOMIZATIONS else {}
    meanings = {"commonLabels": "labels", "labels": "labels", "namespace": "namespace"}
    return {meaning for field, meaning in meanings.items() if fields.get(field)}


def is_for_another_tool(name: str) -> bool:
    return os.path.basename(name).startswith(("kustomization.", "Chart.", "values.", "values-"))


def is_manifest(source: TextFile, *, strict: bool) -> bool:
    """A damaged manifest counts as one, so that it is refused and not lost."""
    try:
        return any(
            _is_object(document.value, source.name) or (strict and isinstance(document.value, str))
            for document in source.documents()
        )
    except InputError:
        return (strict or source.search(_OBJECT_KEY)) and not is_for_another_tool(source.name)


def _is_object(value: Any, name: str) -> bool:
    if isinstance(value, list):
        return any(_is_object(item, name) for item in value)
    if not isinstance(value, dict):
        return False
    if is_for_another_tool(name):  # a chart's values may have a kind, and Chart.yaml has an apiVersion
        return {"apiVersion", "kind"} <= value.keys() and value["kind"] not in ("Kustomization", "Component")
    return "kind" in value or isinstance(value.get("apiVersion"), str) or {"metadata", "spec"} <= value.keys()
