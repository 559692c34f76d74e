"""Jaccard indices beside their noise floors, and two checkpoints layer by layer."""

from typing import Any

import numpy as np

from effpath.analysis.groups.comparison import Comparison
from effpath.report.figures import style
from effpath.report.figures.depth import line
from effpath.report.figures.style import BLUE, GREY, INK, RED, Figure, compact, figure, layer_axis, titled

MOST_PAIRS = 14


def _floor(table: Any, axis: str, **place: Any) -> dict[str, Any]:
    """The floor as a mark along one axis, on the bar of its interval."""
    above, below = compact(table["high"] - table["floor"]), compact(table["floor"] - table["low"])
    return place | {
        "type": "scatter",
        axis: compact(table["floor"]),
        f"error_{axis}": {
            "array": above,
            "arrayminus": below,
            "color": style.faint(GREY, 0.5),
            "width": 0,
            "thickness": 9,
        },
        "name": "noise floor",
        "mode": "markers",
        "marker": {
            "symbol": "line-ns" if axis == "x" else "line-ew",
            "size": 9,
            "line": {"color": INK, "width": 2},
        },
        "hovertemplate": f"noise floor %{{{axis}:.3f}}<extra></extra>",
    }


def _short(name: str) -> str:
    """Long names may be alike at either end."""
    return name if len(name) <= 16 else f"{name[:8]}…{name[-7:]}"


def pairs(found: Comparison) -> Figure:
    table = found.tables["pairs"].head(MOST_PAIRS)
    y = style.labels([f"{_short(a)} and {_short(b)}" for a, b in zip(table["class"], table["other"])], 42)
    traces = [_floor(table, "x", y=y)]
    for name, differ, symbol in (("differ", True, "circle"), ("cannot be told apart", False, "circle-open")):
        rows = np.flatnonzero(table["differ"] == differ)
        traces.append(
            {
                "type": "scatter",
                "x": compact(table["jaccard"])[rows],
                "y": [y[row] for row in rows],
                "name": name,
                "mode": "markers",
                "marker": {"color": BLUE, "size": 10, "symbol": symbol, "line": {"width": 2 * (not differ)}},
                "hovertemplate": "%{y}<br>Jaccard index %{x:.3f}<extra></extra>",
            }
        )
    xaxis = titled(f"Jaccard index of {found.unit}s", rangemode="tozero")
    return figure(
        traces,
        xaxis=xaxis,
        yaxis={"type": "category", "autorange": "reversed", "tickfont": {"size": 11}},
        height=120 + 24 * len(y),
    )


def floor_by_layer(found: Comparison) -> Figure:
    x = style.layer_labels(list(found.layers["layer"]))
    traces = [
        _floor(found.layers, "y", x=x),
        line(x, found.layers["jaccard"], "between classes", BLUE, ".3f"),
    ]
    return _by_layer(traces, titled(f"Jaccard index of {found.unit}s", rangemode="tozero"))


def change(found: Comparison) -> Figure:
    """Rounding is drawn as no change."""
    table = found.layers
    y = table["change"].mask(table["changed"] == 0, 0)
    trace = line(style.layer_labels(list(table["layer"])), y, "change", BLUE, ".2~p")
    first = (table["layer"] == found.first_layer).tolist()
    trace["marker"] = {
        "color": [RED if each else BLUE for each in first],
        "size": [7 + 6 * each for each in first],
    }
    trace["marker"]["opacity"], trace["cliponaxis"] = 1, False
    return _by_layer(
        [trace], titled("change in the shared neurons' values", tickformat=".2~p", rangemode="tozero")
    )


def agreement(found: Comparison) -> Figure:
    trace = line(
        style.layer_labels(list(found.layers["layer"])), found.layers["jaccard"], "index", BLUE, ".3f"
    )
    return _by_layer([trace], titled(f"Jaccard index of {found.unit}s", range=[-0.02, 1.04]))


def _by_layer(traces: list[dict[str, Any]], yaxis: dict[str, Any]) -> Figure:
    layers = len(traces[0]["x"])
    return figure(traces, xaxis=layer_axis(layers), yaxis=yaxis, height=style.depth_height(layers))
