"""Density and specialisation by depth, and saturation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from plotly.colors import qualitative

from effpath.kernels.jit import Array
from effpath.report.class_measures import ClassMeasures
from effpath.report.figures import style
from effpath.report.figures.style import (
    BLUE,
    GREEN,
    INK,
    Figure,
    compact,
    figure,
    layer_axis,
    layer_labels,
    titled,
)

MOST_CURVES = 24


def line(x: Sequence[str], y: Any, name: str, colour: str, digits: str, **dashes: Any) -> dict[str, Any]:
    return {
        "type": "scatter",
        "x": x,
        "y": compact(y),
        "name": name,
        "mode": "lines+markers",
        "line": {"color": colour, "width": 2} | dashes,
        "marker": {"size": 7 if len(x) <= 25 else 4},
        "hovertemplate": f"%{{x}}<br>{name}: %{{y:{digits}}}<extra></extra>",
    }


def _share_axis(shares: Array) -> dict[str, Any]:
    """Logarithmic, unless all shares are large."""
    least = shares[shares > 0].min(initial=1)
    if least > 0.03:
        return {"tickformat": ".0%", "rangemode": "tozero"}
    steps = (1, 3) if shares.max() < 1000 * least else (1,)
    ticks = [step * 10.0**power for power in range(math.floor(math.log10(least)), 1) for step in steps]
    percents = [np.format_float_positional(100 * tick, 1, fractional=False, trim="-") for tick in ticks]
    return {"type": "log", "tickvals": ticks, "ticktext": [f"{each}%" for each in percents]}


def density(measures: ClassMeasures, layers: Sequence[str]) -> Figure:
    x, by_class = layer_labels(layers), measures.sizes / measures.totals
    lines = [
        ("all classes", measures.together / measures.totals, INK),
        ("one class", by_class.mean(0), BLUE),
        ("one sample", measures.sample_density, GREEN),
    ]
    traces = [line(x, np.where(y > 0, y, np.nan), name, colour, ".3~p") for name, y, colour in lines]
    traces[1]["error_y"] = {
        "array": compact(by_class.max(0) - by_class.mean(0)),
        "arrayminus": compact(by_class.mean(0) - by_class.min(0)) * (by_class.min(0) > 0),
        "color": style.PALE_BLUE,
        "width": 0,
    }
    yaxis = _share_axis(np.concatenate([y for _, y, _ in lines]))
    yaxis |= titled(f"share of the layer's {measures.unit}s")
    return figure(traces, xaxis=layer_axis(len(x)), yaxis=yaxis, height=style.depth_height(len(x)))


def specialisation(measures: ClassMeasures, layers: Sequence[str]) -> Figure:
    x = layer_labels(layers)
    trace = line(x, 1 - measures.mean_jaccard, "specialisation", BLUE, ".3f")
    yaxis = titled(f"1 − mean Jaccard index of {measures.unit}s", range=[-0.02, 1.04])
    return figure([trace], xaxis=layer_axis(len(x)), yaxis=yaxis, height=style.depth_height(len(x)))


def saturation(measures: ClassMeasures, names: Sequence[str]) -> Figure:
    """With many classes, some at even steps from the most saturated to the least."""
    ticks, order, novelty = style.labels(names), np.argsort(measures.novelty, kind="stable"), measures.novelty
    steps = np.linspace(0, len(order) - 1, min(len(order), MOST_CURVES)).round().astype(int)
    colours = qualitative.T10 if len(steps) <= len(qualitative.T10) else [style.faint(BLUE, 0.45)]
    traces = []
    for i, row in enumerate(np.sort(order[steps])):
        samples, size = measures.growth(row)
        traces.append(
            {
                "type": "scatter",
                "x": samples,
                "y": compact(size),
                "name": ticks[row],
                "meta": [ticks[row]],
                "mode": "lines+markers",
                "marker": {"size": 7 * (samples == samples[-1]), "opacity": 1, "line": {"width": 0}},
                "line": {"color": colours[i % len(colours)], "width": 2},
                "hovertemplate": f"class %{{meta[0]}}<br>%{{y:,.0f}} {measures.unit}s after %{{x:,}} samples"
                f"<br>{novelty[row]:.1%} of the last sample's are new<extra></extra>",
            }
        )
    return figure(
        traces,
        xaxis=titled("samples counted", rangemode="tozero"),
        yaxis=titled(f"{measures.unit}s in the class path", rangemode="tozero"),
        showlegend=len(colours) > 1,
        legend={"orientation": "v", "x": 1.01, "y": 1, "yanchor": "top", "title": {"text": "class"}},
    )
