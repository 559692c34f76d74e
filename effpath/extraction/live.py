"""Paths from a running model, a batch at a time, in parts that fit in memory."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from effpath.capture.batches import InputBatch, shown
from effpath.capture.inputs import ModelInputs, cut_axis
from effpath.capture.known_passes import KnownPass
from effpath.capture.running import traced
from effpath.core.class_indices import IGNORED, whole_numbers
from effpath.core.errors import EffpathError
from effpath.core.fingerprints import ModelId
from effpath.core.inputs import input_tensors
from effpath.core.selection import Relevance
from effpath.core.structure import tensors
from effpath.effects.stand_ins import check_one_kind, reference_of
from effpath.paths.batch import Origin, PathBatch, checked_annotations
from effpath.relevance.paths import RelevancePaths
from effpath.trace import Trace, Value
from effpath.trace.samples import SampleLayout
from effpath.walk.batch_splitting import ADVICE, check_batch_size, check_part, mixes, parts_of, split
from effpath.walk.batch_walks import BatchWalks
from effpath.walk.plan import DataReleasedError, Plan
from effpath.walk.request import Request
from effpath.walk.sample_digests import input_keys
from effpath.walk.samples import find_samples
from effpath.walk.scores import default_scores, scores_value

DEFAULT_MEMORY = 2 << 30


@dataclass
class _BatchLimits:
    """What a model's passes have shown of its batch axis, and of how many samples of a shape fit in memory."""

    axis: int = 0
    samples: dict[Hashable, int] = field(default_factory=dict)


_known_limits: WeakKeyDictionary[nn.Module, dict[Hashable, _BatchLimits]] = WeakKeyDictionary()


def for_labels(request: Request, labels: Any) -> Request:
    """Where tokens have labels and no positions were asked for, the labelled tokens are explained."""
    if request.task != "tokens" or request.positions is not None or getattr(labels, "ndim", 0) != 2:
        return request
    return replace(request, positions=whole_numbers(labels, "label") != IGNORED)


def check_stand_ins(request: Request, baseline: Any, reference: Any) -> None:
    check_one_kind(baseline, reference)
    if (baseline is not None or reference is not None) and not isinstance(request.select, Relevance):
        raise ValueError(
            "The paper's walk has no stand-ins. Pass select=effpath.Relevance(), or leave them out."
        )


def _annotations(request: Request, samples: int, part: InputBatch) -> dict[str, Any]:
    """A regression's labels are no classes, and neither are the neurons of a hidden layer."""
    classes = request.task != "regression" and request.start is None
    named = {"labels": part.labels, "class_names": request.class_names} if classes else {}
    return checked_annotations(samples, None, **named, **part.about)


