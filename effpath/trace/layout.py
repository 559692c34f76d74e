"""Which sample and which channel each element of each value belongs to.

Models fold the batch axis into others, move it and drop it. However that is done, the sample of flat index
``i`` stays ``i // stride % samples`` for some stride, and this module follows that stride through a trace.
A value that has no such stride mixes samples, or holds only some of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from effpath.trace.graph import Step, Value
from effpath.trace.indexing import strides_of


class Coordinate(NamedTuple):
    """A coordinate of flat index ``i``: ``i // stride % size``."""

    stride: int
    size: int


def axis_coordinate(shape: tuple[int, ...], axis: int) -> Coordinate:
    return Coordinate(strides_of(shape)[axis], shape[axis]) if shape else Coordinate(1, 1)


def axis_holding(shape: tuple[int, ...], coordinate: Coordinate) -> int | None:
    """The axis that holds the whole of ``coordinate``, alone or folded with others."""
    for axis, (size, stride) in enumerate(zip(shape, strides_of(shape))):
        if (
            stride
            and coordinate.stride % stride == 0
            and size * stride % (coordinate.stride * coordinate.size) == 0
        ):
            return axis
    return None


def _carried(step: Step, operand: int, coordinate: Coordinate) -> Coordinate | None:
    """Where a coordinate of one of a step's inputs lies in its output."""
    if step.kind == "reshape":
        return coordinate
    before, after = step.inputs[operand].shape, step.output.shape
    if (axis := axis_holding(before, coordinate)) is None:
        return None
    if step.axes is None:
        moved: int | None = axis + len(after) - len(before)
    else:
        moved = step.axes[operand][axis]
    if moved is None or not 0 <= moved < len(after):
        return None
    within = coordinate.stride // strides_of(before)[axis]
    if after[moved] != before[axis]:  # whole batches may be joined or taken apart, as in x[:n], x[n:]
        start = step.args["offset"] // strides_of(before)[axis] if step.kind == "view" else 0
        whole = not start % (within * coordinate.size) and not after[moved] % (within * coordinate.size)
        if step.kind not in ("view", "concatenate") or not whole:
            return None
    return Coordinate(within * strides_of(after)[moved], coordinate.size)


def sample_coordinates(steps: Iterable[Step], samples: int, axis: int) -> dict[Value, Coordinate]:
    """The sample coordinate of each value that has one, given the inputs' batch axis."""
    coordinates: dict[Value, Coordinate] = {}
    for step in steps:
        shape = step.output.shape
        found: set[Coordinate | None]
        if samples == 1:
            found = {Coordinate(step.output.size, 1)}
        elif step.kind == "input":
            fitting = [a for a in (axis, *range(len(shape))) if a < len(shape) and shape[a] == samples]
            found = {axis_coordinate(shape, a) for a in fitting[:1]}
        elif step.kind == "gather":
            found = {_gathered(step, coordinates, samples)}
        else:
            found = {
                _carried(step, i, coordinates[each])
                for i, each in enumerate(step.inputs)
                if each in coordinates
            }
        if step.kind in ("unsupported", "custom") and not any(found) and samples in shape:
            found = {axis_coordinate(shape, shape.index(samples))}  # a guess, which later steps must bear out
        if len(found) == 1 and (coordinate := found.pop()):
            coordinates[step.output] = coordinate
    return coordinates


def _gathered(step: Step, coordinates: dict[Value, Coordinate], samples: int) -> Coordinate | None:
    """Fit a stride to the samples that an arbitrary data movement drew its elements from."""
    index = step.args["index"].reshape(-1)
    if not len(index) or len(index) % samples or any(each not in coordinates for each in step.inputs):
        return None
    each_sample = torch.arange(samples, dtype=torch.int32, device=index.device)[:, None]
    owners = [
        each_sample.expand(
            each.size // samples // coordinates[each].stride, -1, coordinates[each].stride
        ).reshape(-1)
        for each in step.inputs
    ]
    owner = torch.cat([*owners, each_sample.new_full((1,), -1)])[index]
    firsts = [int((owner == sample).to(torch.uint8).argmax()) for sample in (0, 1)]
    for stride in (len(index) // samples, firsts[1] - firsts[0], *strides_of(step.output.shape)):
        if stride > 0 and len(index) % (stride * samples) == 0:
            blocks = owner.view(-1, samples, stride)
            if ((blocks == each_sample) | (blocks < 0)).all():
                return Coordinate(stride, samples)
    return None


def channel_coordinates(steps: list[Step]) -> dict[Value, Coordinate]:
    """The channel coordinate of each value: as a weighted layer made it, and else the last axis."""
    coordinates: dict[Value, Coordinate] = {}
    for step in steps:
        shape = step.output.shape
        if "channel_axis" in step.args:
            coordinate = axis_coordinate(shape, step.args["channel_axis"])
        elif step.kind == "input":
            coordinate = axis_coordinate(shape, _input_channel_axis(step.output, steps))
        elif step.kind == "reshape":
            coordinate = coordinates[step.inputs[0]]
        else:
            kept = (_kept_channels(step, i, coordinates[each]) for i, each in enumerate(step.inputs))
            coordinate = next(filter(None, kept), axis_coordinate(shape, -1))
        coordinates[step.output] = coordinate
    return coordinates


def _kept_channels(step: Step, operand: int, coordinate: Coordinate) -> Coordinate | None:
    before, after = step.inputs[operand].shape, step.output.shape
    if before == after and step.axes is None:
        return coordinate
    axes = [axis for axis in range(len(before)) if axis_coordinate(before, axis) == coordinate]
    if not axes:
        return None
    axis = axes[min(1, len(axes) - 1)]  # several fit only where there is one channel: skip a batch of one
    moved = axis + len(after) - len(before) if step.axes is None else step.axes[operand][axis]
    if moved is None and len(before) == len(after):
        moved = axis
    return axis_coordinate(after, moved) if moved is not None and 0 <= moved < len(after) else None


def _input_channel_axis(value: Value, steps: list[Step]) -> int:
    """Images have channels first, unless they end in 1, 3 or 4 and no convolution takes them as they are."""
    shape = value.shape
    if any(step.kind == "convolution" and step.inputs[0].shape == shape for step in steps):
        return 1
    return 1 if len(shape) >= 4 and (shape[1] <= 4 or shape[-1] > 4) else -1


def sample_shape(shape: tuple[int, ...], batch: Coordinate) -> tuple[int, ...]:
    """The shape of one sample's share of a value."""
    axis = (shape.index(1) if 1 in shape else None) if batch.size == 1 else axis_holding(shape, batch)
    if axis is None:
        return shape if batch.size == 1 else (axis_coordinate((1, *shape), 0).stride // batch.size,)
    rest = shape[axis] // batch.size
    return (*shape[:axis], *([rest] if rest > 1 else []), *shape[axis + 1 :])


def sample_channels(channel: Coordinate, batch: Coordinate) -> Coordinate:
    """The channel coordinate, for indices within one sample."""
    if channel.stride >= batch.stride * batch.size:
        return Coordinate(channel.stride // batch.size, channel.size)
    if channel.stride * channel.size > batch.stride:  # the axis is the batch's own, as for one score each
        return Coordinate(channel.stride, channel.size // batch.size)
    return channel
