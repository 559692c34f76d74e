"""Record a loaded model on data, with the gradients of its loss."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from effpath.analysis.accuracy import Accuracy
from effpath.core.class_indices import IGNORED, by_position
from effpath.explaining.explainer import Explainer
from effpath.recording.record import record
from effpath.sources.data import Data
from effpath.store.files import FilePath


def record_data(
    explainer: Explainer, data: Data, out: FilePath, gradients: bool, paths: bool, **options: Any
) -> tuple[int, float | None]:
    """Give the number of samples, and the accuracy. ``options`` are more keywords of ``record``."""
    model, task = explainer.loaded, explainer.task
    accuracy = Accuracy(len(data.class_names), task)
    options |= {"select": explainer.select, "against": explainer.against, "task": task}
    recording = record(model.module, out, gradients=gradients, paths=paths, **options)
    with recording as run, torch.set_grad_enabled(gradients):
        for batch in explainer.bar(data.batches(), "record", len(data)):
            positions = explainer.positions
            if positions is None and task == "tokens" and batch.labels is not None:
                positions = batch.labels != IGNORED
            with run.explaining(positions=positions) if paths else nullcontext():
                scores = model.scores(batch.x)
            labels = None if batch.labels is None else by_position(batch.labels, task)
            if gradients:
                model.module.zero_grad()
                _loss(scores, labels, task).backward()
            run.annotate(**data.annotations(batch))
            if labels is not None:
                accuracy.add(scores.argmax(-1).cpu().numpy(), labels.numpy())
        return run.samples, accuracy.checked()


def _loss(scores: Tensor, labels: Tensor | None, task: str) -> Tensor:
    """Summed over the batch, against the labels or else the predictions. A regression sums its outputs."""
    if task == "regression":
        return scores.sum()
    if task == "multi-label":
        wanted = scores > 0 if labels is None else labels
        return functional.binary_cross_entropy_with_logits(scores, wanted.to(scores), reduction="sum")
    rows = scores.flatten(0, -2)
    classes = (rows.argmax(-1) if labels is None else labels.flatten().to(rows.device))[:, None]
    rows, classes = rows[classes[:, 0] != IGNORED], classes[classes[:, 0] != IGNORED]
    # Cross-entropy, as a function of the margin: 1 − p would round to 0 where the model is confident.
    rest = rows.scatter(1, classes, -torch.inf).logsumexp(1)
    return functional.softplus(rest - rows.gather(1, classes)[:, 0]).sum()
