"""One forward pass, as nested calls of modules and torch functions.

Module hooks and a function mode mark where each call begins and ends, which gives names and lets observers see
inputs and outputs as autograd does. The op trace underneath adds the steps.
"""

from __future__ import annotations

import threading
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from effpath.capture.dispatch import OpTrace
from effpath.capture.lowering import FUNCTIONS, Op
from effpath.capture.names import Names, children, is_plain, joined, op_name
from effpath.capture.tracer import Tracer, quiet
from effpath.capture.user_rules import USER_RULES, UserCall, rule_key
from effpath.core.inputs import described_inputs, is_numbers, leaves
from effpath.core.structure import tensors
from effpath.trace import Step
from effpath.trace.graph import MOVES

_METADATA = frozenset(
    "shape size dim ndim dtype device numel stride is_contiguous requires_grad is_nested is_cuda len "  # noqa: SIM905
    "is_floating_point grad_fn layout".split()
)
_EXPORTS = frozenset({"numpy", "array", "tolist", "dlpack"})


@dataclass(eq=False)
class Call:
    """A call of a module or, where ``module`` is ``None``, of a torch function that reads neurons."""

    name: str
    module: nn.Module | None
    owner: Call | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_step: int
    output: Any = None
    layers: list[Step] = field(default_factory=list)
    """The steps that this function call made, or that the functions directly inside this module did."""
    user_rule: UserCall | None = None
    function: Any = None
    """The torch function itself, where it is no module."""

    @property
    def is_detail(self) -> bool:
        """Whether it only does a module's work, as ``F.conv2d`` does for ``nn.Conv2d``."""
        owner = self.owner
        return self.module is None and bool(
            owner and owner.owner and owner.module is not None and is_plain(owner.module)
        )


class Observer:
    """Something that follows forward passes. Its methods run hidden from the trace."""

    edits = False
    """Whether it changes inputs or outputs. Those that do go first, and their tensor work is traced."""
    takes_over = False
    """Whether the pass is its own, so that observers that do not edit should not see it."""

    def tracer(self) -> Tracer | None:
        """The tracer that the next pass needs, if any step's data must be kept."""
        return None

    def prepare(self, call: Call) -> None:
        """The model is about to be called. ``call.args`` and ``call.kwargs`` may still be replaced."""

    def wants(self, call: Call) -> bool:
        return False

    def enter(self, forward: ForwardPass, call: Call) -> None:
        """A wanted call begins."""

    def leave(self, forward: ForwardPass, call: Call) -> None:
        """A wanted call has its ``output``."""

    def ran(self, forward: ForwardPass, call: Call) -> None:
        """A torch function has added steps, and its output has its ``grad_fn``."""

    def finish(self, forward: ForwardPass, output: Any) -> None:
        """The model has returned."""


_name_of = cache(op_name)


