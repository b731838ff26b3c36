"""One file: its bytes, its encoding, and its documents."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from kpx.documents.json_parser import parse_json
from kpx.documents.tree import Document, Malformed
from kpx.documents.yaml_parser import locate, parse_yaml
from kpx.errors import InputError
from kpx.text import printable

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LOOKS_LIKE_JSON = re.compile(r'\s*\{\s*"')

# What pasting and templating leave in a file. Looked for only near a syntax error, to name its cause.
_DEBRIS = (
    (re.compile(r"^ *\t", re.MULTILINE), "indent with spaces, not tabs"),
    (re.compile(r"^ *```", re.MULTILINE), "remove the Markdown fence"),
    (re.compile(r"^ *(//|/\*)", re.MULTILINE), "comments start with #"),
    (re.compile("\xa0"), "replace the no-break space (U+00A0) with a plain one"),
    (re.compile(r"\{\{"), "render the template first"),
)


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
        self.name = name
        encoding = _encoding(data)
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise self.error(line, f"not valid {encoding.upper()} text; save the file as UTF-8") from None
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
        return next((f"; {advice}" for pattern, advice in _DEBRIS if pattern.search(near)), "")

    def error(self, line: int, reason: str, path: Sequence[str | int] = ()) -> InputError:
        """Points at the field `path` of the mapping that starts on `line`."""
        line = locate(self._text, line, path) if path else line
        return InputError(printable(f"{self.name}:{line}: {reason}"))

    def _parse(self) -> Iterator[Document]:
        if not _LOOKS_LIKE_JSON.match(self._text):
            return parse_yaml(self._text)
        try:
            return iter(parse_json(self._text))
        except Malformed as as_json:
            try:
                return iter(list(parse_yaml(self._text)))  # JSON with comments, or with --- between
            except Malformed as as_yaml:
                raise as_yaml if as_yaml.line > as_json.line + 1 else as_json from None


def _encoding(data: bytes) -> str:
    for mark, encoding in _BOMS:
        if data.startswith(mark):
            return encoding
    # Without a mark, the zero byte of the first character gives UTF-16 away.
    if len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
