"""Paths from a running model, a batch at a time, in parts that fit in memory."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from effpath.capture.inputs import ModelInputs, cut_axis
from effpath.capture.running import traced
from effpath.capture.tracer import Tracer
from effpath.core.errors import EffpathError
from effpath.core.fingerprints import model_fingerprint
from effpath.core.inputs import input_tensors
from effpath.core.structure import tensors
from effpath.paths.batch import PathBatch
from effpath.walk.batch_splitting import ADVICE, check_cut, listed_samples, mixes
from effpath.walk.batch_walks import BatchWalks
from effpath.walk.plan import DataReleasedError
from effpath.walk.request import Request
from effpath.walk.sample_digests import input_keys
from effpath.walk.samples import find_samples
from effpath.walk.scores import scores_value

DEFAULT_MEMORY = 2 << 30


@dataclass
class _BatchLimits:
    """What a model's passes have shown of its batch axis, and of how many samples of a shape fit in memory."""

    axis: int = 0
    samples: dict[Hashable, int] = field(default_factory=dict)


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
        shared = self.request.shared
        most = self._batch_size
        if most and (items := listed_samples(self.model, inputs, self.request, most)):
            for low in range(0, items, most):
                yield from self._part(inputs.items(low, low + most, items, shared), first + low, None)
            return
        shape = self._shape(inputs)
        axis = self._limits.axis if self._limits.axis < len(shape) else 0
        samples = shape[axis]
        fitting = (
            samples if inputs.uncuttable(shared) else self._limits.samples.get(self._key(inputs), samples)
        )
        size = min(self._batch_size or samples, fitting)
        if size >= samples:
            yield from self._part(inputs, first, None)
            return
        if size < fitting:  # where memory= sets the size, a whole batch has shown that it can be cut
            check_cut(self.model, inputs, self.request, samples, axis)
        for low in range(0, samples, size):
            part = inputs.part(low, low + size, samples, axis, shared)
            try:
                yield from self._part(part, first + low, min(size, samples - low))
            except (RuntimeError, IndexError) as error:
                if len(tensors(inputs)) > 1 and not isinstance(error, EffpathError):
                    error.add_note(f"effpath cut the inputs into parts of {size} of {samples} rows. {ADVICE}")
                raise

    def _shape(self, inputs: ModelInputs) -> tuple[int, ...]:
        return tuple(input_tensors(inputs.own(self.request.shared))[0].shape) or (1,)

    def _key(self, inputs: ModelInputs) -> Hashable:
        """Batches with equal keys cost the same for each sample, and can be cut alike."""
        shape, axis = self._shape(inputs), self._limits.axis
        samples = (*shape[axis:], 1)[0]
        axes = (cut_axis(each, samples, axis) for each in tensors(inputs.own(self.request.shared)))
        return (shape[:axis] + shape[axis + 1 :], *axes)

    def _part(self, inputs: ModelInputs, first: int, expected: int | None) -> Iterator[list[PathBatch]]:
        request = self.request
        budget = math.inf if expected == 1 else self._memory
        tracer, output = traced(self.model, inputs, self._window, budget, request.shared)
        if tracer.overflowed:
            if self._learn_limit(inputs, tracer, output):
                yield from self(inputs, first)
                return
            tracer, output = traced(self.model, inputs, self._window, shared=request.shared)
        try:
            plan = request.plan(tracer, output)
        except DataReleasedError:
            self._window = None
            yield from self._part(inputs, first, expected)
            return
        moved = plan.layout.listed or (plan.samples > 1 and plan.batch_axis != self._limits.axis)
        if expected is not None and (plan.samples != expected or moved):
            raise ValueError(
                "batch_size= splits the inputs' first axis, which is not this model's batch axis. "
                "Use memory=, which finds the batch axis, or split the batch yourself."
            )
        keys = input_keys(inputs.own(request.shared), plan.layout)
        answers = BatchWalks(plan, request.part(first, plan.samples), inputs.kwargs.get("attention_mask"))
        pieces = answers.finish(type(self.model).__name__, self.fingerprint, keys)
        self.samples = first + plan.samples
        del plan, output, answers
        tracer.trace.release()
        for found in pieces:
            yield [each.numbered_from(first) for each in found]

    def _learn_limit(self, inputs: ModelInputs, tracer: Tracer, output: Any) -> bool:
        """Whether the batch can be cut to fit. Its pass went on without keeping anything, and so measured its cost."""
        request = self.request
        scores = scores_value(tracer, output, request.scores, request.start)
        layout = find_samples(tracer.trace, scores, request.start is not None, request.per_token)
        if layout.count == 1:
            return False
        own = inputs.own(request.shared)
        in_doubt = request.shared is None and len(tensors(own)) > 1 and mixes(tracer.trace, scores, layout)
        if layout.listed or in_doubt or inputs.uncuttable(request.shared):
            warnings.warn(
                f"This batch needs {tracer.memory.bytes_held:,} bytes, more than memory=, and runs whole: its "
                "inputs cannot be cut into samples safely. Pass smaller batches, or name shared inputs in shared=.",
                stacklevel=5,
            )
            return False
        self._limits.axis = layout.axis
        fit = int(0.9 * self._memory * layout.count / tracer.memory.bytes_held)
        self._limits.samples[self._key(inputs)] = max(1, min(fit, layout.count - 1))
        return True
