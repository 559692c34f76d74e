"""The class-to-class matrix, with like classes next to each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from effpath.kernels.jit import Array
from effpath.report.class_measures import ClassMeasures
from effpath.report.figures.style import GREY, SCALE, Figure, figure, labels, layer_axis, layer_labels

MOST_IN_TREE = 50
_MOST_WRITTEN = 14


class Clustering:
    """Classes in the order of average-linkage clustering on 1 - Jaccard."""

    def __init__(self, jaccard: Array) -> None:
        self.order, self._links = np.arange(len(jaccard)), None
        if len(jaccard) > 2:
            distances = squareform(1 - np.nan_to_num(jaccard), checks=False)
            self._links = hierarchy.linkage(distances, "average", optimal_ordering=len(jaccard) <= 300)
            self.order = hierarchy.leaves_list(self._links)

    def arranged(self, matrix: Array) -> Array:
        """In clustered order. The diagonal is left blank, as its ones would take up the colour scale."""
        return np.where(np.eye(len(matrix), dtype=bool), np.nan, matrix[np.ix_(self.order, self.order)])

    def tree(self) -> tuple[Array, Array] | None:
        """The dendrogram as one broken line, if it has few enough leaves to read."""
        if self._links is None or len(self.order) > MOST_IN_TREE:
            return None
        drawn = hierarchy.dendrogram(self._links, no_plot=True)
        x, y = (
            np.pad(drawn[c], ((0, 0), (0, 1)), constant_values=np.nan).ravel() for c in ("icoord", "dcoord")
        )
        low, high = self._links[0, 2], self._links[-1, 2]
        return (x - 5) / 10, np.maximum(y, low - 0.15 * (high - low))


def value_range(values: Array, clipped: float = 0) -> tuple[float, float]:
    """Without NaNs, and the share ``clipped`` at each end. From 0 to 1 if that leaves a single value."""
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [clipped, 1 - clipped]).tolist() if len(values) else (0, 0)
    return (low, high) if low < high else (0.0, 1.0)


def colour_range(matrix: Array) -> tuple[float, float]:
    """In a large matrix, a few extreme cells would leave all others one colour."""
    return value_range(matrix, 0.01 * (len(matrix) > MOST_IN_TREE))


def class_matrix(jaccard: Array, names: Sequence[str], clustering: Clustering, unit: str) -> Figure:
    count, matrix, tree = len(names), clustering.arranged(jaccard), clustering.tree()
    ticks = np.array(labels(names), object)[clustering.order].tolist()
    low, high = colour_range(matrix)
    top = 1 if tree is None else 0.87
    traces: list[dict[str, Any]] = [
        {
            "type": "heatmap",
            "x": ticks,
            "y": ticks,
            "z": matrix,
            "meta": [names[row] for row in clustering.order.tolist()],
            "zmin": low,
            "zmax": high,
            "colorscale": SCALE,
            "colorbar": {
                "title": {"text": f"Jaccard index of {unit}s", "side": "right", "font": {"size": 13}},
                "thickness": 12,
                "outlinewidth": 0,
                "len": top,
                "y": top / 2,
            },
            "xgap": int(count <= MOST_IN_TREE),
            "ygap": int(count <= MOST_IN_TREE),
            "texttemplate": "%{z:.2f}" if count <= _MOST_WRITTEN else "",
            "hoverongaps": False,
            "hovertemplate": "%{y} and %{x}<br>Jaccard index %{z:.3f}<extra></extra>",
        }
    ]
    axis: dict[str, Any] = {
        "type": "category",
        "showgrid": False,
        "showline": False,
        "fixedrange": count <= MOST_IN_TREE,
    }
    axis["ticks"] = ""
    axis["tickfont"] = {"size": 13 if count <= 20 else 10}
    layout: dict[str, Any] = {"xaxis": axis, "yaxis": axis | {"autorange": "reversed", "domain": [0, top]}}
    if tree is not None:
        line = {"mode": "lines", "line": {"color": GREY, "width": 1.3}, "hoverinfo": "skip"}
        traces.append({"type": "scatter", "x": tree[0], "y": tree[1], "xaxis": "x2", "yaxis": "y2"} | line)
        hidden = {"visible": False, "fixedrange": True}
        layout["xaxis2"] = hidden | {"range": [-0.5, count - 0.5], "anchor": "y2"}
        layout["yaxis2"] = hidden | {"domain": [top + 0.005, 1], "anchor": "x2"}
    height = 300 if count < 4 else 560 if count <= 20 else 760
    return figure(traces, height=height, showlegend=False, margin={"t": 24}, **layout)


def overview(by_unit: Sequence[ClassMeasures], layers: Sequence[str]) -> Figure:
    """The mean of every layer's matrix, for every unit."""
    trace = {
        "type": "heatmap",
        "x": layer_labels(layers),
        "y": [f"{each.unit}s" for each in by_unit],
        "z": np.array([each.mean_jaccard for each in by_unit]),
        "zmin": 0,
        "zmax": 1,
        "colorscale": SCALE,
        "colorbar": {"thickness": 12, "outlinewidth": 0, "tickvals": [0, 0.5, 1], "ypad": 6},
        "xgap": int(len(layers) < 100),
        "ygap": 1,
        "texttemplate": "%{z:.2f}" if len(layers) <= 8 else "",
        "hoverongaps": False,
        "hovertemplate": "%{y} of %{x}<br>mean Jaccard index %{z:.3f}<extra></extra>",
    }
    bare = {"showgrid": False, "showline": False, "ticks": "", "fixedrange": True, "title": {"text": ""}}
    return figure(
        [trace],
        xaxis=layer_axis(len(layers)) | bare,
        yaxis=bare | {"autorange": "reversed"},
        height=30 * len(by_unit) + (140 if len(layers) > 8 else 40),
        margin={"t": 6, "r": 0},
    )
