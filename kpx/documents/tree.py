"""What both parsers produce, and the limits they share."""

from typing import Any

MAX_DEPTH = 100
MAX_OBJECTS = 250_000  # in one file: its documents, and the items of those that are lists
MAX_VALUES = 10_000_000  # in one file
MAX_OBJECT_VALUES = 500_000  # in one YAML object, whose nodes are all in memory at once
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


class TooLarge(Malformed):
    def __init__(self, line: int, column: int, limit: int, what: str) -> None:
        super().__init__(line, column, f"more than the limit of {limit:,} {what}")


class Document:
    __slots__ = ("line", "repeated", "value")

    def __init__(self, line: int) -> None:
        self.line = line
        self.value: Any = None
        self.repeated: list[tuple[str, int]] = []  # top-level keys given again, with their lines


def too_deep(line: int, column: int) -> Malformed:
    return Malformed(line, column, f"nested more than {MAX_DEPTH} levels deep")


def too_many_objects(line: int, column: int) -> TooLarge:
    return TooLarge(line, column, MAX_OBJECTS, "objects in one file; split it")


def too_many_values(line: int, column: int) -> TooLarge:
    return TooLarge(line, column, MAX_VALUES, "values in one file; split it")
