"""Finding the samples of a trace: how many there are, and which of them each element belongs to."""

from __future__ import annotations

from contextlib import suppress

from effpath.core.errors import UnsupportedError
from effpath.trace import Step, Trace, Value
from effpath.trace.graph import ancestors
from effpath.trace.layout import Coordinate, sample_coordinates
from effpath.walk.scores import SAY_WHICH


def find_batch(trace: Trace, scores: Value, hidden: bool) -> tuple[int, int, dict[Value, Coordinate]]:
    """The number of samples, the inputs' batch axis and each value's sample coordinate.

    Each leading axis of the first input is tried, until the scores come out as one row for each sample.
    """
    weighted = (step.output for step in trace.steps if step.weighted)
    steps = ancestors(trace.steps, (scores, *weighted), followed_only=False)
    shape, first = scores.shape, trace.inputs[0].shape
    one_each = (
        shape == first[:1] and len(first) > 1
    )  # a single logit for each sample, not one sample's classes
    rows = shape[:1] if len(shape) > 1 or one_each else ()
    tried = [*enumerate(first[:2]), (0, 1)]
    if hidden and "" in trace.outputs:  # a hidden layer may keep several axes apart, where the output has one
        with suppress(ValueError, UnsupportedError):
            samples, axis, _ = find_batch(trace, trace.outputs[""], False)
            tried = [(axis, samples)]
    if hidden or all(size == 1 for size in shape[2:]):
        for axis, samples in tried:
            if hidden or rows == (samples,) or (not rows and scores.size % samples == 0):
                coordinates = sample_coordinates(steps, samples, axis)
                if scores in coordinates and (hidden or coordinates[scores].stride * samples == scores.size):
                    return samples, axis, coordinates
        if (hidden or rows == first[:1]) and scores not in (
            coordinates := sample_coordinates(steps, first[0], 0)
        ):
            raise samples_lost(scores, coordinates)
    raise ValueError(
        f"The output is not class scores: its shape is {shape}, for an input of {first}. {SAY_WHICH}"
    )


def samples_lost(value: Value, coordinates: dict[Value, Coordinate]) -> UnsupportedError:
    """The error for a path that enters ``value``, whose elements cannot be told apart by sample."""
    while lost := [each for each in value.step.inputs if each not in coordinates]:
        value = lost[0]
    step = value.base.step
    if step.kind == "unsupported":
        return UnsupportedError(f"The path reaches layer {step.name!r}, where {step.args['cause']}.")
    return mixes_samples(step)


def mixes_samples(step: Step) -> UnsupportedError:
    return UnsupportedError(
        f"Layer {step.name!r} mixes the samples of a batch, shares a tensor among them, or handles them "
        "apart, so its neurons belong to no one sample. Pass one sample at a time: batch_size=1."
    )
