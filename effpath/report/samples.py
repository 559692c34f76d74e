"""The samples that the page shows one by one: the least typical, and those whose story it tells."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from effpath.kernels.jit import Array
from effpath.report import pictures
from effpath.report.content import Content, opened
from effpath.report.findings import Findings
from effpath.report.pictures import Picture, PictureStore
from effpath.report.sample_measures import lowest_first, own_classes

GALLERY = 12
TYPICAL = 10
OF_OTHER_SET = 6
MOST_STORIES = 40
"""With no more samples than this, each has its story."""
_HEADINGS = dict.fromkeys(("all", "right"), "Least like their class") | {"outliers": "Highest outlier scores"}


@dataclass(frozen=True)
class SampleCard:
    """What the page says of a sample."""

    side: int
    row: int
    id: str
    label: str | None
    predicted: str | None
    """None where the task has no one prediction."""
    target: str
    typicality: float
    usual: float
    """The median typicality among the samples of the first set in the same class."""
    suspicion: float | None
    outlier: float | None
    picture: Picture | None
    text: str | None

    @property
    def mistaken(self) -> bool:
        return self.label not in (None, self.predicted)

    @property
    def key(self) -> str:
        return f"{self.side}-{self.row}"


def card(findings: Findings, picture_store: PictureStore, side: int, row: int) -> SampleCard:
    paths, outliers = findings.sets[side].paths, findings.content.outliers
    path, typicality, usual = paths[row], np.nan, np.nan
    for unit in findings.sample_units[:1]:
        typicality, usual = findings.typicality(side, unit)[row], _usual(findings, own_classes(paths)[row])
    whole = not side and any(row == each.whole for each in findings.content.answers)
    competing = path.batch.origin.task not in ("regression", "multi-label")
    name = str(path.id) if isinstance(path.id, str) else f"sample {path.id}"
    return SampleCard(
        side=side,
        row=row,
        id=name if path.position is None else f"{name}, position {path.position}",
        label=findings.name(path.label) if competing and path.label is not None else None,
        predicted=findings.name(path.predicted) if competing else None,
        target="the answer" if whole else findings.name(path.target),
        typicality=typicality,
        usual=usual,
        suspicion=findings.suspicion[side][row] if findings.suspicion else None,
        outlier=outliers[row] if outliers is not None and side == 0 else None,
        picture=picture_store.thumbnail(path.thumbnail),
        text=pictures.text(path.tokens),
    )


def galleries(findings: Findings) -> dict[str, list[int]]:
    """Rows: the least typical, below their class's median; those of them predicted as labelled; outliers."""
    if not findings.sample_units:
        return {}
    paths, typicality = findings.sets[0].paths, findings.typicality(0, findings.sample_units[0])
    order, groups = lowest_first(typicality), own_classes(paths)
    medians = {group: _usual(findings, group) for group in np.unique(groups).tolist()}
    order = order[typicality[order] < np.array([medians[group] for group in groups[order].tolist()])]
    chosen = {"all": order[:GALLERY]}
    right = order[(paths.labels == paths.predicted)[order]][:GALLERY]
    if len(right) and not np.array_equal(right, order[:GALLERY]):
        chosen["right"] = right
    if findings.content.outliers is not None:
        chosen["outliers"] = lowest_first(-findings.content.outliers)[:GALLERY]
    return {name: rows.tolist() for name, rows in chosen.items()}


def _usual(findings: Findings, group: int) -> float:
    peers = findings.typicality(0, findings.sample_units[0])[own_classes(findings.sets[0].paths) == group]
    return float(np.nanmedian(peers)) if np.isfinite(peers).any() else np.nan


def story_samples(findings: Findings) -> dict[tuple[int, int], str]:
    """Samples as (side, row), with the heading to list each under. Every card of a gallery is among them.

    Any first few have every kind, since the page stops taking stories when it is full.
    """
    kinds = [[((0, row), "Typical of a class") for row in _typical(findings)]]
    odd = galleries(findings)
    kinds += [[((0, row), _HEADINGS[name]) for row in rows] for name, rows in odd.items()]
    if len(findings.sets) > 1:
        rows = _spread(np.arange(len(findings.sets[1].paths)), OF_OTHER_SET).tolist()
        kinds.append([((1, row), f"From {findings.sets[1].name}") for row in rows])
    headings = dict(each for kind in reversed(kinds) for each in kind)
    headings |= {(0, row): _HEADINGS["all"] for row in odd.get("all", ())}
    chosen = [each[0] for turn in zip_longest(*kinds) for each in turn if each]
    for worked_out in (findings.circuits, findings.relevance):
        if len(worked_out) <= MOST_STORIES:  # whoever made so few wants to see those samples
            chosen = sorted([*chosen, *worked_out], key=lambda sample: sample not in worked_out)
    for answer in findings.content.answers:
        chosen += [(0, row) for row in (*answer.rows, answer.whole) if row is not None]
    chosen = [(0, row) for row in findings.content.steering] + chosen
    if (total := len(findings.sets[0].paths)) <= MOST_STORIES or not odd:
        chosen += [(0, row) for row in range(min(total, MOST_STORIES))]
    return {sample: headings.get(sample, "More samples" if odd else "Samples") for sample in chosen}


def rows_with_stories(content: Content) -> list[list[int]]:
    """For ``paths`` and any ``other``, the rows whose story the page tells. They depend on ``outliers``."""
    with opened(content) as given:
        chosen = story_samples(Findings(given))
        return [sorted(row for each, row in chosen if each == side) for side in range(len(given.sets))]


def _typical(findings: Findings) -> list[int]:
    """For some classes, the samples just above the median, and predicted as labelled if any are."""
    if not findings.sample_units:
        return []
    paths = findings.sets[0].paths
    groups, typicality = own_classes(paths), findings.typicality(0, findings.sample_units[0])
    order = np.argsort(typicality, kind="stable")
    if (fit := (groups == paths.targets) & np.isfinite(typicality)).any():
        order = order[fit[order]]
    ranked = [order[groups[order] == group] for group in _spread(np.unique(groups[order]), TYPICAL)]
    turns = zip_longest(*(rows[len(rows) // 2 :][:TYPICAL].tolist() for rows in ranked))
    return [row for turn in turns for row in turn if row is not None][:TYPICAL]


def _spread(items: Array, most: int) -> Array:
    return items[np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)]
