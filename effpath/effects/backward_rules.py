"""Backward rules: RelP (Jafari et al., 2025) and AttnLRP (Achtibat et al., 2024), as hooks on autograd's nodes.

``rule_for`` reads from the trace what a call is: an activation, a norm, a gate or attention. ``attach`` then changes
what that call's nodes send back to its operands. The forward pass is not touched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from effpath.capture.forward import Call
from effpath.capture.names import op_name
from effpath.capture.tracer import Tracer
from effpath.core.structure import tensors
from effpath.effects.linearised import NORMS, activation
from effpath.trace import Step
from effpath.trace.graph import MOVES, WEIGHTED

Edge = tuple[Any, int]
Change = Callable[[Tensor], Tensor | None]

_LINEAR = MOVES | WEIGHTED | {"embedding", "add", "reduce", "resample", "indexed_sum", "max_pool"}
_OWN_SLOPE = ("relu", "leaky_relu", "prelu_kernel", "rrelu_with_noise", "abs", "nan_to_num")
"""Activations whose gradient is f(x) / x already."""
_NO_ACTIVATION = ("softmax", "log", "exp", "reciprocal", "rsqrt", "erfc", "acos", "cosh", "fake_quantize")
"""The beginnings of the names of functions that are no activations."""
_NEVER_RULED = frozenset({"relu", "leaky_relu", "add", "iadd", "copy", "index_add", "masked_fill", "dropout"})
_ATTENTION = {"relp": (0.0, 1.0), "attnlrp": (0.25, 0.5)}
"""The shares of queries and keys, and of values."""


class Rule(NamedTuple):
    """What to do at one call. With neither field, no rule covers the call, and it keeps its plain gradient."""

    shares: tuple[tuple[int, float], ...] = ()
    """Operands, counted among the call's tensors, each with the part of autograd's gradient that it gets."""
    linearised: str = ""
    """``"activation"``, or the name of a fused norm: its backward pass is replaced."""


def rule_for(call: Call, made: Sequence[Step], tracer: Tracer, method: str) -> Rule | None:
    """The rule for a call that has ``made`` some steps, or ``None`` where autograd's gradient is the right one."""
    name = op_name(call.function)
    if name in NORMS:
        return Rule(linearised=name)
    steps = [step for step in made if step.kind not in MOVES and step.output.dtype.is_floating_point]
    if len(steps) != 1:
        return None if all(_is_linear(step) and "norm" not in step.args for step in steps) else Rule()
    (step,), given = steps, tensors((call.args, call.kwargs))
    if step.kind == "activation":
        function = step.args["function"]
        if function in _OWN_SLOPE or (function, method) == ("softmax", "attnlrp"):
            return None
        return Rule() if function.startswith(_NO_ACTIVATION) else Rule(linearised="activation")
    values = {
        number: value
        for number, each in enumerate(given)
        if each.is_floating_point() and (value := tracer.value(each)) and not tracer.patterns.is_mask(value)
    }
    if len(values) < 2 or step.kind in _LINEAR:
        return None if _is_linear(step) or step.kind in ("product", "bilinear", "attention") else Rule()
    if step.kind == "bilinear" or (step.kind, method) == ("mix", "attnlrp"):
        return Rule(tuple((number, 0.5) for number in values))
    if step.kind == "product":
        return Rule(((max(values), 0.0),) if step.args["divide"] else tuple((n, 0.5) for n in values))
    if step.kind not in ("attention", "mix", "affine"):
        return Rule()
    # The trace follows one operand. The others are a norm's divisor, attention's weights, or a squashing factor.
    weights, signal = _ATTENTION[method] if step.kind == "attention" else (0.0, 1.0)
    made_here = {each.output for each in made}  # in place, an operand's tensor holds the output by now
    followed = [n for n, value in values.items() if value is step.inputs[0]]
    followed = followed[-1:] or [n for n, value in values.items() if value in made_here]
    return Rule(tuple((n, signal if n in followed else weights) for n in values))


