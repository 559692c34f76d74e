"""One or two sets of samples: their similarity by layer, a detector's scores, and ROC curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from effpath.analysis.detection.detector import Detector
from effpath.kernels.jit import Array
from effpath.paths.layers import Unit
from effpath.report.figures import style
from effpath.report.figures.style import GREY, INK, SET_COLOURS, Figure, compact, faint, figure, plain, titled
from effpath.report.findings import Findings
from effpath.report.sample_measures import Measure, Roc
from effpath.report.wording import counted

_MOST_POINTS = 1000
_QUANTILES = (
    "%{customdata[5]:,} samples<br>median %{y:.3f}<br>quartiles %{customdata[1]:.3f} to %{customdata[3]:.3f}"
    "<br>5th to 95th percentile %{customdata[0]:.3f} to %{customdata[4]:.3f}<extra></extra>"
)


def _set_label(findings: Findings, side: int, values: Array) -> str:
    """With how many samples have a value [sample, layer]: one has none in an empty layer, or without a class path."""
    sizes = np.isfinite(values).sum(0)
    fewest, most = int(sizes[sizes > 0].min(initial=sizes.max())), int(sizes.max())
    size = counted(len(values), "sample")
    if fewest < len(values):
        size = f"{f'{fewest:,} to ' * (fewest < most)}{most:,} of {size}"
    return f"{plain(findings.sets[side].name)} ({size})" if len(findings.sets) > 1 else size


def _layer_axis(ticks: list[str]) -> dict[str, Any]:
    return style.layer_axis(len(ticks)) | {"categoryarray": ticks, "range": [-0.5, len(ticks) - 0.5]}


def similarity(findings: Findings, rank: int, unit: Unit, measure: Measure) -> Figure:
    """Boxes from the quartiles, with whiskers to the 5th and 95th percentiles."""
    ticks, boxes, hovers = style.layer_labels(findings.layers), [], []
    for side, (each, colour) in enumerate(zip(findings.sets, SET_COLOURS)):
        if rank not in each.ranks:
            continue
        values = findings.of_samples(side, rank, unit, measure).values
        filled = np.isfinite(values).any(0)
        sizes, name = np.isfinite(values[:, filled]).sum(0), _set_label(findings, side, values)
        quantiles = np.nanpercentile(values[:, filled], [5, 25, 50, 75, 95], axis=0).reshape(5, -1).round(5)
        x = [tick for tick, keep in zip(ticks, filled) if keep]
        box = dict(zip(("lowerfence", "q1", "median", "q3", "upperfence"), quantiles.tolist()))
        box |= {"type": "box", "x": x, "name": name, "hoverinfo": "skip"}
        boxes.append(box | {"line": {"color": colour, "width": 1.4}, "fillcolor": faint(colour, 0.3)})
        # A box's own hover would call the ends of its whiskers "min" and "max".
        hover = {"x": x, "y": box["median"], "customdata": np.vstack([quantiles, sizes]).T}
        hover["hovertemplate"] = f"{plain(each.name)}: " * (len(findings.sets) > 1) + _QUANTILES
        hovers.append(
            hover | {"mode": "markers", "marker": {"opacity": 0, "color": colour}, "showlegend": False}
        )
    against = "predicted" if rank == 1 else "runner-up"
    nothing = style.notice(f"No sample's {against} class has a path.")
    return figure(
        boxes + hovers,
        annotations=[] if any(box["x"] for box in boxes) else [nothing],
        boxmode="group",
        boxgap=0.5 if len(ticks) <= 8 else 0.2,
        hovermode="x",
        showlegend=True,
        height=style.depth_height(len(ticks)) + 40,
        xaxis=_layer_axis(ticks),
        yaxis=titled(f"{unit} {measure} with the {against} class"),
    )


def layer_aucs(findings: Findings, rank: int, unit: Unit, measure: Measure) -> Figure:
    """How well a low value in each single layer picks out the second set."""
    ticks, areas = style.layer_labels(findings.layers), findings.layer_aucs(rank, unit, measure)
    names = [
        _set_label(findings, side, findings.of_samples(side, rank, unit, measure).values)
        for side in (1, 0)
        if rank in findings.sets[side].ranks
    ]
    trace = {"x": ticks, "y": compact(areas), "name": " against ".join(names)}
    trace |= {"mode": "lines+markers", "line": {"color": INK, "width": 2}}
    trace["hovertemplate"] = "%{x}<br>AUC %{y:.3f}<extra></extra>"
    chance = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 0.5, "y1": 0.5}
    return figure(
        [trace],
        annotations=[] if np.isfinite(areas).any() else [style.notice("One of the sets has no such paths.")],
        shapes=[chance | {"line": {"color": GREY, "width": 1, "dash": "dot"}}],
        showlegend=True,
        height=style.depth_height(len(ticks)) - 40,
        xaxis=_layer_axis(ticks),
        yaxis=titled(f"AUC of low {unit} {measure}", range=[-0.02, 1.04]),
    )


def roc_curves(curves: Sequence[Roc], names: Sequence[str]) -> Figure:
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
        xaxis=titled(f"false-positive rate ({first} flagged)", range=[-0.01, 1.01]),
        yaxis=titled(f"true-positive rate ({second} flagged)", range=[-0.01, 1.02]),
        legend={"orientation": "v", "x": 0.98, "xanchor": "right", "y": 0.03, "traceorder": "reversed"},
    )


def suspicion(scores: Sequence[Array], names: Sequence[str], threshold: float | None) -> Figure:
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
    line: dict[str, Any] = {
        "type": "line",
        "x0": threshold,
        "x1": threshold,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
    }
    line |= {"line": {"color": INK, "width": 1.2, "dash": "dash"}, "name": "threshold", "showlegend": True}
    return figure(
        traces,
        barmode="overlay",
        bargap=0.06,
        shapes=[] if threshold is None else [line],
        xaxis=titled("suspicion"),
        yaxis=titled("samples"),
    )
