"""Fit a detector on half of each set, and calibrate and measure it on the other half."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import beta
from sklearn.metrics import roc_auc_score

from effpath.analysis.detection.detector import Detector


class SampleFeatures(NamedTuple):
    """Samples as ``Detector.features`` gives them."""

    features: np.ndarray
    ids: Sequence[Any]
    predicted: Sequence[int]


def fit_on_half(
    detector: Detector, clean: SampleFeatures, attacks: SampleFeatures | None, false_positive_rate: float
) -> dict[str, Any]:
    """Give the sizes of the halves, and the detector's rates on samples that it has not seen.

    The held-out clean samples set the threshold, so they cannot measure its false positives. That rate is
    the one expected of new samples like them: the kth highest of n has a Beta(k, n + 1 − k) share above it.
    """
    chosen = np.random.default_rng(0).permutation(len(clean.ids)) < len(clean.ids) // 2
    held_out = clean.features[~chosen]
    if attacks is None:
        detector.fit(clean.features[chosen])
    else:
        # An attack goes where the clean sample of its id went, so that no image is on both sides.
        side, draws = dict(zip(clean.ids, chosen)), np.random.default_rng(1).random(len(attacks.ids)) < 0.5
        fitted = np.array([side.setdefault(source, draw) for source, draw in zip(attacks.ids, draws)])
        detector.fit(clean.features[chosen], attacks.features[fitted])
    try:
        detector.calibrate(held_out, false_positive_rate=false_positive_rate)
    except ValueError as error:
        error.add_note("They are the held-out half of the clean samples. Give more, or allow a higher rate.")
        raise
    place = detector.flag(held_out).sum() + 1
    share_above = beta(place, len(held_out) + 1 - place)
    figures = {
        "clean_fitted": chosen.sum(),
        "clean_held_out": len(held_out),
        "false_positive_rate": share_above.mean(),
        "false_positives_are": "expected of new clean samples, and not measured",
        "false_positive_90%_interval": share_above.interval(0.9),
    }
    if attacks is not None and not fitted.all():
        suspicion = detector.suspicion(np.concatenate([held_out, attacks.features[~fitted]]))
        figures |= {
            "adversarial_fitted": fitted.sum(),
            "adversarial_held_out": (~fitted).sum(),
            "true_positive_rate": detector.flag(attacks.features[~fitted]).mean(),
            "held_out_auc": roc_auc_score(np.arange(len(suspicion)) >= len(held_out), suspicion),
        }
    return figures


def suspects(detector: Detector, samples: SampleFeatures) -> pd.DataFrame:
    """A row for each sample, the most suspicious first."""
    names, suspicion = (
        dict(zip(detector.classes, detector.classes.names)),
        detector.suspicion(samples.features),
    )
    table = pd.DataFrame(
        {"id": samples.ids, "predicted": [names.get(each, each) for each in samples.predicted]}
    )
    flagged = None if detector.threshold is None else suspicion > detector.threshold
    return table.assign(suspicion=suspicion, flagged=flagged).sort_values(
        "suspicion", ascending=False, kind="stable"
    )
