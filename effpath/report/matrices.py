"""The page's class matrices. One figure serves many layers, and the page's script fills in the cells."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from effpath.kernels.jit import Array
from effpath.report.figures.matrix import Clustering, class_matrix, colour_range, value_range
from effpath.report.figures.style import Figure
from effpath.report.findings import Findings

MOST_EXACT = 300
"""With more classes than this, a cell of the page takes one byte in place of two."""
_LISTED = 7


def matrices(findings: Findings) -> tuple[dict[str, Figure], dict[str, dict[str, Any]]]:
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
            figures[key] = class_matrix(overall, names, clustering, unit)
            del figures[key]["data"][0]["z"]
            for layer, matrix in shown.items():
                arranged = clustering.arranged(matrix)
                cell = {
                    "figure": key,
                    "colours": colour_range(arranged),
                    "pairs": extreme_pairs(matrix, names),
                }
                cells[f"{unit}|{layer}"] = cell | packed(arranged)
    return figures, cells


class Pairs(NamedTuple):
    """The pairs of classes that have one Jaccard index."""

    text: str
    value: float
    pairs: int


def extreme_pairs(matrix: Array, names: Sequence[str]) -> tuple[list[Pairs], list[Pairs]]:
    """The highest values and the lowest, with none in both lists. Pairs that tie share one entry."""
    first, second = np.triu_indices(len(matrix), 1)
    values = matrix[first, second]
    distinct = np.unique(values[np.isfinite(values)]).tolist()

    def entry(value: float) -> Pairs:
        tied = np.flatnonzero(values == value)
        named = "; ".join(f"{names[first[i]]} and {names[second[i]]}" for i in tied[:2])
        text = (
            named if len(tied) == 1 else f"tied: {named}" if len(tied) == 2 else f"{len(tied):,} pairs, tied"
        )
        return Pairs(text, round(value, 5), len(tied))

    low = min(_LISTED, len(distinct) // 2)
    return [entry(each) for each in distinct[low:][::-1][:_LISTED]], [entry(each) for each in distinct[:low]]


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
