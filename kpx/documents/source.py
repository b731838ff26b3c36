"""One file: its bytes, its encoding, and its documents."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from kpx.documents.json_parser import parse_json
from kpx.documents.tree import Document, Malformed, TooLarge
from kpx.documents.yaml_parser import locate, parse_yaml
from kpx.errors import InputError
from kpx.text import printable

_LOOKS_LIKE_JSON = re.compile(r'\s*\{\s*"')
_RENDER = "render the template first"

# What pasting and templating leave in a file. Looked for only near a syntax error, to name its cause.
_DEBRIS = (
    (re.compile(r"^ *\t", re.MULTILINE), "indent with spaces, not tabs"),
    (re.compile(r"^ *```", re.MULTILINE), "remove the Markdown fence"),
    (re.compile(r"^ *(//|/\*)", re.MULTILINE), "comments start with #"),
    (re.compile("\xa0"), "replace the no-break space (U+00A0) with a plain one"),
    (re.compile(r"\{\{"), _RENDER),
)
_HELM_ACTION = re.compile(r"\{\{-? *(\.Values|\.Release|\.Chart|include |template |define |if |range |with )")


def read_file(path: str, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return read_stream(file, path, limit)
    except (OSError, ValueError) as error:
        raise InputError(printable(f"cannot read {path}: {getattr(error, 'strerror', error)}")) from None


def read_stream(stream: BinaryIO, name: str, limit: int) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(printable(f"{name}: larger than the limit of {limit >> 20} MiB"))
    return data


class TextFile:
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size = name, len(data)
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
            raise self.error(
                line, f"not valid {error.encoding.upper()} text; save the file as UTF-8"
            ) from None
        if "\r" in text:
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        # Files joined with cat keep each one's byte order mark. DOS editors end a file with Ctrl-Z.
        self._text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")

    def documents(self) -> Iterator[Document]:
        """Every document that is not empty."""
        try:
            yield from (document for document in self._parse() if document.value is not None)
        except Malformed as error:
            reason = error.reason + self.hint(error.line)
            raise InputError(printable(f"{self.name}:{error.line}:{error.column}: {reason}")) from None

    def hint(self, line: int) -> str:
        """The likely cause of a fault on or just above that line, to append to a message."""
        near = "\n".join(text[:500] for text in self._text.split("\n", line)[max(line - 3, 0) : line])
        advice = next((advice for pattern, advice in _DEBRIS if pattern.search(near)), None)
        return f"; {advice or _RENDER}" if advice or self.search(_HELM_ACTION) else ""

    def search(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(self._text))

    def error(self, line: int, reason: str, path: Sequence[str | int] = ()) -> InputError:
        """Points at the field `path` of the mapping that starts on `line`."""
        line = locate(self._text, line, path) if path else line
        return InputError(printable(f"{self.name}:{line}: {reason}"))

    def _parse(self) -> Iterator[Document]:
        if not _LOOKS_LIKE_JSON.match(self._text):
            return parse_yaml(self._text)
        try:
            return iter(parse_json(self._text))
        except TooLarge:
            raise
        except Malformed as as_json:
            try:
                return iter(list(parse_yaml(self._text)))  # JSON with comments, or with --- between
            except Malformed as as_yaml:
                further = isinstance(as_yaml, TooLarge) or as_yaml.line > as_json.line + 1
                raise as_yaml if further else as_json from None
