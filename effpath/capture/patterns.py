"""Recognising gates, masks and hand-written norms and activations, so that they give the fused op's path.

Each value gets a few traits from those of its operands. A product then asks whether one of its factors
acts as a constant scale.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from effpath.trace import Step, Value
from effpath.trace.graph import MOVES
from effpath.trace.indexing import QUANTISED


class Role(Enum):
    PLAIN = auto()
    GATE = auto()  # from a sigmoid, hard sigmoid or softmax
    SCALED_GATE = auto()  # still the weights of a matrix product, but no longer a gate on its own
    SQUASHED = auto()  # erf(x), tanh(x) or exp(x)
    CDF = auto()  # 1 + erf(x) and the like: a constant scale of x itself, and of nothing else


_PROBABILITIES = (Role.GATE, Role.SCALED_GATE)
_FUNCTIONS = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), Role.GATE),
    **dict.fromkeys(("erf", "tanh", "exp"), Role.SQUASHED),
    "erfc": Role.CDF,
}
_AMOUNTS = QUANTISED | {torch.uint8}
_NOTHING: frozenset[Value] = frozenset()
Span = tuple[int, bool]
"""How many statistics a reduction made, and whether it ran over the last axis. A norm's two must agree."""


class Traits(NamedTuple):
    origin: Value
    """The value that this one is a scaled, shifted or moved copy of."""
    root: Value
    """The value that this one is an element-by-element function of."""
    role: Role = Role.PLAIN
    mask: bool = False
    """Whether it was computed from integers and truth values alone. Pixels of uint8 do not count."""
    square_of: frozenset[Value] = _NOTHING
    mean_of: frozenset[Value] = _NOTHING
    spread_of: frozenset[Value] = _NOTHING
    """The origins that it is a variance or a vector norm of, or any function of one."""
    span: Span | None = None
    centrings: tuple[tuple[Step, Span | None], ...] = ()
    """The subtractions of its own mean that led here."""
    standardised: Value | None = None
    """The origin that was divided by its spread to give this."""


class Patterns:
    """The traits of every value of a trace."""

    def __init__(self) -> None:
        self._traits: dict[Value, Traits] = {}

    def is_mask(self, value: Value) -> bool:
        return self._traits[value].mask

    def is_probabilities(self, value: Value) -> bool:
        return self._traits[value].role in _PROBABILITIES

    def is_spread(self, value: Value) -> bool:
        return bool(self._traits[value].spread_of)

    def softmax_input(self, numerator: Value, denominator: Value) -> Value | None:
        """The ``x`` of a quotient ``e / e.sum()``, where ``e`` is ``exp(x)`` or ``exp(x - x.max())``."""
        exponential = self._traits[numerator].origin
        x = _exponent(exponential)
        if x is None or all(_exponent(each) is not x for each in self._traits[denominator].mean_of):
            return None
        return x if numerator is exponential else numerator  # a path has to follow a mask or a move

    def scales(self, factor: Value, other: Value, divide: bool) -> bool:
        """Whether ``factor`` acts as a constant scale of ``other``."""
        mine, theirs = self._traits[factor], self._traits[other]
        if mine.mask != theirs.mask:
            return mine.mask
        if _normalises(mine, theirs):
            return True
        if mine.role is theirs.role:
            return False
        return (mine.role is Role.GATE and not divide) or (mine.role is Role.CDF and mine.root is theirs.root)

    def complete_norm(self, factor: Value, other: Value) -> None:
        """If ``factor`` is a spread of ``other``, turn the subtraction of the mean before it into a shift."""
        mine, theirs = self._traits[factor], self._traits[other]
        if mine.mask == theirs.mask and _normalises(mine, theirs):
            for step, span in theirs.centrings:
                if span == mine.span:
                    _as_shift(step)

    def note(self, step: Step) -> None:
        """Work out the traits of a step's output."""
        value = step.output
        inputs = [self._traits[each] for each in (step.inputs[-1:] if step.kind == "memory" else step.inputs)]
        traits = _derived(step, inputs) if inputs else Traits(value, value)
        whole = not (value.dtype.is_floating_point or value.dtype.is_complex or value.dtype in _AMOUNTS)
        made_here = whole and (step.kind != "reshape" or value.dtype == torch.bool)
        inherited = bool(inputs) and all(each.mask for each in inputs)
        mask = made_here or (inherited and not step.weighted and step.kind != "embedding")
        self._traits[value] = traits if traits.mask == mask else traits._replace(mask=mask)


def _normalises(factor: Traits, other: Traits) -> bool:
    return other.origin in factor.spread_of or bool(other.mean_of & factor.spread_of)


def _derived(step: Step, inputs: list[Traits]) -> Traits:
    first, last, kind, value = inputs[0], inputs[-1], step.kind, step.output
    if kind == "reshape":
        return first
    if kind in MOVES:
        if len(inputs) == 1:
            return first._replace(root=value)
        return Traits(value, value, first.role if all(t.role is first.role for t in inputs) else Role.PLAIN)
    if kind in ("reduce", "resample", "indexed_sum"):
        means, spreads = first.mean_of | {first.origin}, first.square_of | first.spread_of
        return Traits(value, value, mean_of=means, spread_of=spreads, span=_span(step))
    if step.args.get("spread"):
        return Traits(value, value, spread_of=frozenset({first.origin}), span=_span(step))
    if kind not in ("affine", "activation", "add", "product"):
        return Traits(value, value)
    elementwise = first.root is last.root and all(each.size == value.size for each in step.inputs)
    fresh = Traits(value, first.root if elementwise else value)
    if kind == "affine":
        return _after_affine(step, first, fresh)
    if kind == "activation":
        return _after_activation(step, first, fresh)
    return (_after_add if kind == "add" else _after_product)(step, first, last, fresh)


