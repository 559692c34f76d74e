"""The layers that paths list, made from a plan's steps.

Usually each step is a layer, and all samples have one table. Steps that share a name are one layer, in which their
outputs lie end to end. Samples of unequal size, such as graphs, each get a table with their own shapes.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from effpath.paths.layers import Layer, LayerOutput, Layers, Lookup
from effpath.trace import Step, Trace, Value
from effpath.trace.layout import Coordinate, axis_holding, sample_channels, sample_shape
from effpath.trace.lookups import arguments_behind, taken_from
from effpath.trace.padding import DECODER
from effpath.trace.samples import SampleLayout
from effpath.walk.rules.windows import connections


class LayerGroup(NamedTuple):
    """A run of samples that have the same layers."""

    layers: Layers
    samples: range


class LayerTable:
    """``steps`` are those that a walk can visit. Those before step number ``stop`` are only its boundary."""

    def __init__(
        self,
        trace: Trace,
        steps: list[Step],
        stop: int,
        samples: SampleLayout,
        channels: dict[Value, Coordinate],
    ) -> None:
        self._samples, self._channels, self._stop = samples, channels, stop
        placed = [step for step in steps if step.output in samples]
        names = {step.name for step in placed}
        self.plain = len(names) == len(placed) and not any(step.output in samples.indexed for step in placed)
        """Whether each layer is one step, of which every sample has an equal share."""
        self.members: dict[str, list[Step]] = defaultdict(list)
        """The steps of each layer, and of anything else that a layer reads."""
        for step in placed if self.plain else trace.steps[: steps[-1].index + 1]:
            if step.kind != "reshape" and step.output in samples:
                self.members[step.name].append(step)
        self.names = sorted(names, key=lambda name: self.members[name][-1].index)
        self.sources = {name: self._sources(name) for name in self.names}
        """The layers that each layer reads, in the order in which its sources are counted."""
        aliases = _aliases(trace, names)
        embeddings = (step for step in placed if step.kind == "embedding" and step.inputs)
        lookups = {step.name: found for step in embeddings if (found := _lookup(trace, step, samples))}
        uneven = any(step.output in samples.indexed for name in names for step in self.members[name])
        tables = [self._layers(sample) for sample in range(samples.count if uneven else 1)]
        self.pieces: list[LayerGroup] = []
        for table, run in itertools.groupby(range(len(tables)), tables.__getitem__):
            numbers = list(run)
            rows = range(numbers[0], numbers[-1] + 1 if uneven else samples.count)
            self.pieces.append(LayerGroup(Layers(table, aliases, lookups), rows))

    def is_tied(self, step: Step) -> bool:
        """Whether a layer that it reads through several operands counts as one source."""
        return any(len(self.members.get(each.name, ())) > 1 for each in (step, *_read_by(step)))

    def sizes(self, value: Value) -> np.ndarray:
        """How many of a value's elements each sample has."""
        index = self._samples.index_of(value)
        return np.bincount(index.owners, minlength=self._samples.count) * (value.size // len(index.owners))

    def _sources(self, name: str) -> list[str]:
        active = [step for step in self.members[name] if step.index >= self._stop]
        names = [each.name for step in active for each in _read_by(step)]
        return list(dict.fromkeys(names)) if not self.plain and active and self.is_tied(active[-1]) else names

    def _layers(self, sample: int) -> tuple[Layer, ...]:
        @cache
        def output(name: str) -> LayerOutput:
            shares = [self._share(step.output, sample) for step in self.members.get(name, ())]
            return _end_to_end(name, [each for each in shares if each.size] or shares[:1])

        return tuple(
            self._layer(name, output(name), tuple(map(output, self.sources[name]))) for name in self.names
        )

    def _share(self, value: Value, sample: int) -> LayerOutput:
        """One sample's share of a value."""
        shape, channel = value.shape, self._channels[value]
        if (batch := self._samples.strided.get(value)) is not None:
            shape, channel = sample_shape(shape, batch), sample_channels(channel, batch)
        elif len((index := self._samples.indexed[value]).owners) == 1:
            mine = value.size and index.owners[0] == sample
            shape = sample_shape(shape, Coordinate(value.size, 1)) if mine else (0, *shape[1:])
        else:
            own, every = int((index.owners == sample).sum()), len(index.owners)
            if (axis := axis_holding(shape, index.coordinate)) is None:
                shape = (value.size // every * own,)
            else:
                shape = (*shape[:axis], shape[axis] // every * own, *shape[axis + 1 :])
            if channel.stride >= index.stride * every:
                channel = Coordinate(channel.stride // every * own, channel.size)
            elif channel.stride * channel.size > index.stride:  # the axis is that of the rows
                channel = Coordinate(1, 1)
        return LayerOutput(value.step.name, shape, max(channel.size, 1), max(channel.stride, 1))

    def _layer(self, name: str, output: LayerOutput, sources: tuple[LayerOutput, ...]) -> Layer:
        step = self.members[name][-1]
        if step.index < self._stop:
            return Layer(output, "boundary", ())
        if not step.weighted:
            joined = step.kind in ("add", "product") and len(sources) < len(step.inputs)
            return Layer(output, step.kind, sources, repeats=joined or step.kind in ("custom", "bilinear"))
        shape = tuple(step.args["weight"].shape)
        if step.kind == "convolution":
            pairs = connections(step) * output.size // max(step.output.size, 1)
            return Layer(
                output,
                step.kind,
                sources,
                shape,
                pairs,
                step.args["transposed"] or step.args["mode"] != "constant",
            )
        _, of_weight, of_output = step.args["labels"]
        sizes = zip(shape[len(shape) - len(of_weight) :], of_weight)  # experts have one more axis, in front
        fan_in = math.prod(size for size, label in sizes if label not in of_output)
        return Layer(output, step.kind, sources, shape, output.size * fan_in)


def _lookup(trace: Trace, embedding: Step, samples: SampleLayout) -> Lookup | None:
    ids = embedding.inputs[0]
    if (taken := taken_from(ids)) and "bag" not in embedding.args and ids in samples.strided:
        table, index = taken
        coded = table.dtype.is_floating_point or ids.size == samples.count < table.size
        if coded and len(table.shape) == 2 and len(index) and table.shape[0] == samples.count:
            first = index[index < table.shape[1]].tolist()
            if len(first) * samples.count == len(index):
                return Lookup(table.step.name, table.shape[1], first)
    names = arguments_behind(trace, ids)
    return Lookup("decoder") if any(name.startswith(DECODER) for name in names) else None


def _read_by(step: Step) -> list[Step]:
    return [each.base.step for each in step.followed]


def _end_to_end(name: str, shares: list[LayerOutput]) -> LayerOutput:
    """Equal shapes gain a first axis, of time. A value whose samples are lost has no share at all."""
    if len(shares) < 2:
        return shares[0] if shares else LayerOutput(name, (0,), 1, 1)
    first, size = shares[0], sum(each.size for each in shares)
    if all(each.shape == first.shape for each in shares):
        return first._replace(shape=(len(shares), *first.shape))
    return first._replace(
        shape=(size // first.channels, first.channels) if first.channel_stride == 1 else (size,)
    )


def _aliases(trace: Trace, names: set[str]) -> dict[str, str]:
    """Containers, and modules that only reshape, stand for the layer that made their output."""
    made_by = ((name, value.base.step.name) for name, value in trace.outputs.items() if name not in names)
    return {
        name: layer
        for name, layer in made_by
        if layer in names and not name.startswith(f"{layer.partition('#')[0]}.")
    }
