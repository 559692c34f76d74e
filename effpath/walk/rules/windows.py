"""Sums over windows: convolution, average pooling and interpolation, in any number of dimensions."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from effpath.kernels.terms import Axis, Terms
from effpath.trace import Step
from effpath.trace.indexing import unpermute
from effpath.walk.rules.registry import Critical, Links, as_computed, rule


@rule("convolution")
def convolution(step: Step, critical: Critical) -> Links:
    values, weights = as_computed(step.inputs[0], step), as_computed(step.args["weight"], step)
    groups, transposed, mode = step.args["groups"], step.args["transposed"], step.args["mode"]
    batch, channels, *area = values.shape
    outputs = step.output.shape[1]
    windows = _convolution_windows(_geometry(step), mode, transposed, values.device)
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    order = (0, 2, 1, 3) if transposed else (0, 1, 2, 3)
    plane = math.prod(area)
    axes = [
        Axis(batch, value=channels * plane),
        Axis(groups, value=channels // groups * plane, row=outputs // groups),
        Axis(outputs // groups, row=1),
        Axis(len(windows), window=1),
    ]
    rows = grouped.permute(order).reshape(outputs, -1)
    ordered = mode == "constant" and not transposed
    picked = critical.select(Terms(values.reshape(-1), rows, windows, axes, plane, ordered))
    weight = unpermute(picked.weight, grouped.shape, order)
    return Links(picked.target, picked.source, picked.contribution, weight=weight)


def connections(step: Step) -> int:
    """How many (source, target) pairs a convolution has, over the whole batch."""
    pairs = _window_pairs(_geometry(step), step.args["mode"], step.args["transposed"])
    return pairs * math.prod(step.output.shape[:2]) * step.inputs[0].shape[1] // step.args["groups"]


def _geometry(step: Step) -> tuple[tuple[int, ...], ...]:
    shapes = (step.inputs[0].shape, step.output.shape, step.args["weight"].shape)
    return tuple(
        zip(*(shape[2:] for shape in shapes), *(step.args[k] for k in ("stride", "padding", "dilation")))
    )


@lru_cache(1024)
def _window_pairs(geometry: tuple[tuple[int, ...], ...], mode: str, transposed: bool) -> int:
    lines = (
        _convolution_windows((axis,), mode, transposed, torch.device("cpu")).tolist() for axis in geometry
    )
    return math.prod(sum(len(set(window) - {-1}) for window in line) for line in lines)


@lru_cache(256)
def _convolution_windows(
    geometry: tuple[tuple[int, ...], ...], mode: str, transposed: bool, device: torch.device
) -> Tensor:
    tables = []
    for size, positions, taps, stride, padding, dilation in geometry:
        position, tap = torch.arange(positions)[:, None], torch.arange(taps) * dilation
        if transposed:
            spread = position + padding - tap
            at = torch.where(spread % stride == 0, spread // stride, -1)
        else:
            at = position * stride - padding + tap
        if mode == "reflect":
            at = size - 1 - (size - 1 - at.abs()).abs()
        elif mode == "replicate":
            at = at.clamp(0, size - 1)
        elif mode == "circular":
            at = at % size
        tables.append(torch.where((at >= 0) & (at < size), at, -1))
    return _combine(tables, [each[0] for each in geometry]).to(device)


def _combine(tables: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Offsets [position, tap] in a whole feature map, from the coordinates along each of its axes."""
    offsets = tables[0]
    for table, size in zip(tables[1:], sizes[1:]):
        outer, inner = offsets[:, None, :, None], table[None, :, None, :]
        offsets = torch.where((outer >= 0) & (inner >= 0), outer * size + inner, -1).flatten(2).flatten(0, 1)
    return offsets


@rule("resample")
def resample(step: Step, critical: Critical) -> Links:
    """A pool or interpolation, given as one matrix [output, input] for each axis that it acts on."""
    values, matrices = as_computed(step.inputs[0], step), step.args["matrices"]
    tables, weights = [], matrices[0].new_ones(1, 1)
    for matrix in matrices:
        at = (matrix == 0).to(torch.uint8).argsort(dim=1, stable=True)[:, : int((matrix != 0).sum(1).max())]
        share = matrix.gather(1, at)
        tables.append(torch.where(share != 0, at, -1))
        weights = torch.kron(weights, share)
    area = [matrix.shape[1] for matrix in matrices]
    plane = math.prod(area)
    axes = [Axis(values.numel() // plane, value=plane), Axis(len(weights), window=1, row=1)]
    windows = _combine(tables, area).to(values.device)
    picked = critical.select(Terms(values.reshape(-1), weights.to(values), windows, axes))
    return Links(picked.target, picked.source, picked.contribution)
