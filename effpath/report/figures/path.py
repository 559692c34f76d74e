"""A sample's channel-level path, from the input at the top to the logit at the bottom."""

from typing import Any

import numpy as np

from effpath.kernels.jit import Array
from effpath.report.figures import style
from effpath.report.figures.style import BLUE, GREY, INK, PALE_BLUE, RED, Figure, compact, faint, figure
from effpath.report.routes import RouteEdges, Routes

_WIDTHS = ((0.0, 0.8), (0.02, 1.8), (0.08, 3.6))  # the least flow for each line width


def path_graph(routes: Routes, target: str) -> Figure:
    edges, ticks = routes.edges.where(routes.drawn), _ticks(routes)
    rows, channels = np.stack([edges.source_row, edges.target_row]), np.stack([edges.source, edges.target])
    x = (channels + 0.5) / np.array([layer.output.channels for layer in routes.rows])[rows]
    kinds = [
        ("no class path to compare", GREY, np.isnan(edges.support)),
        ("in most of the class", BLUE, edges.support > 0.5),
        ("in some", PALE_BLUE, (edges.support > 0) & (edges.support <= 0.5)),
        ("in none", RED, edges.support == 0),
    ]
    weight = np.searchsorted([least for least, _ in _WIDTHS], edges.flow, side="right") - 1
    traces: list[dict[str, Any]] = []
    for name, colour, mine in kinds:
        for step in np.unique(weight[mine]):
            chosen = mine & (weight == step)
            traces.append(
                {
                    "x": _broken(x[:, chosen]),
                    "y": _broken(rows[:, chosen]),
                    "mode": "lines",
                    "line": {"color": faint(colour, 0.8), "width": _WIDTHS[step][1]},
                    "legendgroup": name,
                    "showlegend": False,
                    "hoverinfo": "skip",
                }
            )
        if mine.any():
            key = {"name": name, "legendgroup": name, "mode": "lines", "line": {"color": colour, "width": 3}}
            traces.append(key | {"x": [None], "y": [None]})
    traces += [_edge_hovers(edges, x, rows), _nodes(x, rows, channels)]
    last = rows == len(ticks) - 1
    logit = {"x": x[last][0] if last.any() else 0.5, "y": len(ticks) - 1, "yanchor": "top", "yshift": -5}
    logit |= {"text": f"<b>{style.labels([target])[0]}</b>", "showarrow": False, "bgcolor": "white"}
    step = 76 if len(ticks) <= 8 else 24 if len(ticks) <= 36 else 15
    height = min(step * len(ticks), 1800) + 110
    return figure(
        traces,
        height=height,
        annotations=[logit],
        margin={"t": 60},  # room for a legend of two lines, so that two paths' rows stay level
        legend={"y": 1, "x": 1, "xanchor": "right", "font": {"size": 12}},
        xaxis={"range": [-0.03, 1.03], "showticklabels": False, "showgrid": False, "showline": False}
        | {"title": {"text": "channels, first to last", "font": {"size": 12, "color": style.MUTED}}},
        yaxis={"range": [len(ticks) - 1 + 30 / step, -12 / step], "showline": False}
        | {
            "tickvals": list(range(len(ticks))),
            "ticktext": ticks,
            "tickfont": {"size": 12 if step > 30 else 10},
        },
    )


def _ticks(routes: Routes) -> list[str]:
    return style.layer_labels([layer.name for layer in routes.rows])


def _broken(ends: Array) -> Array:
    """Many segments as one line with gaps."""
    return compact(np.vstack([ends, np.full(ends.shape[1], np.nan)]).T.ravel())


def _edge_hovers(edges: RouteEdges, x: Array, rows: Array) -> dict[str, Any]:
    support = (
        "<br>%{customdata[3]:.0%} of the class's samples have it" if np.isfinite(edges.support).any() else ""
    )
    return {
        "x": compact(x.mean(0)),
        "y": compact(rows.mean(0)),
        "customdata": compact(np.column_stack([edges.source, edges.target, edges.flow, edges.support])),
        "mode": "markers",
        "marker": {"opacity": 0, "color": GREY},
        "showlegend": False,
        "hovertemplate": "channel %{customdata[0]} to %{customdata[1]}<br>"
        f"%{{customdata[2]:.2%}} of the flow{support}<extra></extra>",
    }


def _nodes(x: Array, rows: Array, channels: Array) -> dict[str, Any]:
    _, first = np.unique((rows << 32) + channels, return_index=True)
    return {
        "x": compact(x.ravel()[first]),
        "y": rows.ravel()[first],
        "customdata": channels.ravel()[first],
        "mode": "markers",
        "marker": {"size": 6 if len(first) < 150 else 3.5, "color": INK},
        "showlegend": False,
        "hovertemplate": "channel %{customdata}<extra></extra>",
    }
