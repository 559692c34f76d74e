"""``extract``: from a model and its input, or from a recording, to one path for each sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from torch import Tensor, nn

from effpath.capture.running import ModelInputs, evaluating
from effpath.core.selection import Selection, chosen
from effpath.extraction.live import DEFAULT_MEMORY, Extractor
from effpath.extraction.recorded import from_recording
from effpath.paths.sample import SamplePaths
from effpath.recording.run import Run
from effpath.walk.request import Request


@overload
def extract(
    model: nn.Module | Run, x: Any = None, *, rank: int | None = None, **options: Any
) -> SamplePaths: ...
@overload
def extract(
    model: nn.Module | Run, x: Any = None, *, rank: Sequence[int], **options: Any
) -> tuple[SamplePaths, ...]: ...
def extract(  # type: ignore[misc]
    model: nn.Module | Run,
    x: Any = None,
    *,
    theta: float | None = None,
    select: Selection | None = None,
    rank: int | Sequence[int] | None = None,
    target: Any = None,
    direction: int | None = None,
    scores: Callable[[Any], Tensor] | None = None,
    start: str | None = None,
    batch_size: int | None = None,
    memory: float = DEFAULT_MEMORY,
) -> SamplePaths | tuple[SamplePaths, ...]:
    """The effective path of each sample. The model runs in eval mode, and gets its own mode back.

    Args:
        model: An unedited model or, with no ``x``, a recording.
        x: A tensor, a tuple of arguments or a mapping of keywords. It is copied to the model's device.
        theta: The share of each sum that its critical terms reach, in (0, 1]. The default is 0.5.
        select: Another variant of the method, in place of ``theta``.
        rank: 1 (the default) for the predicted class, 2 for the runner-up, and so on. Several ranks share
            one forward pass, and give a tuple of results.
        target: The class to explain, or one for each sample, in place of ``rank``.
        direction: +1 asks what raised the logit, and -1 what lowered it. The default is the logit's sign.
        scores: Picks the tensor [sample, class] out of the model's output.
        start: A layer to start at. Its neurons then take the place of the classes.
        batch_size: The most samples, along the inputs' first axis, for one forward pass.
        memory: The most bytes of activations to hold. A batch that needs more is split.
    """
    if rank is not None and target is not None:
        raise ValueError("Pass rank= or target=, not both: each names the class to explain.")
    several = isinstance(rank, Sequence)
    ranks = (
        tuple(rank)
        if isinstance(rank, Sequence)
        else (None if target is not None else 1 if rank is None else rank,)
    )
    request = Request(chosen(theta, select), ranks, target, direction, scores, start)
    if isinstance(model, Run):
        if x is not None:
            raise TypeError("A recording holds its own inputs, so extract takes no x with it.")
        parts = list(from_recording(model, request))
    else:
        with evaluating(model) as inner:
            parts = list(Extractor(inner, request, batch_size, memory)(ModelInputs.of(x)))
    results = tuple(map(SamplePaths, zip(*parts)))
    if target is not None and np.ndim(target) and len(target) != len(results[0]):
        raise ValueError(f"There are {len(target)} targets for {len(results[0])} samples: give one each.")
    return results if several else results[0]
