"""What the walks over one trace have in common: the samples, the logits, and the layers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

import torch

from effpath.errors import NonFiniteError, UnsupportedError, unknown_layer
from effpath.paths.layers import Layer, Layers, Port
from effpath.rules.windows import connections
from effpath.scores import SAY_WHICH, before_closing
from effpath.selection import Selection, patterns
from effpath.trace import Step, Trace, Value
from effpath.trace.layout import Digit, batch_digits, channel_digits, sample_channels, sample_shape


class DataReleasedError(Exception):
    """The trace let go of data that turns out to be needed. Trace again, keeping everything."""


def ancestors(steps: list[Step], values: Iterable[Value], followed_only: bool = True) -> list[Step]:
    """The steps that lead to ``values``, in forward order."""
    needed, found = set(values), []
    for step in reversed(steps):
        if step.output in needed:
            needed.update(step.followed if followed_only else step.inputs)
            found.append(step)
    return found[::-1]


def find_batch(trace: Trace, scores: Value, hidden: bool) -> tuple[int, int, dict[Value, Digit]]:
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
                digits = batch_digits(steps, samples, axis)
                if scores in digits and (hidden or digits[scores].stride * samples == scores.size):
                    return samples, axis, digits
        if (hidden or rows == first[:1]) and scores not in (digits := batch_digits(steps, first[0], 0)):
            raise samples_lost(scores, digits)
    raise ValueError(
        f"The output is not class scores: its shape is {shape}, for an input of {first}. {SAY_WHICH}"
    )


def samples_lost(value: Value, digits: dict[Value, Digit]) -> UnsupportedError:
    """The error for a path that enters ``value``, whose elements cannot be told apart by sample."""
    while lost := [each for each in value.step.inputs if each not in digits]:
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


class Plan:
    """A trace, made ready for walks that start in ``scores``."""

    def __init__(self, trace: Trace, scores: Value, select: Selection, hidden: bool) -> None:
        self.select, self.hidden = select, hidden
        self.samples, self.batch_axis, self.batch = find_batch(trace, scores, hidden)
        if scores.holders() is None:
            raise DataReleasedError
        every = torch.arange(scores.size, device=scores.device).view(
            -1, self.samples, self.batch[scores].stride
        )
        every = every.transpose(0, 1).reshape(-1)
        self.start, index = (scores, every) if hidden else before_closing(scores, every)
        self.logit_index = index.view(self.samples, -1)

        weighted = [step for step in trace.steps[: self.start.base.step.index + 1] if step.weighted]
        limited = select.depth is not None and select.depth <= len(weighted)
        self.stop = weighted[-select.depth].index if select.depth and limited else 0
        if self.stop < trace.complete_from:
            raise DataReleasedError
        leading = ancestors(trace.steps, (self.start, *(step.output for step in weighted)))
        active = [step for step in leading if step.index >= self.stop]
        edge = {each.base.step for step in active for each in step.followed}
        self.steps = [s for s in leading if s.kind != "reshape" and (s.index >= self.stop or s in edge)]

        self.logits = self.start.at(index).view(self.samples, -1)
        self.scores = self.logits if self.start is scores else scores.at(every).view(self.samples, -1)
        self._check_finite(trace, leading)
        self._channels = channel_digits(trace.steps)
        self._ports: dict[Value, Port] = {}
        self.layer_steps = [step for step in self.steps if step.output in self.batch]
        self.layers = Layers(tuple(map(self._layer, self.layer_steps)), self._aliases(trace))
        for pattern in patterns(select):
            if not any(step.name == pattern or fnmatchcase(step.name, pattern) for step in leading):
                raise unknown_layer(pattern, (step.name for step in leading if step.name))

    def _aliases(self, trace: Trace) -> dict[str, str]:
        """Containers, and modules that only reshape, stand for the layer that made their output."""
        names = {step.name for step in self.layer_steps}
        made_by = ((name, value.base.step.name) for name, value in trace.outputs.items() if name not in names)
        modules = {name: layer for name, layer in made_by if layer in names}
        return {
            name: layer
            for name, layer in modules.items()
            if not name.startswith(f"{layer.partition('#')[0]}.")
        }

    def _port(self, value: Value) -> Port:
        if value not in self._ports:
            if value in self.batch:
                batch = self.batch[value]
                stride, channels = sample_channels(self._channels[value], batch)
                port = Port(
                    value.step.name, sample_shape(value.shape, batch), max(channels, 1), max(stride, 1)
                )
            else:
                port = Port(value.step.name, (0,), 1, 1)
            self._ports[value] = port
        return self._ports[value]

    def _layer(self, step: Step) -> Layer:
        output = self._port(step.output)
        if step.index < self.stop:
            return Layer(output, "boundary", ())
        sources = tuple(self._port(each.base) for each in step.followed)
        if not step.weighted:
            return Layer(output, step.kind, sources, repeats=step.kind in ("custom", "bilinear"))
        shape = tuple(step.args["weight"].shape)
        if step.kind == "convolution":
            pairs, repeats = connections(step), step.args["transposed"] or step.args["mode"] != "constant"
        else:
            _, of_weight, of_output = step.args["labels"]
            fan_in = math.prod(size for size, label in zip(shape, of_weight) if label not in of_output)
            pairs, repeats = step.output.size * fan_in, False
        return Layer(output, step.kind, sources, shape, pairs // self.samples, repeats)

    def _check_finite(self, trace: Trace, leading: list[Step]) -> None:
        """One cheap sum over the inputs, weighted layers and logits. Only a failure looks at the rest."""
        watched = [s.output.data for s in self.steps if s.weighted or s.kind == "input"]
        sums = [
            each.sum().to(self.logits) for each in watched if each is not None and each.is_floating_point()
        ]
        if torch.stack([self.logits.sum(), *sums]).isfinite().all():
            return
        if trace.complete_from:
            raise DataReleasedError
        for step in leading:
            if step.name and step.output.holders() and not step.output.dense().isfinite().all():
                raise NonFiniteError(
                    f"Layer {step.name!r} is the first whose output holds NaN or infinity, so no path is "
                    "defined. Check the input and that layer's parameters."
                )
