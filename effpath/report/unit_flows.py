"""How one sample's path flows through its channels and heads.

One whole leaves the score, and each neuron divides what it gets among its synapses by their absolute
contributions, as in ``SamplePath.input_map``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from effpath.kernels.select import Array
from effpath.paths.places import UnitId, unit_layers
from effpath.paths.sample import SamplePath
from effpath.trace.graph import ENDS


class UnitFlows:
    def __init__(self, path: SamplePath) -> None:
        self._table = table = path.layer_table
        self.layers = unit_layers(table)
        self._found = {layer.name: path.found_in(i) for i, layer in enumerate(table)}
        self._flows = {name: np.zeros(len(each.neuron)) for name, each in self._found.items()}
        self._flows[table[-1].name] += 1
        self._shares: dict[str, Array] = {}
        self._links: dict[str, list[tuple[str, sparse.csc_array]]] = {}
        for layer in reversed(table.all):
            self._links[layer.name] = self._link(layer.name)
            for source, matrix in self._links[layer.name]:
                self._flows[source] += matrix @ self._flows[layer.name]

    def _link(self, name: str) -> list[tuple[str, sparse.csc_array]]:
        """For each input of a layer, the matrix [its neuron, this layer's neuron] that hands the flow back."""
        layer, mine = self._table.named(name), self._found[name]
        if not len(mine.source):
            return []
        target, strength = (
            mine.neuron.searchsorted(mine.target),
            np.abs(mine.contribution, dtype=float) + 1e-300,
        )
        self._shares[name] = shares = (strength / np.bincount(target, strength)[target]).astype(np.float32)
        operand, source = layer.by_operand(mine.source)
        links = []
        for i, port in enumerate(layer.sources):
            if port.name in self._found and len(neurons := self._found[port.name].neuron):
                rows = neurons.searchsorted(source).clip(max=len(neurons) - 1)
                kept = (operand == i) & (
                    neurons[rows] == source
                )  # forward selection may drop what is asked for
                starts = np.concatenate([[0], np.bincount(target[kept], minlength=len(mine.neuron)).cumsum()])
                shape = len(neurons), len(mine.neuron)
                links.append((port.name, sparse.csc_array((shares[kept], rows[kept], starts), shape)))
        return links

    @cached_property
    def through(self) -> dict[str, Array]:
        """For each layer, [unit]: the share of the path that passes through it."""
        return {
            name: np.bincount(layer.unit_of(self._found[name].neuron), self._flows[name], layer.units)
            for name, layer in self.layers.items()
        }

    def share(self, unit: UnitId) -> float:
        return float(self.through[unit.layer][unit.number]) if unit.layer in self.through else 0.0

    def places(self, name: str, number: int | None = None) -> Array:
        """Over a layer's grid: the flow at a channel's positions, or from the tokens that a head reads."""
        layer, mine = self.layers[name], self._found[name]
        unit, index, flow = layer.unit_of(mine.neuron), mine.neuron, self._flows[name]
        if layer.kind == "head":
            target = mine.neuron.searchsorted(mine.target)
            unit, index, flow = unit[target], mine.source, flow[target] * self._shares.get(name, 0)
        chosen = slice(None) if number is None else unit == number
        return np.bincount(layer.place_of(index[chosen]), flow[chosen], math.prod(layer.grid)).reshape(
            layer.grid
        )

    def between(self, groups: Sequence[Sequence[UnitId]]) -> list[Array]:
        """For each group of units, [source, reader]: the flow between two that passes no third.

        The last reader is the score.
        """
        return self._spread(groups, to_input=False)[0]

    def origins(self, units: Sequence[UnitId]) -> list[Array] | None:
        """For each unit, where in the input the flow through it ends. None if the path stops short."""
        end = next((layer for layer in self._table if layer.kind in ENDS), None)
        if end is None or not units or end.name not in (left := self._spread([[u] for u in units], True)[1]):
            return None
        dense = np.zeros((len(units), end.output.size))
        dense[:, self._found[end.name].neuron] = left[end.name][:, ::2].T
        return list(dense.reshape(-1, *end.output.shape))

    def _spread(
        self, groups: Sequence[Sequence[UnitId]], to_input: bool
    ) -> tuple[list[Array], dict[str, Array]]:
        """Follow the flow with a column for each reader of each group: a unit takes in the others' as its own."""
        starts = np.cumsum([0, *(len(group) + 1 for group in groups)])
        edges = [np.zeros((len(group), len(group) + 1)) for group in groups]
        waiting: dict[str, list[tuple[int, int, int]]] = {}
        for g, group in enumerate(groups):
            for i, unit in enumerate(group):
                waiting.setdefault(unit.layer, []).append((g, i, unit.number))
        last = self._table[-1].name
        state = {last: np.zeros((len(self._flows[last]), starts[-1]), np.float32)}
        state[last][:, starts[1:] - 1] = 1
        for layer in reversed(self._table.all):
            if (here := state.get(layer.name)) is None:
                continue
            if members := waiting.pop(layer.name, []):
                owner = self.layers[layer.name].unit_of(self._found[layer.name].neuron)
            for g, i, number in members:
                rows, columns = np.flatnonzero(owner == number), slice(starts[g], starts[g + 1])
                edges[g][i] = here[rows, columns].sum(0)
                here[rows, columns] = 0
                here[rows, starts[g] + i] = self._flows[layer.name][rows]
            if not waiting and not to_input:
                break
            for source, matrix in self._links[layer.name]:
                arriving = matrix @ here
                state[source] = arriving if source not in state else state[source] + arriving
            if layer.kind not in ENDS:
                del state[layer.name]
        return edges, state
