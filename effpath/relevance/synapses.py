"""Synapses: the part of a source's effect that reaches a later critical neuron, or the score, past no other neuron.

A target's gradient goes back from it alone, and stops at the first neurons that it meets. So it never passes through
another MLP. The targets of one layer, in all samples, share a batched backward pass.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from effpath.effects.activation_sites import Site
from effpath.relevance.effects import Critical
from effpath.relevance.layers import InputLayer, NeuronLayer
from effpath.relevance.watcher import NeuronWatcher

_MOST_AT_ONCE = 64


class Synapses:
    """The synapses of a batch, summed over its passes. Layers are numbered: inputs, then neurons, then the score."""

    def __init__(
        self, inputs: Sequence[InputLayer], neurons: Sequence[NeuronLayer], critical: Sequence[Critical]
    ) -> None:
        self._first, self._neurons, self._critical = len(inputs), neurons, critical
        self._numbers = {layer.site.key: number for number, layer in enumerate(neurons)}
        # Where there are patches, they stand for their pixels.
        self._inputs = {
            part.site.key: (n, each, part) for n, each in enumerate(inputs) for part in each.parts
        }
        self.blocks: dict[tuple[int, int], Tensor] = {}
        """By the layers of target and source: [turn, critical source], or [turn, sample, place] for an input."""
        self.turns: dict[int, Tensor] = {}
        """For each layer of neurons, [turn, sample]: the index of the target that has that turn, or -1."""

    def add(self, watcher: NeuronWatcher, logits: Tensor, seeds: Tensor, most: int, memory: float) -> None:
        """Add one pass's synapses into the score, and into each sample's ``most`` strongest neurons."""
        gradients: dict[int, Tensor] = {}

        def note(site: Site, gradient: Tensor) -> None:
            if (number := self._numbers.get(site.key)) is not None:
                gradients[number] = gradient.take(self._critical[number].element)

        watcher.backward(logits, seeds, note, again=True)
        direct = self._back(watcher, logits, seeds)
        self._note(self._first + len(self._neurons), {n: each[None] for n, each in direct.items()})
        widest = max(layer.values.numel() for layer in self._neurons) * seeds.element_size()
        at_once = int(min(max(memory / 8 / widest, 1), _MOST_AT_ONCE))
        for number, gradient in gradients.items():
            if (targets := self._critical[number].rank < most).any():
                self._add_layer(watcher, number, targets, gradient[targets], at_once)

    def _add_layer(
        self, watcher: NeuronWatcher, number: int, targets: Tensor, gradient: Tensor, at_once: int
    ) -> None:
        layer, critical = self._neurons[number], self._critical[number]
        sample, element = critical.sample[targets], critical.element[targets]
        turn = torch.arange(len(sample), device=sample.device) - torch.searchsorted(sample, sample)
        turns = self.turns[self._first + number] = turn.new_full((int(turn.max()) + 1, layer.samples), -1)
        turns[turn, sample] = critical.neuron[targets]
        edge, found = watcher.edges[layer.site.key], []
        for low in range(0, len(turns), at_once):
            seeds = gradient.new_zeros(min(at_once, len(turns) - low), layer.values.numel())
            now = (low <= turn) & (turn < low + at_once)
            seeds[turn[now] - low, element[now]] = gradient[now]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over attention
                batched = torch.vmap(lambda each: self._back(watcher, [edge], [each]))
                found.append(batched(seeds.view(-1, *layer.axes.shape)))
        self._note(self._first + number, {n: torch.cat([each[n] for each in found]) for n in found[0]})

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

    def _note(self, target: int, found: dict[int, Tensor]) -> None:
        for source, contributions in found.items():
            self.blocks[target, source] = self.blocks.get((target, source), 0) + contributions
