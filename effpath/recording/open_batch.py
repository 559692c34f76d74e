"""A batch whose forward pass is running: the calls seen so far, with hooks for their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.forward import Call
from effpath.capture.gradients import InputEdge, LiveTensor, in_reentrant_checkpoint, next_node
from effpath.capture.tracer import Tracer
from effpath.core import structure
from effpath.recording.backward import AwaitedCall, BatchGradients, ParameterGradients
from effpath.recording.layer_choice import input_of
from effpath.recording.manifest import SeenCall, Snapshot


class OpenBatch:
    """Takes snapshots of the calls that it is shown. With ``parameters``, it hooks their gradients too."""

    def __init__(self, gradients: BatchGradients, parameters: ParameterGradients | None) -> None:
        self.seen: dict[Call, SeenCall] = {}
        self._live: dict[str, list[LiveTensor]] = {}
        self._gradients, self._parameters = gradients, parameters
        self._entered: dict[Call, tuple[int, list[InputEdge | None]]] = {}
        self._last_nodes: dict[str, int] = {}

    def enter(self, tracer: Tracer, call: Call, listed: bool) -> None:
        module = call.module
        if module is None:
            given, kind = input_of(call, tracer.value)[0], call.name.partition("#")[0].rpartition(".")[2]
        else:
            given, kind = input_of(call)[0], type(module).__name__
        parameters = {} if module is None else _own_parameters(module)
        self.seen[call] = SeenCall(kind, listed, parameters, Snapshot.of(given, tracer, "input"))
        if self._parameters is not None:
            self._parameters.watch(parameters.values(), in_reentrant_checkpoint())
            if torch.is_grad_enabled():
                self._entered[call] = next_node(), list(map(InputEdge.of, structure.tensors(given)))

    def leave(self, tracer: Tracer, call: Call) -> None:
        entered = self._entered.pop(call, None)
        if call.module is None and all(tracer.patterns.is_mask(step.output) for step in call.layers):
            del self.seen[call]  # a reshape, or work on a mask
            return
        seen = self.seen[call]
        seen.output, seen.last_step = Snapshot.of(call.output, tracer, "output"), len(tracer.trace.steps)
        self._live[call.name] = list(map(LiveTensor, structure.tensors(call.output)))
        if entered is not None:
            self._hook_gradients(call, *entered)

    def _hook_gradients(self, call: Call, first_node: int, edges: list[InputEdge | None]) -> None:
        hooks, receiver, outputs = (
            self._gradients.hooks,
            self._gradients.receiver,
            structure.tensors(call.output),
        )
        makers = [
            hooks.output(output, receiver(call.name, "grad_output", i))
            for i, output in enumerate(outputs)
            if output.requires_grad
        ]
        self._last_nodes[call.name] = min([first_node, *makers])
        inputs = [(edge, receiver(call.name, "grad_input", i)) for i, edge in enumerate(edges) if edge]
        changed = [
            each for each in structure.tensors((call.args, call.kwargs)) if _made_since(each, first_node)
        ]
        hooks.inputs(inputs, outputs + changed, first_node)

    def drop_before(self, step: int) -> None:
        """Let go of the calls that had ended by then, as a trace does that keeps only its last layers."""
        self._drop(lambda _, seen: seen.output is not None and seen.last_step <= step)

    def _drop(self, unwanted: Callable[[Call, SeenCall], bool]) -> None:
        for call in [call for call, seen in self.seen.items() if unwanted(call, seen)]:
            del self.seen[call]
            self._live.pop(call.name, None)

    def finish(self, output: Any) -> tuple[dict[str, SeenCall], dict[str, list[LiveTensor]]]:
        """Hand over the calls that returned and their live outputs, by name, and await their gradients."""
        self._drop(lambda call, seen: seen.output is None or _renamed(call))
        calls = {call.name: seen for call, seen in self.seen.items()}
        self._gradients.calls = [
            AwaitedCall(name, self._last_nodes.get(name, next_node()), seen.parameters)
            for name, seen in calls.items()
            if seen.listed
        ]
        for each in structure.tensors(output) if self._parameters is not None else ():
            self._gradients.hooks.notice(each)  # the chosen calls may all be detached or checkpointed
        live, self._live, self.seen, self._entered = self._live, {}, {}, {}
        return calls, live


def _renamed(call: Call) -> bool:
    """Whether it is a function whose place was taken by a module that only wraps it."""
    return call.module is None and any(not step.name.startswith(call.name) for step in call.layers)


def _made_since(tensor: Tensor, node: int) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= node


def _own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A module's parameters, and those of parts that it uses without calling them."""
    own = dict(module.named_parameters(recurse=False))
    uncalled = ["parametrizations", *["out_proj"] * isinstance(module, nn.MultiheadAttention)]
    for name in uncalled:
        if (child := module._modules.get(name)) is not None:
            own |= dict(child.named_parameters(name))
    return own
