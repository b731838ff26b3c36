"""Cost against size, for each proxy."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from e2e.bench.figures import figure
from e2e.bench.plan import PEERS, Profile
from e2e.bench.results import Results
from e2e.bench.sizes import apps_of

_PANELS = (("cold", "Cold start, s", 1), ("update", "One update, ms", 1e3), ("peak", "Peak memory, MB", 1e-6))
_COLOURS = dict(zip(("kpx", *PEERS), ("#0072b2", "#e69f00", "#cc79a7"), strict=True))


def _weight(size: str) -> int:
    return sum(1 + app.endpoints for app in apps_of(size))


def draw(profile: Profile, results: Results) -> Path:
    """Writes an SVG and a PNG, and returns the first."""
    weights = {size: _weight(size) for size in (*profile.compared, profile.large[0])}
    sizes = sorted(weights, key=weights.__getitem__)
    sheet = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (part, title, scale) in zip(sheet.subplots(1, 3), _PANELS, strict=True):
        for proxy, colour in _COLOURS.items():
            found = {
                place: f for place, size in enumerate(sizes) if (f := figure(results, size, proxy, part))
            }
            axes.plot(list(found), [f.value * scale for f in found.values()], color=colour, label=proxy)
            for place, each in found.items():
                axes.plot(place, each.value * scale, "^" if each.capped else "o", color=colour)
        axes.set(title=title, yscale="log")
        axes.set_xticks(range(len(sizes)), sizes, fontsize=9)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", which="both", alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    sheet.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    sheet.supxlabel("Services x endpoints each. A triangle is a capped run: the cost is higher.", fontsize=10)
    path = results.directory / "cost.svg"
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kpx"}):
        sheet.savefig(path, metadata={"Date": None, "Creator": None})
    sheet.savefig(path.with_suffix(".png"), dpi=100)
    return path
