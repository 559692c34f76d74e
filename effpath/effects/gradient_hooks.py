"""Watching gradients: a node in autograd's graph at each site passes values on untouched, and sees their gradient."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from effpath.capture.forward import Call, ForwardPass
from effpath.core.structure import tensors
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.backward_rules import Overwritten, attach, needs_preparing, prepared, rule_for
from effpath.effects.matrices import SparseRowsLinear, matrix_of
from effpath.trace import Step

Blend = Callable[[Site, Tensor], Tensor]
Receiver = Callable[[Site, Tensor], bool | None]
_WIDE = 16
"""A layer with this many outputs for each input is taken for a vocabulary."""


class _Watch(torch.autograd.Function):
    """All depend on one anchor, whose gradient visits them all, even in a frozen model, and no weight."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Tensor, in_place: bool, receive: Any) -> Tensor:
        context.set_materialize_grads(False)
        context.receive = receive
        if in_place:
            context.mark_dirty(tensor)
        return tensor if in_place else tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:  # type: ignore[override]
        stops = gradient is not None and context.receive is not None and context.receive(gradient)
        return None if stops else gradient, None, None, None


def watched(
    tensor: Tensor, anchor: Tensor, in_place: bool, receive: Callable[[Tensor], bool | None] | None = None
) -> Tensor:
    """``tensor`` behind such a node, with no copy. After an in-place op the model may go on with the tensor itself.

    The gradient goes no further if ``receive`` returns true.
    """
    with torch.autograd._unsafe_preserve_version_counter(tensor):  # the op before may have saved its output
        return _Watch.apply(tensor, anchor, in_place, receive)


def is_in_place(tensor: Tensor, call: Call) -> bool:
    return any(tensor is each for each in tensors((call.args, call.kwargs)))


class GradientWatcher(SiteFinder):
    """Watches every site. Without ``blend``, it keeps their values. With it, it blends each embedding's instead."""

    def __init__(
        self,
        parameters: Mapping[int, str],
        chosen: Mapping[Key, str] | None,
        blend: Blend | None,
        rule: str = "gradient",
    ) -> None:
        super().__init__(parameters, chosen)
        self.anchor, self._blend = torch.zeros((), requires_grad=True), blend
        self._receivers: list[Receiver] = []
        self._rule = rule
        self.kind: Any = type(self), rule, blend is None
        self.last_token_only = chosen is None
        self._overwritten: Overwritten | None = None
        self._uncovered: dict[Step, None] = {}
        """The steps without a backward rule that a gradient has met."""

    def wants(self, call: Call) -> bool:
        return self._rule != "gradient" and call.function is not None and needs_preparing(call)

    def enter(self, forward: ForwardPass, call: Call) -> None:
        if self._rule != "gradient" and needs_preparing(call):
            self._overwritten = prepared(call, self.own_tracer)

    def ran(self, forward: ForwardPass, call: Call) -> None:
        before, self._overwritten = self._overwritten, None
        made = self.own_tracer.trace.steps[call.first_step :]
        ruled = self._rule != "gradient" and forward.open_calls and made  # scores= is no part of the model
        if ruled and (rule := rule_for(call, made, self.own_tracer, self._rule)):
            step = (call.layers or made)[-1]
            attach(rule, call, before, partial(self._uncovered.setdefault, step))
            if log := self.own_tracer.log:
                self.rules[len(log.calls) - 1] = rule, step, before is not None
        super().ran(forward, call)

    def repeat(self, number: int, sites: Sequence[tuple[int, Site]], call: Call) -> None:
        if number not in self.rules:
            return super().repeat(number, sites, call)
        rule, step, in_place = self.rules[number]
        before = prepared(call, None) if in_place else None
        call.output = output = call.function(*call.args, **call.kwargs)
        attach(rule, call, before, partial(self._uncovered.setdefault, step))
        for position, site in sites:
            self._touch_output(site, tensors(output)[position], call)

    def warn_of_uncovered(self) -> None:
        if names := [f"{step.op} in {step.name!r}" for step in reversed(self._uncovered)]:
            self._uncovered.clear()
            warnings.warn(
                f"No backward rule covers the op {names[0]}{f', and {len(names) - 1} more' * (len(names) > 1)}. "
                "Plain gradients are used there, so effects need not add up to the score.",
                stacklevel=2,
            )

    def touch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        if self._blend is None:
            site.data = self.own_tracer.memory.hold(tensor)
        elif site.kind == "embedding":
            tensor.detach().copy_(self._blend(site, tensor.detach()))
        if not torch.is_grad_enabled():
            return tensor
        return self.watch(site, self.with_few_rows(site, tensor, call), call)

    def with_few_rows(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        """A vocabulary's layer takes back only the rows that have a gradient."""
        if call.function is not F.linear or len(call.args) < 2 or matrix_of(site.value.step) is None:
            return tensor
        source, matrix = call.args[:2]
        wide = source.requires_grad and len(matrix) > _WIDE * matrix.shape[1]
        return SparseRowsLinear.apply(source, tensor.detach(), matrix.detach()) if wide else tensor

    def weighted_input(self, site: Site, call: Call) -> Tensor | None:
        """The input of a call that is one weighted step and nothing else, if a gradient passes through it."""
        step, value = site.value.step, self.own_tracer.value
        operands = [each for each in tensors((call.args, call.kwargs)) if value(each)]
        plain = step.weighted and len(operands) == 1 and value(operands[0]) is step.inputs[0]
        return operands[0] if plain and operands[0].requires_grad else None

    def watch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        receivers = self._receivers  # a node must not keep the finder, which keeps the graph
        return watched(tensor, self.anchor, is_in_place(tensor, call), lambda g: receivers[0](site, g))

    def backward(self, start: Any, seeds: Any, receive: Receiver, again: bool = False) -> None:
        """Hand each site's gradient to ``receive``, last first. With ``again``, the graph is kept."""
        self._receivers[:] = [receive]
        try:
            torch.autograd.grad(start, self.anchor, seeds, retain_graph=again, allow_unused=True)
        finally:
            self._receivers.clear()
