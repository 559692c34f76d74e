"""One or two sets of samples: their similarity by layer, a detector's scores, and ROC curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from effpath.analysis.detector import Detector
from effpath.kernels.select import Array
from effpath.paths.layers import Unit
from effpath.report.figures import style
from effpath.report.figures.style import GREY, INK, SET_COLOURS, compact, faint, figure, plain
from effpath.report.findings import Findings
from effpath.report.sample_measures import Measure, Roc

_MOST_POINTS = 1000


def similarity(findings: Findings, rank: int, unit: Unit, measure: Measure) -> go.Figure:
    """Boxes from the quartiles, with whiskers to the 5th and 95th percentiles."""
    ticks, traces = style.layer_labels(findings.layers), []
    for side, each in enumerate(findings.sets):
        if rank not in each.ranks:
            continue
        values = findings.of_samples(side, rank, unit, measure).values
        filled = np.isfinite(values).any(0)
        quantiles = np.nanpercentile(values[:, filled], [5, 25, 50, 75, 95], axis=0).reshape(5, -1)
        box = dict(zip(("lowerfence", "q1", "median", "q3", "upperfence"), quantiles.round(5).tolist()))
        box |= {
            "type": "box",
            "x": [tick for tick, keep in zip(ticks, filled) if keep],
            "name": plain(each.name),
        }
        colour = SET_COLOURS[side]
        traces.append(box | {"line": {"color": colour, "width": 1.4}, "fillcolor": faint(colour, 0.3)})
    against = "predicted" if rank == 1 else "runner-up"
    nothing = {"text": f"No sample's {against} class has a path.", "showarrow": False}
    nothing |= {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    return figure(
        traces,
        annotations=[] if any(box["x"] for box in traces) else [nothing],
        boxmode="group",
        boxgap=0.5 if len(ticks) <= 8 else 0.2,
        showlegend=len(findings.sets) > 1,
        height=style.depth_height(len(ticks)) + 40,
        xaxis=style.layer_axis(len(ticks)) | {"categoryarray": ticks, "range": [-0.5, len(ticks) - 0.5]},
        yaxis={"title": f"{unit} {measure} with the {against} class", "hoverformat": ".3f"},
    )


def roc_curves(curves: Sequence[Roc], names: Sequence[str]) -> go.Figure:
    chance = {"x": [0, 1], "y": [0, 1], "line": {"color": GREY, "width": 1, "dash": "dot"}}
    traces: list[dict[str, Any]] = [chance | {"mode": "lines", "showlegend": False, "hoverinfo": "skip"}]
    for curve, colour in zip(reversed(curves), (style.GREEN, style.PALE_BLUE, INK)):
        count = len(curve.threshold)
        kept = np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)
        traces.append(
            {
                "x": compact(curve.false_positive_rate[kept]),
                "y": compact(curve.true_positive_rate[kept]),
                "name": f"{curve.name}, AUC {curve.auc:.3f}",
                "mode": "lines",
                "line": {"color": colour, "width": 2.6 if colour == INK else 2},
                "hovertemplate": "%{y:.1%} caught at %{x:.1%} false alarms<extra></extra>",
            }
        )
    first, second = style.labels(names)
    return figure(
        traces,
        xaxis={"title": f"false-positive rate ({first} flagged)", "range": [-0.01, 1.01]},
        yaxis={"title": f"true-positive rate ({second} flagged)", "range": [-0.01, 1.02]},
        legend={"orientation": "v", "x": 0.98, "xanchor": "right", "y": 0.03, "traceorder": "reversed"},
    )


def suspicion(scores: Sequence[Array], names: Sequence[str], threshold: float | None) -> go.Figure:
    """A sample whose class has no path has no real score, and is left out."""
    scored = [each[each < Detector.NO_CLASS_PATH] for each in scores]
    edges = np.histogram_bin_edges(np.concatenate(scored), 36)
    traces = [
        {
            "type": "bar",
            "x": compact((edges[1:] + edges[:-1]) / 2),
            "y": np.histogram(each, edges)[0],
            "name": plain(name),
            "marker": {"color": faint(colour, 0.6), "line": {"width": 0}},
            "hovertemplate": "%{y} samples near %{x:.3g}<extra></extra>",
        }
        for each, name, colour in zip(scored, names, SET_COLOURS)
    ]
    drawn = figure(
        traces, barmode="overlay", bargap=0.06, xaxis={"title": "suspicion"}, yaxis={"title": "samples"}
    )
    if threshold is not None:
        drawn.add_vline(
            threshold, line={"color": INK, "width": 1.2, "dash": "dash"}, annotation_text=" threshold"
        )
    return drawn
