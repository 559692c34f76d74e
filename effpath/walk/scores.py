"""Where a walk starts: finding the class scores in a model's output, and the logit of each sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.capture.forward import ForwardPass
from effpath.capture.tracer import Tracer, quiet
from effpath.core.class_indices import class_indices
from effpath.core.errors import unknown_layer
from effpath.core.structure import named_tensors
from effpath.trace import Value
from effpath.trace.indexing import restride, take

_CLOSING = frozenset({"softmax", "log_softmax", "sigmoid", "log_sigmoid_forward"})
SAY_WHICH = "Say which tensor holds one score for each class, as in scores=lambda out: out.logits[:, -1]."


def scores_value(
    tracer: Tracer, output: Any, scores: Callable[[Any], Tensor] | None, start: str | None
) -> Value:
    """The value whose elements a walk may start at."""
    if start is not None:
        if start not in tracer.trace.outputs:
            raise unknown_layer(start, tracer.trace.outputs)
        return tracer.trace.outputs[start]
    if scores is None:
        tensor = default_scores(output)
    else:
        forward = ForwardPass(tracer, {})
        forward.start()
        try:
            with torch.no_grad(), forward.aside("scores"):
                tensor = scores(output)
        finally:
            forward.stop()
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        found = (
            f"a {tensor.dtype} tensor" if isinstance(tensor, Tensor) else f"of type {type(tensor).__name__}"
        )
        raise ValueError(f"The output is not class scores: it is {found}. {SAY_WHICH}")
    with quiet():
        if (value := tracer.value(tensor)) is None:
            raise ValueError(
                "The scores do not depend on the input through torch ops in this thread, and have no path."
            )
        tracer.use(value, tensor)
    return value


def default_scores(output: Any) -> Any:
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(named, Tensor):
        return named
    found = [(path, tensor) for path, tensor in named_tensors(output) if tensor.is_floating_point()]
    fitting = [each for each in found if each[1].ndim == 2] or found
    if len(fitting) > 1:
        listing = ", ".join(
            f"out{''.join(f'[{key!r}]' for key in path)} {tuple(t.shape)}" for path, t in fitting[:6]
        )
        raise ValueError(f"Several outputs could be the class scores: {listing}. {SAY_WHICH}")
    return fitting[0][1] if fitting else output


def before_closing(scores: Value, index: Tensor) -> tuple[Value, Tensor]:
    """The logits behind a closing softmax or sigmoid, and where the elements ``index`` lie in them."""
    result = value, at = scores, index
    while len(value.step.inputs) == 1:
        step = value.step
        function = step.args.get("function")
        if step.kind == "view" and step.args:
            at = restride(at, value.shape, step.args["strides"], step.args["offset"])
        elif step.kind == "gather" and (moved := take(step.args["index"], at).long()).min() >= 0:
            at = moved
        elif function in _CLOSING:
            return step.inputs[0], at
        elif step.kind != "reshape" and function not in ("log", "exp"):
            break
        value = step.inputs[0]
    return result


class Aim(NamedTuple):
    """For each sample: the class explained, the class predicted, which score that is, and the direction."""

    target: Tensor
    predicted: Tensor
    column: Tensor
    direction: Tensor | None


def aim(
    scores: Tensor, logits: Tensor, rank: int | None, target: Any, direction: int | None, hidden: bool
) -> Aim:
    """Choose each sample's logit. A single logit stands for two classes: 1 where it is positive, else 0."""
    samples, columns = logits.shape
    single = columns == 1 and not hidden
    classes, what = 2 if single else columns, "neurons" if hidden else "classes"
    if single:
        predicted = (logits > 0).long()
        order = torch.cat([predicted, 1 - predicted], 1)
    else:
        order = logits.argsort(dim=1, descending=True, stable=True)
        if scores is not logits:  # probabilities tie once they underflow, and logits still tell them apart
            order = order.gather(1, scores.gather(1, order).argsort(dim=1, descending=True, stable=True))
    if rank is None:
        chosen = class_indices(target, "target", samples, classes, what).to(order.device)
    elif rank > classes:
        raise ValueError(f"rank={rank} is beyond the {classes} {what} that there are.")
    else:
        chosen = order[:, rank - 1]
    asked = None if direction is None else torch.full_like(chosen, direction)
    if single:
        asked = (2 * chosen - 1) * (direction or 1)
    column = torch.zeros_like(chosen) if single else chosen
    return Aim(chosen, order[:, 0], column, None if asked is None else asked.to(torch.int8))
