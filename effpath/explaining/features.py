"""A detector's features of data, a recording or stored paths, with each sample's id and prediction."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from effpath.analysis.detection.detector import Detector
from effpath.analysis.detection.holdout import SampleFeatures
from effpath.core.messages import InputError
from effpath.explaining.explainer import Explainer
from effpath.explaining.samples import Samples
from effpath.sources.data import Data


def featured(detector: Detector, explainer: Explainer, samples: Samples) -> SampleFeatures:
    features, ids, predicted = zip(*_by_batch(detector, explainer, samples))
    return SampleFeatures(np.concatenate(features), list(chain(*ids)), np.concatenate(predicted).tolist())


def _by_batch(detector: Detector, explainer: Explainer, samples: Samples) -> Iterator[tuple[Any, ...]]:
    if detector.reference is None or not isinstance(samples, Data):
        for found in explainer.stream(samples, (1, 2) if detector.runner_up else (1,)):
            if not all(map(len, found)):
                raise InputError("The paths lack a rank that the detector needs. Extract with rank=(1, 2).")
            yield detector.features(found), found[0].ids, found[0].predicted
        return
    model = explainer.loaded
    detector.model = model.module
    for batch in explainer.bar(samples.batches(), "detect", len(samples)):
        with torch.no_grad():
            predicted = model.scores(batch.x).argmax(1).cpu().numpy()
        yield detector.features(model.place(batch.x)), batch.ids, predicted
