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

from effpath.capture.dispatch import OpTrace
from effpath.capture.inputs import argument_names
from effpath.capture.lowering import FUNCTIONS, Op
from effpath.capture.names import Names, children, is_plain, joined, op_name
from effpath.capture.tracer import Tracer, quiet
from effpath.capture.user_rules import USER_RULES, UserCall, rule_key
from effpath.core.inputs import described_inputs, is_numbers, leaves
from effpath.core.structure import tensors
from effpath.trace import Step, Value
from effpath.trace.graph import MOVES

METADATA = frozenset(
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
    paused = False
    """Whether it sits out the passes that begin now."""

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


name_of = cache(op_name)


def _opened(function: Any) -> Any:
    """A copy of one of torch's Python functions that does not hand itself to the mode, so its parts are seen."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


OPENED = {each: _opened(each) for each in [F.multi_head_attention_forward]}


class ForwardPass(TorchFunctionMode):
    """The state of one forward pass. Being a function mode also turns off torch's fused transformer path."""

    def __init__(
        self, tracer: Tracer, paths: dict[nn.Module, str], observers: Sequence[Observer] = ()
    ) -> None:
        """``paths`` name the model's modules. The pass is traced between ``start`` and ``stop``."""
        super().__init__()
        self.tracer = tracer
        self.thread = threading.get_ident()
        self.names = Names(frozenset(paths.values()))
        self.open_calls: list[Call] = []
        self.count = 0
        """How many torch functions have been called."""
        self._paths = paths
        self._observers = sorted(observers, key=lambda each: not each.edits)
        self._listeners = [each for each in self._observers if type(each).wants is not Observer.wants]
        """The observers that may want to hear when a call begins and ends."""
        self._ops = OpTrace(tracer)
        self._modes = ExitStack()
        self._aside: str | None = None
        """The name under which code that is not the model's is being traced."""
        self._named = len(tracer.trace.steps)
        """How many steps have been given their names."""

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

    def bind_inputs(self, inputs: tuple[Any, Any], module: nn.Module | None) -> None:
        """Make the tensors among the model's arguments and keywords the trace's inputs."""
        tracer, found = self.tracer, described_inputs(*inputs)
        if not found:
            tracer.arrays = [each for each in leaves(inputs) if is_numbers(each)]
        names = argument_names(module, *inputs)
        for tensor, known in found:
            if (
                tensor.numel()
                and not tracer.value(tensor)
                and all(tensor is not each for each in tracer.shared)
            ):
                tracer.add_input(tensor, **known)
                tracer.trace.steps[-1].args["arguments"] = names.get(id(tensor), [])
        self._name_strays()

    def enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self._name_strays()
        owner = self.open_calls[-1] if self.open_calls else None
        call = Call(self.names.take(self._paths[module]), module, owner, args, kwargs, self._named)
        self.open_calls.append(call)
        if self.tracer.log:
            self.tracer.log.module(module)
        self._notify("enter", call)
        if isinstance(module, nn.modules.conv._ConvNd):
            self.tracer.convolution_start = self._named
        if USER_RULES and (key := rule_key(module)):
            with quiet():
                call.user_rule = UserCall(self.tracer, key, call.name, module, call.args, call.kwargs)
        return call

    def leave_module(self, output: Any) -> Any:
        call = self.open_calls[-1]
        assert call.module is not None
        call.output, self.tracer.convolution_start = output, None
        if self.tracer.log:
            self.tracer.log.module(call.module, output)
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
        kwargs, name = kwargs or {}, name_of(func)
        if name in METADATA:
            return func(*args, **kwargs)
        if func in OPENED:
            with self:
                return OPENED[func](*args, **kwargs)
        self.count += 1
        with quiet():
            operands = self._operands(name, tensors(args) + tensors(kwargs) if kwargs else tensors(args))
        if not operands:
            return self._run(func, name, args, kwargs, False)
        self._name_strays()
        owner = self.open_calls[-1] if self.open_calls else None
        stem = self.names.of_call(
            self._owner(), owner.module if owner else None, name, args, self._has_signal(operands)
        )
        call = Call(self.names.peek(stem), None, owner, args, kwargs, self._named, function=func)
        self._notify("enter", call)
        call.first_step = self._named
        if name in USER_RULES:
            with quiet():
                call.user_rule = UserCall(self.tracer, name, call.name, None, call.args, call.kwargs)
        call.output = self._run(func, name, call.args, call.kwargs, True)
        with quiet():
            made_neurons = self._name_steps(call, name)
        if made_neurons:
            self.names.take(stem)
        self._close(call, made_neurons and not call.is_detail)
        return call.output

    def _has_signal(self, operands: list[Value]) -> bool:
        return not all(map(self.tracer.patterns.is_mask, operands))

    def _operands(self, name: str, given: list[Tensor]) -> list[Value]:
        """The values of a function's tensors. Those that it hands to NumPy are watched from now on."""
        tracer, shared = self.tracer, self._ops.numpy_shared
        if shared.tensors:
            shared.check(given)
        operands = [value for tensor in given if (value := tracer.value(tensor))]
        if name in _EXPORTS:
            if name != "tolist":
                shared.share(given[0])
                tracer.log = None
            if self._has_signal(operands):
                tracer.exported = operands[0]
        return operands

    def _name_steps(self, call: Call, name: str) -> bool:
        """Name the steps of a function that has run. Return whether it gave floating-point neurons."""
        tracer, owner = self.tracer, call.owner
        result = call.args[0] if name == "setitem" else call.output
        if call.user_rule:
            call.user_rule.emit(result)
        outputs = [value for t in tensors(result) if (value := tracer.value(t)) and t.is_floating_point()]
        if name == "getitem" and not outputs and owner and owner.module is not None:
            self.names.note_expert(owner.module, call.args[0], call.args[1], result)
        call.layers = self.names.give(call.name, tracer.trace.steps[self._named :], outputs)
        self._named = len(tracer.trace.steps)
        for observer in self._observers:
            observer.ran(self, call)
        if outputs and owner and self._aside is None:
            owner.layers += [step for step in call.layers if not tracer.patterns.is_mask(step.output)]
        return bool(outputs)

    def _run(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], neurons: bool) -> Any:
        tracer = self.tracer
        if not (log := tracer.log):
            return self._lowered(function, name, args, kwargs, neurons)
        with quiet():
            log.begin(function, args, kwargs, tracer.value)
        tracer.log = log if log.repeatable else None
        result = self._lowered(function, name, args, kwargs, neurons)
        with quiet():
            log.end(result)
        return result

    def _lowered(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], neurons: bool) -> Any:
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

    def _owner(self) -> str:
        if self._aside is not None:
            return self._aside
        return self._paths[self.open_calls[-1].module] if self.open_calls else ""  # type: ignore[index]

    def _name_strays(self) -> None:
        """Name the steps that no torch function made: those of scripted code, and reads after a write."""
        steps = self.tracer.trace.steps
        if self._named == len(steps):
            return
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
            for tensor in tensors(call.output):
                if value := self.tracer.value(tensor):
                    self.tracer.use(value, tensor)
                    self.tracer.trace.outputs[call.name] = value
                    return

    def _notify(self, event: str, call: Call) -> bool:
        """Tell the observers that want this call. Return whether one of them may have edited it."""
        edited = False
        for observer in self._listeners if self._aside is None else ():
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
