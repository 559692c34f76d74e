"""The observer of a relevance path's pass. It watches the gradients of inputs, embeddings and neurons."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from effpath.capture.forward import Call, ForwardPass
from effpath.core.inputs import input_tensors
from effpath.effects.activation_sites import Key, Site, SiteOutput
from effpath.effects.gradient_hooks import Blend, GradientWatcher
from effpath.trace.graph import MOVES

_NOT_SAVED = MOVES | {"add"}


class NeuronWatcher(GradientWatcher):
    finds_neurons = True

    def __init__(self, parameters: Mapping[int, str], blend: Blend | None, rule: str, budget: float) -> None:
        super().__init__(parameters, None, blend, rule)
        self.edges: dict[Key, GradientEdge] = {}
        """Where a gradient starts that goes back from a layer's neurons alone."""
        self.cost, self._budget, self.kind = 0, budget, (self.kind, budget)
        """About how many bytes autograd holds. Past the ``budget``, the pass goes on without it, only counting."""

    def ran(self, forward: ForwardPass, call: Call) -> None:
        made = self.own_tracer.trace.steps[call.first_step :]
        self.cost += sum(s.output.size * s.output.dtype.itemsize for s in made if s.kind not in _NOT_SAVED)
        if self.cost > self._budget:
            torch.set_grad_enabled(False)
            self.own_tracer.log = None
        super().ran(forward, call)

    def wants(self, call: Call) -> bool:
        return (call.owner is None and call.module is not None) or super().wants(call)

    def enter(self, forward: ForwardPass, call: Call) -> None:
        if call.module is None:
            return super().enter(forward, call)
        masks = {id(each) for name, each in call.kwargs.items() if "mask" in name}
        numbers = {value: number for number, value in enumerate(self.own_tracer.trace.inputs)}
        for tensor in {id(each): each for each in input_tensors((call.args, call.kwargs))}.values():
            if (
                tensor.is_floating_point()
                and id(tensor) not in masks
                and (value := self.own_tracer.value(tensor))
            ):
                self.touch(site := Site(("", numbers[value]), "input", value, value.step), tensor, call)
                if log := self.own_tracer.log:
                    self.touched[site] = SiteOutput(*log.slots[id(tensor)], tensor.data_ptr())

    def touch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        if self.cost > self._budget:
            return tensor
        if site.kind == "input":
            return self.watch(site, tensor, call)
        if site.kind == "embedding":
            return super().touch(site, tensor, call)
        if site not in self.neurons:
            return self.with_few_rows(site, tensor, call)
        if tensor.requires_grad:
            self.edges[site.key] = get_gradient_edge(tensor)
        return super().touch(site, tensor, call)
