"""What both parsers produce, and the limits they share."""

from typing import Any

MAX_DEPTH = 100
MAX_ALIASED = 2_000_000  # values that aliases may add to one file
MAX_ALIASED_TEXT = 64 << 20


class Located(dict[str, Any]):
    """A mapping that knows the line it starts on."""

    __slots__ = ("line",)
    line: int


class Malformed(Exception):
    def __init__(self, line: int, column: int, reason: str) -> None:
        super().__init__(reason)
        self.line, self.column, self.reason = line, column, reason


class Document:
    __slots__ = ("line", "repeated", "value")

    def __init__(self, line: int) -> None:
        self.line = line
        self.value: Any = None
        self.repeated: list[tuple[str, int]] = []  # top-level keys given again, with their lines


def too_deep(line: int, column: int) -> Malformed:
    return Malformed(line, column, f"nested more than {MAX_DEPTH} levels deep")
