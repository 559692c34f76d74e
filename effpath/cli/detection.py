"""What ``effpath detect`` does with its sets of samples."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from effpath.analysis.detector import Detector
from effpath.cli.job import Job
from effpath.cli.messages import InputError


def fit(detector: Detector, job: Job, clean: Path, adversarial: Path | None, rate: float) -> dict[str, Any]:
    """Fit on half of each set, and calibrate and measure on the rest."""
    features, ids, _ = _features(detector, job, clean)
    chosen = np.random.default_rng(0).permutation(len(ids)) < len(ids) // 2
    figures = {"clean_fitted": chosen.sum(), "clean_held_out": (~chosen).sum()}
    if adversarial is None:
        detector.fit(features[chosen])
    else:
        attacks, sources, _ = _features(detector, job, adversarial)
        # An attack goes where the clean sample of its id went, so that no image is on both sides.
        side, draws = dict(zip(ids, chosen)), np.random.default_rng(1).random(len(sources)) < 0.5
        fitted = np.array([side.setdefault(source, draw) for source, draw in zip(sources, draws)])
        detector.fit(features[chosen], attacks[fitted])
    detector.calibrate(features[~chosen], false_positive_rate=rate)
    figures["false_positive_rate"] = detector.flag(features[~chosen]).mean()
    if adversarial is not None and not fitted.all():
        suspicion = detector.suspicion(np.concatenate([features[~chosen], attacks[~fitted]]))
        figures |= {
            "adversarial_fitted": fitted.sum(),
            "adversarial_held_out": (~fitted).sum(),
            "true_positive_rate": detector.flag(attacks[~fitted]).mean(),
            "held_out_auc": roc_auc_score(np.arange(len(suspicion)) >= (~chosen).sum(), suspicion),
        }
    return figures


def score(detector: Detector, job: Job, path: Path) -> list[dict[str, Any]]:
    """A row for each sample, the most suspicious first."""
    features, ids, predicted = _features(detector, job, path)
    suspicion, limit = detector.suspicion(features).tolist(), detector.threshold
    names = dict(zip(detector.classes, detector.classes.names))
    rows = [
        {
            "id": name,
            "predicted": names.get(index, index),
            "suspicion": value,
            "flagged": None if limit is None else value > limit,
        }
        for name, index, value in zip(ids, predicted, suspicion)
    ]
    return sorted(rows, key=lambda row: -row["suspicion"])


def _features(detector: Detector, job: Job, path: Path) -> tuple[np.ndarray, list[Any], list[int]]:
    """Each sample's features, id and predicted class."""
    features, ids, predicted = [], [], []
    ranks = (1, 2) if detector.runner_up else (1,)
    samples = job.open(path, labelled=False)
    for found in job.paths(samples, job.request(samples, rank=ranks)):
        if not all(map(len, found)):
            raise InputError(f"{path} lacks a rank that the detector needs. Extract with --rank 1 --rank 2.")
        features.append(detector.features(found))
        ids += found[0].ids
        predicted += found[0].predicted.tolist()
    return np.concatenate(features), ids, predicted
