"""Which terms of a sum are critical: the method's variants, as values that the one walk takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any


class Selection:
    """Base of the values that ``select=`` takes."""

    def at(self, layer: str) -> Selection:
        """The choice that holds in one layer."""
        return self

    @property
    def depth(self) -> int | None:
        """How many weighted layers the walk passes, or ``None`` for all."""
        return None

    def to_json(self) -> dict[str, Any]:
        """The plain form that files store."""
        return {"variant": type(self).__name__} | {k: _encode(v) for k, v in vars(self).items()}


@dataclass(frozen=True)
class Cumulative(Selection):
    """The largest terms, until they reach ``theta`` times the sum of all terms (Qiu et al., 2019)."""

    theta: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.theta, Real) or not 0 < self.theta <= 1:
            raise ValueError(f"theta must be a number above 0 and at most 1, not {self.theta!r}.")
        object.__setattr__(self, "theta", float(self.theta))


@dataclass(frozen=True)
class Absolute(Selection):
    """Every term above ``threshold``, taken in its neuron's direction (BwAb in Gan et al., 2020)."""

    threshold: float

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, Real) or not 0 <= self.threshold < math.inf:
            raise ValueError(f"threshold must be a finite number, 0 or more, not {self.threshold!r}.")
        object.__setattr__(self, "threshold", float(self.threshold))


@dataclass(frozen=True)
class Forward(Selection):
    """A weighted layer's outputs above ``threshold``, whatever later layers ask (FwAb in Gan et al., 2020).

    ``terms`` chooses the synapses of those neurons, and the terms of sums that have no weights.
    """

    threshold: float
    terms: Cumulative | Absolute = field(default=Cumulative(), kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, Real) or not math.isfinite(self.threshold):
            raise ValueError(f"threshold must be a finite number, not {self.threshold!r}.")
        if not isinstance(self.terms, Cumulative | Absolute):
            raise TypeError(f"terms must be Cumulative or Absolute, not {self.terms!r}.")
        object.__setattr__(self, "threshold", float(self.threshold))


@dataclass(frozen=True)
class Hybrid(Selection):
    """A choice for each layer (Gan et al., 2020).

    ``layers`` maps names or patterns such as ``"layer4.*"`` to choices. A layer's own name wins, then the
    first pattern that matches, then ``default``.
    """

    layers: Mapping[str, Selection]
    default: Selection = field(default=Cumulative(), kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", dict(self.layers))
        for choice in (*self.layers.values(), self.default):
            if not isinstance(choice, Cumulative | Absolute | Forward):
                raise TypeError(f"Hybrid takes Cumulative, Absolute and Forward, not {choice!r}.")

    def __hash__(self) -> int:
        return hash((frozenset(self.layers.items()), self.default))

    def at(self, layer: str) -> Selection:
        if layer in self.layers:
            return self.layers[layer]
        return next((v for k, v in self.layers.items() if fnmatchcase(layer, k)), self.default)


@dataclass(frozen=True)
class LastLayers(Selection):
    """Stop after the last ``count`` weighted layers, which ``select`` applies to (Gan et al., 2020)."""

    count: int
    select: Selection = Cumulative()

    def __post_init__(self) -> None:
        if not isinstance(self.count, Integral) or self.count < 1:
            raise ValueError(f"count must be a whole number, 1 or more, not {self.count!r}.")
        if not isinstance(self.select, Cumulative | Absolute | Forward | Hybrid):
            raise TypeError(f"select must be Cumulative, Absolute, Forward or Hybrid, not {self.select!r}.")
        object.__setattr__(self, "count", int(self.count))

    def at(self, layer: str) -> Selection:
        return self.select.at(layer)

    @property
    def depth(self) -> int:
        return self.count


RULES = ("gradient", "relp", "attnlrp")


def checked_rule(rule: str) -> str:
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(map(repr, RULES))}, not {rule!r}.")
    return rule


@dataclass(frozen=True)
class Relevance(Selection):
    """The ``neurons`` of largest effect on the score, in place of the paper's walk. Use it for transformers.

    An effect is a neuron's gradient under a backward rule, times its value less its stand-in.

    Args:
        neurons: How many critical neurons each sample has, in the whole model.
        rule: ``"relp"``, ``"attnlrp"`` or ``"gradient"``. By default, what measured best for the kind of model.
        synapses: Whether to measure the synapses too: all, or those into this many of the strongest neurons.
        steps: Average the gradient over this many points between the stand-in's input and the sample's.
    """

    neurons: int = 200
    rule: str | None = field(default=None, kw_only=True)
    synapses: bool | int = field(default=False, kw_only=True)
    steps: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("neurons", "steps"):
            if not isinstance(count := getattr(self, name), Integral) or isinstance(count, bool) or count < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {count!r}.")
            object.__setattr__(self, name, int(count))
        if not isinstance(self.synapses, Integral) or self.synapses < 0:
            raise ValueError(f"synapses must be True, False or a number of neurons, not {self.synapses!r}.")
        if not isinstance(self.synapses, bool):
            object.__setattr__(self, "synapses", int(self.synapses))
        if self.rule is not None:
            checked_rule(self.rule)


def chosen(theta: float | None, select: Selection | None) -> Selection:
    """The selection that a caller's ``theta=`` or ``select=`` stands for."""
    if select is None:
        return Cumulative(0.5 if theta is None else theta)
    if theta is not None:
        raise ValueError("Pass theta= or select=, not both: theta=t is short for select=Cumulative(t).")
    if not isinstance(select, Selection):
        raise TypeError(f"select must be a value such as effpath.Cumulative(0.5), not {select!r}.")
    return select


def patterns(select: Selection) -> list[str]:
    """The layer names and patterns that a selection mentions."""
    if isinstance(select, LastLayers):
        return patterns(select.select)
    return list(select.layers) if isinstance(select, Hybrid) else []


def from_json(plain: Any) -> Any:
    """The inverse of ``Selection.to_json``."""
    if isinstance(plain, list):
        return {name: from_json(choice) for name, choice in plain}
    if not isinstance(plain, dict):
        return plain
    variants = {
        kind.__name__: kind for kind in (Cumulative, Absolute, Forward, Hybrid, LastLayers, Relevance)
    }
    return variants[plain["variant"]](**{k: from_json(v) for k, v in plain.items() if k != "variant"})


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [[name, choice.to_json()] for name, choice in value.items()]
    return value.to_json() if isinstance(value, Selection) else value
