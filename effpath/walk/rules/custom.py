"""Users' own rules, for an op or for a whole module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.names import class_name, op_name
from effpath.capture.user_rules import USER_RULES
from effpath.core.errors import UnsupportedError
from effpath.trace import Step
from effpath.walk.rules.registry import Critical, Links, as_computed, hand_on, rule

UserRule = Callable[["RuleContext"], Links | None]


def register_rule(target: type[nn.Module] | Callable[..., Any] | str) -> Callable[[UserRule], UserRule]:
    """Decorate a function to make it the rule for an op, or for a module class and its subclasses.

    ``target`` is a torch function such as ``torch.cumsum``, an op's name as ``effpath.unsupported_ops``
    gives it, or a module class. The rule takes a ``RuleContext``, and returns the result of its ``sum`` or
    ``hand_on``, or ``None`` to end the path. It replaces any built-in rule for that call.
    """
    if isinstance(target, nn.Module) or not (isinstance(target, str) or callable(target)):
        raise TypeError(f"A rule is for a module class, a torch function or an op's name, not {target!r}.")
    if isinstance(target, type):
        key = class_name(target)
    else:
        key = target if isinstance(target, str) and "." in target else op_name(target)

    def register(function: UserRule) -> UserRule:
        USER_RULES[key] = function
        return function

    return register


class RuleContext:
    """One call, as a user's rule sees it. Indices are flat, row-major, and over the whole batch."""

    def __init__(self, step: Step, critical: Critical) -> None:
        self._step, self._critical = step, critical
        self.inputs: tuple[Tensor, ...] = tuple(
            as_computed(each, step).to(critical.index.device) for each in step.inputs
        )
        """The call's tensors that depend on the model's input, in the order of its arguments."""
        self.output_shape: tuple[int, ...] = step.output.shape
        self.neurons: Tensor = critical.index
        """The critical elements of the output."""
        self.arguments: Mapping[int | str, Any] = dict(step.args["arguments"])
        """The call's other arguments by position or keyword, and a module's tensors and plain attributes."""

    def sum(self, sources: Tensor, terms: Tensor, *, operand: Tensor | int = 0) -> Links:
        """Each neuron is a sum. Row i of ``sources`` and ``terms`` is neuron i's; source -1 is no term."""
        sources, operand, stride = self._checked(sources, operand, 2)
        if terms.shape != sources.shape:
            raise self._fault(f"terms of shape {tuple(terms.shape)} for sources of {tuple(sources.shape)}")
        order = (operand * stride + sources).argsort(dim=1, stable=True)
        terms = torch.where(sources >= 0, terms, 0).to(self._critical.value.dtype)
        picked = self._critical.select_among(terms.gather(1, order))
        sources, operand = (each.gather(1, order).flatten()[picked.source] for each in (sources, operand))
        return Links(self.neurons[picked.target], sources, picked.contribution, operand=operand)

    def hand_on(self, sources: Tensor, *, sign: Tensor | float = 1, operand: Tensor | int = 0) -> Links:
        """Each neuron has one source, or -1 for none. Its direction is handed on, times ``sign``."""
        sources, operand, _ = self._checked(sources, operand, 1)
        sign = torch.as_tensor(sign, device=sources.device)
        return hand_on(self._critical, sources, keep=sources >= 0, sign=sign, operand=operand)

    def _checked(self, sources: Tensor, operand: Tensor | int, ndim: int) -> tuple[Tensor, Tensor, int]:
        if sources.ndim != ndim or len(sources) != len(self.neurons) or sources.is_floating_point():
            given = f"{sources.dtype} sources of shape {tuple(sources.shape)}"
            raise self._fault(f"{given} for {len(self.neurons)} neurons, not {ndim}-D indices")
        sources = sources.long().contiguous()
        operand = torch.as_tensor(operand, device=sources.device).long().expand_as(sources)
        sizes = sources.new_tensor([each.size for each in self._step.inputs])
        if ((operand < 0) | (operand >= len(sizes))).any() or (sources >= sizes[operand]).any():
            raise self._fault("a source that lies outside the call's inputs")
        return sources, operand.contiguous(), int(sizes.max())

    def _fault(self, what: str) -> ValueError:
        return ValueError(f"The rule for {self._step.args['rule']} at layer {self._step.name!r} gave {what}.")


@rule("custom")
def custom(step: Step, critical: Critical) -> Links | None:
    key = step.args["rule"]
    if key not in USER_RULES:
        raise UnsupportedError(
            f"Layer {step.name!r} was recorded with a rule for {key}, which this process has not "
            f"registered. Register it again: effpath.register_rule({key!r})."
        )
    return USER_RULES[key](RuleContext(step, critical))
