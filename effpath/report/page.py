"""The report as one HTML page that needs nothing else."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from effpath.analysis.faithfulness.verdict import judged
from effpath.effects.circuit import Circuit
from effpath.paths.layers import Unit
from effpath.paths.unit_layers import UnitId
from effpath.report import about, samples, trust
from effpath.report.class_measures import SATURATED
from effpath.report.content import Content, opened
from effpath.report.figures import comparisons, depth, sets
from effpath.report.figures.matrix import MOST_IN_TREE, overview
from effpath.report.figures.style import TEMPLATE, Figure
from effpath.report.findings import Findings
from effpath.report.graphs import SIZES
from effpath.report.headlines import headlines
from effpath.report.matrices import MOST_EXACT, matrices
from effpath.report.relevance_stories import measured_for, relevance_story
from effpath.report.rendering import as_json, template
from effpath.report.sample_measures import MEASURES
from effpath.report.stories import DECISIVE, EXCERPTS, Story, circuit_story, path_story
from effpath.report.tables import tables
from effpath.report.unit_browser import unit_browser
from effpath.report.units import ShownUnits
from effpath.report.wording import counted

MOST_BYTES = 14_000_000
"""The page takes no more stories, or pictures of examples, when it would pass this size."""
MOST_CLASS_CIRCUITS = 30
ILLUSTRATED_DIFFERENCES, MOST_DIFFERENCES = 20, 300
_BROWSER_BYTES = 1_800_000  # the room kept for the unit browser's tables
_TEXT_BYTES = 700_000  # and for the prose, the galleries and the class circuits
_STORY_BYTES = 70_000
_TABLE_ROWS = 30


@dataclass
class _Plots:
    """What the page's script draws. A plot's figure is found by the values of its controls."""

    figures: dict[str, dict[str, Figure]] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)

    def add(self, plot: str, key: str, figure: Figure) -> None:
        del figure["layout"]["template"]  # the page holds it once
        self.figures.setdefault(plot, {})[key] = figure


@dataclass(frozen=True)
class _SampleStory:
    heading: str
    card: samples.SampleCard
    story: Story
    html: Markup


@dataclass(frozen=True, repr=False)
class Page:
    """A finished report. ``write.save`` writes it, and a notebook displays it."""

    html: str
    numbers: dict[str, Any]
    """What goes in ``numbers.json``."""

    def _repr_html_(self) -> str:
        """In a frame, so that its styles and ids stay apart from the notebook's."""
        style = "width:100%;height:760px;border:0;resize:vertical"
        return f'<iframe title="effpath report" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def render(given: Content, *, progress: bool = False) -> Page:
    with opened(given) as content:
        findings = Findings(content, progress=progress)
        title, facts = content.title or f"Effective paths of {findings.origin.model}", about.facts(findings)
        html, notes = _html(findings, title, facts)
        return Page(html, {"title": title, "about": facts, "left_out": notes, "tables": tables(findings)})


