"""The effects of a batch's inputs and neurons on one score, and the critical neurons among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.core.errors import NonFiniteError
from effpath.effects.activation_sites import Key, Site
from effpath.relevance.layers import InputLayer, NeuronLayer


class Critical(NamedTuple):
    """One layer's critical neurons, ordered by sample and index."""

    sample: Tensor
    neuron: Tensor
    effect: Tensor
    rank: Tensor
    """Each one's place among all critical neurons of its sample, the strongest first."""
    element: Tensor
    """Its flat index in the layer's whole tensor."""
    value: Tensor
    stand_in: Tensor


class Effects:
    """Takes in gradients as a backward pass hands them out. With several ``steps``, they are summed first."""

    def __init__(
        self, inputs: Sequence[InputLayer], neurons: Sequence[NeuronLayer], count: int, steps: int
    ) -> None:
        self._inputs, self._count, self._summing = inputs, count, steps > 1
        self._neurons = {layer.site.key: layer for layer in neurons}
        self._watched = {part.site.key for layer in inputs for part in layer.parts} | self._neurons.keys()
        self._gradients: dict[Key, Tensor] = {}
        self._strongest: dict[Key, tuple[Tensor, Tensor]] = {}

    def receive(self, site: Site, gradient: Tensor) -> None:
        if site.key in self._neurons and not self._summing:
            self._strongest[site.key] = self._neurons[site.key].strongest(gradient, self._count)
        elif site.key in self._watched:
            self._gradients[site.key] = self._gradients.get(site.key, 0) + gradient

    def of_inputs(self) -> list[Tensor]:
        """For each input layer, [sample, place]."""
        found = []
        for layer in self._inputs:
            gradients = (self._gradients.get(part.site.key) for part in layer.parts)
            effects = [
                layer.effects(part, torch.zeros_like(part.values) if gradient is None else gradient)
                for part, gradient in zip(layer.parts, gradients)
            ]
            found.append(torch.stack(effects).sum(0))
        return found

    def critical(self) -> list[Critical] | None:
        """For each layer of neurons, or ``None`` if no gradient has reached any. A neuron of no effect is none."""
        for key in self._neurons.keys() & self._gradients.keys():
            self._strongest[key] = self._neurons[key].strongest(self._gradients.pop(key), self._count)
        if not self._strongest:
            return None
        layers = list(self._neurons.values())
        reached: list[Any] = [
            (n, *self._strongest[key]) for n, key in enumerate(self._neurons) if key in self._strongest
        ]
        device = reached[0][1].device
        element, effect = (torch.cat([each[i].to(device) for each in reached], 1) for i in (1, 2))
        number = torch.cat([torch.full(each.shape[1:], n, device=device) for n, each, _ in reached])
        best = effect.abs().topk(min(self._count, effect.shape[1])).indices
        sample, rank = effect.gather(1, best).nonzero(as_tuple=True)
        column = best[sample, rank]
        number, element, effect = number[column], element[sample, column], effect[sample, column]
        if len(broken := number[~effect.isfinite()]):
            raise NonFiniteError(
                f"The effects of layer {layers[int(broken.max())].site.name!r} are NaN or infinite, although "
                "the scores are not. An op after it has no finite gradient there, such as a square root at 0."
            )
        order, sizes = number.argsort(), number.bincount(minlength=len(layers)).tolist()
        columns = (each[order].split(sizes) for each in (sample, effect, rank, element))
        return [_in_order(layer, *mine) for layer, *mine in zip(layers, *columns)]


def _in_order(layer: NeuronLayer, *columns: Tensor) -> Critical:
    sample, effect, rank, element = (each.to(layer.values.device) for each in columns)
    index = layer.index_of(element)
    order = (sample * (1 << 31) + index).argsort()
    return Critical(*(each[order] for each in (sample, index, effect, rank, element, *layer.at(element))))