def _span(step: Step) -> Span:
    if step.axes is None:  # a sum by index
        return step.output.size, False
    reduced = [axis is None for axis, size in zip(step.axes[0], step.inputs[0].shape) if size > 1]
    return step.output.size, any(reduced[-1:])


def _after_affine(step: Step, before: Traits, fresh: Traits) -> Traits:
    if "norm" in step.args:
        return fresh._replace(mean_of=before.mean_of, standardised=before.origin)
    if not step.args["exact"]:
        return fresh
    role, scale, shifted = before.role, step.args["scale"], not _is(step.args["shift"], 0)
    if role in _PROBABILITIES:
        kept = _is(scale, 1) or "dropout" in step.op
        role = Role.PLAIN if shifted else role if kept else Role.SCALED_GATE
    elif role is Role.SQUASHED and shifted:
        role = Role.CDF
    elif role is Role.CDF and not shifted and _is(scale, 1 / 6) and _function(step.inputs[0]) == "relu6":
        role = Role.GATE
    return before._replace(role=role, root=fresh.root)


def _after_activation(step: Step, before: Traits, fresh: Traits) -> Traits:
    function, (source,) = step.args["function"], step.inputs
    role, chain = _FUNCTIONS.get(function, Role.PLAIN), (_function(source), function)
    if chain == ("log_softmax", "exp") or (
        function == "reciprocal" and _function(_without_shift(source, 1)) == "exp"
    ):
        role = Role.GATE
    elif chain == ("softplus", "tanh") or (function == "relu6" and _without_shift(source, 3)):
        role = Role.CDF
    if role is Role.GATE:
        return fresh._replace(role=role)
    squares = before.mean_of | {before.origin} if function == "square" else _NOTHING
    return fresh._replace(role=role, square_of=squares, spread_of=before.spread_of, span=before.span)


def _after_add(step: Step, first: Traits, last: Traits, fresh: Traits) -> Traits:
    if first.standardised in last.mean_of and last.standardised:  # x * scale - mean * scale
        _as_shift(step)
        return first._replace(root=fresh.root)
    if first.origin in last.mean_of and math.prod(step.args["factors"]) < 0:
        return Traits(first.origin, fresh.root, centrings=(*first.centrings, (step, last.span)))
    if first.role in _PROBABILITIES and last.role in _PROBABILITIES:
        return fresh._replace(role=Role.SCALED_GATE)
    return _joint_spread(first, last, fresh)


def _after_product(step: Step, first: Traits, last: Traits, fresh: Traits) -> Traits:
    if step.args["divide"]:
        if first.role in _PROBABILITIES and first.origin in last.mean_of:
            routed = (
                first.role is Role.GATE and step.inputs[0].base.step.op == "topk"
            )  # a router's best experts
            return fresh._replace(role=Role.GATE if routed else Role.SCALED_GATE)
        return _joint_spread(first, last, fresh)
    if first.role is last.role is Role.GATE:
        fresh = fresh._replace(role=Role.GATE)
    same = first.root is last.root or bool(first.centrings and last.centrings)
    if (first.origin is last.origin and same) or (first.mean_of and first.mean_of == last.mean_of):
        fresh = fresh._replace(square_of=first.mean_of | {first.origin})
    return _joint_spread(first, last, fresh)


def _joint_spread(first: Traits, last: Traits, fresh: Traits) -> Traits:
    """Two spreads of one value give a third, as does a mean square less the squared mean."""
    shared = first.spread_of & (last.spread_of | last.square_of)
    return fresh._replace(spread_of=shared, span=first.span) if shared else fresh


def _function(value: Value | None) -> str | None:
    return None if value is None else value.base.step.args.get("function")


def _exponent(value: Value) -> Value | None:
    """The ``x`` of a value that is ``exp(x)`` or ``exp(x - x.max())``."""
    if _function(value) != "exp":
        return None
    (x,) = value.step.inputs
    if x.step.kind == "add" and x.step.args["factors"] == [1, -1]:
        unshifted, largest = x.step.inputs
        if largest.base.step.op in ("max", "amax") and unshifted.shape == x.shape:
            return unshifted
    return x


def _is(constant: Any, number: float) -> bool:
    return isinstance(constant, int | float) and math.isclose(constant, number, rel_tol=1e-3)


def _without_shift(value: Value, shift: float) -> Value | None:
    """The ``x`` of a value that is ``x + shift``."""
    step = value.base.step
    fits = step.kind == "affine" and _is(step.args["scale"], 1) and _is(step.args["shift"], shift)
    return step.inputs[0] if fits else None


def _as_shift(step: Step) -> None:
    """Turn ``x - mean`` from a sum of two neurons into a shift by a constant."""
    if step.kind == "add" and step.inputs[1].holders() is not None:
        (value, mean), (scale, factor) = step.inputs, step.args["factors"]
        step.kind, step.inputs = "affine", (value,)
        step.args = {"scale": scale, "shift": mean.dense() * factor, "exact": True}