def _is_linear(step: Step) -> bool:
    if step.kind == "affine":
        return bool(step.args["exact"])
    return step.kind in _LINEAR or (step.kind == "mix" and step.op != "logsumexp")


class Overwritten(NamedTuple):
    """The first operand of an in-place call, as it was. Autograd books a write to a view to the view's base."""

    edge: Edge
    values: Tensor


def needs_preparing(call: Call) -> bool:
    """Whether a call works in place and may get a rule, or is attention that reads one tensor in several roles."""
    if call.function is F.scaled_dot_product_attention:
        return len({id(each) for each in call.args[:3]}) < len(call.args[:3])
    name = getattr(call.function, "__name__", "")
    in_place = call.kwargs.get("inplace") or name.startswith("__i") or (name[-1:] == "_" and name[0] != "_")
    return bool(in_place) and name.strip("_") not in _NEVER_RULED


def prepared(call: Call, tracer: Tracer | None) -> Overwritten | None:
    """Before such a call: keep what it overwrites, or give each role a view of its own."""
    if call.function is not F.scaled_dot_product_attention:
        first = _whole(tensors((call.args, call.kwargs))[0])
        return Overwritten(_edge(first), first.detach().clone())
    views = [each.view_as(each) for each in call.args[:3]]
    for view, each in zip(views, call.args) if tracer else ():
        tracer.bind(view, tracer.value(each))  # type: ignore[union-attr]
    call.args = (*views, *call.args[3:])
    return None


def attach(rule: Rule, call: Call, before: Overwritten | None, uncovered: Callable[[], None]) -> None:
    """Hook the nodes of a call that has run. ``uncovered`` is called if a gradient meets a call without a rule."""
    given, outputs = tensors((call.args, call.kwargs)), [t for t in tensors(call.output) if t.requires_grad]
    if not outputs:
        return
    edges = [_edge(each) for each in given]
    output, source = outputs[0], given[0].detach()
    if before is not None:
        partly = rule.shares and _whole(output).numel() > output.numel()
        rule, output, (edges[0], source) = Rule() if partly else rule, _whole(output), before
    node, slot = _edge(output)
    changes: dict[Edge, Change]
    if rule.shares:
        changes = {edges[n]: partial(_share, share) for n, share in rule.shares if share != 1}
    elif rule.linearised:
        if rule.linearised == "activation":
            backward = activation(source, output.detach())
        else:
            backward = NORMS[rule.linearised](*call.args, **call.kwargs)
        arrived: list[Any] = []  # a fused op may be several nodes, of which one sends the whole gradient
        node.register_prehook(lambda gradients: arrived.__setitem__(slice(None), gradients[slot : slot + 1]))
        changes = {edges[0]: lambda sent: backward(arrived.pop(), sent).to(sent.dtype) if arrived else None}
    else:
        node.register_prehook(
            lambda gradients: uncovered() if any(g is not None for g in gradients) else None
        )
        return
    _change_gradients(node, set(edges), changes)


def _change_gradients(last: Any, operands: set[Edge], changes: Mapping[Edge, Change]) -> None:
    """Hook each of a call's nodes that sends a gradient to an operand in ``changes``."""
    waiting, seen = [last], {last}
    while waiting:
        node, mine = waiting.pop(), []
        for slot, edge in enumerate(node.next_functions):
            if edge[0] is None:
                continue
            if edge in changes:
                mine.append((slot, changes[edge]))
            elif edge not in operands and edge[0] not in seen:
                seen.add(edge[0])
                waiting.append(edge[0])
        if mine:
            node.register_hook(partial(_changed, mine))


def _changed(changes: list[tuple[int, Change]], sent: Sequence[Tensor | None], _: Any) -> tuple[Any, ...]:
    gradients = list(sent)
    for slot, change in changes:
        if (gradient := gradients[slot]) is not None:
            gradients[slot] = change(gradient)
    return tuple(gradients)


def _share(share: float, gradient: Tensor) -> Tensor | None:
    return gradient * share if share else None


def _edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _whole(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
