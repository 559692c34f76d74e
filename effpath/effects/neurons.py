"""Finding a model's neurons: the outputs of activations and gates that are handed to a weighted layer."""

from __future__ import annotations

from collections.abc import Container, Sequence

from effpath.capture.forward import Call
from effpath.capture.tracer import Tracer
from effpath.core.structure import tensors
from effpath.trace import Step, Trace, Value
from effpath.trace.graph import MOVES, WEIGHTED

_HANDS_ON = MOVES | {"affine", "max_pool", "resample", "reduce", "activation"}
"""What may lie between a neuron and its weighted layer: dropout, a norm or pooling, but no residual sum."""
_INSIDE_MLP = _HANDS_ON | WEIGHTED | {"product"}
ROUTED = ".routed"
"""The end of the name of a layer of experts' neurons."""


def could_be_neurons(call: Call, made: Sequence[Step], tracer: Tracer) -> bool:
    """Whether a call that has ``made`` these steps is an activation or a gate."""
    steps = [step for step in made if step.kind not in MOVES]
    if not steps or len(steps) > 2 or steps[-1].kind not in ("activation", "affine", "product"):
        return False
    operands = filter(None, map(tracer.value, tensors((call.args, call.kwargs))))
    signals = [each for each in operands if not tracer.patterns.is_mask(each)]
    if not signals or any(map(tracer.patterns.is_spread, signals)):
        return False
    step = steps[-1]
    if step.kind == "activation":
        return len(steps) == 1 and _is_nonlinearity(step)
    gated = len(signals) == 2 or steps[0].kind == "activation"  # F.glu is a sigmoid and a product
    return gated and not step.args.get("divide")


def _is_nonlinearity(step: Step) -> bool:
    """A square is one after a ReLU, and not in a norm. Guards against overflow and quantisers are none."""
    function = step.args["function"]
    if function in ("square", "pow"):
        return step.inputs[0].base.step.kind == "activation"
    if function.startswith("clamp"):
        return step.args["off"] is not None
    return not any(part in function for part in ("softmax", "quantize", "nan_to_num"))


def routing(neurons: Value, trace: Trace) -> Step | None:
    """If their rows are tokens that a router has picked for its experts, the step that gathers those."""
    step = neurons.step
    while step.kind != "gather" and step.kind in _INSIDE_MLP:
        step = step.inputs[0].step
    if step.kind != "gather" or len(neurons.shape) != 2:
        return None
    between = trace.steps[step.inputs[0].base.step.index : step.index]
    return step if any(each.op in ("topk", "max", "argmax", "sort") for each in between) else None


def handed_to_weights(trace: Trace, candidates: Container[Value]) -> dict[Value, Step]:
    """The candidates that are the nearest ones before some weighted layer, each with such a layer."""
    found, seen = {}, set()
    waiting = [(step.inputs[0], step) for step in trace.steps if step.weighted]
    while waiting:
        value, reader = waiting.pop()
        if value in candidates:
            found[value] = reader
        elif value not in seen and value.step.kind in _HANDS_ON:
            seen.add(value)
            waiting += [(each, reader) for each in value.step.inputs]
    return found
