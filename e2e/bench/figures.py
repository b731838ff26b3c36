"""Stored figures, their ratios, and how both are written."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from e2e.bench.results import Results

Unit = Callable[[float], str]


class Figure(NamedTuple):
    value: float
    capped: bool = False  # the true value is greater


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(value: float) -> str:
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{number(value * scale)} {unit}"


def megabytes(value: float) -> str:
    return f"{number(round(value / 1e6, 2))} MB"


def figure(results: Results, size: str, proxy: str, part: str, key: str = "seconds") -> Figure | None:
    """The part "peak" is the highest memory of a start, the updates and a restart."""
    if part == "peak":
        found = [figure(results, size, proxy, each, "memory") for each in ("cold", "update", "restart")]
        known = [each for each in found if each]
        return Figure(max(known).value, any(each.capped for each in known)) if known else None
    result = results.get(size, proxy, part)
    return Figure(result[key], result.get("capped", False)) if key in result else None


def show(found: Figure | None, unit: Unit) -> str:
    if not found:
        return "not measured"
    return f"over {unit(found.value)} (capped)" if found.capped else unit(found.value)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def judge(above: Figure | None, below: Figure | None, least: float = 0, most: float = 0) -> list[str]:
    """The cells for the ratio of two figures, for its one bound, and for whether it keeps to that."""
    target = f"at least {least:g}" if least else f"at most {most:g}" if most else ""
    if not above or not below or (above.capped and below.capped):
        return ["", target, target and "unknown"]
    ratio = above.value / below.value
    text = f"{'at least ' * above.capped}{'at most ' * below.capped}{number(ratio)}"
    if not target:
        return [text, "", ""]
    met = ratio >= least if least else ratio <= most
    might_rise_across = above.capped and met == bool(most)
    might_fall_across = below.capped and met == bool(least)
    return [text, target, "unknown" if might_rise_across or might_fall_across else verdict(met)]


def table(heading: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)]
    return "\n".join([f"## {heading}", "", *lines, ""])
