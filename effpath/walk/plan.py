"""What the walks over one trace have in common: the samples, the logits, and the layers."""

from __future__ import annotations

import math
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor

from effpath.core.errors import NonFiniteError, UnsupportedError, unknown_layer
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
from effpath.walk.scores import before_closing, refuse_differences


class DataReleasedError(Exception):
    """The trace let go of data that turns out to be needed. Trace again, keeping everything."""


class Logits(NamedTuple):
    """A row of logits for each sample."""

    value: Value
    index: Tensor
    """[sample, class]: where each lies in ``value``."""
    values: Tensor
    scores: Tensor | None
    """What a closing softmax or sigmoid made of them, if there is one."""


class Plan:
    """A trace, made ready for walks that start in ``scores``: a row for each sample or, ``per_token``, position."""

    def __init__(
        self, trace: Trace, scores: Value, select: Selection, hidden: bool, per_token: bool = False
    ) -> None:
        self.select, self.hidden, self._scores = select, hidden, scores
        if per_token and len(scores.shape) != 3:
            raise ValueError(
                f"A task on tokens needs scores [sample, position, class], and these have shape {scores.shape}."
            )
        self.samples, self.batch_axis, self.batch = find_batch(trace, scores, hidden or per_token)
        if scores.holders() is None:
            raise DataReleasedError
        self.device = scores.device
        self.outputs = scores.shape[-1] if per_token else scores.size // self.samples
        self.positions = scores.size // self.samples // self.outputs
        first = self._score_index(None)
        self.start, index = (scores, first) if hidden else before_closing(scores, first)
        refuse_differences(self.start)

        weighted = [step for step in trace.steps[: self.start.base.step.index + 1] if step.weighted]
        limited = select.depth is not None and select.depth <= len(weighted)
        self.stop = weighted[-select.depth].index if select.depth and limited else 0
        if self.stop < trace.complete_from:
            raise DataReleasedError
        leading = ancestors(trace.steps, (self.start, *(step.output for step in weighted)))
        active = [step for step in leading if step.index >= self.stop]
        edge = {each.base.step for step in active for each in step.followed}
        self.steps = [s for s in leading if s.kind != "reshape" and (s.index >= self.stop or s in edge)]

        self._first_logits = self._read_logits(first, index)
        self._check_finite(trace, leading)
        self._channels = channel_coordinates(trace.steps)
        self._ports: dict[Value, LayerOutput] = {}
        self.layer_steps = [step for step in self.steps if step.output in self.batch]
        self.layers = Layers(tuple(map(self._layer, self.layer_steps)), self._aliases(trace))
        for pattern in patterns(select):
            if not any(step.name == pattern or fnmatchcase(step.name, pattern) for step in leading):
                raise unknown_layer(pattern, (step.name for step in leading if step.name))

    def logits(self, position: Tensor | None = None) -> Logits:
        """The logits of each sample: for a task on tokens, those at its entry of ``position``."""
        if position is None:
            return self._first_logits
        index = self._score_index(position)
        start, behind = before_closing(self._scores, index)
        if start is not self.start:
            raise UnsupportedError("The scores of different positions come from different closing layers.")
        return self._read_logits(index, behind)

    def _score_index(self, position: Tensor | None) -> Tensor:
        stride = self.batch[self._scores].stride
        within = torch.arange(self.outputs, device=self.device)[None]
        if position is not None:
            within = within + position.to(self.device)[:, None] * self.outputs
        sample = torch.arange(self.samples, device=self.device)[:, None]
        return (within // stride * stride * self.samples + within % stride + sample * stride).flatten()

    def _read_logits(self, index: Tensor, behind: Tensor) -> Logits:
        scores = None if self.start is self._scores else self._scores.at(index).view(self.samples, -1)
        return Logits(
            self.start, behind.view(self.samples, -1), self.start.at(behind).view(self.samples, -1), scores
        )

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
        logits = self._first_logits.values
        watched = [s.output.data for s in self.steps if s.weighted or s.kind == "input"]
        sums = [each.sum().to(logits) for each in watched if each is not None and each.is_floating_point()]
        if torch.stack([logits.sum(), *sums]).isfinite().all():
            return
        if trace.complete_from:
            raise DataReleasedError
        for step in leading:
            if step.name and step.output.holders() and not step.output.dense().isfinite().all():
                raise NonFiniteError(
                    f"Layer {step.name!r} is the first whose output holds NaN or infinity, so no path is "
                    "defined. Check the input and that layer's parameters."
                )
