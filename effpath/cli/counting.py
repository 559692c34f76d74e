"""Class paths from any form of ``--data``."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from effpath.cli.accuracy import Accuracy
from effpath.cli.job import Job
from effpath.core.messages import InputError, warn
from effpath.extraction.live import DEFAULT_MEMORY
from effpath.paths.batch import PathBatch
from effpath.paths.classes import ClassPaths
from effpath.paths.counts import checked_units
from effpath.paths.examples import DEFAULT_EXAMPLES
from effpath.paths.layers import UNITS, Unit
from effpath.paths.sample import SamplePaths
from effpath.profiling.distributed import Processes
from effpath.profiling.labels import annotated
from effpath.profiling.parts import Parts
from effpath.profiling.profile import profile
from effpath.sources.data import Data
from effpath.store.files import IfExists
from effpath.walk.request import Request


def class_paths(
    job: Job,
    data: Any,
    request: Request,
    out: Path,
    if_exists: IfExists,
    units: Sequence[Unit] = (),
    examples: int = DEFAULT_EXAMPLES,
) -> ClassPaths:
    """Count into ``out``, with a warning if accuracy is near chance."""
    if not can_count(data, request):
        raise InputError("The samples have no labels. Sort pictures into class folders, or give --labels.")
    options: dict[str, Any] = {"units": units or _comparable_units(data), "examples": examples}
    options |= {"out": out, "if_exists": if_exists}
    asked: dict[str, Any] = {"select": request.select, "against": request.contrast, "task": request.task}
    if isinstance(data, SamplePaths):
        classes = _from_paths(tqdm(_first_rank(data), "profile", unit="batch"), **options)
    elif isinstance(data, Data):
        loader = job.loader(data, partial(_labelled, data, examples > 0))
        classes = profile(job.classifier.module, loader, class_names=data.class_names, **asked, **options)
        skipped = len(data.samples) - int(classes.seen.sum())
        if skipped and request.task == "classification":
            warn(f"{skipped:,} of {len(data.samples):,} samples could not be read, and were left out.")
    else:
        classes = profile(data, **asked, **options)
    return _with_accuracy_checked(classes)


def in_memory(known: SamplePaths, more: Iterable[SamplePaths], examples: int) -> ClassPaths:
    """The class paths of some paths, and of ``more`` that are dropped as they are counted."""
    batches = chain(_first_rank(known), (batch for paths in more for batch in paths.batches))
    return _with_accuracy_checked(_from_paths(batches, _comparable_units(known), examples))


def _with_accuracy_checked(classes: ClassPaths) -> ClassPaths:
    seen = int(classes.seen.sum())
    Accuracy(len(classes), classes.task, labelled=seen, correct=int(classes.samples.sum())).checked()
    return classes


def can_count(data: Any, request: Request) -> bool:
    """Whether the samples have labels, or need none."""
    if request.task == "regression":
        return True
    return data.labelled if isinstance(data, Data) else _first(data, "labels") is not None


def _comparable_units(data: Any) -> tuple[Unit, ...]:
    """Positions do not compare between texts."""
    text = data.samples.preprocessing.tokenizer if isinstance(data, Data) else _first(data, "tokens")
    return UNITS if text is None else ("weight", "channel")


def _first(stored: Any, name: str) -> Any:
    """The first "labels" or "tokens" of sample paths or a recording, or None."""
    if not len(stored if isinstance(stored, SamplePaths) else stored.batches):
        raise InputError("The file holds no samples. Write it again from some data.")
    if not isinstance(stored, SamplePaths):
        return stored.batches[0].annotations.get(name)
    return stored[0].tokens if name == "tokens" else next(iter(stored.labels[stored.labels >= 0]), None)


def _first_rank(paths: SamplePaths) -> list[PathBatch]:
    batches = [
        b for b in paths.batches if b.origin.rank == 1 or b.origin.task in ("regression", "multi-label")
    ]
    if not batches:
        raise InputError("Class paths count paths of rank 1, and the file has none. Extract with --rank 1.")
    return batches


def _from_paths(
    batches: Iterable[PathBatch],
    units: Sequence[Unit],
    examples: int,
    out: Path | None = None,
    if_exists: IfExists = "error",
) -> ClassPaths:
    """What ``profile`` would give for the samples of these paths."""
    parts = Parts(
        checked_units(units), out, if_exists, Processes(shard=False), math.inf, DEFAULT_MEMORY, examples
    )
    for batch in batches:
        (batch,) = annotated([batch], 0, None, None, {})
        batch = batch.take((batch.samples.label >= 0).nonzero()[0])
        parts.offer(batch.samples.key.tolist(), partial(list, [batch]))
    return parts.finish()


def _labelled(data: Data, shown: bool, items: Any) -> tuple[Any, ...] | None:
    batch = data.samples.collate(items)
    data.samples.name_skipped(batch)
    if batch.x is None:
        return None
    labels = torch.zeros(len(batch.ids)) if batch.labels is None else batch.labels  # a regression has none
    return batch.x, labels, data.shown(batch) if shown else {}
