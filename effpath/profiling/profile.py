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

from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import NotRecordedError
from effpath.core.selection import Selection, chosen
from effpath.extraction.live import DEFAULT_MEMORY, Extractor
from effpath.extraction.recorded import from_recording
from effpath.paths.batch import PathBatch
from effpath.paths.classes import ClassPaths
from effpath.paths.counts import checked_units
from effpath.paths.layers import UNITS, Unit
from effpath.paths.sample import SamplePaths
from effpath.profiling.parts import Parts
from effpath.profiling.team import Team
from effpath.recording.run import Run
from effpath.store.files import IfExists
from effpath.walk.request import Request


def profile(
    model: nn.Module | Run,
    loader: Iterable[Any] | None = None,
    *,
    theta: float | None = None,
    select: Selection | None = None,
    units: Sequence[Unit] = UNITS,
    scores: Callable[[Any], Tensor] | None = None,
    class_names: Sequence[str] | None = None,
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
        loader: Yields ``(x, labels)``, or a mapping of keywords that has ``"labels"``.
        theta, select, scores: As for ``extract``.
        units: Which units to count. ModelInputs of varying shape allow only ``("weight", "channel")``.
        class_names: One name for each of the model's classes.
        out: The file to write. Finished parts gather in ``OUT.parts``, so that memory stays flat and the
            same call resumes after a kill.
        checkpoint_seconds: The most work that a kill can cost.
        memory: The most bytes of activations to hold and, with ``out``, four times the most bytes of counts.
        shard: Under ``torchrun``, share the batches among the processes. Each must then make this call.
        progress: Show a progress bar.
    """
    request = Request(chosen(theta, select), scores=scores)
    recorded = isinstance(model, Run)
    if recorded != (loader is None):
        raise TypeError("profile takes a model and a loader of (x, labels), or a recording on its own.")
    team = Team(shard and not recorded)
    parts = Parts(checked_units(units), out, if_exists, team, checkpoint_seconds, memory / 4)
    bar = partial(tqdm, desc="profile", unit="batch", disable=not progress or team.rank > 0)
    if loader is None:
        for (batch,) in bar(from_recording(model, request)):  # type: ignore[arg-type]
            if batch.samples.label.min() < 0:
                raise NotRecordedError(
                    "A batch of the recording has no labels. Call run.annotate(labels=y) for each."
                )
            content = torch.from_numpy(batch.samples.key.view("int64")), batch.samples.label
            parts.offer(content, partial(list, [batch.annotated({"class_names": class_names})]))
    else:
        with evaluating(model) as inner:  # type: ignore[arg-type]
            extractor = Extractor(inner, request, None, memory)
            parts.check_settings(extractor.fingerprint, request.select)
            # A collate function gives None for a batch of which no sample could be read.
            batches = (item for item in bar(team.share(loader)) if item is not None)
            for inputs, labels in map(_labelled, batches):
                parts.offer((inputs, labels), partial(_extract, extractor, inputs, labels, class_names))
    classes = parts.finish()
    _report_empty(classes)
    return classes


def _extract(extractor: Extractor, inputs: ModelInputs, labels: Any, class_names: Any) -> list[PathBatch]:
    paths = SamplePaths(batch for (batch,) in extractor(inputs))
    return paths.annotate(labels=labels, class_names=class_names).batches


def _labelled(item: Any) -> tuple[ModelInputs, Any]:
    if isinstance(item, Mapping) and (key := next((k for k in ("labels", "label") if k in item), None)):
        return ModelInputs.of({name: value for name, value in item.items() if name != key}), item[key]
    if not isinstance(item, tuple | list) or len(item) != 2 or item[1] is None:
        found = f"{len(item)} items" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise ValueError(
            f"The loader must yield (x, labels), and yielded {found}. Put several inputs in a tuple."
        )
    return ModelInputs.of(item[0]), item[1]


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
