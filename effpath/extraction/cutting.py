"""Whether a batch can be cut into parts without changing what the model computes for any sample."""

from __future__ import annotations

from torch import nn

from effpath.capture.inputs import ModelInputs, cut_axis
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
    "shared, pass shared=(). For graphs, bags and lists of samples, leave batch_size= out and split the batch yourself."
)


def check_cut(model: nn.Module, inputs: ModelInputs, request: Request, samples: int, axis: int) -> None:
    """Refuse to cut several inputs by ``batch_size=`` unless a trial with two samples keeps those apart.

    One sample alone cannot show that: an image and one of four prompts look just like an image and its caption.
    """
    cut = {id(each) for each in tensors(inputs) if cut_axis(each, samples, axis) is not None}
    if request.shared is not None or len(cut) < 2:
        return
    whole = [key for key, each in inputs.named().items() if cut.isdisjoint(map(id, tensors(each)))]
    pair = inputs.part(0, 2, samples, axis)
    try:
        tracer, output = traced(model, pair, window=0, shared=whole)
    except (
        RuntimeError,
        IndexError,
        AssertionError,
    ):  # a model that takes one sample at a time, or a wrong cut
        return
    scores = scores_value(tracer, output, request.scores, request.start)
    try:
        layout = find_samples(tracer.trace, scores, request.start is not None, request.per_token)
    except UnsupportedError:
        layout = None
    if layout is None or layout.count != 2 or layout.listed or mixes(tracer.trace, scores, layout):
        raise ValueError(
            f"batch_size= would cut every input that has an axis of size {samples}, and the model does not keep "
            f"those rows apart as samples. {ADVICE}"
        )


def mixes(trace: Trace, scores: Value, layout: SampleLayout) -> bool:
    """Whether something that a path could enter is computed from several samples."""
    return any(
        step.output not in layout and step.kind != "unsupported" and step.output.dtype.is_floating_point
        for step in ancestors(trace.steps, [scores])
        if step.inputs and all(each in layout for each in step.inputs)
    )
