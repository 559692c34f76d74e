"""The axes of values: coordinates of flat indices, how steps move them, and which of them is the channel."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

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


def carried(step: Step, operand: int, coordinate: Coordinate) -> Coordinate | None:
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


def channel_coordinates(steps: list[Step], images: Container[Value] = ()) -> dict[Value, Coordinate]:
    """The channel coordinate of each value: as a weighted layer made it, and else the last axis.

    ``images`` are inputs [channel, height, width], with no batch axis.
    """
    coordinates: dict[Value, Coordinate] = {}
    for step in steps:
        shape = step.output.shape
        if "channel_axis" in step.args:
            coordinate = axis_coordinate(shape, step.args["channel_axis"])
        elif step.kind == "input":
            coordinate = axis_coordinate(
                shape, 0 if step.output in images else _input_channel_axis(step.output, steps)
            )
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