class Extractor:
    """Extracts from one model, batch after batch, in parts that fit ``memory``. Use it inside ``evaluating``."""

    def __init__(
        self, model: nn.Module, request: Request, batch_size: int | None, memory: float, reference: Any = None
    ) -> None:
        check_batch_size(batch_size)
        if not memory > 0:
            raise ValueError(f"memory is a number of bytes above 0, not {memory!r}.")
        self.model, self.request = model, request
        self.reference = reference_of(model, reference, None, request, batch_size)
        self.model_id = ModelId.of(model, self.reference.fingerprint if self.reference else None)
        self.samples = 0
        """The number of the sample that comes next."""
        self._batch_size, self._memory = batch_size, memory
        self._window = None if request.start is not None else request.select.depth
        job = memory, self._window, isinstance(request.select, Relevance)
        self._limits = _known_limits.setdefault(model, {}).setdefault(job, _BatchLimits())

    def over(self, data: Any, progress: bool = False, baseline: Any = None) -> Iterator[list[PathBatch]]:
        """For each part of any input, the paths of each rank, with what the input says of their samples."""
        self.samples = 0
        for batch in parts_of(self.model, shown(data, "extract", progress), self.request, baseline=baseline):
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
        find = self._by_relevance if isinstance(self.request.select, Relevance) else self._by_walk
        if (pieces := find(part, first, math.inf if part.rows == 1 else self._memory)) is None:
            yield from self(part, first)
            return
        known = _annotations(self.request, self.samples - first, part)
        for found in pieces:
            yield [each.numbered_from(first).annotated_by_sample(known, first) for each in found]

    def _by_walk(self, part: InputBatch, first: int, budget: float) -> list[list[PathBatch]] | None:
        """The paths, or ``None`` if the part has to be cut or traced again."""
        request = self.request
        kind = self._window, budget, request.select, request.start, request.per_token, request.shared
        known_pass = KnownPass[Plan](self.model, part.inputs, kind)
        try:
            if plan := known_pass.repeat(
                None if request.start is not None else request.scores or default_scores
            ):
                plan.forget_inputs()
                plan.read_data()
            else:
                plan = self._traced_plan(part.inputs, budget, known_pass)
        except DataReleasedError:
            self._window, plan = None, None
        if plan is None:
            return None
        rows, keys = self._about(part, first, plan.placements)
        pieces = BatchWalks(plan, rows).finish(self.model_id, keys)
        if not known_pass.release():
            plan.trace.release()
        return pieces

    def _traced_plan(self, inputs: ModelInputs, budget: float, known_pass: KnownPass[Plan]) -> Plan | None:
        """The plan of a traced pass, or ``None`` if the batch is to be cut into smaller parts."""
        request, logged = self.request, known_pass.worth_logging
        tracer, output = traced(self.model, inputs, self._window, budget, request.shared, logged)
        if tracer.overflowed:
            scores = scores_value(tracer, output, request.scores, request.start)
            if self._learn_limit(inputs, tracer.trace, scores, tracer.memory.bytes_held):
                return None
            tracer, output = traced(self.model, inputs, self._window, shared=request.shared)
        plan = request.plan(tracer, output)
        known_pass.learn(tracer, plan.ends, plan if plan.table.plain and plan.regular else None)
        return plan

    def _by_relevance(self, part: InputBatch, first: int, budget: float) -> list[list[PathBatch]] | None:
        request = self.request
        budget = math.inf if set(self._shape(part.inputs)[:1]) == {1} else budget
        paths = RelevancePaths(self.model, part, request, budget)
        if paths.cost > budget:
            if self._learn_limit(part.inputs, paths.layout.trace, paths.layout.scores, paths.cost):
                return None
            paths = RelevancePaths(self.model, part, request, math.inf)
        rows, keys = self._about(part, first, paths.layout.placements)
        name, fingerprint, architecture = self.model_id
        origin = Origin(
            name,
            fingerprint,
            request.select,
            0,
            against=request.contrast,
            task=request.task,
            architecture=architecture,
        )
        return paths.find(rows, self.reference, origin, keys, self._memory)

    def _about(self, part: InputBatch, first: int, layout: SampleLayout) -> tuple[Request, np.ndarray]:
        """The request for a part's samples, and their digests."""
        check_part(part, layout, self._limits.axis)
        self.samples = first + layout.count
        rows = for_labels(self.request.part(first, layout.count, part.labels), part.labels)
        return rows, input_keys(part.inputs.own(self.request.shared), layout)

    def _learn_limit(self, inputs: ModelInputs, trace: Trace, scores: Value, cost: int) -> bool:
        """Whether the batch can be cut to fit. Its pass went on without keeping anything, and so measured its cost."""
        request = self.request
        layout = find_samples(trace, scores, request.start is not None, request.per_token)
        if layout.count == 1:
            return False
        own = inputs.own(request.shared)
        in_doubt = request.shared is None and len(tensors(own)) > 1 and mixes(trace, scores, layout)
        if layout.listed or in_doubt or inputs.uncuttable(request.shared):
            warnings.warn(
                f"This batch needs {cost:,} bytes, more than memory=, and runs whole: its "
                "inputs cannot be cut into samples safely. Pass smaller batches, or name shared inputs in shared=.",
                stacklevel=5,
            )
            return False
        self._limits.axis = layout.axis
        fit = int(0.9 * self._memory * layout.count / cost)
        self._limits.samples[self._key(inputs)] = max(1, min(fit, layout.count - 1))
        return True
