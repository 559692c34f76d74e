"""From whatever a detector is given to batches of paths, one of each rank."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import nn

from effpath.capture.batches import batches_of
from effpath.capture.running import ModelInputs
from effpath.core.errors import MismatchError
from effpath.extraction.live import DEFAULT_MEMORY, Extractor
from effpath.extraction.recorded import from_recording
from effpath.paths.batch import PathBatch
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.recording.run import Run
from effpath.walk.request import Request


def path_batches(
    x: Any, model: nn.Module | None, request: Request, batch_size: int | None
) -> Iterator[Sequence[PathBatch]]:
    """The paths of ``request``'s ranks, a batch at a time. Use it inside ``evaluating``."""
    if (stored := _stored_paths(x)) is not None:
        yield from _paired(stored, request)
    elif isinstance(x, Run):
        yield from from_recording(x, request)
    elif model is None:
        raise ValueError(
            "This detector has no model to run inputs through. Set detector.model, or pass paths."
        )
    else:
        extractor = Extractor(model, request, batch_size, DEFAULT_MEMORY)
        for inputs in input_batches(x, model):
            yield from extractor(inputs)


def is_stored(x: Any) -> bool:
    """Whether ``x`` is paths or a recording, and not something to run the model on."""
    return isinstance(x, Run) or _stored_paths(x) is not None


def input_batches(x: Any, model: nn.Module) -> Iterator[ModelInputs]:
    """The batches of a loader without their labels, or ``x`` as the one batch."""
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"A detector takes samples, not a file's name. Pass effpath.load({str(x)!r}).")
    return (batch.inputs for batch in batches_of(x, model))


def _stored_paths(x: Any) -> SamplePaths | None:
    if isinstance(x, SamplePath | SamplePaths):
        return SamplePaths.of(x)
    if not isinstance(x, tuple | list) or not x:
        return None
    if all(isinstance(item, SamplePath) for item in x):
        return SamplePaths.of(x)
    parts = [part for item in x if (part := _stored_paths(item)) is not None]
    return SamplePaths(batch for part in parts for batch in part.batches) if len(parts) == len(x) else None


def _paired(paths: SamplePaths, request: Request) -> Iterator[list[PathBatch]]:
    """The ranks may have been stored in batches of different sizes."""
    by_rank = [SamplePaths(b for b in paths.batches if b.origin.rank == rank) for rank in request.ranks]
    if len(paths) and not (len(by_rank[0]) == len(by_rank[-1]) > 0):
        found = " and ".join(f"{len(each)} of rank {rank}" for rank, each in zip(request.ranks, by_rank))
        raise ValueError(
            f"The detector needs one path of each rank for each sample, and got {found}. Pass the result of "
            f"extract(..., rank={request.ranks}). A Detector(..., runner_up=False) needs rank 1 only."
        )
    for low, high in pairwise(sorted({start for each in by_rank for start in each.starts})):
        batches = [each[low:high].batches[0] for each in by_rank]
        if not np.array_equal(batches[0].samples.key, batches[-1].samples.key):
            raise MismatchError("The paths of rank 1 and 2 are of different samples, or in different orders.")
        yield batches
