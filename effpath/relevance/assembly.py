"""From a batch's effects and synapses, on the model's device, to the arrays of each sample's path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from effpath.kernels.jit import Array
from effpath.paths.batch import LayerPaths
from effpath.paths.layers import Layer, LayerOutput, Layers
from effpath.relevance.effects import Critical
from effpath.relevance.layers import InputLayer, NeuronLayer
from effpath.relevance.synapses import Synapses

SCORE = LayerOutput("score", (1,), 1, 1)


def layer_table(
    inputs: Sequence[InputLayer], neurons: Sequence[NeuronLayer], sample: int, connected: bool
) -> Layers:
    """One sample's layers. With synapses, each reads all that come before it."""
    layers = [Layer(each.output(sample), each.kind, ()) for each in inputs]
    score = SCORE._replace(name="score_op") if any(n.site.name == SCORE.name for n in neurons) else SCORE
    for output in (*(each.output(sample) for each in neurons), score):
        sources = tuple(each.output for each in layers) if connected else ()
        pairs = output.size * sum(each.size for each in sources)
        layers.append(Layer(output, "score" if output is score else "neurons", sources, connections=pairs))
    return Layers(tuple(layers))


class Assembly:
    def __init__(
        self, inputs: Sequence[Tensor], critical: Sequence[Critical], score: Tensor, synapses: Synapses | None
    ) -> None:
        self._inputs, self._score = [_array(each) for each in inputs], _array(score)
        self._critical: list[Any] = [Critical._make(map(_array, each)) for each in critical]
        self._blocks = {ends: _array(each) for ends, each in synapses.blocks.items()} if synapses else {}
        self._turns = {number: _array(each) for number, each in synapses.turns.items()} if synapses else {}

    def paths(self, sample: int, layers: Layers) -> list[LayerPaths]:
        """A sample's share of each layer."""
        found: list[LayerPaths] = []
        for layer, effects in zip(layers, self._inputs):
            index = np.flatnonzero(effects[sample, : layer.output.size])
            nothing = np.zeros(len(index), effects.dtype)
            found.append(_neurons(index, nothing, effects[sample, index], nothing))
        spans = [slice(*each.sample.searchsorted([sample, sample + 1])) for each in self._critical]
        for each, span in zip(self._critical, spans):
            found.append(
                _neurons(each.neuron[span], each.value[span], each.effect[span], each.stand_in[span])
            )
        score = self._score[sample : sample + 1]
        found.append(_neurons(np.zeros(1), score, score, np.zeros_like(score)))
        starts = np.cumsum([0, *(layer.output.size for layer in layers)])
        for number in {target for target, _ in self._blocks}:
            targets = self._turns[number][:, sample] if number in self._turns else np.zeros(1, np.int64)
            sources, blocks = [], []
            for source in sorted(source for target, source in self._blocks if target == number):
                block, index = self._blocks[number, source], found[source].neuron
                first = len(self._inputs)
                blocks.append(block[:, sample, index] if source < first else block[:, spans[source - first]])
                sources.append(starts[source] + index)
            contributions = np.concatenate(blocks, 1) * (targets >= 0)[:, None]
            turn, column = contributions.nonzero()
            found[number] = found[number]._replace(
                synapse_offsets=np.array([0, len(turn)]),
                source=np.concatenate(sources)[column].astype(np.int32),
                target=targets[turn].astype(np.int32),
                contribution=contributions[turn, column],
            )
        return found


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()


def _neurons(index: Array, value: Array, effect: Array, stand_in: Array) -> LayerPaths:
    return LayerPaths.empty(1)._replace(
        neuron_offsets=np.array([0, len(index)]),
        neuron=index.astype(np.int32),
        activation=value,
        effect=effect,
        stand_in=stand_in,
    )
