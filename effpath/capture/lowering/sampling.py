"""Lowering of ops that read a feature map between its pixels: at a grid of points, or in boxes.

Each output is a sum of the pixels around its points. The points are constants, as attention's probabilities are.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from effpath.capture.lowering.registry import NoRule, Op, lowers
from effpath.trace.indexing import numbered, strides_of, working


def _sum_pixels(op: Op, x: Tensor, target: Tensor, source: Tensor, share: Tensor) -> None:
    """Pixels count through the whole batch. With channels last, one entry serves all of a pixel's channels."""
    if not op.value(x) or not op.output.numel():
        raise NoRule("of a constant image, or at no points,")
    last = x.ndim - 1
    before, after = (
        each.data.movedim(1, last).clone(memory_format=torch.contiguous_format) for each in (x, op.output)
    )
    first, channel, *area = strides_of(x.shape)
    op.emit("view", [x], before, axes=[[0, last, *range(1, last)]], strides=[first, *area, channel], offset=0)
    listed = {"target": target, "source": source, "share": share.to(working(x.dtype))}
    sizes = {"rows": [before[..., 0].numel(), after[..., 0].numel()], "inner": x.shape[1], "pixels": True}
    args: dict = {name: each.to(x.device) for name, each in listed.items()} | sizes
    op.emit("indexed_sum", [op.keep(before)], after, **args)
    first, *area, channel = strides_of(after.shape)
    op.emit(
        "view",
        [op.keep(after)],
        axes=[[0, *range(2, last + 1), 1]],
        strides=[first, channel, *area],
        offset=0,
    )


@lowers("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def grid_sample(
    op: Op, x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, corners: bool = True
) -> None:
    """The op is measured on sparse patterns of pixels, so that each point meets at most one pixel of a pattern."""
    batch, _, *area = x.shape
    pixels, period = torch.arange(math.prod(area)).view(area), 4 if mode == 2 else 2
    points, found = grid.detach().cpu().double(), []
    for corner in itertools.product(range(period), repeat=len(area)):
        pattern = torch.zeros(area, dtype=torch.float64)
        pattern[tuple(slice(start, None, period) for start in corner)] = 1
        probes = torch.stack([pattern, pattern * pixels]).expand(batch, 2, *area)
        share, weighted = torch.grid_sampler(probes, points, mode, padding, corners).flatten(2).unbind(1)
        met = sample, point = (share.abs() > 1e-9).nonzero(as_tuple=True)
        pixel = (weighted[met] / share[met]).round().long()
        found.append((sample * share.shape[1] + point, sample * pixels.numel() + pixel, share[met]))
    _sum_pixels(op, x, *map(torch.cat, zip(*found)))


@lowers("torchvision::roi_align")
def roi_align(
    op: Op, x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> None:
    """A box is read along its two axes apart, so each axis is measured on one line of pixels at a time."""
    boxes, bins = boxes.detach().cpu().double(), (height, width)
    lines = []
    for axis, size in enumerate(x.shape[2:]):
        corners = [2 - axis, 4 - axis]
        along = torch.zeros_like(boxes)  # the other side of each box lies in the one pixel of its line
        along[:, corners] = boxes[:, corners]
        along[:, [1 + axis, 3 + axis]] = boxes.new_tensor([0, 1 / scale])
        shape, pooled = ((size, 1), (bins[0], 1)) if axis == 0 else ((1, size), (1, bins[1]))
        ones = torch.eye(size, dtype=torch.float64).view(1, size, *shape)
        lines.append(op.function(ones, along, scale, *pooled, ratio, aligned).flatten(2).mT)
    reached = [each.abs().topk(int((each != 0).sum(2).max()) if len(each) else 0).indices for each in lines]
    rows, columns = reached[0][:, :, None, :, None], reached[1][:, None, :, None, :]
    down, across = (each.gather(2, places) for each, places in zip(lines, reached))
    share = down[:, :, None, :, None] * across[:, None, :, None, :]
    source = (boxes[:, 0].long().view(-1, 1, 1, 1, 1) * x.shape[2] + rows) * x.shape[3] + columns
    target = numbered(torch.empty(share.shape[:3]))[..., None, None].expand_as(share)
    _sum_pixels(op, x, target[share != 0], source[share != 0], share[share != 0])
