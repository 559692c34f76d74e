"""The page's class matrices. One figure serves many layers, and the page's script fills in the cells."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
import plotly.graph_objects as go

from effpath.kernels.select import Array
from effpath.report.figures.matrix import Clustering, class_matrix, colour_range, value_range
from effpath.report.findings import Findings

MOST_EXACT = 300
"""With more classes than this, a cell of the page takes one byte in place of two."""


def matrices(findings: Findings) -> tuple[dict[str, go.Figure], dict[str, dict[str, Any]]]:
    """Figures without cells, and the cells of each ``unit|layer number``, which name their figure."""
    figures, cells = {}, {}
    for unit in findings.units:
        measures, rows = findings.of_classes(unit), findings.by_layer
        some = measures.jaccard[np.ix_(rows, rows)]
        scopes: list[tuple[Array, list[str], dict[Any, Array]]] = [
            (measures.jaccard, findings.names, {"all": measures.jaccard}),
            (some, [findings.names[row] for row in rows], dict(enumerate(measures.layer_jaccard))),
        ]
        for scope, (overall, names, shown) in enumerate(scopes):
            clustering, key = Clustering(overall), f"{unit}|{scope}"
            figures[key] = class_matrix(overall, names, clustering, unit).update_traces(
                z=None, meta=[names[row] for row in clustering.order], selector={"type": "heatmap"}
            )
            for layer, matrix in shown.items():
                matrix = clustering.arranged(matrix)
                cells[f"{unit}|{layer}"] = {"figure": key, "colours": colour_range(matrix)} | packed(matrix)
    return figures, cells


def packed(matrix: Array) -> dict[str, Any]:
    """The cells above the diagonal as whole steps from ``low`` to ``high``. The last step stands for NaN."""
    values = matrix[np.triu_indices(len(matrix), 1)]
    low, high = value_range(values)
    width = 2 if len(matrix) <= MOST_EXACT else 1
    blank = 256**width - 1
    steps = np.nan_to_num(np.rint((values - low) / (high - low) * (blank - 1)), nan=blank).astype(
        f"<u{width}"
    )
    return {"low": low, "high": high, "bytes": width, "steps": base64.b64encode(steps.tobytes()).decode()}
