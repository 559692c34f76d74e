"""AUC and the true-positive rate at 5% false positives, with bootstrap intervals over source images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FALSE_POSITIVES = 0.05
RESAMPLES = 1000


class Scores(NamedTuple):
    """A detector's score for each image, and the source image that each was made from."""

    values: np.ndarray
    sources: np.ndarray


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f}–{self.high:.3f})"


class Detection(NamedTuple):
    auc: Estimate
    true_positives: Estimate


def detection(clean: Scores, attacks: Sequence[Scores]) -> Detection:
    """The mean figures over `attacks`."""
    return Detection(*map(_estimate, _resampled(clean, attacks)))


def advantage(first: tuple[Scores, Sequence[Scores]], second: tuple[Scores, Sequence[Scores]]) -> Estimate:
    """One detector's mean AUC less another's, from their scores for the same clean and attacked images."""
    return _estimate(_resampled(*first)[0] - _resampled(*second)[0])


def _estimate(figures: np.ndarray) -> Estimate:
    return Estimate(figures[0], *np.nanpercentile(figures[1:], [2.5, 97.5]))


def _resampled(clean: Scores, attacks: Sequence[Scores]) -> np.ndarray:
    """[figure, resample]. An image and its copies are resampled together, being dependent."""
    sources = np.unique(np.concatenate([scores.sources for scores in (clean, *attacks)]))
    draws = np.random.default_rng(0).multinomial(len(sources), [1 / len(sources)] * len(sources), RESAMPLES)
    repeats = np.vstack([np.ones(len(sources)), draws])  # row 0 is the sample itself

    order = np.argsort(clean.values)
    ranked = clean.values[order]
    share = np.pad(repeats[:, np.searchsorted(sources, clean.sources[order])].cumsum(1), [(0, 0), (1, 0)])
    share /= share[:, -1:]

    figures = []
    for attack in attacks:
        below, up_to = (share[:, np.searchsorted(ranked, attack.values, side)] for side in ("left", "right"))
        caught = below >= 1 - FALSE_POSITIVES - 1e-12
        weights = repeats[:, np.searchsorted(sources, attack.sources)]
        with np.errstate(invalid="ignore"):  # a resample of a tiny set can hold no attack
            figures.append([(f * weights).sum(1) / weights.sum(1) for f in ((below + up_to) / 2, caught)])
    return np.mean(figures, 0)
