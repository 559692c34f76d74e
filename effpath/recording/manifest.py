"""One forward pass as named tensors, and a JSON manifest that describes them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn

from effpath.capture.gradients import in_reentrant_checkpoint
from effpath.capture.tracer import Tracer
from effpath.core import structure
from effpath.recording import quantised
from effpath.recording.array_stores import Item
from effpath.recording.placements import Placements
from effpath.store.files import json_array
from effpath.trace import Value, codec

_PLACEHOLDER = torch.empty(0)


@lru_cache(1 << 14)
def tensor_name(call: str, field: str, which: int | str = 0) -> str:
    """A dataset's name: ``conv1:output``, ``add:input:1`` for a second tensor, ``fc:grad_parameters:bias``."""
    return quote(f"{call}:{field}:{which}" if which else f"{call}:{field}", safe=":#[] ")


@dataclass
class Snapshot:
    """A call's input or output, as it was at that moment."""

    template: Any
    """The structure, with a placeholder for each tensor."""
    tensors: list[Tensor]
    values: list[Value | None]
    no_gradient: str | None
    """Why no gradient can come, if that is plain already."""

    @staticmethod
    def of(item: Any, tracer: Tracer, side: str) -> Snapshot:
        found = structure.tensors(item)
        template = structure.map_tensors(lambda _: _PLACEHOLDER, item)
        held, values = list(map(tracer.memory.hold, found)), list(map(tracer.value, found))
        return Snapshot(template, held, values, _why_no_gradient(found, side))

    @cached_property
    def plain(self) -> Any:
        numbers = itertools.count()
        return structure.to_json(self.template, lambda _: next(numbers))


def _why_no_gradient(tensors: list[Tensor], side: str) -> str | None:
    if in_reentrant_checkpoint():
        return "the call ran without autograd, as in a reentrant checkpoint (use_reentrant=False keeps it on)"
    if not torch.is_grad_enabled():
        return "the call ran under no_grad or inference_mode"
    if not any(each.is_floating_point() or each.is_complex() for each in tensors):
        return f"its {side} has no floating-point tensor"
    if not any(each.requires_grad for each in tensors):
        return f"its {side} depends on nothing that requires a gradient"
    return None


@dataclass
class SeenCall:
    """One call of a module or function, until its batch is stored."""

    type: str
    listed: bool
    """Whether it is among the run's ``names``. The model's own call is kept without being listed."""
    parameters: dict[str, nn.Parameter]
    input: Snapshot
    output: Snapshot | None = None
    last_step: int = 0

    def unlisted(self) -> SeenCall:
        return replace(self, listed=False, parameters={})

    def sides(self) -> dict[str, Snapshot]:
        assert self.output is not None
        return {"input": self.input, "output": self.output}


class ForwardGroup:
    """The datasets of one forward pass, as they are gathered."""

    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self.recurring = {"manifest", "fingerprint"}
        """The names of those that the next pass may well have too, such as weights."""
        self._trace: dict[str, Any] | None = None

    def _add(self, name: str, item: Item, recurring: bool) -> None:
        self.items[name] = item
        if recurring:
            self.recurring.add(name)

    def add_trace(self, tracer: Tracer, output: Any) -> None:
        """Keep the steps, the tensors that they name, and which steps made the model's output."""
        numbered: dict[int, tuple[int, Tensor]] = {}

        def number(tensor: Tensor) -> int:
            return numbered.setdefault(id(tensor), (len(numbered), tensor))[0]

        output_steps = []
        for tensor in structure.tensors(output):
            if value := tracer.value(tensor):
                tracer.use(value, tensor)
            output_steps.append(value and value.step.index)
        self._trace = codec.to_json(tracer.trace, number) | {
            "output": structure.to_json(output, lambda each: number(tracer.memory.hold(each))),
            "output_steps": output_steps,
            "dtypes": [],
        }
        activations = {id(step.output.data) for step in tracer.trace.steps}
        for key, (i, tensor) in numbered.items():
            tensor = tensor.dequantize() if tensor.is_quantized else tensor
            self._add(tensor_name("", "trace", i), tensor, key not in activations)
            self._trace["dtypes"].append(codec.dtype_name(tensor.dtype))

    def add_calls(self, calls: dict[str, SeenCall], placements: Placements, part: str | None) -> None:
        """Keep the calls' tensors, and finish the manifest."""
        described = {}
        for name, seen in calls.items():
            parameters = {k: (codec.dtype_name(p.dtype), p.requires_grad) for k, p in seen.parameters.items()}
            described[name] = {"type": seen.type, "listed": seen.listed, "parameters": parameters}
            for side, snapshot in seen.sides().items():
                described[name] |= {
                    side: snapshot.plain,
                    f"{side}s": self._add_snapshot(name, side, snapshot, placements),
                    f"no_grad_{side}": snapshot.no_gradient,
                }
        head = {"samples": placements.samples, "batch_axis": placements.axis, "part": part}
        self.items["manifest"] = json_array(head | {"calls": described, "trace": self._trace})

    def _add_snapshot(self, call: str, side: str, snapshot: Snapshot, placements: Placements) -> list[Any]:
        described = []
        placed = placements.place(snapshot.plain, snapshot.tensors, snapshot.values)
        for i, (tensor, value, placement) in enumerate(zip(snapshot.tensors, snapshot.values, placed)):
            stored, grid = quantised.taken_apart(tensor)
            self._add(tensor_name(call, side, i), stored, value is None)
            if placement.row_samples is not None:
                self._add(tensor_name(call, f"{side}_samples", i), placement.row_samples, True)
            dtype = codec.dtype_name((tensor if grid else stored).dtype)
            described.append({"dtype": dtype, "shape": list(tensor.shape)} | placement.to_json() | grid)
        return described