def _html(findings: Findings, title: str, facts: dict[str, str]) -> tuple[str, list[str]]:
    """The page, and the notes on what it leaves out."""
    plots = _Plots()
    _add_class_plots(plots, findings)
    _add_set_plots(plots, findings)
    if findings.checkpoints is not None:
        plots.add("change", "", comparisons.change(findings.checkpoints))
        plots.add("agreement", "", comparisons.agreement(findings.checkpoints))
    plotly = get_plotlyjs() if plots.figures else ""
    plotted = as_json(vars(plots) | {"template": TEMPLATE})
    room = MOST_BYTES - _TEXT_BYTES - len(plotly) - len(plotted)
    wanted = samples.story_samples(findings) if findings.sets else {}
    for_examples = max(room - _BROWSER_BYTES - len(wanted) * _STORY_BYTES, room / 3, 0)
    units = _units(findings, for_examples)
    picture_store = units.picture_store
    galleries = {
        name: [samples.card(findings, picture_store, 0, row) for row in rows]
        for name, rows in (samples.galleries(findings) if findings.sets else {}).items()
    }
    told = _sample_stories(findings, units, wanted, room - _BROWSER_BYTES)
    of_classes, differences = _class_stories(findings, units), _differences(findings, units)
    stories = {key: each.story for key, each in told.items()}
    room -= picture_store.nbytes + sum(len(each.html.encode()) for each in told.values())
    browser = unit_browser(findings, units, stories, room)
    browsable = findings.classes is not None or len({p.key for each in findings.sets for p in each.paths}) > 1
    notes = about.left_out(findings) + _left_off_page(findings, told, units, browser["left_out"])
    page = template("report.html").render(
        title=title,
        facts=facts,
        findings=findings,
        headlines=headlines(findings),
        verdict=judged(findings.content.faithfulness, findings.content.deletion),
        chart=trust.chart,
        aftermath=trust.aftermath,
        saturation={unit: _saturation(findings, unit) for unit in findings.units},
        galleries=galleries,
        told=told,
        by_relevance=any(each.attribution for each in stories.values()),
        of_classes=of_classes,
        differences=differences,
        illustrated=ILLUSTRATED_DIFFERENCES,
        units=units,
        unit_layers=list(browser["layers"]) if browsable else [],
        first_unit=next((unit for each in stories.values() for unit, _ in each.top_units), None),
        notes=notes,
        saturated=SATURATED,
        most_in_tree=MOST_IN_TREE,
        plotly=plotly,
        plots=plotted,
        unit_data=as_json(browser),
    )
    return page, notes


def _add_class_plots(plots: _Plots, findings: Findings) -> None:
    if len(findings.groups) > 2:
        figures, plots.cells = matrices(findings)
        for key, figure in figures.items():
            plots.add("matrix", key, figure)
    if len(findings.groups) > 1:
        plots.add("overview", "", overview([findings.of_classes(u) for u in findings.units], findings.layers))
    for unit in findings.units:
        measures = findings.of_classes(unit)
        if len(findings.groups) > 1:
            plots.add("floors", unit, comparisons.pairs(findings.class_comparison(unit)))
            plots.add("layer-floors", unit, comparisons.floor_by_layer(findings.class_comparison(unit)))
        plots.add("density", unit, depth.density(measures, findings.layers))
        plots.add("specialisation", unit, depth.specialisation(measures, findings.layers))
        plots.add("saturation", unit, depth.saturation(measures, findings.names))


def _add_set_plots(plots: _Plots, findings: Findings) -> None:
    names = [each.name for each in findings.sets]
    ranks = sorted({rank for each in findings.sets for rank in each.ranks})
    views = list(product(findings.sample_units, MEASURES, ranks))
    for unit, measure, rank in findings.bar(views, desc="scoring samples", unit="plot"):
        plots.add("similarity", f"{unit}|{measure}|{rank}", sets.similarity(findings, rank, unit, measure))
        if len(names) > 1:
            plots.add("layer-auc", f"{unit}|{measure}|{rank}", sets.layer_aucs(findings, rank, unit, measure))
    if findings.rocs:
        plots.add("roc", "", sets.roc_curves(findings.rocs, names))
    if findings.detector is not None:
        plots.add("suspicion", "", sets.suspicion(findings.suspicion, names, findings.detector.threshold))


def _units(findings: Findings, room: float) -> ShownUnits:
    circuits = [*findings.circuits.values(), *(findings.content.class_circuits or {}).values()]
    tables = [findings.layer_table, *(path.layer_table for path in findings.relevance.values())]
    return ShownUnits(tables[:2], circuits[:1], findings.content, findings.given_name, room)


