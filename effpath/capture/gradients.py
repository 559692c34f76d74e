"""Backward hooks that give each call its gradients, without adding anything to autograd's graph.

``register_full_backward_hook`` wraps a module's tensors, which breaks in-place ops. These hooks sit on the
graph's own nodes. A call's ``grad_output`` is what arrives at the node that made its output, and its
``grad_input`` is what the call's own nodes send to the node that made its input.

Nothing here keeps a node: a node keeps its hooks, and Python cannot collect a cycle through autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from effpath.capture.memory import place_of

Receiver = Callable[[Tensor], None]
Edge = tuple[Any, int]


def next_node() -> int:
    """The number that autograd's next node will get. ``backward()`` visits nodes from the highest down."""
    return torch.autograd._get_sequence_nr()


def backward_number() -> int:
    """The number of the backward pass that is running, or -1. One that runs inside another has a higher number."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Run ``callback`` once the backward pass that is running has visited all its nodes."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_reentrant_checkpoint() -> bool:
    """Whether this is a custom ``autograd.Function``'s forward, which unlike ``no_grad`` also stops forward mode."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def _edge(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    return get_gradient_edge(tensor).node, 0


def _within_base(view: Tensor) -> Callable[[Tensor], Tensor]:
    """From a gradient of a view's base, the view's part."""
    assert view._base is not None
    whole, part = place_of(view._base), place_of(view)

    def restrict(gradient: Tensor) -> Tensor:
        laid_out = gradient.new_empty_strided(whole.shape, whole.strides).copy_(gradient)
        return laid_out.as_strided(part.shape, part.strides, part.offset - whole.offset)

    return restrict


class InputEdge(NamedTuple):
    """Where an input stood in the graph when its call began."""

    edge: Edge
    base: Edge | None
    restrict: Callable[[Tensor], Tensor] | None

    @staticmethod
    def of(tensor: Tensor) -> InputEdge | None:
        if not tensor.requires_grad:
            return None
        if tensor._base is None or tensor._base.grad_fn is None:
            return InputEdge(_edge(tensor), None, None)
        return InputEdge(_edge(tensor), _edge(tensor._base), _within_base(tensor))


class GradientHooks:
    """The hooks of one forward pass. ``reached`` hears the number of each hooked node before it runs."""

    def __init__(self, reached: Callable[[int], bool]) -> None:
        self._reached = reached
        self._on_leaves: list[Any] = []

    def release_leaves(self) -> None:
        """A leaf's node is shared with later passes, whose gradients are not ours."""
        while self._on_leaves:
            self._on_leaves.pop().remove()

    def before(self, edge: Edge, receive: Receiver) -> None:
        """Hand the gradient that arrives at ``edge`` to ``receive``."""
        node, slot = edge
        leaf = hasattr(node, "variable")
        number, reached = 1 << 62 if leaf else node._sequence_nr(), self._reached

        def hook(gradients: Sequence[Tensor | None]) -> None:
            if reached(number) and (gradient := gradients[slot]) is not None:
                receive(gradient.detach())

        handle = node.register_prehook(hook)
        if leaf:
            self._on_leaves.append(handle)

    def notice(self, tensor: Tensor) -> None:
        """Let ``reached`` hear of any backward pass through ``tensor``."""
        if tensor.grad_fn is not None:
            self.before(_edge(tensor), lambda _: None)

    def output(self, tensor: Tensor, receive: Receiver) -> int:
        """Hand the gradient of ``tensor``, as it is now, to ``receive``. A later one replaces an earlier.

        Give the number of the last node that may do so. It is older than the call that passed a tensor on.
        """
        self.before(_edge(tensor), receive)
        if tensor._base is not None and tensor._base.grad_fn is not None:
            # An in-place op on a view is grafted onto its base, and the view's own node is passed over.
            alias, version, restrict = tensor.detach(), tensor._version, _within_base(tensor)
            self.before(
                _edge(tensor._base), lambda g: receive(restrict(g)) if alias._version != version else None
            )
        maker = tensor.grad_fn if tensor._base is None else tensor._base.grad_fn or tensor.grad_fn
        return 0 if maker is None else maker._sequence_nr()

    def inputs(
        self, sources: Sequence[tuple[InputEdge, Receiver]], results: Sequence[Tensor], since: int
    ) -> None:
        """Hand each receiver the shares of its input's gradient that pass through nodes made ``since``."""
        edges = [_edge(each) for each in results if each.requires_grad]
        for edge in dict.fromkeys(edges):
            for source, receive in sources:
                if edge == source.edge:  # returned as it came
                    self.before(edge, receive)
        waiting, seen = [node for node, _ in edges], set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or hasattr(node, "variable") or node._sequence_nr() < since:
                continue
            seen.add(node)
            for slot, edge in enumerate(node.next_functions):
                waiting.append(edge[0])
                for source, receive in sources:
                    if edge == source.edge:
                        self._after(node, slot, receive, None)
                    elif edge == source.base and node.name().endswith("CopySlices"):
                        self._after(node, slot, receive, source.restrict)

    def _after(
        self, node: Any, slot: int, receive: Receiver, restrict: Callable[[Tensor], Tensor] | None
    ) -> None:
        number, reached = node._sequence_nr(), self._reached

        def hook(sent: Sequence[Tensor | None], _: Any) -> None:
            if reached(number) and (gradient := sent[slot]) is not None:
                receive(restrict(gradient.detach()) if restrict else gradient.detach())

        node.register_hook(hook)


class _Anchor(torch.autograd.Function):
    """Zeros that take no memory, and pass their gradient to a tensor as it is now."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class LiveTensor:
    """A tensor with its place in the graph, which outlasts an in-place op on it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._version = None if tensor.is_inference() else tensor._version
        self._anchor = _Anchor.apply(tensor) if tensor.requires_grad else None

    def get(self, recorded: Callable[[], Tensor]) -> Tensor:
        """The tensor itself if it is unchanged, and else its ``recorded`` contents attached in its place."""
        if self._version is not None and self._tensor._version == self._version:
            return self._tensor
        contents = recorded().to(self._tensor.device)
        return contents if self._anchor is None else contents + self._anchor
