"""What the walks over one trace have in common: the samples, the logits, and the layers."""

from __future__ import annotations

import math
from fnmatch import fnmatchcase

import torch

from effpath.core.errors import NonFiniteError, unknown_layer
from effpath.core.selection import Selection, patterns
from effpath.paths.layers import Layer, LayerOutput, Layers
from effpath.trace import Step, Trace, Value
from effpath.trace.graph import ancestors
from effpath.trace.layout import (
    channel_coordinates,
    sample_channels,
    sample_shape,
)
from effpath.walk.rules.windows import connections
from effpath.walk.samples import find_batch
from effpath.walk.scores import before_closing


class DataReleasedError(Exception):
    """The trace let go of data that turns out to be needed. Trace again, keeping everything."""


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
        self._channels = channel_coordinates(trace.steps)
        self._ports: dict[Value, LayerOutput] = {}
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

    def _port(self, value: Value) -> LayerOutput:
        if value not in self._ports:
            if value in self.batch:
                batch = self.batch[value]
                stride, channels = sample_channels(self._channels[value], batch)
                port = LayerOutput(
                    value.step.name, sample_shape(value.shape, batch), max(channels, 1), max(stride, 1)
                )
            else:
                port = LayerOutput(value.step.name, (0,), 1, 1)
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