def _sample_stories(
    findings: Findings, units: ShownUnits, wanted: dict[tuple[int, int], str], room: int
) -> dict[str, _SampleStory]:
    """As many stories as there is room for."""
    told: dict[str, _SampleStory] = {}
    for (side, row), heading in findings.bar(wanted.items(), desc="explaining samples", unit="sample"):
        if told and units.picture_store.nbytes + 2 * _STORY_BYTES > room:
            break
        each, card = findings.sets[side], samples.card(findings, units.picture_store, side, row)
        if measured := measured_for(findings, (side, row), len(wanted)):
            story = relevance_story(measured, units)
        else:
            circuit, opposite = findings.circuits.get((side, row)), findings.opposite.get((side, row))
            runner_up = None if each.runner_up is None else each.runner_up[row]
            story = path_story(each.paths[row], units, circuit, opposite, runner_up)
        page = template("sample_story.html").render(
            story=story,
            card=card,
            units=units,
            alone=len(findings.content.answers) == 1 or len(wanted) == 1,
            whose=each.name if len(findings.sets) > 1 else None,
            answer=None if side else findings.content.answer_of(row),
            steered=None if side else findings.content.steering.get(row),
        )
        html = Markup(page)
        told[card.key], room = _SampleStory(heading, card, story, html), room - len(html.encode())
    return told


def _class_stories(findings: Findings, units: ShownUnits) -> list[tuple[str, Story]]:
    circuits: Mapping[Any, Circuit] = findings.content.class_circuits or {}
    largest = sorted(circuits, key=lambda group: -circuits[group].samples)[:MOST_CLASS_CIRCUITS]
    return [
        (findings.name(group), circuit_story(circuits[group], units, SIZES[:1]))
        for group in circuits
        if group in largest
    ]


def _differences(findings: Findings, units: ShownUnits) -> list[dict[str, Any]]:
    """Those that differ, the largest first. If they are few, the largest of the others follow."""
    if (table := findings.content.differences) is None:
        return []
    differs = (table.p < 0.05).to_numpy()
    count = min(max(differs.sum(), ILLUSTRATED_DIFFERENCES), MOST_DIFFERENCES)
    rows = table.iloc[np.argsort(~differs, kind="stable")[:count]].to_dict("records")
    for number, row in enumerate(rows):
        unit, is_unit = UnitId(row["layer"], row["unit"]), row["kind"] != "weight"
        row["name"] = units.name(unit) if is_unit else None
        row["excerpts"] = (
            units.excerpts(unit, EXCERPTS) if is_unit and number < ILLUSTRATED_DIFFERENCES else []
        )
    return rows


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


def _left_off_page(
    findings: Findings, told: dict[str, _SampleStory], units: ShownUnits, units_left_out: int
) -> list[str]:
    notes, classes = [], len(findings.groups)
    if classes > MOST_EXACT:
        notes.append("The matrix's last digits: the page rounds to 255 steps. The tables do not.")
    if classes > depth.MOST_CURVES:
        notes.append(
            f"The saturation curves, except for {depth.MOST_CURVES} classes at even steps from the most "
            "saturated to the least. The tables have all."
        )
    if len(told) < (total := sum(len(each.paths) for each in findings.sets)):
        notes.append(
            f"The stories of all but {len(told)} of the {total:,} samples. effpath.show tells any other."
        )
    if any(found is None for each in told.values() for _, found in each.story.maps):
        notes.append("The map over the input, for paths that stop before the input.")
    if not findings.circuits and any(each.story.decisive for each in told.values()):
        notes.append(
            f"The effects of a sample's {DECISIVE} units, as no circuits were given. The path ranks them."
        )
    if not units.has_examples:
        notes.append("The examples of what each unit responds to.")
    if units_left_out and findings.classes is not None:
        notes.append(
            f"{counted(units_left_out, 'little-used unit')}. In Python, the class paths' examples have all."
        )
    if units.pictures_left_out:
        notes.append(
            f"The pictures of {counted(units.pictures_left_out, 'example')}, to keep the page small."
        )
    if len(findings.content.class_circuits or ()) > MOST_CLASS_CIRCUITS:
        notes.append(f"The circuits of all but the {MOST_CLASS_CIRCUITS} classes with the most samples.")
    return notes
