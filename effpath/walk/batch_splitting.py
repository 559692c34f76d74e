"""Cutting batches into parts, where that does not change what the model computes for any sample."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from torch import nn

from effpath.capture.batches import InputBatch, batches_of
from effpath.capture.inputs import ModelInputs, Shared, cut_axis
from effpath.capture.running import traced
from effpath.core.class_indices import by_name
from effpath.core.errors import UnsupportedError
from effpath.core.inputs import input_tensors
from effpath.core.structure import tensors
from effpath.trace import Trace, Value
from effpath.trace.graph import ancestors
from effpath.trace.samples import SampleLayout
from effpath.walk.request import Request
from effpath.walk.samples import find_samples
from effpath.walk.scores import scores_value

ADVICE = (
    "If all samples share an input, as images share prompts, give its position or keyword in shared=. If none is "
    "shared, pass shared=(). For graphs and bags, leave batch_size= out and split the batch yourself."
)


def parts_of(
    model: nn.Module, data: Any, request: Request, batch_size: int | None = None, baseline: Any = None
) -> Iterator[InputBatch]:
    """Any input, with its baseline, in parts of at most ``batch_size`` samples. Labels are indices here.

    Give each part to ``check_part`` once a pass has shown its samples.
    """
    check_batch_size(batch_size)
    for batch in batches_of(data, model, labelled=request.to_labels, baseline=baseline):
        labels = by_name(batch.labels, "label", request.class_names)
        yield from split(model, replace(batch, labels=labels), request, batch_size)


def check_batch_size(size: Any) -> None:
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise ValueError(f"batch_size must be a whole number, 1 or more, not {size!r}.")


def split(
    model: nn.Module,
    batch: InputBatch,
    request: Request,
    batch_size: int | None,
    axis: int = 0,
    fitting: int | None = None,
) -> Iterator[InputBatch]:
    """One batch in parts of at most ``batch_size`` samples, and of at most the number ``fitting`` in memory.

    That number comes from a pass over a whole batch, which has shown that it can be cut along ``axis``.
    """
    inputs, shared = batch.inputs, request.shared
    items = batch_size and _listed_samples(model, inputs, request, batch_size)
    samples = items or (*input_tensors(inputs.own(shared))[0].shape[axis:], 1)[0]
    fitting = samples if items or not fitting else fitting
    size = min(batch_size or samples, fitting)
    if size >= samples:
        yield batch
        return
    if size < fitting and not items:
        check_cut(model, inputs, request, samples, axis)
    for low in range(0, samples, size):
        high = min(low + size, samples)
        span = slice(low, high if high < samples else None)  # a label too many must not go unnoticed
        limits: dict[str, Any] = {"low": low, "high": high, "samples": samples, "shared": shared}
        if items:
            yield batch.part(span, partial(ModelInputs.items, **limits), None, samples)
        else:
            yield batch.part(span, partial(ModelInputs.part, axis=axis, **limits), high - low, samples)


def check_part(part: InputBatch, found: SampleLayout, axis: int = 0) -> None:
    """Refuse a part whose rows did not turn out to be its samples."""
    moved = found.listed or (found.count > 1 and found.axis != axis)
    if part.rows is not None and (found.count != part.rows or moved):
        raise ValueError(
            "batch_size= splits the inputs' first axis, which is not this model's batch axis. Split the batch "
            "yourself or, in extract, use memory=, which finds the batch axis."
        )


def check_cut(model: nn.Module, inputs: ModelInputs, request: Request, samples: int, axis: int) -> None:
    """Refuse to cut several inputs by ``batch_size=`` unless a trial with two samples keeps those apart.

    One sample alone cannot show that: an image and one of four prompts look just like an image and its caption.
    """
    cut = {id(each) for each in tensors(inputs) if cut_axis(each, samples, axis) is not None}
    if request.shared is not None or len(cut) < 2:
        return
    whole = [key for key, each in inputs.named().items() if cut.isdisjoint(map(id, tensors(each)))]
    try:
        layout = _tried(model, inputs.part(0, 2, samples, axis), request, whole)
    except _DoesNotRun:  # a model that takes one sample at a time, or a cut that will fail by itself
        return
    if layout is None or layout.listed:
        raise ValueError(
            f"batch_size= would cut every input that has an axis of size {samples}, and the model does not keep "
            f"those rows apart as samples. {ADVICE}"
        )


def _listed_samples(model: nn.Module, inputs: ModelInputs, request: Request, most: int) -> int | None:
    """The length of a first argument that is a list of more than ``most`` samples, as a trial with two shows."""
    first = next(each for each in inputs.own(request.shared).named().values() if each is not None)
    if type(first) not in (list, tuple) or len(first) <= most or not tensors(first):
        return None
    try:
        layout = _tried(model, inputs.items(0, 2, len(first), request.shared), request, request.shared)
    except _DoesNotRun:
        return None
    return len(first) if layout and layout.listed else None


class _DoesNotRun(Exception):
    """The model failed on the trial's input."""


def _tried(model: nn.Module, pair: ModelInputs, request: Request, shared: Shared) -> SampleLayout | None:
    """The layout of what should be two samples, if the model keeps them apart. The pass holds no activations."""
    try:
        tracer, output = traced(model, pair, window=0, shared=shared)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise _DoesNotRun from error
    scores = scores_value(tracer, output, request.scores, request.start)
    per_token = request.per_token or (len(scores.shape) == 3 and scores.shape[2] > 1)  # means need no task
    try:
        layout = find_samples(tracer.trace, scores, request.start is not None, per_token)
    except UnsupportedError:
        return None
    return layout if layout.count == 2 and not mixes(tracer.trace, scores, layout) else None


def mixes(trace: Trace, scores: Value, layout: SampleLayout) -> bool:
    """Whether something that a path could enter is computed from several samples."""
    return any(
        step.output not in layout and step.kind != "unsupported" and step.output.dtype.is_floating_point
        for step in ancestors(trace.steps, [scores])
        if step.inputs and all(each in layout for each in step.inputs)
    )
