"""Finding, before a long run, the ops of a model that have no rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from effpath.capture.batches import first_batch
from effpath.capture.running import evaluating, traced
from effpath.core.structure import tensors
from effpath.trace.graph import ancestors
from effpath.walk.scores import scores_value


class UnsupportedOp(NamedTuple):
    """A step with no rule. ``register_rule`` takes its ``op``."""

    layer: str
    op: str
    cause: str


def unsupported_ops(
    model: nn.Module, x: Any, *, scores: Callable[[Any], Tensor] | None = None
) -> list[UnsupportedOp]:
    """The ops without a rule that some path could reach when the model runs on ``x``, in forward order.

    Ops that only feed a mask, a gate or a norm's statistics need no rule, and are not listed. Without
    ``scores``, every floating-point output counts.
    """
    with evaluating(model) as inner:
        tracer, output = traced(inner, first_batch(x, inner), window=0)
        if scores is None:
            ends = [
                value
                for each in tensors(output)
                if each.is_floating_point() and (value := tracer.value(each))
            ]
        else:
            ends = [scores_value(tracer, output, scores, None)]
    found = (step for step in ancestors(tracer.trace.steps, ends) if step.kind == "unsupported")
    return [UnsupportedOp(step.name, step.op, step.args["cause"]) for step in found]
