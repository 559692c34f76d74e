"""What ``effpath detect`` does with its sets of samples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from effpath.analysis.detection.detector import Detector
from effpath.cli.job import Job
from effpath.cli.stored import finest
from effpath.core.messages import InputError
from effpath.paths.classes import ClassPaths
from effpath.sources.data import Data


def new_detector(job: Job, classes: ClassPaths, reference: Path | None) -> Detector:
    job.follow(classes)
    unit: Any = "synapse" if finest(classes.units) == "synapse" else "weight"
    if reference is None:
        return Detector(None, classes, unit=unit)
    if not (data := job.data(reference)).labelled:
        raise InputError("--reference needs labels. Sort pictures into class folders, or give --labels.")
    return Detector(job.classifier.module, classes, unit=unit, reference=_RereadableLoader(job, data))


@dataclass(frozen=True)
class _RereadableLoader:
    """A loader that can be read twice."""

    job: Job
    data: Data

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((batch.x, batch.labels) for batch in self.job.batches(self.data, "reference"))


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
    try:
        detector.calibrate(features[~chosen], false_positive_rate=rate)
    except ValueError as error:
        error.add_note("They are the held-out half of --clean. Give more, or a higher --false-positive-rate.")
        raise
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
    parts = _from_paths if detector.reference is None else _from_inputs
    features, ids, predicted = zip(*parts(detector, job, path))
    return (
        np.concatenate(features),
        [each for part in ids for each in part],
        np.concatenate(predicted).tolist(),
    )


def _from_paths(detector: Detector, job: Job, path: Path) -> Iterator[tuple[Any, ...]]:
    samples = job.open(path, labelled=False)
    request = job.request(samples, rank=(1, 2) if detector.runner_up else (1,))
    request = replace(request, old_contrast=detector.classes.header.origin.old_contrast)
    for found in job.paths(samples, request, shown=False):
        if not all(map(len, found)):
            raise InputError(f"{path} lacks a rank that the detector needs. Extract with --rank 1 --rank 2.")
        yield detector.features(found), found[0].ids, found[0].predicted


def _from_inputs(detector: Detector, job: Job, path: Path) -> Iterator[tuple[Any, ...]]:
    samples = job.data(path, labelled=False)
    detector.model = job.classifier.module
    for batch in job.batches(samples, "detect"):
        assert batch.x is not None
        with torch.no_grad():
            predicted = job.classifier.scores(batch.x).argmax(1).cpu().numpy()
        yield detector.features(job.classifier.place(batch.x)), batch.ids, predicted
