"""``extract``: from a model and its input, or from a recording, to one path for each sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

from torch import Tensor

from effpath.capture.batches import arguments_first
from effpath.capture.running import evaluating
from effpath.core.models import Model
from effpath.core.selection import Selection
from effpath.extraction.live import DEFAULT_MEMORY, Extractor, check_stand_ins
from effpath.extraction.recorded import from_recording
from effpath.paths.sample import SamplePaths
from effpath.recording.run import Run
from effpath.walk.path_warnings import PathWarnings
from effpath.walk.request import Request, Task


@overload
def extract(model: Model | Run, x: Any = None, *, rank: int | None = None, **options: Any) -> SamplePaths: ...
@overload
def extract(
    model: Model | Run, x: Any = None, *, rank: Sequence[int], **options: Any
) -> tuple[SamplePaths, ...]: ...
def extract(  # type: ignore[misc]
    model: Model | Run,
    x: Any = None,
    *,
    theta: float | None = None,
    select: Selection | None = None,
    rank: int | Sequence[int] | None = None,
    target: Any = None,
    against: Any = None,
    direction: int | None = None,
    scores: Callable[[Any], Tensor] | None = None,
    start: str | None = None,
    task: Task | None = None,
    positions: Any = None,
    shared: int | str | Sequence[int | str] | None = None,
    class_names: Sequence[str] | None = None,
    baseline: Any = None,
    reference: Any = None,
    batch_size: int | None = None,
    memory: float = DEFAULT_MEMORY,
    progress: bool = False,
) -> SamplePaths | tuple[SamplePaths, ...]:
    """The effective path of each sample. The model runs in eval mode, and gets its own mode back.

    Args:
        model: An unedited model or, with no ``x``, a recording.
        x: A tensor, array or data frame, a tuple of arguments, a mapping of keywords, or a loader of those or
            of ``(x, labels)``. It is copied to the model's device. Labels and ids annotate the paths.
        theta: The share of each sum that its critical terms reach, in (0, 1]. The default is 0.5.
        select: Another variant of the method, in place of ``theta``.
        rank: 1 (the default) for the predicted class, 2 for the runner-up, and so on. Several ranks share
            one forward pass, and give a tuple of results.
        target: The class to explain, one for each sample, or ``"label"``, in place of ``rank``.
        against: Explain why this class and not others: ``"rest"``, ``"runner-up"``, a class, or one for each
            sample. By default the logit alone is explained, as in the paper.
        direction: +1 asks what raised the score, and -1 what lowered it. The default is a plain logit's own
            sign, and +1 for everything else.
        scores: Picks the tensor [sample, class] out of the model's output.
        start: A layer to start at. Its neurons then take the place of the classes.
        task: What the outputs mean. ``"regression"`` gives a path for each output, ``"multi-label"`` for each
            predicted label, and ``"tokens"`` and ``"next-token"`` for each of ``positions``.
            The default is the loaded model's or data's, and else ``"classification"``.
        positions: A number, a list, a row of them for each sample, or a mask. The default is every token but
            padding, and for ``"next-token"`` the last.
        shared: The positions or keywords of the inputs that all samples share, such as CLIP's prompts.
        class_names: One name for each class, by default the loaded model's or data's. ``target`` and
            ``against`` then take names too.
        baseline, reference: For ``select=Relevance()``, the stand-ins of the neurons, as for ``circuits``.
        batch_size: The most samples, along the inputs' first axis, for one forward pass.
        memory: The most bytes of activations to hold. A batch that needs more is split.
        progress: Show a progress bar over a loader's batches.
    """
    request = Request.about(
        model,
        x,
        theta=theta,
        select=select,
        rank=rank,
        target=target,
        against=against,
        direction=direction,
        scores=scores,
        start=start,
        task=task,
        positions=positions,
        shared=shared,
        class_names=class_names,
    )
    check_stand_ins(request, baseline, reference)
    if isinstance(model, Run):
        if x is not None:
            raise TypeError("A recording holds its own inputs, so extract takes no x with it.")
        request.check_samples(model.samples)
        parts = list(from_recording(model, request))
    else:
        with evaluating(model) as inner:
            extractor = Extractor(inner, request, batch_size, memory, reference)
            parts = list(extractor.over(arguments_first(x, inner), progress, baseline))
    doubts = PathWarnings()
    for batch in (batch for part in parts for batch in part):
        doubts.note(batch)
    doubts.warn()
    results = tuple(map(SamplePaths, zip(*parts)))
    return results if isinstance(rank, Sequence) else results[0]
