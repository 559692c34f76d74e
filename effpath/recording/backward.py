"""What happens during ``backward()``: each recorded call's gradients are gathered as autograd passes it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from effpath.capture.gradients import GradientHooks, Receiver, after_backward, backward_number
from effpath.recording.manifest import tensor_name


class ParameterGradients:
    """Autograd's total for each watched parameter, in each backward pass that is running.

    A reentrant checkpoint runs a backward pass of its own, which has a higher number than the one around it,
    and hands over its share of a parameter's gradient separately.
    """

    def __init__(self) -> None:
        self._handles: dict[nn.Parameter, Any] = {}
        self._checkpointed: set[nn.Parameter] = set()
        self._arrived: dict[int, dict[int, Tensor]] = {}

    def watch(self, parameters: Iterable[nn.Parameter], checkpointed: bool) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter not in self._handles:
                self._handles[parameter] = parameter.register_hook(partial(self._receive, id(parameter)))
            if checkpointed:
                self._checkpointed.add(parameter)

    def _receive(self, key: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._arrived.setdefault(backward_number(), {})[key] = gradient.detach().clone()

    def total(self, parameter: nn.Parameter, backward: int, ended: bool) -> Tensor | None:
        """``None`` if the pass gave it no gradient or, before the pass has ``ended``, may still add to it."""
        if not ended and parameter in self._checkpointed:
            return None
        passes = [each for number, each in self._arrived.items() if number >= backward]
        shares = [each[id(parameter)] for each in passes if id(parameter) in each]
        return reduce(operator.add, shares) if shares else None

    def forget(self, since: int = 0) -> None:
        self._arrived = {number: each for number, each in self._arrived.items() if number < since}

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
        self.forget()


class Listener(Protocol):
    """Who hears of a batch's gradients."""

    def is_open(self) -> bool: ...
    def call_passed(self, batch: int, call: str, gradients: dict[str, Tensor]) -> None: ...
    def backward_ended(self, batch: int, gradients: dict[str, Tensor], numbers: PassNumbers) -> None: ...


class PassNumbers(NamedTuple):
    """Which backward passes a batch's parameter gradients are the totals of, so that none is counted twice."""

    latest: int
    earlier: dict[str, int] | None
    """The calls whose gradients the latest pass did not replace. ``None`` after the batch's first pass."""


class AwaitedCall(NamedTuple):
    name: str
    last_node: int
    """The lowest number of an autograd node that can add to the call's gradients."""
    parameters: dict[str, nn.Parameter]


@dataclass
class _BackwardPass:
    waiting: list[AwaitedCall]
    gradients: dict[str, Tensor] = field(default_factory=dict)
    touched: set[str] = field(default_factory=set)


class BatchGradients:
    """One batch's side of every backward pass through it.

    The batch's graph keeps this object alive, and the run keeps the graph, so the way back to the run is weak.
    """

    def __init__(self, listener: Listener, batch: int, parameters: ParameterGradients) -> None:
        self._listener, self._batch, self._parameters = weakref.ref(listener), batch, parameters
        self.hooks = GradientHooks(self._reached)
        self.calls: list[AwaitedCall] = []
        """In the order in which they began."""
        self.stored = False
        """Whether the forward pass became a batch. One that failed leaves its number to the next."""
        self._passes: dict[int, _BackwardPass] = {}
        self._numbers: dict[str, int] | None = None

    def receiver(self, call: str, field: str, which: int) -> Receiver:
        """Shares of an input's gradient add up. For an output, the last to arrive is the whole."""
        return partial(self._receive, call, tensor_name(call, field, which), field == "grad_input")

    def _receive(self, call: str, name: str, add: bool, gradient: Tensor) -> None:
        current = self._passes[backward_number()]
        current.touched.add(call)
        before = current.gradients.get(name) if add else None
        current.gradients[name] = gradient.clone() if before is None else before + gradient

    def _reached(self, node: int) -> bool:
        """Autograd is at ``node``, so every call that began after that node is complete."""
        listener, backward = self._listener(), backward_number()
        if listener is None or not self.stored or not listener.is_open():
            return False
        if backward not in self._passes:
            self._passes[backward] = _BackwardPass(list(self.calls))
            after_backward(partial(self._end, listener, backward))
        self._pass_calls(listener, backward, node, ended=False)
        return True

    def _pass_calls(self, listener: Listener, backward: int, node: int, ended: bool) -> None:
        current = self._passes[backward]
        while current.waiting and current.waiting[-1].last_node > node:
            call = current.waiting.pop()
            if call.name in current.touched:
                current.gradients |= self._totals(call, backward, ended)
                listener.call_passed(self._batch, call.name, current.gradients)

    def _totals(self, call: AwaitedCall, backward: int, ended: bool) -> dict[str, Tensor]:
        found = {
            name: self._parameters.total(each, backward, ended) for name, each in call.parameters.items()
        }
        return {tensor_name(call.name, "grad_parameters", k): v for k, v in found.items() if v is not None}

    def _end(self, listener: Listener, backward: int) -> None:
        self._pass_calls(listener, backward, -1, ended=True)
        gradients, first = self._passes.pop(backward).gradients, self._numbers is None
        numbers = self._numbers = self._numbers or {}
        for call in self.calls:  # a call that was detached or checkpointed still has its parameters' totals
            if totals := self._totals(call, backward, ended=True):
                gradients |= totals
                numbers[call.name] = backward
        after_backward(partial(self._parameters.forget, backward))  # once the other batches have had theirs
        earlier = {name: number for name, number in numbers.items() if number != backward}
        listener.backward_ended(self._batch, gradients, PassNumbers(backward, None if first else earlier))
