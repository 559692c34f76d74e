"""Steps whose output element is a copy of one input element: data movement, and maxima."""

import itertools
import math

import torch

from effpath.trace import Step
from effpath.trace.indexing import constant_at, restride, take, unbroadcast
from effpath.walk.rules.registry import Critical, Links, hand_on, rule


@rule("view")
def view(step: Step, critical: Critical) -> Links:
    """A permutation, slice or expansion."""
    return hand_on(
        critical, restride(critical.index, step.output.shape, step.args["strides"], step.args["offset"])
    )


@rule("concatenate")
def concatenate(step: Step, critical: Critical) -> Links:
    """Each row of ``block`` elements holds one span from each operand. Constants fill the gaps."""
    starts, lengths = (critical.index.new_tensor(step.args[key]) for key in ("starts", "lengths"))
    row = critical.index // step.args["block"]
    column = critical.index - row * step.args["block"]
    operand = (torch.bucketize(column, starts, right=True) - 1).clamp_(min=0)
    within, length = column - starts[operand], lengths[operand]
    inside = (within >= 0) & (within < length)
    return hand_on(critical, row * length + within, keep=inside, operand=operand, distinct=True)


@rule("gather")
def gather(step: Step, critical: Critical) -> Links:
    """Any other movement. ``index`` counts through the operands in turn, and is -1 at constants."""
    source = take(step.args["index"], critical.index).long()
    if len(step.inputs) == 1:
        return hand_on(critical, source, keep=source >= 0)
    starts = source.new_tensor([0, *itertools.accumulate(operand.size for operand in step.inputs[:-1])])
    operand = torch.bucketize(source, starts, right=True) - 1
    return hand_on(critical, source - starts[operand], keep=source >= 0, operand=operand)


@rule("where")
def where(step: Step, critical: Critical) -> Links:
    """The first operand where the condition holds, and elsewhere the second, if there is one."""
    first = torch.as_tensor(constant_at(step.args["condition"], critical.index, step.output.shape))
    sources = [unbroadcast(critical.index, step.output.shape, operand.shape) for operand in step.inputs]
    if len(sources) == 1:
        return hand_on(critical, sources[0], keep=first)
    return hand_on(critical, torch.where(first, sources[0], sources[1]), operand=(~first).long())


@rule("max_pool")
def max_pool(step: Step, critical: Critical) -> Links:
    """The winner that PyTorch reported, which it counts within each feature map."""
    dims = step.args["dims"]
    before, after = (math.prod(value.shape[-dims:]) for value in (step.inputs[0], step.output))
    plane = restride(critical.index, (step.output.size // after, after), (before, 0))
    return hand_on(critical, plane + take(step.args["index"], critical.index))
