"""What a rule receives and returns, and the table of rules."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from effpath import kernels
from effpath.kernels.terms import Axis, Cut, Picked, Terms
from effpath.trace import Step, Value
from effpath.trace.indexing import cast, working


@dataclass(frozen=True)
class Critical:
    """The critical neurons of one step's output."""

    index: Tensor
    """Rising flat indices into the whole output, all samples included."""
    value: Tensor
    direction: Tensor
    cut: Cut

    def select(self, terms: Terms) -> Picked:
        """The critical terms of these neurons."""
        if not terms.values.device == terms.weights.device == terms.windows.device == self.index.device:
            # The model is split over devices, and the walk stays on that of the scores.
            values, weights, windows = (
                each.to(self.index.device) for each in (terms.values, terms.weights, terms.windows)
            )
            terms = replace(terms, values=values, weights=weights, windows=windows)
        return kernels.backend(self.index).select(terms, self.index, self.direction, self.cut)

    def some(self, which: Tensor | slice) -> "Critical":
        return Critical(self.index[which], self.value[which], self.direction[which], self.cut)

    def select_among(self, terms: Tensor) -> Picked:
        """The same for listed terms, a row for each neuron. Targets and sources count rows and cells."""
        rows, width = terms.shape
        terms = terms.to(self.index.device)
        window = torch.zeros(1, 1, dtype=torch.int64, device=terms.device)
        listed = Terms(terms.flatten(), terms.new_ones(1, width), window, [Axis(rows, width)])
        every = torch.arange(rows, device=terms.device)
        return kernels.backend(every).select(listed, every, self.direction, self.cut)


@dataclass(frozen=True)
class Links:
    """The synapses that a rule chose, ordered by target, operand and source."""

    target: Tensor
    source: Tensor
    contribution: Tensor
    direction: Tensor | None = None
    """What is handed on to each source. ``None`` lets each take its own sign."""
    operand: Tensor | None = None
    weight: Tensor | None = None
    distinct: bool = False
    """Whether the sources within each operand rise strictly."""


Rule = Callable[[Step, Critical], Links | None]
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    """Register the rule for some kinds of step."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def hand_on(
    critical: Critical,
    source: Tensor,
    *,
    keep: Tensor | None = None,
    sign: Tensor | float | None = None,
    contribution: Tensor | None = None,
    operand: Tensor | None = None,
    distinct: bool = False,
) -> Links:
    """One source for each neuron where ``keep`` holds, with the direction handed on, times ``sign``."""
    direction = critical.direction
    if sign is not None:
        direction = direction * (
            sign.sign().to(torch.int8) if isinstance(sign, Tensor) else int(np.sign(sign))
        )
        if isinstance(sign, Tensor) or not sign:
            keep = direction != 0 if keep is None else keep & (direction != 0)
    target, contribution = critical.index, critical.value if contribution is None else contribution
    if keep is not None and (kept := kernels.backend(keep).kept(keep)) is not None:
        same = source is target
        target, contribution, direction = (x.index_select(0, kept) for x in (target, contribution, direction))
        source = target if same else source.index_select(0, kept)
        operand = None if operand is None else operand.index_select(0, kept)
    return Links(target, source, contribution, direction, operand, distinct=distinct)


def as_computed(operand: Value | Tensor, step: Step) -> Tensor:
    """An operand as the op saw it, rounded as autocast may have, in the type that terms are computed in."""
    tensor = operand.dense() if isinstance(operand, Value) else operand
    dtype = step.output.dtype
    return cast(cast(tensor, dtype) if dtype.is_floating_point else tensor, working(dtype))
