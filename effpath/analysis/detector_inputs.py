"""From whatever a detector is given to batches of paths, one of each rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn

from effpath.capture.running import ModelInputs, evaluating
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
    """The paths of ``request``'s ranks, a batch at a time, so that they need not all be held."""
    if (stored := _stored_paths(x)) is not None:
        yield from _paired(stored, request)
    elif isinstance(x, Run):
        yield from from_recording(x, request)
    elif model is None:
        raise ValueError(
            "This detector has no model to run inputs through. Set detector.model, or pass paths."
        )
    else:
        with evaluating(model) as inner:
            extractor = Extractor(inner, request, batch_size, DEFAULT_MEMORY)
            for batch in _input_batches(x):
                yield from extractor(ModelInputs.of(batch))


def _input_batches(x: Any) -> Iterable[Any]:
    if isinstance(x, Tensor | Mapping | tuple | str) or not isinstance(x, Iterable):
        return [x]
    if isinstance(x, list) and not all(isinstance(item, tuple | list) for item in x):
        return [x]
    return (item[0] if isinstance(item, tuple | list) else item for item in x)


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
