"""Finding the class scores in a model's output, and the logits behind them."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from effpath.capture.forward import ForwardPass
from effpath.capture.tracer import Tracer, quiet
from effpath.core.errors import unknown_layer
from effpath.core.structure import named_tensors
from effpath.kernels.terms import Cut
from effpath.trace import Step, Trace, Value
from effpath.trace.graph import MOVES
from effpath.walk.rules import RULES, Critical

_CLOSING = frozenset({"softmax", "log_softmax", "sigmoid", "log_sigmoid_forward"})
_ASIDE = "scores"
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
        with torch.no_grad():
            forward.start()
            try:
                with forward.aside(_ASIDE):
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
    if tracer.log:
        tracer.log.scores = tracer.log.slots.get(id(tensor))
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
    value, at = scores, index
    while value.step.inputs:
        step = value.step
        function = step.args.get("function")
        if function in _CLOSING:
            return step.inputs[0], at
        if step.kind == "reshape" or function in ("log", "exp"):
            value = step.inputs[0]
        elif step.kind in MOVES and step.args and (moved := _moved_from(step, at)):
            value, at = moved
        else:
            break
    return scores, index


def warn_of_lone_probability(trace: Trace, logits: Value) -> None:
    """For scores that do not compete. One probability of a softmax depends on every logit, and not on its own alone."""
    later = trace.steps[logits.step.index :]
    if any("softmax" in each.args.get("function", "") and each.inputs[0] is logits for each in later):
        warnings.warn(
            "The score is a probability from a softmax, or its logarithm, and only the logit under it is explained. "
            'Let scores= give all classes, and pass target= with against="rest": those are its log odds.',
            stacklevel=2,
        )


def _moved_from(step: Step, index: Tensor) -> tuple[Value, Tensor] | None:
    """The one operand that a data movement took all these elements from, if there is one, and their places."""
    links = RULES[step.kind](step, Critical(index, index, torch.ones_like(index, dtype=torch.int8), Cut()))
    if links is None or len(links.source) != len(index):
        return None
    operands = [0] if links.operand is None else links.operand.unique().tolist()
    return (step.inputs[operands[0]], links.source) if len(operands) == 1 else None


def refuse_differences(start: Value) -> None:
    """A subtraction in ``scores=`` would be one more sum, of whose two terms the walk keeps only one."""
    signs: dict[Step, set[int]] = defaultdict(set)
    waiting, summed = [(start.base.step, 1)], False
    while waiting:
        step, sign = waiting.pop()
        if sign not in signs[step]:
            signs[step].add(sign)
            own_head = step.weighted and len(step.output.shape) > 1 and step.output.shape[-1] > 1
            if step.name.startswith(f"{_ASIDE}.") and not own_head:
                summed |= step.kind in ("add", "reduce", "linear")
                for number, operand in enumerate(step.inputs):
                    waiting += [(operand.base.step, sign * each) for each in _signs(step, number)]
    if summed and any(len(found) > 1 for found in signs.values()):
        raise ValueError(
            "scores= takes some scores from others, and a path through that difference would explain only one "
            "side of it. Let scores= give all classes, and ask for the contrast with against=: target=a, "
            'against=b, or against="rest".'
        )


def _signs(step: Step, operand: int) -> list[int]:
    """The signs of the constants by which a step multiplies one operand."""
    factors = step.args.get("scale", step.args.get("weight", 1))
    factors = torch.as_tensor(step.args["factors"][operand] if step.kind == "add" else factors)
    return [sign for sign in (1, -1) if (factors * sign > 0).any()]
