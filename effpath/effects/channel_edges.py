"""All edges between two layers' channels at once, where the ops between the layers keep channels apart.

The change that a source's channels make in the reader's input takes one push. Each weight times its own gradient
for that change is then what passes through that weight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from effpath.effects.axes import UNIT, Axes
from effpath.effects.graph_cuts import GraphCut

_WEIGHT_GRADIENTS = {3: conv1d_weight, 4: conv2d_weight, 5: conv3d_weight}
_ELEMENTS = 1 << 22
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


def pushed_channels(
    reader: GraphCut, push: Callable[[Tensor], Tensor], source: Axes, change: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The change in the reader's input, and the source's channel behind each of that input's channels.

    ``None`` if the ops between them mix channels.
    """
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
    return pushed, owner.long() - 1


class ChannelEdges:
    """The edges into one weighted layer, from the result of ``pushed_channels``."""

    def __init__(self, reader: GraphCut, axes: Axes, gradient: Tensor, change: Tensor, owner: Tensor) -> None:
        assert reader.step is not None
        self._args, self._matrix, self._owner = reader.step.args, reader.matrix, owner
        own_axes = 1 if reader.matrix is not None else gradient.ndim - 1
        run = axes.sample.stride // gradient.shape[-own_axes:].numel()
        self._gradient, self._change = (
            each.reshape(-1, axes.sample.size, run, *each.shape[-own_axes:]).transpose(0, 1).flatten(1, 2)
            for each in (gradient, change)
        )
        """[sample, its rows or images, channel, ...]."""

    def among(self, readers: Tensor, sources: Tensor, channels: int) -> Iterator[tuple[slice, Tensor]]:
        """The effects [sample, reader, source], for a few of the ``readers`` at a time.

        No weight is visited that joins other channels, unless the convolution has groups.
        """
        device, groups = self._owner.device, self._args.get("groups", 1)
        readers, sources = readers.to(device), sources.to(device)
        place = torch.full((channels,), len(sources), device=device)
        place[sources] = torch.arange(len(sources), device=device)
        place = place[self._owner]
        weight = self._args["weight"] if self._matrix is None else self._matrix
        if groups > 1:
            places = place.view(groups, -1).repeat_interleave(len(weight) // groups, 0)[readers]
            by_input = self._through(self._gradient, self._change, weight)[:, readers]
            yield slice(None), _summed(by_input, places, len(sources))
            return
        inputs = (place < len(sources)).nonzero()[:, 0]
        if not len(inputs):
            yield slice(None), self._change.new_zeros(len(self._change), len(readers), len(sources))
            return
        change = self._change if len(inputs) == len(place) else self._change[:, :, inputs]
        size = max(1, _ELEMENTS // (len(change) * len(inputs) * weight.shape[2:].numel()))
        for low in range(0, len(readers), size):
            some = readers[low : low + size]
            by_input = self._through(self._gradient[:, :, some], change, weight[some][:, inputs])
            yield slice(low, low + size), _summed(by_input, place[inputs], len(sources))

    def _through(self, gradient: Tensor, change: Tensor, weight: Tensor) -> Tensor:
        """[sample, output channel, input channel of its group]."""
        if self._matrix is not None:
            return (gradient.mT @ change).mul_(weight)
        samples, args = len(change), self._args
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
        return each_sample.view(samples, *weight.shape).mul_(weight).flatten(3).sum(3)


def _summed(by_input: Tensor, places: Tensor, count: int) -> Tensor:
    """Input channels added up by their ``places``, of which number ``count`` is dropped."""
    total = by_input.new_zeros(*by_input.shape[:2], count + 1)
    return total.scatter_add_(2, places.expand_as(by_input), by_input)[..., :count]
