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
from effpath.relevance.synapses import Synapses, Targets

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
        self._blocks = {n: _array(each) for n, each in sorted(synapses.blocks.items())} if synapses else {}
        self._targets: Any = synapses and Targets._make(map(_array, synapses.targets))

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
        if not self._blocks:
            return found
        first, into = len(self._inputs), self._targets.layer[:, sample]
        indices = [found[source].neuron for source in self._blocks]
        sources = np.concatenate([starts[source] + index for source, index in zip(self._blocks, indices)])
        table = np.hstack(
            [
                block[:, sample, index] if source < first else block[:, spans[source - first]]
                for (source, block), index in zip(self._blocks.items(), indices)
            ]
        )
        for number in np.unique(into[into >= 0]).tolist():
            targets = self._targets.neuron[into == number, sample]
            contributions = table[into == number, : sources.searchsorted(starts[number])]
            turn, column = contributions.nonzero()
            found[number] = found[number]._replace(
                synapse_offsets=np.array([0, len(turn)]),
                source=sources[column].astype(np.int32),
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
