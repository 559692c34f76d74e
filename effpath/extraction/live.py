"""Paths from a running model, a batch at a time, in parts that fit in memory."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from effpath.capture.batches import InputBatch, shown
from effpath.capture.inputs import ModelInputs, cut_axis
from effpath.capture.running import traced
from effpath.capture.tracer import Tracer
from effpath.core.class_indices import IGNORED, whole_numbers
from effpath.core.errors import EffpathError
from effpath.core.fingerprints import model_fingerprint
from effpath.core.inputs import input_tensors
from effpath.core.structure import tensors
from effpath.paths.batch import PathBatch, checked_annotations
from effpath.walk.batch_splitting import ADVICE, check_batch_size, check_part, mixes, parts_of, split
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


def for_labels(request: Request, labels: Any) -> Request:
    """Where tokens have labels and no positions were asked for, the labelled tokens are explained."""
    if request.task != "tokens" or request.positions is not None or getattr(labels, "ndim", 0) != 2:
        return request
    return replace(request, positions=whole_numbers(labels, "label") != IGNORED)


def _annotations(request: Request, samples: int, part: InputBatch) -> dict[str, Any]:
    """A regression's labels are no classes, and neither are the neurons of a hidden layer."""
    classes = request.task != "regression" and request.start is None
    named = {"labels": part.labels, "class_names": request.class_names} if classes else {}
    return checked_annotations(samples, None, **named, **part.about)


class Extractor:
    """Extracts from one model, batch after batch, in parts that fit ``memory``. Use it inside ``evaluating``."""

    def __init__(self, model: nn.Module, request: Request, batch_size: int | None, memory: float) -> None:
        check_batch_size(batch_size)
        if not memory > 0:
            raise ValueError(f"memory is a number of bytes above 0, not {memory!r}.")
        self.model, self.request = model, request
        self.fingerprint = model_fingerprint(model)
        self.samples = 0
        """The number of the sample that comes next."""
        self._batch_size, self._memory = batch_size, memory
        self._window = None if request.start is not None else request.select.depth
        self._limits = _known_limits.setdefault(model, {}).setdefault((memory, self._window), _BatchLimits())

    def over(self, data: Any, progress: bool = False) -> Iterator[list[PathBatch]]:
        """For each part of any input, the paths of each rank, with what the input says of their samples."""
        self.samples = 0
        for batch in parts_of(self.model, shown(data, "extract", progress), self.request):
            yield from self(batch, self.samples)
        self.request.check_samples(self.samples)

    def __call__(self, batch: InputBatch | ModelInputs, first: int = 0) -> Iterator[list[PathBatch]]:
        """The same for one batch, which ``first`` samples came before."""
        batch = batch if isinstance(batch, InputBatch) else InputBatch(batch)
        inputs, self.samples = batch.inputs, first
        axis = self._limits.axis if self._limits.axis < len(self._shape(inputs)) else 0
        fitting = (
            None if inputs.uncuttable(self.request.shared) else self._limits.samples.get(self._key(inputs))
        )
        for part in split(self.model, batch, self.request, self._batch_size, axis, fitting):
            try:
                yield from self._part(part, self.samples)
            except (RuntimeError, IndexError) as error:
                if part.rows and len(tensors(inputs)) > 1 and not isinstance(error, EffpathError):
                    of = f"{part.rows} of {self._shape(inputs)[axis]}"
                    error.add_note(f"effpath cut the inputs into parts of {of} rows. {ADVICE}")
                raise

    def _shape(self, inputs: ModelInputs) -> tuple[int, ...]:
        return tuple(input_tensors(inputs.own(self.request.shared))[0].shape) or (1,)

    def _key(self, inputs: ModelInputs) -> Hashable:
        """Batches with equal keys cost the same for each sample, and can be cut alike."""
        shape, axis = self._shape(inputs), self._limits.axis
        samples = (*shape[axis:], 1)[0]
        axes = (cut_axis(each, samples, axis) for each in tensors(inputs.own(self.request.shared)))
        return (shape[:axis] + shape[axis + 1 :], *axes)

    def _part(self, part: InputBatch, first: int) -> Iterator[list[PathBatch]]:
        request, inputs = self.request, part.inputs
        budget = math.inf if part.rows == 1 else self._memory
        tracer, output = traced(self.model, inputs, self._window, budget, request.shared)
        if tracer.overflowed:
            if self._learn_limit(inputs, tracer, output):
                yield from self(part, first)
                return
            tracer, output = traced(self.model, inputs, self._window, shared=request.shared)
        try:
            plan = request.plan(tracer, output)
        except DataReleasedError:
            self._window = None
            yield from self._part(part, first)
            return
        check_part(part, plan.layout, self._limits.axis)
        keys = input_keys(inputs.own(request.shared), plan.layout)
        answers = BatchWalks(
            plan,
            for_labels(request.part(first, plan.samples, part.labels), part.labels),
            inputs.kwargs.get("attention_mask"),
        )
        pieces = answers.finish(type(self.model).__name__, self.fingerprint, keys)
        self.samples = first + plan.samples
        known = _annotations(request, plan.samples, part)
        del plan, output, answers
        tracer.trace.release()
        for found in pieces:
            yield [each.numbered_from(first).annotated_by_sample(known, first) for each in found]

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
