"""How much of one sample's path flows through each channel and head, and between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from effpath.kernels.jit import Array
from effpath.paths.flow import Flow
from effpath.paths.layers import Layer
from effpath.paths.sample import SamplePath
from effpath.paths.unit_layers import UnitId, unit_layers
from effpath.trace.graph import ENDS


class UnitFlows(Flow):
    def __init__(self, path: SamplePath) -> None:
        super().__init__(path.batch, path.row)
        self.units = unit_layers(self.layers)

    @cached_property
    def _amounts(self) -> dict[str, Array]:
        return self.arriving()

    @cached_property
    def through(self) -> dict[str, Array]:
        """For each layer, [unit]: the share of the path that passes through it, at each step if it recurs."""
        return {
            name: np.bincount(layer.unit_of(self.found[name].neuron), self._amounts[name], layer.units)
            for name, layer in self.units.items()
        }

    def share(self, unit: UnitId) -> float:
        return float(self.through[unit.layer][unit.number]) if unit.layer in self.units else 0.0

    def places(self, name: str, number: int | None = None) -> Array:
        """Over a layer's grid: the flow at a channel's positions, or from the tokens that a head reads."""
        layer, index, flow = self.units[name], self.found[name].neuron, self._amounts[name]
        unit = layer.unit_of(index)
        if layer.kind == "head":
            if not self.links[name]:
                return np.zeros(layer.grid)
            (link,) = self.links[name]
            unit, flow = unit[link.target], flow[link.target] * link.share
            index = self.found[link.source].neuron[link.place]
        chosen = slice(None) if number is None else unit == number
        return np.bincount(layer.place_of(index[chosen]), flow[chosen], math.prod(layer.grid)).reshape(
            layer.grid
        )

    def between(self, groups: Sequence[Sequence[UnitId]]) -> list[Array]:
        """For each group of units, [source, reader]: the flow between two that passes no third.

        The last reader is the score.
        """
        return self._spread(groups, None)[0]

    def origins(self, units: Sequence[UnitId]) -> list[Array]:
        """For each unit, where in the input the flow through it ends. Nothing if the path stops short."""
        end = next((layer for layer in self.layers if layer.kind in ENDS), None)
        if end is None or not units:
            return []
        dense = np.zeros((len(units), end.output.size))
        dense[:, self.found[end.name].neuron] = self._spread([[unit] for unit in units], end)[1][:, ::2].T
        return list(dense.reshape(-1, *end.output.shape))

    def _spread(self, groups: Sequence[Sequence[UnitId]], end: Layer | None) -> tuple[list[Array], Array]:
        """Follow the flow with a column for each reader of each group. A unit makes what it gets its own.

        Gives the edges, and the columns at the neurons of ``end``.
        """
        starts = np.cumsum([0, *(len(group) + 1 for group in groups)])
        edges = [np.zeros((len(group), len(group) + 1)) for group in groups]
        ended = np.zeros((len(self.found[end.name].neuron) if end else 0, starts[-1]))
        members = defaultdict(list)
        for g, group in enumerate(groups):
            for i, unit in enumerate(group):
                members[unit.layer].append((g, i, unit.number))

        def hand_back(layer: Layer, here: Array) -> Iterator[tuple[str, Array]]:
            if layer is end:
                ended[:] += here
            if layer.name in members:
                here, owner = here.copy(), self.units[layer.name].unit_of(self.found[layer.name].neuron)
            for g, i, number in members.get(layer.name, ()):
                rows, columns = np.flatnonzero(owner == number), slice(starts[g], starts[g + 1])
                taken = here[rows, columns]
                edges[g][i] += taken.sum(0)
                here[rows, columns], here[rows, starts[g] + i] = 0, taken.sum(1)
            for link in self.links[layer.name]:
                if isinstance(link.target, slice) and isinstance(link.place, slice):
                    yield link.source, here
                elif end is not None or self.layers.named(link.source).kind not in ENDS:
                    ends = np.arange(link.neurons)[link.place], np.arange(len(here))[link.target]
                    matrix = sparse.coo_array(
                        (link.share.astype(np.float32), ends), (link.neurons, len(here))
                    )
                    yield link.source, matrix @ here

        start = np.zeros((len(self.found[self.layers[-1].name].neuron), starts[-1]), np.float32)
        start[:, starts[1:] - 1] = 1
        self.sweep(start, hand_back)
        return edges, ended
