"""Sums over whole axes: linear layers, matrix products, sums and means.

Axes carry integer labels, as in ``einsum``. A label that the output lacks is summed over.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from effpath.kernels.terms import Axis, Picked, Terms
from effpath.trace import Step
from effpath.trace.indexing import restride, strides_of, take, unpermute
from effpath.walk.rules.registry import Critical, Links, as_computed, rule

Labels = Sequence[Sequence[int]]


def _strides(shape: Sequence[int], labels: Sequence[int]) -> dict[int, int]:
    return {label: stride for label, size, stride in zip(labels, shape, strides_of(shape)) if size > 1}


def contract(critical: Critical, values: Tensor, weights: Tensor, labels: Labels) -> Picked:
    """Select in a product of ``values`` and ``weights``. ``labels`` are theirs, then the output's."""
    order, width, windows, axes, channel_stride = _geometry(
        values.shape, weights.shape, tuple(map(tuple, labels)), values.device
    )
    rows = (weights if order == sorted(order) else weights.permute(order)).reshape(-1, width)
    picked = critical.select(Terms(values.reshape(-1), rows, windows, axes, channel_stride))
    return picked._replace(weight=unpermute(picked.weight, weights.shape, order))


@lru_cache(1024)
def _geometry(
    values: torch.Size, weights: torch.Size, labels: Labels, device: torch.device
) -> tuple[list[int], int, Tensor, tuple[Axis, ...], int]:
    """The order that makes rows of the weights, their width, and the rest of the ``Terms`` for these shapes."""
    of_values, of_weights, of_output = labels
    summed = [label for label in of_values if label not in of_output]
    free = [label for label in of_weights if label in of_output]
    order = [of_weights.index(label) for label in free + summed]
    sizes = dict(zip(of_values, values))
    sizes |= {label: size for label, size in zip(of_weights, weights) if sizes.get(label, 1) == 1}
    steps, rows = _strides(values, of_values), _strides([weights[a] for a in order[: len(free)]], free)
    inner = [sizes[label] for label in summed[1:]]
    every = torch.arange(math.prod(inner), device=device)
    windows = restride(every, inner, [steps.get(label, 0) for label in summed[1:]])[None]
    axes = tuple(Axis(sizes[label], steps.get(label, 0), 0, rows.get(label, 0)) for label in of_output)
    return order, math.prod(sizes[label] for label in summed), windows, axes, steps.get(summed[0], 0)


@rule("linear", "mix")
def linear(step: Step, critical: Critical) -> Links:
    """A product with constant weights (``linear``), or with attention probabilities as weights (``mix``)."""
    weights = as_computed(step.args["weight"], step)
    if step.args["factor"] != 1:
        weights = weights * step.args["factor"]
    picked = contract(critical, as_computed(step.inputs[0], step), weights, step.args["labels"])
    return Links(
        picked.target, picked.source, picked.contribution, weight=picked.weight if step.weighted else None
    )


@rule("bilinear")
def bilinear(step: Step, critical: Critical) -> Links:
    """A sum of products of two neurons. Both factors of a critical term are critical."""
    left, right = (as_computed(operand, step) for operand in step.inputs)
    picked = contract(critical, left, right * step.args["factor"], step.args["labels"])
    target, order = picked.target.repeat(2).sort(stable=True)
    source, contribution = torch.cat([picked.source, picked.weight]), picked.contribution.repeat(2)
    return Links(target, source[order], contribution[order], operand=(order >= len(picked.target)).long())


@rule("reduce")
def reduce(step: Step, critical: Critical) -> Links:
    """A sum or mean over some axes."""
    values, dims = as_computed(step.inputs[0], step), step.args["dims"]
    weights = values.new_full([values.shape[dim] for dim in dims], step.args["factor"])
    every = range(values.ndim)
    picked = contract(critical, values, weights, (every, dims, [dim for dim in every if dim not in dims]))
    return Links(picked.target, picked.source, picked.contribution)


@rule("spread")
def spread(step: Step, critical: Critical) -> Links:
    """A variance, standard deviation or vector norm: a sum of each element's distance from the mean, or from 0.

    A source raises the result by lying further out, so its direction is the side that it lies on.
    """
    values, dims = as_computed(step.inputs[0], step), step.args["dims"]
    distance = values - values.mean(dims, keepdim=True) if step.args["centred"] else values
    powers = distance.abs() ** step.args["order"]
    shares = (powers / powers.sum(dims, keepdim=True)).nan_to_num_(0)
    shares = shares * step.output.dense().to(shares).reshape(
        [1 if a in dims else n for a, n in enumerate(values.shape)]
    )
    every = range(values.ndim)
    ones = values.new_ones([values.shape[dim] for dim in dims])
    picked = contract(critical, shares, ones, (every, dims, [dim for dim in every if dim not in dims]))
    side = take(distance, picked.source).sign().to(torch.int8)
    return Links(picked.target, picked.source, picked.contribution, side)


@rule("experts")
def experts(step: Step, critical: Critical) -> Links:
    """A linear layer for each run of rows. The experts' weights count as one tensor."""
    values, weights = as_computed(step.inputs[0], step), step.args["weight"]
    ends = critical.index.new_tensor([0, *step.args["ends"]]) * step.output.shape[1]
    bounds = torch.searchsorted(critical.index, ends).tolist()
    none = critical.index[:0]
    found = [Picked(none, none, none, critical.value[:0])]
    for expert, (low, high) in enumerate(itertools.pairwise(bounds)):
        if low < high:
            own = as_computed(weights[expert], step)
            picked = contract(critical.some(slice(low, high)), values, own, step.args["labels"])
            found.append(picked._replace(weight=picked.weight + expert * own.numel()))
    target, source, weight, contribution = map(torch.cat, zip(*found))
    return Links(target, source, contribution, weight=weight)
