"""Whether a batch can be cut into parts without changing what the model computes for any sample."""

from __future__ import annotations

from torch import nn

from effpath.capture.inputs import ModelInputs, Shared, cut_axis
from effpath.capture.running import traced
from effpath.core.errors import UnsupportedError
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


def listed_samples(model: nn.Module, inputs: ModelInputs, request: Request, most: int) -> int | None:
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
    try:
        layout = find_samples(tracer.trace, scores, request.start is not None, request.per_token)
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