@cache
def _opened(function: Any) -> Any:
    """A copy of one of torch's Python functions that does not hand itself to the mode, so its parts are seen."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


class ForwardPass(TorchFunctionMode):
    """The state of one forward pass. Being a function mode also turns off torch's fused transformer path."""

    def __init__(
        self, tracer: Tracer, paths: dict[nn.Module, str], observers: Sequence[Observer] = ()
    ) -> None:
        super().__init__()
        self.tracer, self.thread = tracer, threading.get_ident()
        self.names = Names(frozenset(paths.values()))
        self.open_calls: list[Call] = []
        self._paths, self._observers = paths, sorted(observers, key=lambda each: not each.edits)
        self._ops, self._modes = OpTrace(tracer), ExitStack()
        self._aside: str | None = None
        self._named = len(tracer.trace.steps)
        self._experts = WeakIdKeyDictionary()
        """Slices of a parameter that the input chose, as ``weights[expert]`` is, each with its name."""

    def start(self) -> None:
        self._modes.enter_context(self._ops)
        self._modes.enter_context(self)

    def stop(self) -> None:
        self._modes.close()

    @contextmanager
    def aside(self, owner: str) -> Iterator[None]:
        """Trace code that is not the model's, such as an intervention, under a name of its own."""
        before, self._aside = self._aside, owner
        try:
            yield
        finally:
            self._name_strays()
            self._aside = before

    def bind_inputs(self, inputs: tuple[Any, Any]) -> None:
        """Make the tensors among the model's arguments and keywords the trace's inputs."""
        tracer, found = self.tracer, described_inputs(*inputs)
        if not found:
            tracer.arrays = [each for each in leaves(inputs) if is_numbers(each)]
        for tensor, known in found:
            if (
                tensor.numel()
                and not tracer.value(tensor)
                and all(tensor is not each for each in tracer.shared)
            ):
                tracer.add_input(tensor, **known)
        self._name_strays()

    def enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self._name_strays()
        owner = self.open_calls[-1] if self.open_calls else None
        call = Call(self.names.take(self._paths[module]), module, owner, args, kwargs, self._named)
        self.open_calls.append(call)
        self._notify("enter", call)
        if isinstance(module, nn.modules.conv._ConvNd):
            self.tracer.convolution_start = self._named
        if USER_RULES and (key := rule_key(module)):
            with quiet():
                call.user_rule = UserCall(self.tracer, key, call)
        return call

    def leave_module(self, output: Any) -> Any:
        call = self.open_calls[-1]
        assert call.module is not None
        call.output, self.tracer.convolution_start = output, None
        self._name_strays()
        if call.user_rule:
            with quiet():
                steps = call.user_rule.emit(output)
            self.names.give(call.name or "model", steps, [step.output for step in steps])
        elif call.owner and call.layers and not children(call.module):
            layers = [step for step in call.layers if step.kind not in MOVES] or call.layers
            if len(layers) == 1:
                layers[0].name = call.name
        self._close(call)
        self.open_calls.pop()
        return call.output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, tracer = kwargs or {}, _name_of(func), self.tracer
        if name in _METADATA:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return _opened(func)(*args, **kwargs)
        with quiet():
            if self._ops.numpy_shared.tensors:
                self._ops.numpy_shared.check(tensors((args, kwargs)))
            if name in _EXPORTS and name != "tolist":
                self._ops.numpy_shared.share(args[0])
            operands = [value for tensor in tensors((args, kwargs)) if (value := tracer.value(tensor))]
        signal = [value for value in operands if not tracer.patterns.is_mask(value)]
        if signal and name in _EXPORTS:
            tracer.exported = signal[0]
        if not operands:
            return self._run(func, name, args, kwargs, False)
        self._name_strays()
        stem = self._stem(name, args, bool(signal))
        owner = self.open_calls[-1] if self.open_calls else None
        call = Call(self.names.peek(stem), None, owner, args, kwargs, self._named, function=func)
        self._notify("enter", call)
        call.first_step = self._named
        if name in USER_RULES:
            with quiet():
                call.user_rule = UserCall(tracer, name, call)
        call.output = self._run(func, name, call.args, call.kwargs, True)
        with quiet():
            if name == "getitem" and isinstance(args[0], nn.Parameter) and owner and owner.module:
                self._note_expert(owner.module, *args, call.output)
            result = call.args[0] if name == "setitem" else call.output
            if call.user_rule:
                call.user_rule.emit(result)
            outputs = [value for t in tensors(result) if (value := tracer.value(t)) and t.is_floating_point()]
            call.layers = self.names.give(call.name, tracer.trace.steps[self._named :], outputs)
            self._named = len(tracer.trace.steps)
            for observer in self._observers:
                observer.ran(self, call)
        if outputs:
            self.names.take(stem)
            if owner and self._aside is None:
                owner.layers += [step for step in call.layers if not tracer.patterns.is_mask(step.output)]
        self._close(call, bool(outputs) and not call.is_detail)
        return call.output

    def _run(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], neurons: bool) -> Any:
        tracer = self.tracer
        tracer.function, tracer.function_start = name, len(tracer.trace.steps)
        try:
            lowering, applies = FUNCTIONS.get(function, (None, None))
            if not neurons or applies is None or "out" in kwargs or not applies(tracer, *args, **kwargs):
                return function(*args, **kwargs)
            self._ops.paused = True
            result = function(*args, **kwargs)
            with quiet():
                Op(tracer, function, name, args, kwargs).lower(lowering, result)
            return result
        finally:
            tracer.function, self._ops.paused = "", False

    def _stem(self, op: str, args: Sequence[Any], signal: bool) -> str:
        """Work on masks is counted apart, since models skip it for a batch that has no padding."""
        module = self.open_calls[-1].module if self.open_calls else None
        owner = self._owner()
        if op == "linear" and isinstance(module, nn.MultiheadAttention) and args[1] is module.out_proj.weight:
            return joined(owner, "out_proj")
        if self._experts and (
            expert := next((self._experts[t] for t in tensors(args) if t in self._experts), "")
        ):
            owner = joined(owner, expert)
        return self.names.of_op(owner, op if signal or "embedding" in op else f"int_{op}")

    def _note_expert(self, module: nn.Module, weights: Tensor, index: Any, chosen: Tensor) -> None:
        """Name its layers after the expert, since which experts run, and so their count, varies with the batch."""
        if (
            weights.ndim == 3
            and isinstance(index, Tensor)
            and not index.ndim
            and not self.tracer.value(chosen)
        ):
            name = next((name for name, each in module.named_parameters() if each is weights), "expert")
            self._experts[chosen] = f"{name}[{int(index)}]"

    def _owner(self) -> str:
        if self._aside is not None:
            return self._aside
        return self._paths[self.open_calls[-1].module] if self.open_calls else ""  # type: ignore[index]

    def _name_strays(self) -> None:
        """Name the steps that no torch function made: those of scripted code, and reads after a write."""
        steps = self.tracer.trace.steps
        for step in steps[self._named :]:
            if not step.name and step.kind != "reshape":
                step.name = self.names.take(
                    self.names.of_op("" if step.kind == "input" else self._owner(), step.op)
                )
        self._named = len(steps)

    def _close(self, call: Call, named: bool = True) -> None:
        if named:
            self._note_output(call)
        if self._notify("leave", call) and named:
            self._note_output(call)

    def _note_output(self, call: Call) -> None:
        with quiet():
            for tensor in [call.output] if isinstance(call.output, Tensor) else tensors(call.output):
                if value := self.tracer.value(tensor):
                    self.tracer.use(value, tensor)
                    self.tracer.trace.outputs[call.name] = value
                    return

    def _notify(self, event: str, call: Call) -> bool:
        """Tell the observers that want this call. Return whether one of them may have edited it."""
        edited = False
        for observer in self._observers if self._aside is None else ():
            if observer.wants(call):
                edited |= observer.edits
                if observer.edits:  # inside a function call, torch has switched this mode off
                    with (
                        self.aside(joined(call.name, "intervention")),
                        nullcontext() if call.module else self,
                    ):
                        getattr(observer, event)(self, call)
                else:
                    with quiet():
                        getattr(observer, event)(self, call)
        return edited
