"""Steps whose output element depends on one element of each operand."""

import torch
from torch import Tensor

from effpath import kernels
from effpath.core.errors import UnsupportedError
from effpath.trace import Step
from effpath.trace.indexing import cast, constants_at, scaled, unbroadcast
from effpath.walk.rules.registry import Critical, Links, hand_on, rule


def _sources(step: Step, critical: Critical) -> list[Tensor]:
    return [unbroadcast(critical.index, step.output.shape, operand.shape) for operand in step.inputs]


def _unbroadcast(step: Step) -> bool:
    return all(operand.size == step.output.size for operand in step.inputs)


@rule("input", "embedding", "spectrogram", "initial")
def end(step: Step, critical: Critical) -> None:
    """The path ends."""


@rule("unsupported")
def refuse(step: Step, critical: Critical) -> None:
    raise no_rule(step)


def no_rule(step: Step) -> UnsupportedError:
    advice = step.args.get("advice") or (
        "Add a rule with effpath.register_rule, or stop before it with select=effpath.LastLayers(n)."
    )
    return UnsupportedError(f"The path reaches layer {step.name!r}, where {step.args['cause']}. {advice}")


@rule("affine")
def affine(step: Step, critical: Critical) -> Links:
    """A norm, scale or shift: the same element, turned round by a negative scale, cut off by a zero one."""
    scale, shift = constants_at((step.args["scale"], step.args["shift"]), critical.index, step.output.shape)
    (source,) = _sources(step, critical)
    term = cast(critical.value - shift, critical.value.dtype)
    return hand_on(critical, source, sign=scale, contribution=term, distinct=_unbroadcast(step))


@rule("activation")
def activation(step: Step, critical: Critical) -> Links:
    """The same element, unless the output was switched off."""
    (source,) = _sources(step, critical)
    off, slope = step.args["off"], step.args["slope"]
    sign = None if slope == 1 else slope
    if step.args["even"]:
        sign = step.inputs[0].at(source) * slope
    keep = None if off is None else critical.value != off
    return hand_on(critical, source, keep=keep, sign=sign, distinct=_unbroadcast(step))


@rule("add")
def add(step: Step, critical: Critical) -> Links:
    """A sum of two terms."""
    sources = _sources(step, critical)
    terms = [
        cast(scaled(each.at(at), factor), critical.value.dtype)
        for each, at, factor in zip(step.inputs, sources, step.args["factors"])
    ]
    row, operand, term = kernels.backend(critical.index).select_pair(*terms, critical.direction, critical.cut)
    target, same = critical.index.index_select(0, row), _unbroadcast(step)
    source = target if same else torch.stack(sources, 1)[row, operand]
    return Links(target, source, term, operand=operand, distinct=same)


@rule("product")
def product(step: Step, critical: Critical) -> Links:
    """Both factors, each in the direction that moves the result the way that is asked."""
    sources = _sources(step, critical)
    left, right = (operand.at(at).sign().to(torch.int8) for operand, at in zip(step.inputs, sources))
    signs = torch.stack([right, -left if step.args["divide"] else left], 1)
    which, operand = signs.nonzero(as_tuple=True)
    source = torch.stack(sources, 1)[which, operand]
    direction = critical.direction[which] * signs[which, operand]
    same = _unbroadcast(step)
    return Links(critical.index[which], source, critical.value[which], direction, operand, distinct=same)
