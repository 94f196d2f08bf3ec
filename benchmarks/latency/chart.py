"""Draws times as horizontal bars, for the docs."""

import math
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ..harness.report import figure

# The background is the page's own, so each colour has to stand out from both white and near black.
_INK, _OURS, _PEER = "#737b85", "#2f81f7", "#8c959f"
_STYLE = {
    "font.size": 11,
    "svg.fonttype": "none",  # Glyphs as paths would make the file several times larger.
    "svg.hashsalt": "warmgraph",  # so that the same figures give the same file
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def draw(milliseconds: Mapping[str, float], caption: str, path: Path) -> None:
    """Save a bar for each row's time, on a log scale, as the SVG file `path`."""
    titles = sorted(milliseconds, key=milliseconds.__getitem__, reverse=True)
    values = [milliseconds[title] for title in titles]
    colours = [_OURS if title.startswith("warmgraph") else _PEER for title in titles]
    with matplotlib.rc_context(_STYLE):
        chart = Figure(figsize=(8, 0.9 + 0.34 * len(titles)), layout="constrained")
        axes = chart.subplots()
        bars = axes.barh(titles, values, height=0.62, color=colours, log=True)
        axes.bar_label(bars, [figure(value) for value in values], padding=4)
        axes.set_xlim(10 ** math.floor(math.log10(min(values) / 2)), 2.5 * max(values))
        axes.set_xlabel(caption)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.grid(axis="x", color=_INK, alpha=0.25)
        axes.set_axisbelow(True)
        axes.spines[:].set_visible(False)
        chart.savefig(path, transparent=True, metadata={"Date": None})
