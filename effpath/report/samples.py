"""The samples that the page shows one by one: the least like their class, and those of the explorer."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import plotly.graph_objects as go

from effpath.kernels.select import Array
from effpath.report import pictures
from effpath.report.figures.path import path_graph
from effpath.report.findings import Findings
from effpath.report.routes import routes
from effpath.report.sample_measures import layer_mean, lowest_first, own_classes

GALLERY = 12
TYPICAL = 10
OF_OTHER_SET = 6


@dataclass(frozen=True)
class Card:
    """What the page says of a sample."""

    side: int
    row: int
    id: str
    label: str | None
    predicted: str
    overlap: float
    """With the class of its label or, without one, of its prediction."""
    usual: float
    """The median of that among the samples of the first set in the same class."""
    suspicion: float | None
    thumbnail: str | None
    text: str | None

    @property
    def key(self) -> str:
        return f"{self.side}-{self.row}"


@dataclass(frozen=True)
class Panel:
    """One path of a sample in the explorer."""

    rank: int
    target: str
    logit: float
    overlap: float
    edges: int
    drawn: int
    shared: float
    map: dict[str, Any] | None
    figure: go.Figure


def card(findings: Findings, side: int, row: int) -> Card:
    paths, unit = findings.sets[side].paths, findings.sample_units[0]
    path = paths[row]
    peers = findings.to_own_class(0, unit)[own_classes(findings.sets[0].paths) == own_classes(paths)[row]]
    return Card(
        side=side,
        row=row,
        id=str(path.id) if isinstance(path.id, str) else f"sample {path.id}",
        label=None if path.label is None else findings.name(path.label),
        predicted=findings.name(path.predicted),
        overlap=findings.to_own_class(side, unit)[row],
        usual=float(np.nanmedian(peers)) if np.isfinite(peers).any() else np.nan,
        suspicion=findings.suspicion[side][row] if findings.suspicion else None,
        thumbnail=pictures.thumbnail(path),
        text=pictures.text(path),
    )


def galleries(findings: Findings) -> dict[str, list[Card]]:
    """The first set's samples of lowest overlap: of all, and of those that the model gets right."""
    paths = findings.sets[0].paths
    order = lowest_first(findings.to_own_class(0, findings.sample_units[0]))
    chosen = {"all samples": order[:GALLERY]}
    right = order[(paths.labels == paths.predicted)[order]][:GALLERY]
    if len(right) and not np.array_equal(right, order[:GALLERY]):
        chosen["samples predicted as labelled"] = right
    return {name: [card(findings, 0, row) for row in rows.tolist()] for name, rows in chosen.items()}


def to_explore(findings: Findings, shown: dict[str, list[Card]]) -> list[tuple[str, Card]]:
    """Samples with the heading to list each under. The kinds take turns, so any first few have every kind."""
    kinds = [[("Typical of a class", card(findings, 0, row)) for row in _typical(findings)]]
    kinds += [[("Least like their class", each) for each in cards] for cards in shown.values()]
    if len(findings.sets) > 1:
        rows = _spread(np.arange(len(findings.sets[1].paths)), OF_OTHER_SET)
        kinds.append([(f"From {findings.sets[1].name}", card(findings, 1, row)) for row in rows.tolist()])
    distinct: dict[str, tuple[str, Card]] = {}
    for entry in (each for turn in zip_longest(*kinds) for each in turn if each):
        distinct.setdefault(entry[1].key, entry)
    return list(distinct.values())


def _typical(findings: Findings) -> list[int]:
    """For some classes, the sample of median overlap."""
    groups, overlap = own_classes(findings.sets[0].paths), findings.to_own_class(0, findings.sample_units[0])
    order = np.argsort(overlap, kind="stable")
    ranked = [order[groups[order] == group] for group in _spread(np.unique(groups), TYPICAL)]
    return [int(rows[np.isfinite(overlap[rows]).sum() // 2]) for rows in ranked]


def _spread(items: Array, most: int) -> Array:
    return items[np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)]


def panels(findings: Findings, sample: Card) -> list[Panel]:
    found, paths = [], [each[sample.row] for each in findings.sets[sample.side].ranks.values()]
    for rank, (path, graph) in enumerate(zip(paths, routes(paths, findings.classes)), 1):
        target = findings.name(path.target)
        overlap = findings.of_samples(sample.side, rank, findings.sample_units[0], "overlap").values
        found.append(
            Panel(
                rank=rank,
                target=target,
                logit=path.logit,
                overlap=float(layer_mean(overlap[sample.row])),
                edges=len(graph.edges.flow),
                drawn=len(graph.drawn),
                shared=graph.shared,
                map=pictures.input_map(path),
                figure=path_graph(graph, target),
            )
        )
    return found
