"""What a profile's labels mean: which paths each batch needs, and the class that each path counts for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from effpath.core.class_indices import IGNORED, by_position, whole_numbers
from effpath.paths.batch import PathBatch, checked_annotations
from effpath.walk.request import Request


def request_for(request: Request, guess_task: bool, labels: Any) -> Request:
    """The request for one batch, whose labels say which classes or positions need a path."""
    if request.task == "regression":
        return request
    if labels is None:
        raise ValueError(
            "The loader must yield (x, labels), and yielded no labels. Put several inputs in a tuple."
        )
    rows = whole_numbers(labels, "label")
    if request.per_token:
        if rows.ndim != 2:
            raise ValueError(f"Labels of tokens have shape [sample, position], not {list(rows.shape)}.")
        return replace(request, positions=by_position(rows, request.task) != IGNORED)
    if request.task == "multi-label":
        return replace(request, target=rows.reshape(len(rows), -1))
    if guess_task and rows.ndim == 2 and rows.shape[1] > 1:
        if request.against is not None:
            raise ValueError(
                "The labels are rows, and against= sets classes against each other. If a sample has one class, "
                'give its index, as in labels.argmax(1). Else pass task="multi-label" or task="tokens".'
            )
        return replace(request, task="multi-label", ranks=(None,), target=rows)
    return request


def annotated(
    batches: list[PathBatch], samples: int, labels: Any, class_names: Any, about: Mapping[str, Any]
) -> list[PathBatch]:
    """The paths of one batch of ``samples``, each with its label. A path counts where that is the prediction."""
    regression = batches[0].origin.task == "regression"
    given = checked_annotations(samples, None, labels=None if regression else labels, **about)
    found = []
    for batch in batches:
        batch = batch.annotated_by_sample(given | {"class_names": class_names})
        own = batch.samples
        label = own.target if regression else own.label
        predicted = np.where(
            own.against == own.target, -1, own.predicted
        )  # a class against itself has no path
        found.append(replace(batch, samples=own._replace(label=label, predicted=predicted)))
    return found
