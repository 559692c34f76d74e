"""The report as one HTML page that needs nothing else."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import jinja2
import numpy as np
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from effpath.paths.layers import Unit
from effpath.report import about, samples
from effpath.report.class_measures import SATURATED, mean_of_pairs
from effpath.report.figures import depth, sets
from effpath.report.figures.matrix import MOST_IN_TREE, overview
from effpath.report.findings import Findings
from effpath.report.matrices import MOST_EXACT, matrices
from effpath.report.sample_measures import MEASURES

MOST_BYTES = 14_000_000
"""The explorer stops taking samples when the page would pass this size."""
_TEXT_BYTES = 400_000  # the room kept for the prose, the tables and the galleries
_TABLE_ROWS = 30


@dataclass
class _Data:
    """What the page's script reads. A plot's figure is found by the values of its controls."""

    figures: dict[str, dict[str, Any]] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)
    nbytes: int = 0

    def add(self, plot: str, key: str, figure: go.Figure) -> None:
        text = figure.to_json()
        self.figures.setdefault(plot, {})[key] = json.loads(text)
        self.nbytes += len(text)


def render(findings: Findings, title: str, facts: dict[str, str], folder: str) -> tuple[str, list[str]]:
    """The page, and the notes on what it leaves out."""
    plotly, data = get_plotlyjs(), _Data()
    _add_class_plots(data, findings)
    _add_set_plots(data, findings)
    galleries = samples.galleries(findings) if findings.sets else {}
    explored = _explored(data, findings, galleries, MOST_BYTES - _TEXT_BYTES - len(plotly))
    notes = about.left_out(findings) + _left_off_page(findings, explored)
    page = _template().render(
        title=title,
        facts=facts,
        findings=findings,
        headlines=_headlines(findings),
        saturation={unit: _saturation(findings, unit) for unit in findings.units},
        galleries=galleries,
        explored=explored,
        notes=notes,
        folder=folder,
        measures=MEASURES,
        saturated=SATURATED,
        most_in_tree=MOST_IN_TREE,
        plotly=plotly,
        data={"figures": data.figures, "cells": data.cells},
    )
    return page, notes


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("effpath.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "percent": _percent, "counted": about.counted}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("report.html")


def _number(value: float, pattern: str = ".2f") -> str:
    return "–" if math.isnan(value) else format(value, pattern)


def _percent(share: float) -> str:
    return f"{share * 100:.2g}%" if 0 < share < 0.01 else _number(share, ".1%")


def _add_class_plots(data: _Data, findings: Findings) -> None:
    if len(findings.groups) > 1:
        figures, data.cells = matrices(findings)
        data.nbytes += len(json.dumps(data.cells))
        for key, figure in figures.items():
            data.add("matrix", key, figure)
        data.add("overview", "", overview([findings.of_classes(u) for u in findings.units], findings.layers))
    for unit in findings.units:
        measures = findings.of_classes(unit)
        data.add("density", unit, depth.density(measures, findings.layers))
        data.add("specialisation", unit, depth.specialisation(measures, findings.layers))
        data.add("saturation", unit, depth.saturation(measures, findings.names))


def _add_set_plots(data: _Data, findings: Findings) -> None:
    names = [each.name for each in findings.sets]
    ranks = sorted({rank for each in findings.sets for rank in each.ranks})
    views = list(product(findings.sample_units, MEASURES, ranks))
    for unit, measure, rank in findings.bar(views, desc="scoring samples", unit="plot"):
        data.add("similarity", f"{unit}|{measure}|{rank}", sets.similarity(findings, rank, unit, measure))
    if findings.rocs:
        data.add("roc", "", sets.roc_curves(findings.rocs, names))
    if findings.detector is not None:
        data.add("suspicion", "", sets.suspicion(findings.suspicion, names, findings.detector.threshold))


def _explored(
    data: _Data, findings: Findings, galleries: dict[str, list[samples.Card]], room: int
) -> dict[str, dict[str, Any]]:
    """As many samples as there is room for, judging the next by the largest so far."""
    explored: dict[str, dict[str, Any]] = {}
    largest = 0
    wanted = samples.to_explore(findings, galleries) if findings.sets else []
    for heading, card in findings.bar(wanted, desc="drawing paths", unit="sample"):
        if explored and data.nbytes + 2 * largest > room:
            break
        before, panels = data.nbytes, samples.panels(findings, card)
        for panel in panels:
            data.add(f"path-{panel.rank}", card.key, panel.figure)
            data.nbytes += 3 * len(str(panel.map)) + len(card.thumbnail or "")
        largest = max(largest, data.nbytes - before)
        explored[card.key] = {"heading": heading, "card": card, "panels": panels}
    return explored


def _headlines(findings: Findings) -> list[tuple[str, str]]:
    unit = findings.units[0]
    measures = findings.of_classes(unit)
    one_sample = measures.uses.sum() / measures.samples.sum() / measures.totals.sum()
    found = [
        (_percent(one_sample), f"of all {unit}s carry one prediction"),
        (_percent(measures.density.mean()), f"of all {unit}s are on a class's path"),
    ]
    if len(findings.groups) > 1:
        found.append((_number(mean_of_pairs(measures.jaccard)), "mean Jaccard index of two classes"))
    if findings.sets:
        overlap = findings.of_samples(0, 1, findings.sample_units[0], "overlap").overall
        if np.isfinite(overlap).any():
            found.append((_percent(np.nanmedian(overlap)), "median overlap of a sample with its class"))
    if findings.rocs and findings.detector is not None:
        found.append((f"{findings.rocs[0].auc:.3f}", f"detector's AUC on {findings.sets[1].name}"))
    return found


def _saturation(findings: Findings, unit: Unit) -> dict[str, Any]:
    measures = findings.of_classes(unit)
    rows = np.argsort(-measures.novelty, kind="stable")[:_TABLE_ROWS]
    novelty = measures.novelty[np.isfinite(measures.novelty)]
    columns = (np.array(findings.names, object), measures.samples, measures.density, measures.novelty)
    return {
        "saturated": int((novelty < SATURATED).sum()),
        "median": float(np.median(novelty)) if len(novelty) else math.nan,
        "rows": list(zip(*(column[rows] for column in columns))),
    }


def _left_off_page(findings: Findings, explored: dict[str, dict[str, Any]]) -> list[str]:
    notes, classes = [], len(findings.groups)
    if classes > MOST_EXACT:
        notes.append("The matrix's last digits: the page rounds to 255 steps. The tables do not.")
    if classes > depth.MOST_CURVES:
        notes.append(
            f"The saturation curves, except for {depth.MOST_CURVES} classes at even steps from the most "
            "saturated to the least. The tables have all."
        )
    total = sum(len(each.paths) for each in findings.sets)
    if len(explored) < total:
        notes.append(f"The explorer holds {len(explored)} of the {total:,} samples. The tables have all.")
    panels = [panel for each in explored.values() for panel in each["panels"]]
    if any(panel.drawn < panel.edges for panel in panels):
        notes.append(
            "The weaker edges of the explorer's paths. Each path says how many of its edges are drawn."
        )
    if any(panel.map is None for panel in panels):
        notes.append("The map over the input, for paths that stop before the input.")
    return notes
