"""``extract``: from a model and its input, or from a recording, to one path for each sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from effpath.capture.tracer import Tracer
from effpath.collect import Collector
from effpath.errors import NotRecordedError
from effpath.fingerprints import model_fingerprint, sample_keys
from effpath.paths.batch import PathBatch
from effpath.paths.sample import SamplePaths
from effpath.plan import DataReleasedError, Plan, find_batch
from effpath.running import Inputs, evaluating, traced
from effpath.scores import scores_value
from effpath.selection import Selection, chosen
from effpath.structure import tensors

if TYPE_CHECKING:
    from effpath.recording.run import Run

DEFAULT_MEMORY = 2 << 30


@dataclass(frozen=True)
class Request:
    """Which paths are wanted. A rank of ``None`` stands for ``target``."""

    select: Selection
    ranks: tuple[int | None, ...] = (1,)
    target: Any = None
    direction: int | None = None
    scores: Callable[[Any], Tensor] | None = None
    start: str | None = None

    def __post_init__(self) -> None:
        given = [rank for rank in self.ranks if rank is not None]
        if not self.ranks or not all(isinstance(rank, Integral) and rank >= 1 for rank in given):
            raise ValueError(f"rank counts from 1, the predicted class; {given} will not do.")
        if self.direction not in (None, 1, -1):
            raise ValueError(
                f"direction must be +1, -1 or None (the logit's own sign), not {self.direction!r}."
            )
        if self.scores is not None and not callable(self.scores):
            raise TypeError("scores must be a function of the model's output, such as lambda out: out[0].")
        if self.scores is not None and self.start is not None:
            raise ValueError("Pass scores= or start=, not both: each says where the walk begins.")

    def plan(self, tracer: Tracer, output: Any) -> Plan:
        value = scores_value(tracer, output, self.scores, self.start)
        return Plan(tracer.trace, value, self.select, self.start is not None)

    def walk(
        self, plan: Plan, model: str, fingerprint: str, keys: np.ndarray, first: int = 0
    ) -> list[PathBatch]:
        """The paths of each rank, for a plan whose samples are numbered from ``first``."""
        target = self.target
        if target is not None and np.ndim(target):
            target = target[first : first + plan.samples]
        collectors = (Collector(plan, rank, target, self.direction) for rank in self.ranks)
        return [each.finish(model, fingerprint, keys, self.start).numbered_from(first) for each in collectors]


@dataclass
class _Fit:
    """What a model's passes have shown of its batch axis, and of how many samples of a shape fit in memory."""

    axis: int = 0
    samples: dict[tuple[int, ...], int] = field(default_factory=dict)

    def others(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], *shape[self.axis + 1 :])


_fits: WeakKeyDictionary[nn.Module, dict[tuple[float, int | None], _Fit]] = WeakKeyDictionary()


class Extractor:
    """Extracts from one model, batch after batch, in parts that fit ``memory``. Use it inside ``evaluating``."""

    def __init__(self, model: nn.Module, request: Request, batch_size: int | None, memory: float) -> None:
        if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
            raise ValueError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")
        if not memory > 0:
            raise ValueError(f"memory is a number of bytes above 0, not {memory!r}.")
        self.model, self.request = model, request
        self.fingerprint = model_fingerprint(model)
        self._batch_size, self._memory = batch_size, memory
        self._window = None if request.start is not None else request.select.depth
        self._fit = _fits.setdefault(model, {}).setdefault((memory, self._window), _Fit())

    def __call__(self, inputs: Inputs, first: int = 0) -> Iterator[list[PathBatch]]:
        """For each part of a batch, the paths of each rank."""
        shape = tensors(inputs)[0].shape or (1,)
        samples, axis = shape[self._fit.axis], self._fit.axis
        size = min(self._batch_size or samples, self._fit.samples.get(self._fit.others(shape), samples))
        if size >= samples:
            yield from self._part(inputs, first, None)
            return
        for low in range(0, samples, size):
            yield from self._part(
                inputs.part(low, low + size, samples, axis), first + low, min(size, samples - low)
            )

    def _part(self, inputs: Inputs, first: int, expected: int | None) -> Iterator[list[PathBatch]]:
        request, shape = self.request, tensors(inputs)[0].shape or (1,)
        alone = shape[self._fit.axis] == 1 and expected is not None
        tracer, output = traced(self.model, inputs, self._window, math.inf if alone else self._memory)
        if tracer.overflowed:  # the pass went on without keeping anything, and so measured a sample's cost
            value = scores_value(tracer, output, request.scores, request.start)
            samples, self._fit.axis, _ = find_batch(tracer.trace, value, request.start is not None)
            fit = int(0.9 * self._memory * samples / tracer.memory.bytes_held)
            self._fit.samples[self._fit.others(shape)] = max(1, min(fit, samples - 1))
            if samples > 1:
                yield from self(inputs, first)
                return
            tracer, output = traced(self.model, inputs, self._window)
        try:
            plan = request.plan(tracer, output)
        except DataReleasedError:
            self._window = None
            yield from self._part(inputs, first, expected)
            return
        if expected is not None and (
            plan.samples != expected or (expected > 1 and plan.batch_axis != self._fit.axis)
        ):
            raise ValueError(
                "batch_size= splits the inputs' first axis, which is not this model's batch axis. "
                "Use memory=, which finds the batch axis, or split the batch yourself."
            )
        keys = sample_keys(*inputs, plan.samples, plan.batch_axis)
        found = request.walk(plan, type(self.model).__name__, self.fingerprint, keys, first)
        del plan, output
        tracer.trace.release()
        yield found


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
    if hasattr(model, "_traced_batches"):
        if x is not None:
            raise TypeError("A recording holds its own inputs, so extract takes no x with it.")
        parts = list(from_recording(model, request))  # type: ignore[arg-type]
    else:
        with evaluating(model) as inner:  # type: ignore[arg-type]
            parts = list(Extractor(inner, request, batch_size, memory)(Inputs.of(x)))
    results = tuple(map(SamplePaths, zip(*parts)))
    if target is not None and np.ndim(target) and len(target) != len(results[0]):
        raise ValueError(f"There are {len(target)} targets for {len(results[0])} samples: give one each.")
    return results if several else results[0]


def from_recording(run: Run, request: Request) -> Iterator[list[PathBatch]]:
    """For each recorded batch, the paths of each rank, with the batch's annotations."""
    first = 0
    for batch, tracer, output in run._traced_batches():
        try:
            plan = request.plan(tracer, output)
        except DataReleasedError:
            raise NotRecordedError(
                "This recording kept only what its last layers need. Pass the select= that it was made with."
            ) from None
        if plan.samples != batch.samples:
            raise NotRecordedError(
                f"Batch {batch.number} was recorded as {batch.samples} samples, and these scores have "
                f"{plan.samples} rows. Pass the same scores= to effpath.record."
            )
        found = request.walk(plan, run.model, str(batch.fingerprint), batch._keys, first)
        first += plan.samples
        del plan, output
        tracer.trace.release()
        yield [each.annotated(batch.annotations) for each in found]
    if not first:
        raise NotRecordedError("The recording has no batches: the model was not called inside the block.")
