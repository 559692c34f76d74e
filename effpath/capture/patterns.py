"""Recognising gates, masks and hand-written norms and activations, so that they give the fused op's path.

Each value gets a few traits from those of its operands. A product then asks whether one of its factors acts as
a constant scale.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from effpath.trace import Step, Value
from effpath.trace.graph import MOVES


class Role(Enum):
    PLAIN = auto()
    GATE = auto()  # from a sigmoid, hard sigmoid or softmax
    SCALED_GATE = auto()  # still the weights of a matrix product, but no longer a gate on its own
    SQUASHED = auto()  # erf(x), tanh(x) or exp(x)
    CDF = auto()  # 1 + erf(x), and the like
    SQUARE = auto()
    MEAN = auto()
    SPREAD = auto()  # a variance or a norm, and any function of one


_FUNCTIONS = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), Role.GATE),
    **dict.fromkeys(("erf", "tanh", "exp"), Role.SQUASHED),
    "square": Role.SQUARE,
}


@dataclass(frozen=True)
class Traits:
    role: Role
    origin: Value
    """The value that this one is a shifted or moved copy of, or a statistic of."""
    root: Value
    """The value that this one is an element-by-element function of."""
    mask: bool = False
    """Whether it was computed from integers and truth values alone. Pixels of uint8 do not count."""
    centrings: tuple[Step, ...] = ()
    """The subtractions of its own mean that led here."""
    standardised: bool = False


class Patterns:
    """The traits of every value of a trace."""

    def __init__(self) -> None:
        self._traits: dict[Value, Traits] = {}

    def is_mask(self, value: Value) -> bool:
        return self._traits[value].mask

    def is_probabilities(self, value: Value) -> bool:
        return self._traits[value].role in (Role.GATE, Role.SCALED_GATE)

    def is_softmax(self, numerator: Value, denominator: Value) -> bool:
        """Whether a quotient is ``e / e.sum()`` for some ``e = exp(x)``."""
        below = self._traits[denominator]
        exponential = self._traits[numerator].origin
        return below.role is Role.MEAN and below.origin is exponential and _function(exponential) == "exp"

    def scales(self, factor: Value, other: Value, divide: bool) -> bool:
        """Whether ``factor`` acts as a constant scale of ``other``. If that completes a norm, it is noted."""
        mine, theirs = self._traits[factor], self._traits[other]
        if mine.mask != theirs.mask:
            return mine.mask
        if mine.role is theirs.role:
            return False
        if mine.role is Role.SPREAD and mine.origin is theirs.origin:
            for step in theirs.centrings:
                _as_shift(step)
            return True
        return (mine.role is Role.GATE and not divide) or (mine.role is Role.CDF and mine.root is theirs.root)

    def is_spread(self, value: Value) -> bool:
        return self._traits[value].role is Role.SPREAD

    def note(self, step: Step) -> None:
        """Work out the traits of a step's output."""
        value = step.output
        inputs = [self._traits[each] for each in step.inputs]
        traits = Traits(Role.PLAIN, value, value)
        if inputs:
            traits = _derived(step, inputs, traits)
        whole = not value.dtype.is_floating_point and value.dtype != torch.uint8
        made_here = whole and (step.kind != "reshape" or value.dtype == torch.bool)
        inherited = bool(inputs) and all(each.mask for each in inputs)
        mask = made_here or (inherited and not step.weighted and step.kind != "embedding")
        self._traits[value] = traits if traits.mask == mask else replace(traits, mask=mask)


def _function(value: Value) -> str | None:
    return value.step.args.get("function")


def _derived(step: Step, inputs: list[Traits], fresh: Traits) -> Traits:
    first, last, kind = inputs[0], inputs[-1], step.kind
    same_origin = first.origin is last.origin
    elementwise = first.root is last.root and all(each.size == step.output.size for each in step.inputs)
    root = first.root if elementwise else fresh.root
    if kind == "reshape":
        return first
    if kind in MOVES:
        if len(inputs) == 1:
            return replace(first, root=fresh.root)
        return replace(fresh, role=first.role) if all(each.role is first.role for each in inputs) else fresh
    if kind == "affine":
        role = _after_affine(first.role, step)
        return replace(first, role=role, root=root, standardised=first.standardised or "norm" in step.args)
    if kind == "activation":
        role = _FUNCTIONS.get(step.args["function"], Role.PLAIN)
        if first.role is Role.SPREAD and role is not Role.GATE:
            return first
        return Traits(role, first.origin if role is Role.SQUARE else fresh.origin, root)
    if kind in ("reduce", "resample"):
        spread = first.role in (Role.SQUARE, Role.SPREAD)
        return replace(fresh, role=Role.SPREAD if spread else Role.MEAN, origin=first.origin)
    if kind == "unsupported" and step.args.get("spread"):
        return replace(fresh, role=Role.SPREAD, origin=first.origin)
    if kind in ("add", "product") and same_origin:
        roles = {first.role, last.role}
        if Role.SPREAD in roles and roles <= {Role.SPREAD, Role.SQUARE}:
            return replace(first, role=Role.SPREAD)
        if kind == "product" and not step.args["divide"] and first.role is last.role and elementwise:
            return Traits(Role.SQUARE, first.origin, root)
        if kind == "add" and last.role is Role.MEAN and first.role is not Role.MEAN:
            if first.standardised:
                _as_shift(step)
            return replace(first, root=fresh.root, centrings=(*first.centrings, step))
    return replace(fresh, root=root) if kind in ("add", "product") else fresh


def _after_affine(role: Role, step: Step) -> Role:
    shift = step.args["shift"]
    shifted = isinstance(shift, torch.Tensor) or shift != 0
    if role in (Role.GATE, Role.SCALED_GATE):
        return Role.PLAIN if shifted else role if "dropout" in step.op else Role.SCALED_GATE
    return Role.CDF if role is Role.SQUASHED and shifted else role


def _as_shift(step: Step) -> None:
    """Turn ``x - mean`` from a sum of two neurons into a shift by a constant."""
    if step.kind == "add" and step.inputs[1].holders() is not None:
        (value, mean), (scale, factor) = step.inputs, step.args["factors"]
        step.kind, step.inputs = "affine", (value,)
        step.args = {"scale": scale, "shift": mean.dense() * factor, "exact": True}
