"""Keeps users' text as text wherever it is shown."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache


def printable(text: str) -> str:
    """Escape line breaks, terminal codes and direction overrides."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Rounded, for people."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


@lru_cache(maxsize=256)  # thousands of frontends share the moment of one sync
def timestamp(unix_time: float) -> str:
    """RFC 3339, in UTC."""
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def some(items: Iterable[str], limit: int = 5) -> str:
    """Join the first few items, so that a message stays one readable line."""
    every = list(items)
    rest = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(every[:limit]) + rest
