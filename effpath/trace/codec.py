"""A trace as JSON and numbered tensors, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from effpath.core import structure
from effpath.trace.graph import Step, Trace, Value


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def to_json(trace: Trace, number: Callable[[Tensor], int]) -> dict[str, Any]:
    """A value goes by the position of the step that makes it."""
    steps = [
        {
            "kind": step.kind,
            "name": step.name,
            "op": step.op,
            "inputs": [each.step.index for each in step.inputs],
            "shape": step.output.shape,
            "dtype": dtype_name(step.output.dtype),
            "data": None if step.output.data is None else number(step.output.data),
            "axes": step.axes,
            "args": {key: structure.to_json(each, number) for key, each in step.args.items()},
        }
        for step in trace.steps
    ]
    outputs = {name: value.step.index for name, value in trace.outputs.items()}
    return {"steps": steps, "outputs": outputs, "complete_from": trace.complete_from}


def from_json(plain: dict[str, Any], tensor: Callable[[int], Tensor]) -> Trace:
    steps: list[Step] = []
    for entry in plain["steps"]:
        data = None if entry["data"] is None else tensor(entry["data"])
        value = Value(tuple(entry["shape"]), dtype_named(entry["dtype"]), data)
        if data is not None and data.shape != value.shape:
            raise ValueError(f"the data of step {len(steps)} does not have its shape")
        args = {key: structure.from_json(each, tensor) for key, each in entry["args"].items()}
        inputs = tuple(steps[i].output for i in entry["inputs"])
        steps.append(
            Step(entry["kind"], entry["op"], inputs, value, args, entry["axes"], entry["name"], len(steps))
        )
    return Trace(
        steps, {name: steps[i].output for name, i in plain["outputs"].items()}, plain["complete_from"]
    )
