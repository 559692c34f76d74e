"""The look that all figures share, and labels that stay text."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from effpath.kernels.jit import Array

Figure = dict[str, Any]
"""A plotly figure as plain data. The page has dozens, and ``go.Figure`` takes longer to check one than to draw it."""

INK, MUTED, GRID = "#1c2733", "#66737f", "#e8ecf0"
BLUE, PALE_BLUE, RED, GREEN, GREY = "#1f66a8", "#8fbce0", "#d9532c", "#1b8a6b", "#9aa5b0"
SET_COLOURS = (BLUE, RED)
FOR, AGAINST = "#e0431b", "#1668c4"
SCALE = [[i / 5, c] for i, c in enumerate(["#f3f9dc", "#c5e8b7", "#7fcdbb", "#3aa6c2", "#2166ac", "#12265e"])]
_AXIS = {
    "gridcolor": GRID,
    "linecolor": GREY,
    "showline": True,
    "zeroline": False,
    "automargin": True,
    "title": {"standoff": 10, "font": {"size": 14}},
    "ticklabelstandoff": 4,
}
TEMPLATE = {
    "layout": {
        "font": {"family": "Inter, Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 20, "r": 16, "t": 36, "b": 20},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1.01,
            "yanchor": "bottom",
            "title": {"font": {"size": 13}},
        },
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


def figure(traces: Sequence[dict[str, Any]], **layout: Any) -> Figure:
    return {"data": list(traces), "layout": {"template": TEMPLATE, "height": 380} | layout}


def titled(text: str, **axis: Any) -> dict[str, Any]:
    """An axis."""
    return {"title": {"text": text}} | axis


def notice(text: str) -> dict[str, Any]:
    """An annotation that says why a plot is empty."""
    return {"text": text, "showarrow": False, "xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}


def plain(text: str) -> str:
    """Plotly reads tags in a label as markup, and dollars as TeX."""
    return escape(text, quote=False).replace("$", "&#36;")


def labels(names: Sequence[str], most: int = 26) -> list[str]:
    """Distinct tick labels. Long names lose their end."""
    short = [name if len(name) <= most else name[: most - 1] + "…" for name in names]
    repeats = Counter(short)
    return [plain(name if repeats[name] == 1 else f"{name} [{i}]") for i, name in enumerate(short)]


def layer_labels(names: Sequence[str]) -> list[str]:
    return list(map(plain, short_layers(names, 30)))


def short_layers(names: Sequence[str], most: int) -> list[str]:
    """Distinct names. While they are long, they lose the first module that most of them have."""
    short = list(names)
    while max(map(len, short), default=0) > most:
        first, count = Counter(name.partition(".")[0] for name in short).most_common(1)[0]
        if 2 * count <= len(short) or first in short:
            break
        short = [name.removeprefix(f"{first}.") for name in short]
    short = [name if len(name) <= most else "…" + name[1 - most :] for name in short]
    repeats = Counter(short)
    return [each if repeats[each] == 1 else name for each, name in zip(short, names)]


def layer_axis(layers: int) -> dict[str, Any]:
    slanted = {"tickangle": -50, "tickfont": {"size": 10}} if layers > 8 else {}
    return titled("layer, from input to output", type="category", showgrid=False) | slanted


def depth_height(layers: int) -> int:
    return 440 if layers > 8 else 360


def compact(values: Any) -> Array:
    """More digits than a plot can show, and half as many in the page."""
    return np.asarray(values, np.float32)


def faint(colour: str, opacity: float) -> str:
    return f"rgba({', '.join(str(each) for each in bytes.fromhex(colour[1:]))}, {opacity})"
