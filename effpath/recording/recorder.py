"""The observer behind ``record``: it notes each call of a forward pass, and hooks its gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.gradients import Live, Source, clock
from effpath.capture.tracer import Tracer
from effpath.core import structure
from effpath.core.errors import UnsupportedError
from effpath.core.fingerprints import model_fingerprint, sample_keys
from effpath.core.heap import Heap
from effpath.paths.sample_files import encode_batch
from effpath.recording import manifest
from effpath.recording.array_stores import ArrayStore
from effpath.recording.backward import Backward
from effpath.recording.choice import Choice, input_of
from effpath.recording.manifest import CallTensors, Entry
from effpath.recording.run import Run
from effpath.store.files import json_array
from effpath.walk.collect import Collector
from effpath.walk.plan import DataReleasedError
from effpath.walk.request import Request


class Recorder(Observer):
    """Follows a model's forward passes, and puts each on the store when it returns."""

    def __init__(
        self,
        model: nn.Module,
        store: ArrayStore,
        choice: Choice,
        request: Request,
        on_backward: Callable[..., Any] | None,
    ) -> None:
        self.run, self.on_backward = Run(store), on_backward
        self.run._recorder = self
        self.open = False
        self.classes: int | None = None
        self._model, self._store, self._choice, self._request = model, store, choice, request
        settings = self.run.provenance
        self._gradients, self._paths, self._whole = (
            settings["gradients"],
            settings["paths"],
            settings["layers"] is None,
        )
        self._tapping = self._gradients or on_backward is not None
        self._backward, self._heap = Backward(self, -1), Heap()
        self._entries: dict[Call, Entry] = {}
        self._sources: dict[Call, list[Source | None]] = {}
        self._inputs: tuple[Any, Any] = (), {}
        self._hooks, self._hooked = ExitStack(), set[nn.Parameter]()
        self._parameters: tuple[int, dict[int, Tensor]] = -1, {}

    @contextmanager
    def running(self) -> Iterator[None]:
        self.open = True
        try:
            yield
            self._backward.finish_walk()
        finally:
            self._backward.close()
            self._hooks.close()
            self.run._recorder = None
            # The run keeps the last graph, whose hooks keep this object. It must not lead back to the run.
            vars(self).clear()
            self.open = False

    def prepare(self, call: Call) -> None:
        self._backward.finish_walk()
        self._backward.close()
        self._backward = Backward(self, self.run._count)
        self._entries, self._sources, self.run._live = {}, {}, {}
        # In training mode a forward pass changes batch norm's buffers, so the digest is taken first.
        self._fingerprint = model_fingerprint(self._model) if self._whole or self._paths else None
        if self._tapping and torch.is_grad_enabled():
            masks = {name: item for name, item in call.kwargs.items() if "mask" in name}
            others = {name: item for name, item in call.kwargs.items() if name not in masks}
            call.args, others = structure.map_once(_differentiable, (call.args, others))
            call.kwargs = {name: (masks | others)[name] for name in call.kwargs}

    def tracer(self) -> Tracer | None:
        return (
            Tracer(window=self._request.select.depth if self._whole else None)
            if self._whole or self._paths
            else None
        )

    def wants(self, call: Call) -> bool:
        return call in self._entries or call in self._choice or call.owner is None

    def enter(self, forward: ForwardPass, call: Call) -> None:
        tracer, module = forward.tracer, call.module
        item = (input_of(call, tracer.value) if module is None else input_of(call))[0]
        if call.owner is None:
            self._inputs = structure.map_tensors(tracer.memory.hold, (call.args, call.kwargs))
            if not (self._whole or call in self._choice):
                return
        kind = call.name.partition("#")[0].rpartition(".")[2] if module is None else type(module).__name__
        entry = Entry(
            kind, call.owner is not None or call in self._choice, CallTensors.of(item, tracer, "input")
        )
        entry.parameters = {} if module is None else _own_parameters(module)
        self._entries[call] = entry
        if self._tapping and torch.is_grad_enabled():
            sources = [Source.of(each) for each in structure.tensors(item)]
            self._sources[call], entry.clock = sources, clock()
            for parameter in entry.parameters.values():
                if parameter.requires_grad and parameter not in self._hooked:
                    self._hooked.add(parameter)
                    self._hooks.enter_context(
                        parameter.register_hook(partial(self._keep_parameter, id(parameter)))
                    )

    def leave(self, forward: ForwardPass, call: Call) -> None:
        tracer, sources = forward.tracer, self._sources.pop(call, None)
        if call not in self._entries:
            return
        if call.module is None and all(tracer.patterns.is_mask(step.output) for step in call.layers):
            del self._entries[call]  # a reshape, or work on a mask
            return
        entry, outputs = self._entries[call], structure.tensors(call.output)
        entry.output, entry.last_step = CallTensors.of(call.output, tracer, "output"), len(tracer.trace.steps)
        self.run._live[call.name] = list(map(Live, outputs))
        if sources is not None:
            backward, since = self._backward, entry.clock
            for i, output in enumerate(outputs):
                if output.requires_grad:
                    last = backward.hooks.output(output, backward.receiver(call.name, "grad_output", i))
                    entry.clock = min(entry.clock, last)
            receivers = [
                (s, backward.receiver(call.name, "grad_input", i)) for i, s in enumerate(sources) if s
            ]
            changed = [
                each for each in structure.tensors((call.args, call.kwargs)) if _made_since(each, since)
            ]
            backward.hooks.inputs(receivers, outputs + changed, since)
        if self._whole and tracer.trace.complete_from:
            self._drop(
                lambda _, each: each.output is not None and each.last_step <= tracer.trace.complete_from
            )

    def _drop(self, unwanted: Callable[[Call, Entry], bool]) -> None:
        for call in [call for call, entry in self._entries.items() if unwanted(call, entry)]:
            del self._entries[call]
            self.run._live.pop(call.name, None)

    def ran(self, forward: ForwardPass, call: Call) -> None:
        for output in structure.tensors(call.output) if self._paths and call.layers else ():
            if output.grad_fn is not None:
                edge = output.grad_fn, output.output_nr
                self._backward.hooks.before(edge, partial(self._backward.walk_to, call.first_step))

    def finish(self, forward: ForwardPass, output: Any) -> None:
        tracer, backward = forward.tracer, self._backward
        # A module that only wraps one function has taken that function's place.
        self._drop(
            lambda call, entry: (
                entry.output is None
                or any(not s.name.startswith(call.name) for s in call.layers if not call.module)
            )
        )
        entries = {call.name: entry for call, entry in self._entries.items()}
        for call, entry in self._entries.items():
            if entry.listed:
                backward.calls.append(
                    (entry.clock, call.name, {k: id(p) for k, p in entry.parameters.items()})
                )
            for what, side in (("input", entry.input), ("output", entry.output)):
                if side is not None and not isinstance(side.template, Tensor):
                    self.run._templates[call.name, what] = side.plain(), side.template
        samples, axis = manifest.samples_of(tracer, output, self._request.scores)
        items, constants = manifest.encode(tracer, entries, output, samples, axis, self._whole)
        keys = sample_keys(*self._inputs, samples, axis)
        items |= {"fingerprint": json_array(self._fingerprint), "sample_keys": keys}
        self._store.put(f"batches/{backward.number}/forward", items, constants, remember=True)
        self.run._count += 1
        self._entries, self._inputs = {}, ((), {})
        del items, entries
        if self._paths:
            self._start_walk(tracer, output, keys)
        else:
            tracer.trace.release()
        self._heap.tidy()

    def _start_walk(self, tracer: Tracer, output: Any, keys: np.ndarray) -> None:
        backward, fingerprint = self._backward, str(self._fingerprint)
        try:
            plan = self._request.plan(tracer, output)
        except DataReleasedError:
            raise UnsupportedError(
                "The last layers that ran do not lead to the scores, or hold NaN. Record with layers='*', "
                "which keeps every layer."
            ) from None
        self.classes = max(plan.logits.shape[1], 2)
        backward.collector = Collector(plan, 1, None, None)

        def finish() -> None:
            collector, backward.collector, backward.finish_walk = backward.collector, None, lambda: None
            assert collector is not None
            found = collector.finish(self.run.model, fingerprint, keys, None)
            self._store.put(f"batches/{backward.number}/paths", encode_batch(found))
            tracer.trace.release()

        backward.finish_walk = finish
        if any(each.requires_grad for each in structure.tensors(output)):
            tracer.memory.protect_all()  # an optimiser may step, or the caller reuse a buffer, before the walk ends
        else:
            finish()

    def finish_walk(self, batch: int) -> None:
        """Finish by replay a walk that no ``backward()`` has driven."""
        if batch == self._backward.number:
            self._backward.finish_walk()

    def _keep_parameter(self, key: int, gradient: Tensor) -> None:
        self.parameter_gradients(torch._C._current_graph_task_id())[key] = gradient.detach().clone()

    def parameter_gradients(self, task: int) -> dict[int, Tensor]:
        """The totals that have arrived in one backward pass, by the parameter's id."""
        if self._parameters[0] != task:
            self._parameters = task, {}
        return self._parameters[1]

    def keep_gradients(self, batch: int, gradients: dict[str, Tensor], task: int) -> None:
        if self._gradients and gradients:
            self._store.put(
                f"batches/{batch}/gradients", {**gradients, "backward": np.array(task)}, gradients
            )


def _differentiable(tensor: Tensor) -> Tensor:
    """An input that requires a gradient, so that the first layer and frozen layers get theirs."""
    if tensor.requires_grad or not tensor.is_floating_point():
        return tensor
    return tensor.clone().requires_grad_().clone()  # no leaf, since the model may change it in place


def _made_since(tensor: Tensor, since: int) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= since


def _own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A module's parameters, and those of parts that it uses without calling them."""
    own = dict(module.named_parameters(recurse=False))
    for part in (
        ("parametrizations", "out_proj")
        if isinstance(module, nn.MultiheadAttention)
        else ("parametrizations",)
    ):
        if (child := module._modules.get(part)) is not None:
            own |= dict(child.named_parameters(part))
    return own
