"""Autograd's graph, cut at every site, so that a gradient can be taken back one stretch at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from effpath.capture.forward import Call, ForwardPass
from effpath.capture.names import op_name
from effpath.core.errors import UnsupportedError
from effpath.core.structure import map_tensors, tensors
from effpath.effects.activation_sites import Key, Site
from effpath.effects.circuit_data import PORTS
from effpath.effects.gradient_hooks import Blend, GradientWatcher, Receiver, is_in_place, watched
from effpath.effects.matrices import matrix_of
from effpath.trace import Step

_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"})
QUERY, KEY, VALUE = (PORTS.index(name) for name in ("query", "key", "value"))


@dataclass(eq=False)
class GraphCut:
    """A site, or an operand of attention. The model goes on from ``after``, which knows nothing of ``before``."""

    before: GradientEdge | None
    after: GradientEdge
    like: Tensor
    """A tensor without data, of the shape and type of this one."""
    order: int
    site: Site | None = None
    port: int = 0
    reads: list[GraphCut] = field(default_factory=list)
    """The cuts that lead here with none between."""
    step: Step | None = None
    """The weighted step that makes the tensor, if its call does nothing else."""
    input: GradientEdge | None = None
    """That step's input."""

    @property
    def matrix(self) -> Tensor | None:
        return None if self.step is None else matrix_of(self.step)


def pull(
    start: GradientEdge | None, reads: Sequence[GraphCut], gradient: Tensor, **options: Any
) -> dict[GraphCut, Tensor]:
    """From a gradient at ``start``, its share at each cut that it reaches."""
    if start is None or not reads:
        return {}
    ends = [cut.after for cut in reads]
    found = torch.autograd.grad([start], ends, [gradient], retain_graph=True, allow_unused=True, **options)
    return {cut: each for cut, each in zip(reads, found) if each is not None}


def pusher(reader: GraphCut) -> Callable[[GraphCut, Tensor], Tensor]:
    """The reverse of ``pull``: a function from a change at a cut to the change in a weighted layer's input.

    It takes the derivative of a gradient. Where an op on the way has none, a ``RuntimeError`` says so.
    """
    assert reader.step is not None
    source, device = reader.step.inputs[0], reader.step.args["weight"].device
    probe = torch.arange(source.size, device=device).sin().to(source.dtype).view(source.shape)
    with torch.enable_grad():
        pulled = pull(reader.input, reader.reads, probe.requires_grad_(), create_graph=True)

    def push(cut: GraphCut, change: Tensor) -> Tensor:
        if cut not in pulled:
            return torch.zeros_like(probe)
        change = change.to(cut.like.dtype).reshape(cut.like.shape)
        (pushed,) = torch.autograd.grad(pulled[cut], probe, change, retain_graph=True)
        before, after = (pulled[cut].float() * change).sum(), (probe.float() * pushed).sum()
        if (before - after).abs() > 1e-2 * (pushed.float().norm() + before.abs()):
            raise RuntimeError("A hand-written gradient hides from autograd how it was computed.")
        return pushed

    return push


