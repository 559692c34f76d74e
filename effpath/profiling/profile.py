"""``profile``: the class paths of a labelled data set."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from effpath.capture.batches import batch_of, batches_of, is_loader
from effpath.capture.running import ModelInputs, evaluating
from effpath.core.class_indices import by_name
from effpath.core.errors import NotRecordedError
from effpath.core.fingerprints import content_digest
from effpath.core.models import Model
from effpath.core.selection import Selection
from effpath.core.structure import tensors
from effpath.extraction.live import DEFAULT_MEMORY, Extractor, check_stand_ins
from effpath.extraction.recorded import from_recording
from effpath.paths.batch import PathBatch
from effpath.paths.classes import ClassPaths
from effpath.paths.counts import checked_units
from effpath.paths.examples import DEFAULT_EXAMPLES, illustrated
from effpath.paths.layers import UNITS, Unit
from effpath.profiling.distributed import Processes
from effpath.profiling.labels import annotated, request_for
from effpath.profiling.parts import Parts
from effpath.recording.run import Batch, Run
from effpath.store.files import IfExists
from effpath.walk.path_warnings import PathWarnings
from effpath.walk.request import Request, Task


def profile(
    model: Model | Run,
    loader: Any = None,
    *,
    theta: float | None = None,
    select: Selection | None = None,
    units: Sequence[Unit] = UNITS,
    against: int | str | None = None,
    scores: Callable[[Any], Tensor] | None = None,
    task: Task | None = None,
    shared: int | str | Sequence[int | str] | None = None,
    class_names: Sequence[str] | None = None,
    reference: Any = None,
    examples: int = DEFAULT_EXAMPLES,
    out: str | os.PathLike[str] | None = None,
    if_exists: IfExists = "error",
    checkpoint_seconds: float = 60,
    memory: float = DEFAULT_MEMORY,
    shard: bool = True,
    progress: bool = True,
) -> ClassPaths:
    """Count the rank-1 paths of each class's correctly predicted samples.

    Args:
        model: An unedited model or, with no ``loader``, a recording that has labels.
        loader: Yields ``(x, labels)``, or a mapping of keywords that has ``"labels"``. A third item
            may map ``"ids"``, ``"thumbnails"`` or ``"tokens"`` to an entry for each sample. One such batch, or
            a data frame with a ``"label"`` column, serves as well.
        theta, select, against, scores, shared: As for ``extract``.
        task: As for ``extract``. Labels that are rows of 0s and 1s mean ``"multi-label"``. For tokens, labels
            are [sample, position], with -100 where there is none; for ``"next-token"`` they are the tokens
            themselves, as Hugging Face has it. A regression counts every sample for each output.
        units: Which units to count. Inputs of varying shape allow only ``("weight", "channel")``.
        class_names: One name for each of the model's classes.
        reference: For ``select=Relevance()``, the inputs or means that give the stand-ins, as for ``circuits``.
        examples: How many of its strongest samples to keep for each channel and head, with their pictures or
            tokens. 0 keeps none.
        out: The file to write. Finished parts gather in ``OUT.parts``, so that memory stays flat and the
            same call resumes after a kill.
        checkpoint_seconds: The most work that a kill can cost.
        memory: The most bytes of activations to hold and, with ``out``, twice the most bytes of counts.
        shard: Under ``torchrun``, share the batches among the processes. Each must then make this call.
        progress: Show a progress bar.
    """
    request = Request.about(
        model,
        loader,
        theta=theta,
        select=select,
        against=against,
        scores=scores,
        task=task,
        shared=shared,
        class_names=class_names,
    )
    if getattr(request.against, "ndim", 0):
        raise ValueError('profile takes one contrast for all samples: "rest", "runner-up" or one class.')
    asked, doubts = (
        partial(request_for, request, task is None and request.task == "classification"),
        PathWarnings(),
    )
    class_names, task = request.class_names, request.task  # type: ignore[assignment]

    def to_count(batches: list[PathBatch]) -> list[PathBatch]:
        for batch in batches:
            doubts.note(batch, batch.samples.label == batch.samples.predicted)
        return batches

    def extracted(inputs: ModelInputs, labels: Any, about: Mapping[str, Any]) -> list[PathBatch]:
        extractor.request = asked(labels)
        found = [batch for (batch,) in extractor(inputs)]
        extractor.request.check_samples(extractor.samples)
        found = annotated(found, extractor.samples, labels, class_names, about)
        return to_count(illustrated(found, tensors(inputs), about) if examples else found)

    check_stand_ins(request, None, reference)
    recorded = isinstance(model, Run)
    if recorded != (loader is None):
        raise TypeError("profile takes a model and a loader of (x, labels), or a recording on its own.")
    processes = Processes(shard and not recorded)
    parts = Parts(checked_units(units), out, if_exists, processes, checkpoint_seconds, memory / 2, examples)
    bar = partial(tqdm, desc="profile", unit="batch", disable=not progress or processes.rank > 0)
    if loader is None:
        assert isinstance(model, Run)
        for (batch,) in bar(from_recording(model, request, lambda each: asked(_labels_of(each, task)))):
            (batch,) = annotated([batch], 0, None, class_names, {})
            content = torch.from_numpy(batch.samples.key.view("int64")), batch.samples.label
            parts.offer(content, partial(to_count, [batch]))
    else:
        with evaluating(model) as inner:  # type: ignore[arg-type]
            extractor = Extractor(inner, request, None, memory, reference)
            parts.check_settings(extractor.model_id.fingerprint, request.select)
            means = extractor.reference.arrays() if extractor.reference else ()
            stand_ins = [content_digest(list(map(torch.from_numpy, means))).hex()] if means else []
            # A collate function gives None for a batch of which no sample could be read.
            items = (item for item in bar(processes.share(_as_loader(loader, inner))) if item is not None)
            for each in (batch_of(item, inner) for item in items):
                labels = by_name(each.labels, "label", class_names)
                parts.offer(
                    (each.inputs, labels, *stand_ins), partial(extracted, each.inputs, labels, each.about)
                )
    classes = parts.finish()
    doubts.warn()
    _report_empty(classes)
    return classes


def _as_loader(data: Any, model: nn.Module) -> Iterable[Any]:
    return data if is_loader(data) else batches_of(data, model, labelled=True)


def _labels_of(batch: Batch, task: str | None) -> Any:
    if "labels" not in batch.annotations and task != "regression":
        raise NotRecordedError(
            "A batch of the recording has no labels. Call run.annotate(labels=y) for each."
        )
    return batch.annotations.get("labels")


def _report_empty(classes: ClassPaths) -> None:
    def listed(names: list[str]) -> str:
        return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")

    empty = [
        (name, seen)
        for name, counted, seen in zip(classes.names, classes.samples, classes.seen)
        if not counted
    ]
    missed, absent = [name for name, seen in empty if seen], [name for name, seen in empty if not seen]
    reasons = [f"all samples of class {listed(missed)} were predicted wrongly"] * bool(missed)
    reasons += [f"the data has no sample of class {listed(absent)}"] * bool(absent)
    if empty:
        warnings.warn(
            f"{len(empty):,} of {len(classes):,} classes have no correctly predicted sample, so their paths are "
            f"empty: {'; '.join(reasons)}.",
            stacklevel=3,
        )
