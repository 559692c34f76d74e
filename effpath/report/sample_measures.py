"""How like their classes samples are, and how well that tells two sets apart."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.classes import ClassPaths
from effpath.paths.layers import Unit
from effpath.paths.sample import SamplePaths
from effpath.paths.similarity import Similarity, scores
from effpath.report.class_measures import ratio

Measure = Literal["overlap", "likelihood"]
MEASURES: tuple[Measure, ...] = ("overlap", "likelihood")


def has_path(classes: ClassPaths, groups: Array) -> Array:
    """Which of some class indices have a class path."""
    samples = classes.header.samples
    return np.array([samples.get(group, 0) > 0 for group in groups.tolist()], bool)


def similarities(
    classes: ClassPaths, paths: SamplePaths, against: Array, unit: Unit
) -> dict[str, Similarity]:
    """Both measures of ``ClassPaths.similarity``, with NaN for a sample whose class has no path."""
    known, samples = has_path(classes, against), classes.header.samples
    stand_in = min(samples, key=samples.__getitem__)  # an empty class, if there is one, costs no search
    groups = [group if ok else stand_in for group, ok in zip(against.tolist(), known)]
    return {
        measure: replace(found, values=np.where(known[:, None], found.values, np.nan))
        for measure, found in scores(classes.counts, paths, groups, unit).items()
    }


def layer_mean(values: Array) -> Array:
    """The mean over the layers that are not empty.

    Pooling their units would let the large early layers, which all classes share, drown the late ones,
    where a wrong label shows.
    """
    return ratio(np.nansum(values, -1), np.isfinite(values).sum(-1))


def own_classes(paths: SamplePaths) -> Array:
    """Each sample's label or, where it has none, the class that its path explains."""
    return np.where(paths.labels >= 0, paths.labels, paths.targets)


def lowest_first(values: Array) -> Array:
    """The rows in rising order of their values, without the NaNs."""
    return np.argsort(values, kind="stable")[: np.isfinite(values).sum()]


@dataclass(frozen=True, eq=False)
class Roc:
    """How well a score picks out the second set."""

    name: str
    false_positive_rate: Array
    true_positive_rate: Array
    threshold: Array
    auc: float


def auc(first: Array, second: Array) -> float:
    """The chance that a score of the second set is above one of the first, ties counting half. NaNs are skipped."""
    first, second = np.sort(first[np.isfinite(first)]), second[np.isfinite(second)]
    below = first.searchsorted(second, "left") + first.searchsorted(second, "right")
    return float(ratio(below.sum() / 2, np.array(len(first) * len(second))))


def roc(name: str, first: Array, second: Array) -> Roc:
    """A sample with no score, since its class has no path, counts as the most suspicious."""
    from sklearn.metrics import roc_curve

    both = np.concatenate([first, second])
    both = np.where(np.isnan(both), np.nanmax(both, initial=0) + 1, both)
    false, true, threshold = roc_curve(np.arange(len(both)) >= len(first), both)
    return Roc(name, false, true, threshold, auc(*np.split(both, [len(first)])))
