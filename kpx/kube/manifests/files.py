"""From the paths that were named to the objects in them, still as plain mappings."""

import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from kpx.documents.source import TextFile, read_file, read_stream
from kpx.errors import InputError
from kpx.text import printable

MAX_BYTES = 256 << 20
SUFFIXES = (".yaml", ".yml", ".json")
API_VERSIONS = {
    "Service": "v1",
    "Endpoints": "v1",
    "Node": "v1",
    "EndpointSlice": "discovery.k8s.io/v1",
    "ServiceCIDR": "networking.k8s.io/v1",
}
_SAME_SHAPE = {("ServiceCIDR", "networking.k8s.io/v1beta1")}


class Manifest(NamedTuple):
    kind: str
    body: dict[str, Any]
    source: TextFile
    line: int

    @property
    def origin(self) -> str:
        return f"{self.source.name}:{self.line}"


def manifests_in(paths: Sequence[str]) -> Iterator[Manifest]:
    """The objects of the kinds that kpx uses, in the order given."""
    for source in _sources(paths):
        for document in source.documents():
            for key, line in document.repeated:
                # kubectl would keep the last object and silently lose the others.
                raise source.error(line, f"{key[:64]} is given twice in one document; is a --- missing?")
            yield from _unpack(source, document.value, document.line)


def _sources(paths: Sequence[str]) -> Iterator[TextFile]:
    for path in dict.fromkeys(paths):
        if path == "-":
            if sys.stdin is None:
                raise InputError("cannot read standard input: it is closed")
            yield TextFile("<stdin>", read_stream(sys.stdin.buffer, "<stdin>", MAX_BYTES))
        else:
            for name in _directory(path) if os.path.isdir(path) else [path]:
                yield TextFile(name, read_file(name, MAX_BYTES))


def _directory(path: str) -> list[str]:
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        raise InputError(printable(f"cannot read {path}: {error.strerror}")) from None
    # Hidden files are editors' and archivers' droppings, or a mounted ConfigMap's own links.
    named = [os.path.join(path, n) for n in names if n.lower().endswith(SUFFIXES) and not n.startswith(".")]
    if files := [name for name in named if not os.path.isdir(name)]:
        return files
    raise InputError(printable(f"{path}: holds no .yaml, .yml or .json file (subdirectories are not read)"))


@lru_cache(maxsize=256)
def _meant(kind: str) -> str | None:
    """The kind of ours that this is or misspells: ignoring a "Servce" would silently lose it."""
    ours = {name.lower(): name for name in API_VERSIONS}
    close = get_close_matches(unicodedata.normalize("NFKC", kind).lower().strip(), ours, 1, 0.85)
    return ours[close[0]] if close else None


def _why_no_kind(source: TextFile, value: dict[str, Any]) -> str:
    if "Pulled" in value and "Digest" in value:
        return "remove the Pulled and Digest lines that helm prints for an OCI chart"
    if os.path.basename(source.name).startswith(("kustomization.", "Chart.", "values.")):
        return "render it first, and pipe `kustomize build` or `helm template` to -f -"
    return "is the file a manifest, and is it whole?"


def _unpack(
    source: TextFile, value: Any, line: int, implied: tuple[str, Any] = ("", None)
) -> Iterator[Manifest]:
    """`implied` is the kind and version of a typed list, whose items do not repeat them."""
    line = getattr(value, "line", line)
    if isinstance(value, list):
        for item in value:
            if item is not None:
                yield from _unpack(source, item, line, implied)
        return
    if not isinstance(value, dict):
        raise source.error(line, f"expected a Kubernetes object, found {repr(value)[:40]}{source.hint(line)}")
    kind, version = value.get("kind") or implied[0], value.get("apiVersion") or implied[1]
    if not kind or not isinstance(kind, str):
        raise source.error(line, f"the object has no kind; {_why_no_kind(source, value)}")
    if kind.endswith("List") and ("items" in value or kind.removesuffix("List") in API_VERSIONS):
        metadata = value.get("metadata")
        if isinstance(metadata, dict) and metadata.get("continue"):
            raise source.error(line, "this is one page of a longer list; fetch it without a limit")
        if not isinstance(value.get("items"), list | None):
            raise source.error(line, "items must be a list", ["items"])
        yield from _unpack(source, value.get("items") or [], line, (kind.removesuffix("List"), version))
    elif known := _meant(kind[:64]):
        wanted = API_VERSIONS[known]
        group = version.rpartition("/")[0] if isinstance(version, str) else ""
        if group not in ("", "core", wanted.rpartition("/")[0]):
            return  # another API's kind of the same name, such as Knative's Service
        if kind != known:
            raise source.error(line, f"kind must be spelled {known}", ["kind"])
        if version != wanted and (kind, str(version)) not in _SAME_SHAPE:
            raise source.error(line, f"the apiVersion of a {kind} must be {wanted}", ["apiVersion"])
        yield Manifest(kind, value, source, line)
