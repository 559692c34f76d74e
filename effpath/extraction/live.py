"""Paths from a running model, a batch at a time, in parts that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from weakref import WeakKeyDictionary

from torch import nn

from effpath.capture.running import ModelInputs, traced
from effpath.core.fingerprints import model_fingerprint, sample_keys
from effpath.core.structure import tensors
from effpath.paths.batch import PathBatch
from effpath.walk.answers import Answers
from effpath.walk.plan import DataReleasedError
from effpath.walk.request import Request
from effpath.walk.samples import find_batch
from effpath.walk.scores import scores_value

DEFAULT_MEMORY = 2 << 30


@dataclass
class _BatchLimits:
    """What a model's passes have shown of its batch axis, and of how many samples of a shape fit in memory."""

    axis: int = 0
    samples: dict[tuple[int, ...], int] = field(default_factory=dict)

    def others(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], *shape[self.axis + 1 :])


_known_limits: WeakKeyDictionary[nn.Module, dict[tuple[float, int | None], _BatchLimits]] = (
    WeakKeyDictionary()
)


class Extractor:
    """Extracts from one model, batch after batch, in parts that fit ``memory``. Use it inside ``evaluating``."""

    def __init__(self, model: nn.Module, request: Request, batch_size: int | None, memory: float) -> None:
        if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
            raise ValueError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")
        if not memory > 0:
            raise ValueError(f"memory is a number of bytes above 0, not {memory!r}.")
        self.model, self.request = model, request
        self.fingerprint = model_fingerprint(model)
        self.samples = 0
        """How many samples the latest batch has had so far."""
        self._batch_size, self._memory = batch_size, memory
        self._window = None if request.start is not None else request.select.depth
        self._limits = _known_limits.setdefault(model, {}).setdefault((memory, self._window), _BatchLimits())

    def __call__(self, inputs: ModelInputs, first: int = 0) -> Iterator[list[PathBatch]]:
        """For each part of a batch, the paths of each rank."""
        shape = tensors(inputs)[0].shape or (1,)
        samples, axis = shape[self._limits.axis], self._limits.axis
        size = min(self._batch_size or samples, self._limits.samples.get(self._limits.others(shape), samples))
        if size >= samples:
            yield from self._part(inputs, first, None)
            return
        for low in range(0, samples, size):
            yield from self._part(
                inputs.part(low, low + size, samples, axis), first + low, min(size, samples - low)
            )

    def _part(self, inputs: ModelInputs, first: int, expected: int | None) -> Iterator[list[PathBatch]]:
        request, shape = self.request, tensors(inputs)[0].shape or (1,)
        alone = shape[self._limits.axis] == 1 and expected is not None
        tracer, output = traced(self.model, inputs, self._window, math.inf if alone else self._memory)
        if tracer.overflowed:  # the pass went on without keeping anything, and so measured a sample's cost
            value = scores_value(tracer, output, request.scores, request.start)
            samples, self._limits.axis, _ = find_batch(
                tracer.trace, value, request.start is not None or request.per_token
            )
            fit = int(0.9 * self._memory * samples / tracer.memory.bytes_held)
            self._limits.samples[self._limits.others(shape)] = max(1, min(fit, samples - 1))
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
            plan.samples != expected or (expected > 1 and plan.batch_axis != self._limits.axis)
        ):
            raise ValueError(
                "batch_size= splits the inputs' first axis, which is not this model's batch axis. "
                "Use memory=, which finds the batch axis, or split the batch yourself."
            )
        keys = sample_keys(*inputs, plan.samples, plan.batch_axis)
        answers = Answers(plan, request.part(first, plan.samples), inputs.kwargs.get("attention_mask"))
        found = answers.finish(type(self.model).__name__, self.fingerprint, keys)
        self.samples = first + plan.samples
        del plan, output, answers
        tracer.trace.release()
        yield [each.numbered_from(first) for each in found]