class Cutter(GradientWatcher):
    """Cuts the graph at every site, and at the queries, keys and values of attention."""

    def __init__(
        self, parameters: Mapping[int, str], chosen: Mapping[Key, str] | None, blend: Blend | None, rule: str
    ) -> None:
        super().__init__(parameters, chosen, blend, rule)
        self.kind = None
        self.cuts: list[GraphCut] = []
        self._by_node: dict[Any, GraphCut] = {}
        self._operands: list[tuple[GraphCut, Tensor]] = []
        self.gradients: dict[GraphCut, Tensor] = {}
        self.from_score: dict[GraphCut, Tensor] = {}

    def _cut(self, tensor: Tensor, site: Site | None, in_place: bool = False) -> Tensor:
        before = get_gradient_edge(tensor) if tensor.requires_grad else None
        free = tensor.detach_() if in_place else tensor.detach()
        result = watched(free, self.anchor, in_place)
        like = torch.empty_like(result, device="meta")
        cut = GraphCut(
            before, get_gradient_edge(result), like, len(self.cuts), site, reads=self.leading_to(before)
        )
        self.cuts.append(cut)
        self._by_node[cut.after.node] = cut
        return result

    def leading_to(self, edge: GradientEdge | None) -> list[GraphCut]:
        found, seen = [], {None}
        waiting: list[Any] = [edge and edge.node]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                if node in self._by_node:
                    found.append(self._by_node[node])
                else:
                    waiting += [each for each, _ in node.next_functions]
        return sorted(found, key=lambda cut: cut.order)

    def watch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        in_place = is_in_place(tensor, call)
        if in_place and tensor._base is not None:
            raise UnsupportedError(
                f"Layer {site.name!r} works in place on a view, so has no edges. Pass edges=False."
            )
        result = self._cut(tensor, site, in_place)
        if (source := self.weighted_input(site, call)) is not None:
            self.cuts[-1].step, self.cuts[-1].input = site.value.step, get_gradient_edge(source)
        return result

    def wants(self, call: Call) -> bool:
        return super().wants(call) or self._is_product(call)

    def _is_product(self, call: Call) -> bool:
        return call.function is not None and op_name(call.function) in _PRODUCTS and torch.is_grad_enabled()

    def enter(self, forward: ForwardPass, call: Call) -> None:
        if not self._is_product(call):
            return super().enter(forward, call)
        tracer = self.own_tracer

        def cut(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad or not (value := tracer.value(tensor)):
                return tensor
            tracer.bind(result := self._cut(tensor, None), value)
            self._operands.append((self.cuts[-1], result))
            return result

        fused = call.function is F.scaled_dot_product_attention
        if fused or sum(bool(tracer.value(each)) for each in tensors(call.args)) > 1:
            call.args, call.kwargs = map_tensors(cut, (call.args, call.kwargs))

    def ran(self, forward: ForwardPass, call: Call) -> None:
        operands, self._operands = self._operands, []
        for step in self.own_tracer.trace.steps[call.first_step :] if operands else ():
            for cut, tensor in operands:
                cut.port = cut.port or self._port(step, tensor, call)
        super().ran(forward, call)

    def _port(self, step: Step, operand: Tensor, call: Call) -> int:
        if step.kind == "attention":
            given = dict(zip(PORTS[1:], call.args)) | call.kwargs
            return next((PORTS.index(port) for port in PORTS[1:] if given[port] is operand), 0)
        if step.kind == "mix":
            return VALUE if self.own_tracer.value(operand) is step.inputs[0] else 0
        factors = tensors(call.args)[-2:]
        if step.kind != "bilinear" or not any(operand is each for each in factors):
            return 0
        *of_factors, of_output = step.args["labels"]  # keys lie along the last axis
        return KEY if of_output[-1] in of_factors[operand is factors[1]] else QUERY

    def backward(self, logits: Tensor, seeds: Tensor, receive: Receiver, again: bool = True) -> None:
        """Each cut's whole gradient is the sum of what its readers send it."""
        start = get_gradient_edge(logits)
        self.from_score = pull(start, self.leading_to(start), seeds)
        totals = dict(self.from_score)
        for cut in reversed(self.cuts):
            if (gradient := totals.pop(cut, None)) is None:
                continue
            if cut.site is not None:
                receive(cut.site, gradient)
                self.gradients[cut] = gradient
            for source, share in pull(cut.before, cut.reads, gradient).items():
                totals[source] = totals[source] + share if source in totals else share

    def release(self) -> None:
        """Free the graph now. Cuts refer to sites and steps, which would wait for the collector."""
        for cut in self.cuts:
            vars(cut).clear()
        self.cuts, self._by_node, self.gradients, self.from_score = [], {}, {}, {}
