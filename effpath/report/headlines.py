"""The findings that a report leads with. Each is a figure, a sentence that says what it means, and a section."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from effpath.report.class_measures import SATURATED, mean_of_pairs
from effpath.report.figures.trust import clearest_measure
from effpath.report.findings import Findings
from effpath.report.matrices import extreme_pairs
from effpath.report.wording import counted, number, percent

_MOST = 4


class Headline(NamedTuple):
    figure: str
    meaning: str
    link: str


def headlines(findings: Findings) -> list[Headline]:
    kinds = [switching_off] + [_two_sets, _mistakes, _likeness, _saturation] * (findings.classes is not None)
    return [each for kind in kinds for each in kind(findings)][:_MOST]


def switching_off(findings: Findings) -> Iterator[Headline]:
    """What replacing the most decisive units did, beside both controls."""
    if (found := findings.content.faithfulness) is None:
        return
    by_score = clearest_measure(found) == "score"
    values = {name: curve.score if by_score else curve.changed for name, curve in found.replaced.items()}
    gap = (values["ranked"] - values["random"]) / (-found.score if by_score else 1)
    at = int(np.argmax(gap >= gap.max() - 0.1))  # the fewest units that come near the widest gap
    said = {name: number(each[at], ".1f") if by_score else percent(each[at]) for name, each in values.items()}
    figure, what = said["ranked"], f"of {counted(found.samples, 'prediction')} change"
    if by_score:
        figure, what = f"{number(found.score, '.1f')} → {figure}", "is how the mean score moves"
    wrong = f", and a wrong class's {said['wrong class']}" if "wrong class" in said else ""
    yield Headline(
        figure,
        f"{what} when the {found.counts[at]:,} most decisive of {found.units:,} {found.unit}s are switched off. "
        f"Random ones give {said['random']}{wrong}.",
        "#trust",
    )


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
        meaning = f"of the {unit}s on the paths of {most[0].text} serve both."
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
