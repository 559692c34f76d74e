"""Watching gradients: a node in autograd's graph at each site passes values on untouched, and sees their gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from effpath.capture.forward import Call
from effpath.core.structure import tensors
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.matrices import FewRows, matrix_of

Blend = Callable[[Site, Tensor], Tensor]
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
        if gradient is not None and context.receive is not None:
            context.receive(gradient)
        return gradient, None, None, None


def watched(
    tensor: Tensor, anchor: Tensor, in_place: bool, receive: Callable[[Tensor], None] | None = None
) -> Tensor:
    """``tensor`` behind such a node, with no copy. After an in-place op the model may go on with the tensor itself."""
    with torch.autograd._unsafe_preserve_version_counter(tensor):  # the op before may have saved its output
        return _Watch.apply(tensor, anchor, in_place, receive)


def is_in_place(tensor: Tensor, call: Call) -> bool:
    return any(tensor is each for each in tensors((call.args, call.kwargs)))


class GradientWatcher(SiteFinder):
    """Watches every site. Without ``blend``, it keeps their values. With it, it blends each embedding's instead."""

    def __init__(
        self, parameters: Mapping[int, str], chosen: Mapping[Key, str] | None, blend: Blend | None
    ) -> None:
        super().__init__(parameters, chosen)
        self.anchor, self._blend = torch.zeros((), requires_grad=True), blend
        self._receivers: list[Callable[[Site, Tensor], None]] = []

    def touch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        if self._blend is None:
            site.data = self.own_tracer.memory.hold(tensor)
        elif site.kind == "embedding":
            tensor.detach().copy_(self._blend(site, tensor.detach()))
        if not torch.is_grad_enabled():
            return tensor
        source, matrix = self.weighted_input(site, call), matrix_of(site.value.step)
        if source is not None and matrix is not None and len(matrix) > _WIDE * matrix.shape[1]:
            tensor = FewRows.apply(source, tensor.detach(), matrix)
        return self.watch(site, tensor, call)

    def weighted_input(self, site: Site, call: Call) -> Tensor | None:
        """The input of a call that is one weighted step and nothing else, if a gradient passes through it."""
        step, value = site.value.step, self.own_tracer.value
        operands = [each for each in tensors((call.args, call.kwargs)) if value(each)]
        plain = step.weighted and len(operands) == 1 and value(operands[0]) is step.inputs[0]
        return operands[0] if plain and operands[0].requires_grad else None

    def watch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        receivers = self._receivers  # a node must not keep the finder, which keeps the graph
        return watched(tensor, self.anchor, is_in_place(tensor, call), lambda g: receivers[0](site, g))

    def backward(self, logits: Tensor, seeds: Tensor, receive: Callable[[Site, Tensor], None]) -> None:
        """Hand each site's gradient to ``receive``, last first. A site that has none is passed over."""
        self._receivers[:] = [receive]
        try:
            torch.autograd.grad(logits, self.anchor, seeds, allow_unused=True)
        finally:
            self._receivers.clear()
