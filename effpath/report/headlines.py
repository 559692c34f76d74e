"""The findings that a report leads with. Each is a figure, a sentence that says what it means, and a section."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from effpath.report.class_measures import SATURATED, mean_of_pairs
from effpath.report.findings import Findings
from effpath.report.matrices import extreme_pairs
from effpath.report.wording import counted, number, percent


class Headline(NamedTuple):
    figure: str
    meaning: str
    link: str


def headlines(findings: Findings) -> list[Headline]:
    kinds = () if findings.classes is None else (_two_sets, _mistakes, _likeness, _saturation)
    return [each for kind in (_checkpoints, *kinds) for each in kind(findings)]


def _checkpoints(findings: Findings) -> Iterator[Headline]:
    if (found := findings.checkpoints) is not None and found.first_layer is not None:
        meaning = "is the first layer at which the two checkpoints are seen to part."
        yield Headline(found.first_layer, meaning, "#checkpoints")


def _two_sets(findings: Findings) -> Iterator[Headline]:
    if findings.rocs:
        first, second = (each.name for each in findings.sets)
        how = "the detector" if findings.detector is not None else "straying from its class's path"
        yield Headline(
            f"AUC {number(findings.rocs[0].auc, '.3f')}",
            f"is how often {how} marks a sample of “{second}” as more suspicious than one of “{first}”. "
            "Chance gives 0.5.",
            "#sets",
        )


def _mistakes(findings: Findings) -> Iterator[Headline]:
    if not findings.sets or findings.origin.task in ("regression", "multi-label"):
        return
    paths = findings.sets[0].paths
    if labelled := int((paths.labels >= 0).sum()):
        wrong = int(((paths.labels >= 0) & (paths.labels != paths.predicted)).sum())
        yield Headline(
            f"{wrong:,} of {labelled:,}",
            "labelled samples are predicted as another class. Look for wrong labels among the least typical.",
            "#outliers?gallery=all",
        )


def _likeness(findings: Findings) -> Iterator[Headline]:
    unit = findings.units[0]
    matrix = findings.of_classes(unit).jaccard
    most, least = extreme_pairs(matrix, findings.names)
    if len(matrix) == 2 and most:
        meaning = f"of the {unit}s on the paths of {most[0].text} serve both"
        floor = findings.class_comparison(unit).tables["pairs"]["floor"][0]
        meaning += f", against {percent(floor)} if their samples were shuffled."
        yield Headline(percent(most[0].value), meaning, "#matrix")
    elif least and most[0].pairs == 1:
        yield Headline(
            most[0].text,
            f"are the classes that the model treats most alike: {percent(most[0].value)} of their {unit}s serve "
            f"both, against {percent(mean_of_pairs(matrix))} for the average pair.",
            "#matrix",
        )


def _saturation(findings: Findings) -> Iterator[Headline]:
    unit = findings.units[0]
    novelty = findings.of_classes(unit).novelty
    if np.isfinite(novelty).any():
        median = float(np.nanmedian(novelty))
        verdict = (
            "so more data would change little" if median < SATURATED else "so class paths are still growing"
        )
        samples = counted(int(np.median(findings.of_classes(unit).samples)), "sample")
        meaning = f"of a further sample's {unit}s would be new to a class path of {samples}, {verdict}."
        yield Headline(percent(median), meaning, "#saturation")
