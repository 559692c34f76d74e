"""Which elements of the inputs a model uses as codes, such as a table's columns of categories."""

from __future__ import annotations

import torch
from torch import Tensor

from effpath.trace.graph import Trace, Value, ancestors
from effpath.trace.samples import moved_owners


def taken_from(value: Value) -> tuple[Value, Tensor] | None:
    """If a value is only moved out of one input: that input, and where each of its elements lay there."""
    step = value.base.step
    if step.kind == "input":
        return step.output, torch.arange(value.size)
    if (
        step.kind not in ("view", "gather")
        or len(step.inputs) > 1
        or not (before := taken_from(step.inputs[0]))
    ):
        return None
    moved = moved_owners(step, [before[1].to(step.args["index"].device if "index" in step.args else "cpu")])
    return None if moved is None or (moved < 0).any() else (before[0], moved.cpu())


def codes(trace: Trace, real: Value) -> Tensor:
    """True at the elements of an input of real numbers that the model turns into whole ones."""
    found = torch.zeros(real.size, dtype=torch.bool)
    for step in trace.steps:
        whole = step.kind == "reshape" and not step.output.dtype.is_floating_point
        if whole and step.inputs[0].dtype.is_floating_point and (taken := taken_from(step.output)):
            found[taken[1] if taken[0] is real else []] = True
    return found.view(real.shape)


def arguments_behind(trace: Trace, value: Value) -> list[str]:
    """The names of the model's arguments that a value is made from."""
    steps = ancestors(trace.steps[: value.step.index + 1], [value], followed_only=False)
    return [name for step in steps if step.kind == "input" for name in step.args.get("arguments") or [""]]
