"""Sums over whole axes: linear layers, matrix products, sums and means.

Axes carry integer labels, as in ``einsum``. A label that the output lacks is summed over.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from effpath.kernels.terms import Axis, Picked, Terms
from effpath.trace import Step
from effpath.trace.indexing import restride, strides_of, unpermute
from effpath.walk.rules.registry import Critical, Links, as_computed, rule

Labels = Sequence[Sequence[int]]


def _strides(shape: Sequence[int], labels: Sequence[int]) -> dict[int, int]:
    return {label: stride for label, size, stride in zip(labels, shape, strides_of(shape)) if size > 1}


def contract(critical: Critical, values: Tensor, weights: Tensor, labels: Labels) -> Picked:
    """Select in a product of ``values`` and ``weights``. ``labels`` are theirs, then the output's."""
    of_values, of_weights, of_output = labels
    summed = [label for label in of_values if label not in of_output]
    free = [label for label in of_weights if label in of_output]
    order = [of_weights.index(label) for label in free + summed]
    arranged = weights.permute(order)
    sizes = {label: size for label, size in zip(of_values, values.shape)}
    sizes |= {label: size for label, size in zip(of_weights, weights.shape) if sizes.get(label, 1) == 1}
    steps, rows = _strides(values.shape, of_values), _strides(arranged.shape[: len(free)], free)
    inner = [sizes[label] for label in summed[1:]]
    every = torch.arange(math.prod(inner), device=values.device)
    terms = Terms(
        values=values.reshape(-1),
        weights=arranged.reshape(-1, math.prod(sizes[label] for label in summed)),
        windows=restride(every, inner, [steps.get(label, 0) for label in summed[1:]])[None],
        axes=[Axis(sizes[label], steps.get(label, 0), 0, rows.get(label, 0)) for label in of_output],
        channel_stride=steps.get(summed[0], 0),
    )
    picked = critical.select(terms)
    return picked._replace(weight=unpermute(picked.weight, weights.shape, order))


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
