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


class Digit(NamedTuple):
    """A coordinate of flat index ``i``: ``i // stride % size``."""

    stride: int
    size: int


def axis_digit(shape: tuple[int, ...], axis: int) -> Digit:
    return Digit(strides_of(shape)[axis], shape[axis]) if shape else Digit(1, 1)


def axis_holding(shape: tuple[int, ...], digit: Digit) -> int | None:
    """The axis that holds the whole of ``digit``, alone or folded with others."""
    for axis, (size, stride) in enumerate(zip(shape, strides_of(shape))):
        if stride and digit.stride % stride == 0 and size * stride % (digit.stride * digit.size) == 0:
            return axis
    return None


def _carried(step: Step, operand: int, digit: Digit) -> Digit | None:
    """Where a coordinate of one of a step's inputs lies in its output."""
    if step.kind == "reshape":
        return digit
    before, after = step.inputs[operand].shape, step.output.shape
    if (axis := axis_holding(before, digit)) is None:
        return None
    if step.axes is None:
        moved: int | None = axis + len(after) - len(before)
    else:
        moved = step.axes[operand][axis]
    if moved is None or not 0 <= moved < len(after):
        return None
    within = digit.stride // strides_of(before)[axis]
    if after[moved] != before[axis]:  # whole batches may be joined or taken apart, as in x[:n], x[n:]
        start = step.args["offset"] // strides_of(before)[axis] if step.kind == "view" else 0
        whole = not start % (within * digit.size) and not after[moved] % (within * digit.size)
        if step.kind not in ("view", "concatenate") or not whole:
            return None
    return Digit(within * strides_of(after)[moved], digit.size)


def batch_digits(steps: Iterable[Step], samples: int, axis: int) -> dict[Value, Digit]:
    """The sample coordinate of each value that has one, given the inputs' batch axis."""
    digits: dict[Value, Digit] = {}
    for step in steps:
        shape = step.output.shape
        found: set[Digit | None]
        if samples == 1:
            found = {Digit(step.output.size, 1)}
        elif step.kind == "input":
            fitting = [a for a in (axis, *range(len(shape))) if a < len(shape) and shape[a] == samples]
            found = {axis_digit(shape, a) for a in fitting[:1]}
        elif step.kind == "gather":
            found = {_gathered(step, digits, samples)}
        else:
            found = {_carried(step, i, digits[each]) for i, each in enumerate(step.inputs) if each in digits}
        if step.kind in ("unsupported", "custom") and not any(found) and samples in shape:
            found = {axis_digit(shape, shape.index(samples))}  # a guess, which later steps must bear out
        if len(found) == 1 and (digit := found.pop()):
            digits[step.output] = digit
    return digits


def _gathered(step: Step, digits: dict[Value, Digit], samples: int) -> Digit | None:
    """Fit a stride to the samples that an arbitrary data movement drew its elements from."""
    index = step.args["index"].reshape(-1)
    if not len(index) or len(index) % samples or any(each not in digits for each in step.inputs):
        return None
    each_sample = torch.arange(samples, dtype=torch.int32, device=index.device)[:, None]
    owners = [
        each_sample.expand(each.size // samples // digits[each].stride, -1, digits[each].stride).reshape(-1)
        for each in step.inputs
    ]
    owner = torch.cat([*owners, each_sample.new_full((1,), -1)])[index]
    firsts = [int((owner == sample).to(torch.uint8).argmax()) for sample in (0, 1)]
    for stride in (len(index) // samples, firsts[1] - firsts[0], *strides_of(step.output.shape)):
        if stride > 0 and len(index) % (stride * samples) == 0:
            blocks = owner.view(-1, samples, stride)
            if ((blocks == each_sample) | (blocks < 0)).all():
                return Digit(stride, samples)
    return None


def channel_digits(steps: list[Step]) -> dict[Value, Digit]:
    """The channel coordinate of each value: as a weighted layer made it, and else the last axis."""
    digits: dict[Value, Digit] = {}
    for step in steps:
        shape = step.output.shape
        if "channel_axis" in step.args:
            digit = axis_digit(shape, step.args["channel_axis"])
        elif step.kind == "input":
            digit = axis_digit(shape, _input_channel_axis(step.output, steps))
        elif step.kind == "reshape":
            digit = digits[step.inputs[0]]
        else:
            kept = (_kept_channels(step, i, digits[each]) for i, each in enumerate(step.inputs))
            digit = next(filter(None, kept), axis_digit(shape, -1))
        digits[step.output] = digit
    return digits


def _kept_channels(step: Step, operand: int, digit: Digit) -> Digit | None:
    before, after = step.inputs[operand].shape, step.output.shape
    if before == after and step.axes is None:
        return digit
    axes = [axis for axis in range(len(before)) if axis_digit(before, axis) == digit]
    if not axes:
        return None
    axis = axes[min(1, len(axes) - 1)]  # several fit only where there is one channel: skip a batch of one
    moved = axis + len(after) - len(before) if step.axes is None else step.axes[operand][axis]
    if moved is None and len(before) == len(after):
        moved = axis
    return axis_digit(after, moved) if moved is not None and 0 <= moved < len(after) else None


def _input_channel_axis(value: Value, steps: list[Step]) -> int:
    """Images have channels first, unless they end in 1, 3 or 4 and no convolution takes them as they are."""
    shape = value.shape
    if any(step.kind == "convolution" and step.inputs[0].shape == shape for step in steps):
        return 1
    return 1 if len(shape) >= 4 and (shape[1] <= 4 or shape[-1] > 4) else -1


def sample_shape(shape: tuple[int, ...], batch: Digit) -> tuple[int, ...]:
    """The shape of one sample's share of a value."""
    axis = (shape.index(1) if 1 in shape else None) if batch.size == 1 else axis_holding(shape, batch)
    if axis is None:
        return shape if batch.size == 1 else (axis_digit((1, *shape), 0).stride // batch.size,)
    rest = shape[axis] // batch.size
    return (*shape[:axis], *([rest] if rest > 1 else []), *shape[axis + 1 :])


def sample_channels(channel: Digit, batch: Digit) -> Digit:
    """The channel coordinate, for indices within one sample."""
    if channel.stride >= batch.stride * batch.size:
        return Digit(channel.stride // batch.size, channel.size)
    if channel.stride * channel.size > batch.stride:  # the axis is the batch's own, as for one score each
        return Digit(channel.stride, channel.size // batch.size)
    return channel
