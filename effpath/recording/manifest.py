"""One forward pass as named tensors and a JSON manifest that describes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from effpath.capture.tracer import Tracer
from effpath.core import structure
from effpath.core.errors import UnsupportedError
from effpath.recording.array_stores import Item
from effpath.recording.calls import tensor_name
from effpath.store.files import json_array
from effpath.trace import Value, codec
from effpath.trace.layout import Coordinate, axis_coordinate, axis_holding, sample_coordinates
from effpath.walk.samples import find_batch
from effpath.walk.scores import scores_value

_PLACEHOLDER = torch.empty(0)


@dataclass
class CallTensors:
    """A call's input or output at the moment that it was seen."""

    template: Any
    held: list[Tensor]
    values: list[Value | None]
    no_gradient: str | None

    @staticmethod
    def of(item: Any, tracer: Tracer, what: str) -> CallTensors:
        found = structure.tensors(item)
        reason = None
        if not torch.is_grad_enabled():
            reason = "the call ran under no_grad or inference_mode"
        elif not any(each.is_floating_point() or each.is_complex() for each in found):
            reason = f"its {what} has no floating-point tensor"
        elif not any(each.requires_grad for each in found):
            reason = f"its {what} depends on nothing that requires a gradient"
        template = structure.map_tensors(lambda _: _PLACEHOLDER, item)
        return CallTensors(
            template, list(map(tracer.memory.hold, found)), list(map(tracer.value, found)), reason
        )

    def plain(self) -> Any:
        numbers = itertools.count()
        return structure.to_json(self.template, lambda _: next(numbers))


@dataclass
class Entry:
    """One recorded call."""

    type: str
    listed: bool
    input: CallTensors
    output: CallTensors | None = None
    parameters: dict[str, torch.nn.Parameter] = field(default_factory=dict)
    last_step: int = 0
    clock: int = 1 << 62
    """The lowest number of an autograd node that can still add to the call's gradients."""


def samples_of(tracer: Tracer, output: Any, scores: Callable[[Any], Tensor] | None) -> tuple[int, int]:
    """The number of samples and the inputs' batch axis: from the scores, or else the first axis."""
    if not tracer.trace.inputs:
        return 1, 0
    with suppress(ValueError, UnsupportedError):  # a model need not be a classifier to be recorded
        return find_batch(tracer.trace, scores_value(tracer, output, scores, None), False)[:2]
    return (*tracer.trace.inputs[0].shape, 1)[0], 0


def encode(
    tracer: Tracer, entries: dict[str, Entry], output: Any, samples: int, axis: int, with_trace: bool
) -> tuple[dict[str, Item], set[str]]:
    """The datasets of a forward pass, and the names of those that may recur in the next."""
    coordinates = sample_coordinates(tracer.trace.steps, samples, axis)
    items: dict[str, Item] = {}
    constants = {"manifest"}
    calls = {}
    for name, entry in entries.items():
        parameters = {
            key: (codec.dtype_name(p.dtype), p.requires_grad) for key, p in entry.parameters.items()
        }
        call = calls[name] = {"type": entry.type, "listed": entry.listed, "parameters": parameters}
        for what, side in (("input", entry.input), ("output", entry.output)):
            assert side is not None
            described = [
                _describe(t, coordinates.get(v) if v else None, samples, axis)
                for t, v in zip(side.held, side.values)
            ]
            call |= {what: side.plain(), f"{what}s": described, f"no_grad_{what}": side.no_gradient}
            items |= {tensor_name(name, what, i): held for i, held in enumerate(side.held)}
            constants |= {tensor_name(name, what, i) for i, value in enumerate(side.values) if value is None}
    trace = None
    if with_trace:
        trace, numbered = _encode_trace(tracer, output)
        activations = {id(step.output.data) for step in tracer.trace.steps}
        items |= {tensor_name("", "trace", i): each for i, each in enumerate(numbered)}
        constants |= {
            tensor_name("", "trace", i) for i, each in enumerate(numbered) if id(each) not in activations
        }
    items["manifest"] = json_array({"samples": samples, "batch_axis": axis, "calls": calls, "trace": trace})
    return items, constants


def _encode_trace(tracer: Tracer, output: Any) -> tuple[dict[str, Any], list[Tensor]]:
    numbered: dict[int, tuple[int, Tensor]] = {}

    def number(tensor: Tensor) -> int:
        return numbered.setdefault(id(tensor), (len(numbered), tensor))[0]

    steps = []
    for tensor in structure.tensors(output):
        if value := tracer.value(tensor):
            tracer.use(value, tensor)
        steps.append(value and value.step.index)
    plain = codec.to_json(tracer.trace, number)
    plain |= {
        "output": structure.to_json(output, lambda t: number(tracer.memory.hold(t))),
        "output_steps": steps,
    }
    tensors = [tensor for _, tensor in numbered.values()]
    return plain | {"dtypes": [codec.dtype_name(each.dtype) for each in tensors]}, tensors


def _describe(tensor: Tensor, coordinate: Coordinate | None, samples: int, usual: int) -> dict[str, Any]:
    shape = tuple(tensor.shape)
    axis, interleaved = None, False
    if coordinate and samples > 1 and (axis := axis_holding(shape, coordinate)) is not None:
        stride, size = axis_coordinate(shape, axis)
        interleaved = coordinate.stride * samples != stride * size
    elif coordinate and shape:
        axis = next((a for a in (usual, 0, 1) if shape[a : a + 1] == (1,)), 0)
    elif shape[:1] == (samples,):
        axis = 0
    return {
        "dtype": codec.dtype_name(tensor.dtype),
        "shape": list(shape),
        "batch_axis": axis,
        "interleaved": interleaved,
    }
