"""Following the inputs' tokens through a trace: where each value has them, and which they are.

An axis is never recognised by its length where it can be followed, so an encoder's tokens stay apart from a
decoder's. Attention makes its output from the values' tokens and for the queries', so that output takes its axis
from what it is later added to.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from effpath.trace.graph import Step, Value
from effpath.trace.indexing import strides_of
from effpath.trace.layout import Coordinate, axis_coordinate, axis_holding, carried
from effpath.trace.samples import SampleLayout, moved_owners

ADDED, FILLER = -1, -2
"""A token that the model adds, as a soft prompt is, and a position with which it only fills up the end."""
_BY_INDEX = ("gather", "indexed_sum")
_REMAKING = ("attention", "mix", "bilinear", "concatenate", "unsupported", "custom", "memory", *_BY_INDEX)


class TokenAxis(NamedTuple):
    """The token of flat index ``i`` is ``tokens[i // stride % len(tokens)]``, numbered through all inputs."""

    stride: int
    tokens: np.ndarray

    @property
    def coordinate(self) -> Coordinate:
        return Coordinate(self.stride, len(self.tokens))

    def same(self, other: TokenAxis) -> bool:
        return self.stride == other.stride and np.array_equal(self.tokens, other.tokens)


def token_axes(
    steps: list[Step], inputs: Mapping[Value, TokenAxis], samples: SampleLayout
) -> dict[Value, TokenAxis]:
    """The token axis of each value that has one."""
    axes, single = dict(inputs), not all(map(_is_long, inputs.values()))
    for step in steps:
        if (found := _forward(step, axes)) and _is_long(found) and _is_picked(step, found, samples):
            continue
        grows = not step.weighted and all(each.size < step.output.size for each in step.inputs)
        if found and (
            _is_long(found) or single or not grows
        ):  # one token, spread out, is no longer that token
            axes[step.output] = found
    for step in reversed(steps):
        if _is_long(after := axes.get(step.output)) and (step.kind not in _BY_INDEX or _overwrites(step)):
            for number, operand in enumerate(step.inputs[: 1 if step.kind in _BY_INDEX else None]):
                if not _is_long(axes.get(operand)) and (found := _backward(step, number, after)):  # type: ignore[arg-type]
                    axes[operand] = found
    latest: dict[Value, TokenAxis] = {}
    for step in steps:  # with no residual stream to go by, a step is taken to keep its operand's tokens
        before = next((latest[each] for each in step.inputs if each in latest), None)
        unknown = before and step.output not in axes and step.kind not in _BY_INDEX
        if before and unknown and _is_long(found := _forward(step, axes) or _by_length(step, before)):
            axes[step.output] = found  # type: ignore[assignment]
        if found := own if _is_long(own := axes.get(step.output)) else before:
            latest[step.output] = found
    return axes


def _is_long(axis: TokenAxis | None) -> bool:
    return axis is not None and len(axis.tokens) > 1


def _is_picked(step: Step, axis: TokenAxis, samples: SampleLayout) -> bool:
    """Whether it is one token of each sample, as in ``x[range(n), last]``, and so no axis of tokens."""
    return step.kind == "gather" and samples.strided.get(step.output) == axis.coordinate


def _overwrites(step: Step) -> bool:
    """Whether it writes into its first operand, as ``x[rows] = y`` does."""
    return len(step.inputs) > 1 and step.inputs[0].shape == step.output.shape


def _forward(step: Step, axes: Mapping[Value, TokenAxis]) -> TokenAxis | None:
    given = [(number, axes[each]) for number, each in enumerate(step.inputs) if each in axes]
    if not given or not step.output.size or step.kind == "indexed_sum":
        return None
    if step.kind == "gather" and _overwrites(step):
        return axes.get(step.inputs[0])
    if not (long := [each for each in given if _is_long(each[1])]):
        return None if step.kind in _REMAKING[3:] else given[0][1]
    if step.kind in ("convolution", "max_pool", "resample") and (pooled := _windowed(step, long[0][1])):
        return pooled
    moved = [] if step.kind == "gather" else [_carried(step, *each) for each in long]
    if step.kind == "view":
        return moved[0] or _viewed(step, long[0][1])
    if step.kind in ("gather", "concatenate") and not (moved and all(m and m.same(moved[0]) for m in moved)):  # type: ignore[arg-type]
        return _by_elements(step, axes)
    return min(filter(None, moved), key=_poorness, default=None) if len(moved) > 1 else moved[0]


def _poorness(axis: TokenAxis) -> tuple[int, int]:
    return -len(set(axis.tokens.tolist())), len(axis.tokens)


def _carried(step: Step, operand: int, axis: TokenAxis) -> TokenAxis | None:
    """Where a step leaves the tokens whole."""
    before, after = step.inputs[operand].shape, step.output.shape
    if step.kind == "reshape" or (step.axes is None and before == after):
        return axis
    if (moved := carried(step, operand, axis.coordinate)) is None:
        return None
    sizes = [shape[axis_holding(shape, c) or 0] for shape, c in ((before, axis.coordinate), (after, moved))]
    return TokenAxis(moved.stride, axis.tokens) if sizes[0] == sizes[1] else None


def _backward(step: Step, operand: int, axis: TokenAxis) -> TokenAxis | None:
    shape = step.output.shape
    if step.kind == "reshape" or (held := axis_holding(shape, axis.coordinate)) is None:
        return _carried(step, operand, axis)
    within = axis.stride // strides_of(shape)[held]
    candidates = (TokenAxis(within * each, axis.tokens) for each in strides_of(step.inputs[operand].shape))
    size = step.inputs[operand].size
    for each in candidates:
        found = None if size % (each.stride * len(each.tokens)) else _carried(step, operand, each)
        if found and found.stride == axis.stride:
            return each
    return None


def _viewed(step: Step, axis: TokenAxis) -> TokenAxis | None:
    """A slice of the tokens, or one of them."""
    shape, (stride, size) = step.output.shape, axis.coordinate
    spans = zip(shape, step.args["strides"])
    along = [a for a, (n, each) in enumerate(spans) if n > 1 and each < stride * size and each * n > stride]
    if len(along) > 1 or (along and step.args["strides"][along[0]] < stride):
        return None
    steps = np.arange(shape[along[0]]) * step.args["strides"][along[0]] if along else np.zeros(1, np.int64)
    tokens = axis.tokens[(step.args["offset"] + steps) // stride % size]
    return TokenAxis(strides_of(shape)[along[0]] if along else 1, tokens)


def _windowed(step: Step, axis: TokenAxis) -> TokenAxis | None:
    """Where a window slides along the tokens and changes their number, a position is its window's last token."""
    before, after, count = step.inputs[0].shape, step.output.shape, len(axis.tokens)
    along = axis_holding(before, axis.coordinate)
    if along is None or along < 2 or len(before) != len(after) or before[along] != count:
        return None
    if (size := after[along]) == 1:
        return None
    places = np.arange(size)
    if step.kind != "convolution" or step.args["transposed"]:
        places = ((places + 1) * count - 1) // size
    elif size != count:
        stride, padding, dilation = (step.args[name][along - 2] for name in ("stride", "padding", "dilation"))
        places = places * stride - padding + dilation * (step.args["weight"].shape[along] - 1)
        places = places.clip(max=count if size > count else count - 1)
    return TokenAxis(strides_of(after)[along], np.append(axis.tokens, FILLER)[places])


def _by_elements(step: Step, axes: Mapping[Value, TokenAxis]) -> TokenAxis | None:
    """Move each element's token as the step moves the element, and find the axis along which they change."""
    device = step.args["index"].device if "index" in step.args else "cpu"

    def spread(value: Value) -> torch.Tensor:
        stride, tokens = axes.get(value, (1, np.array([ADDED])))
        rows = torch.as_tensor(tokens, dtype=torch.int32, device=device)[:, None]
        return rows.expand(value.size // len(rows) // stride, -1, stride).reshape(-1)

    if (moved := moved_owners(step, [spread(each) for each in step.inputs])) is None:
        return None
    shape = step.output.shape
    for stride, size in (axis_coordinate(shape, axis) for axis in range(len(shape))):
        blocks = moved.view(-1, size, stride)
        rows = blocks.where(blocks != ADDED, FILLER - 1).amax((0, 2))
        if size > 1 and rows.max() >= 0 and ((blocks == rows[:, None]) | (blocks == ADDED)).all():
            tokens = rows.where(rows >= FILLER, ADDED).cpu().numpy().astype(np.int64)
            if step.kind == "gather":
                tokens[len(tokens) - (tokens >= 0)[::-1].argmax() :] = FILLER
            return TokenAxis(stride, tokens)
    return None


def _by_length(step: Step, axis: TokenAxis) -> TokenAxis | None:
    shape = step.output.shape
    fitting = [a for a, size in enumerate(shape[:-1]) if size == len(axis.tokens)]
    if step.kind not in _REMAKING or not fitting:
        return None
    return TokenAxis(strides_of(shape)[fitting[-1]], axis.tokens)
