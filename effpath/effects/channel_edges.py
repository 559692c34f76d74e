"""All edges between two layers' channels at once, where the ops between the layers keep channels apart.

The change that a source's channels make in the reader's input takes one push. Each weight times its own gradient
for that change is then what passes through that weight.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from effpath.effects.axes import UNIT, Axes
from effpath.effects.graph_cuts import GraphCut

_WEIGHT_GRADIENTS = {3: conv1d_weight, 4: conv2d_weight, 5: conv3d_weight}
_TOLERANCE = 1e-2
"""In channel numbers. Rounding stays far below it, and any real mixing of channels lies far above."""


def is_plain(reader: GraphCut) -> bool:
    """Whether it is a linear layer on the last axis, or a convolution that pads with zeros."""
    step = reader.step
    if step is None or reader.like.dtype not in (torch.float32, torch.float64):
        return False
    if step.kind != "convolution":
        return reader.matrix is not None
    args, area = step.args, step.inputs[0].shape[2:]
    geometry = zip(area, args["weight"].shape[2:], args["stride"], args["padding"], args["dilation"])
    expected = [
        (size + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, gap in geometry
    ]
    return not args["transposed"] and args["mode"] == "constant" and expected == list(reader.like.shape[2:])


def channel_edges(
    reader: GraphCut,
    axes: Axes,
    gradient: Tensor,
    push: Callable[[Tensor], Tensor],
    source: Axes,
    change: Tensor,
) -> Tensor | None:
    """[sample, reader's channel, source's channel], or ``None`` if the ops between them mix channels."""
    assert reader.step is not None
    pushed = push(change)
    numbers = torch.arange(source.unit.size).to(change) + 1
    numbered = push((source.split(change) * source.spread(numbers, UNIT)).reshape(change.shape))
    axis = 1 if reader.step.kind == "convolution" else pushed.ndim - 1
    plain, numbered = (
        each.movedim(axis, 0).flatten(1) if each.ndim > 1 else each[:, None] for each in (pushed, numbered)
    )
    energy = plain.square().sum(1)
    owner = ((plain * numbered).sum(1) / energy).nan_to_num(1).round().clamp(1, source.unit.size)
    if ((numbered - owner[:, None] * plain).square().sum(1) > _TOLERANCE**2 * energy).any():
        return None
    by_input = _by_input_channel(reader, axes, gradient, pushed)
    if by_input.shape[2] == len(owner):
        return by_input.new_zeros(*by_input.shape[:2], source.unit.size).index_add_(
            2, owner.long() - 1, by_input
        )
    groups = reader.step.args["groups"]
    owners = (owner.long() - 1).view(groups, -1).repeat_interleave(axes.unit.size // groups, 0)
    return by_input.new_zeros(*by_input.shape[:2], source.unit.size).scatter_add_(
        2, owners.expand_as(by_input), by_input
    )


def _by_input_channel(reader: GraphCut, axes: Axes, gradient: Tensor, change: Tensor) -> Tensor:
    """[sample, output channel, input channel of its group]."""
    assert reader.step is not None
    samples, args = axes.sample.size, reader.step.args
    own_axes = 1 if reader.matrix is not None else gradient.ndim - 1
    run = axes.sample.stride // gradient.shape[-own_axes:].numel()
    gradient, change = (  # [sample, its rows or images, ...]
        each.reshape(-1, samples, run, *each.shape[-own_axes:]).transpose(0, 1).flatten(1, 2)
        for each in (gradient, change)
    )
    if reader.matrix is not None:
        return (gradient.mT @ change).mul_(reader.matrix)
    weight = args["weight"]
    each_sample = _WEIGHT_GRADIENTS[
        weight.ndim
    ](  # as one convolution, with a group for each sample
        change.transpose(0, 1).flatten(1, 2),
        (samples * len(weight), *weight.shape[1:]),
        gradient.transpose(0, 1).flatten(1, 2),
        args["stride"],
        args["padding"],
        args["dilation"],
        args["groups"] * samples,
    )
    return (each_sample.view(samples, *weight.shape) * weight).flatten(3).sum(3)
