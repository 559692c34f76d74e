"""Synapses: the part of a source's effect that reaches a later critical neuron, or the score, past no other neuron.

A target's gradient goes back from it alone, and stops at the first neurons that it meets. So it never passes through
another MLP. Samples share each backward pass, with one target each: they take turns, from their last layers down.
Turns that start at the same layer go back as one batch.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.effects.activation_sites import Site
from effpath.relevance.effects import Critical
from effpath.relevance.layers import InputLayer, NeuronLayer
from effpath.relevance.watcher import NeuronWatcher

_MOST_AT_ONCE = 64


class Targets(NamedTuple):
    """Tables [turn, sample]. The first turn is the score's."""

    layer: Tensor
    """Its number, or -1 where the sample has no target left."""
    neuron: Tensor
    row: Tensor
    """Its place among the layer's critical neurons."""


class Synapses:
    """The synapses of a batch, summed over its passes. Layers are numbered: inputs, then neurons, then the score."""

    def __init__(
        self,
        inputs: Sequence[InputLayer],
        neurons: Sequence[NeuronLayer],
        critical: Sequence[Critical],
        most: int,
    ) -> None:
        """The targets are the score, and each sample's ``most`` strongest neurons."""
        self._first, self._neurons, self._critical = len(inputs), neurons, critical
        self._numbers = {layer.site.key: number for number, layer in enumerate(neurons)}
        # Where there are patches, they stand for their pixels.
        self._inputs = {
            part.site.key: (n, each, part) for n, each in enumerate(inputs) for part in each.parts
        }
        self.targets = self._in_turns(most)
        self.blocks: dict[int, Tensor] = {}
        """By the source's layer: [turn, critical source], or [turn, sample, place] for an input."""

    def _in_turns(self, most: int) -> Targets:
        device, parts = self._critical[0].sample.device, []
        for number, each in reversed([*enumerate(self._critical, self._first)]):
            row = (each.rank < most).nonzero()[:, 0]
            layer = torch.full_like(row, number)
            parts.append(torch.stack([each.sample[row], layer, each.neuron[row], row]).to(device))
        listed = torch.cat(parts, 1)
        sample, *columns = listed[:, listed[0].argsort(stable=True)]
        turn = 1 + torch.arange(len(sample), device=device) - torch.searchsorted(sample, sample)
        tables = turn.new_full((3, 1 + int(turn.max()) if len(turn) else 1, self._neurons[0].samples), -1)
        tables[0, 0], tables[1, 0] = self._first + len(self._neurons), 0
        tables[:, turn, sample] = torch.stack(columns)
        return Targets(*tables)

    def add(self, watcher: NeuronWatcher, logits: Tensor, seeds: Tensor, memory: float) -> None:
        """Add one pass's synapses."""
        gradients: dict[int, Tensor] = {}

        def note(site: Site, gradient: Tensor) -> None:
            if (number := self._numbers.get(site.key)) is not None:
                gradients[number] = gradient.take(self._critical[number].element)

        watcher.backward(logits, seeds, note, again=True)
        self._note(slice(1), {n: each[None] for n, each in self._back(watcher, logits, seeds).items()})
        sizes = [layer.values.numel() * seeds.element_size() for layer in self._neurons]
        layers = (self.targets.layer[1:] - self._first).tolist()
        at_once = int(min(max(memory / 8 / max(sizes), 1), _MOST_AT_ONCE))
        low = 1
        for _, alike in groupby(layers, max):
            turns = list(alike)
            numbers = sorted({number for turn in turns for number in turn if number >= 0})
            size, end = max(1, at_once // len(numbers)), low + len(turns)
            for start in range(low, end, size):
                self._add_turns(watcher, slice(start, min(start + size, end)), numbers, gradients)
            low = end

    def _add_turns(
        self, watcher: NeuronWatcher, turns: slice, numbers: Sequence[int], gradients: dict[int, Tensor]
    ) -> None:
        edges, seeds = [], []
        for number in numbers:
            layer, mine = self._neurons[number], self.targets.layer[turns] == self._first + number
            turn, row = (
                each.to(layer.values.device) for each in (mine.nonzero()[:, 0], self.targets.row[turns][mine])
            )
            if len(row) and number in gradients:
                seed = gradients[number].new_zeros(len(mine), layer.values.numel())
                seed[turn, self._critical[number].element[row]] = gradients[number][row]
                edges.append(watcher.edges[layer.site.key])
                seeds.append(seed.view(-1, *layer.axes.shape))
        if not seeds:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over attention
            self._note(turns, torch.vmap(partial(self._back, watcher, edges))(seeds))

    def _back(self, watcher: NeuronWatcher, start: Any, seeds: Any) -> dict[int, Tensor]:
        """The contributions of the sources, by their layer."""
        found: dict[int, Tensor] = {}

        def receive(site: Site, gradient: Tensor) -> bool:
            if site.key in self._inputs:
                number, layer, part = self._inputs[site.key]
                found[number] = found.get(number, 0) + layer.effects(part, gradient)
            elif site.key in self._numbers and len((mine := self._critical[self._numbers[site.key]]).neuron):
                change = mine.value - mine.stand_in
                found[self._first + self._numbers[site.key]] = gradient.reshape(-1)[mine.element] * change
            return site.key in self._numbers

        watcher.backward(start, seeds, receive, again=True)
        return found

    def _note(self, turns: slice, found: dict[int, Tensor]) -> None:
        for source, each in found.items():
            if source not in self.blocks:
                self.blocks[source] = each.new_zeros(len(self.targets.layer), *each.shape[1:])
            self.blocks[source][turns] += each
