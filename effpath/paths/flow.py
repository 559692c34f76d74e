"""A path's map over the input."""

from collections.abc import Iterator

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.batch import LayerPaths
from effpath.paths.layers import Layer
from effpath.paths.sample import SamplePath
from effpath.trace.graph import ENDS, MOVES

_ONE_TERM = MOVES | {"max_pool", "affine", "activation"}


def input_map(path: SamplePath, name: str | None, signed: bool) -> Array:
    layers, flows = path.layer_table, neuron_flows(path, signed)
    if name is not None:
        ends = [layers[layers.index(name, alias=True)]]
    else:
        ends = [layer for layer in layers if layer.kind in ENDS]
        if not ends:
            raise ValueError("The path stops before the input. Name one of its layers with layer=.")
        alike = [
            each for each in ends if each.kind == "embedding" and each.output.shape == ends[0].output.shape
        ]
        ends = alike if ends[0] in alike else ends[:1]  # a token has a word, a position and a type embedding
    return np.sum([_over_positions(path, layer, flows[layer.name]) for layer in ends], axis=0)


def neuron_flows(path: SamplePath, signed: bool = False) -> dict[str, Array]:
    """What arrives at each critical neuron, when one unit leaves the start.

    For signs, two amounts flow. One is the evidence. The other counts positive where a higher neuron would raise
    the score, and turns each term of a sum into evidence for or against.
    """
    layers = path.layer_table
    found = {layer.name: path.found_in(i) for i, layer in enumerate(layers)}
    evidence = {name: np.zeros(len(each.neuron)) for name, each in found.items()}
    wanted = {name: each.copy() for name, each in evidence.items()}
    evidence[layers[-1].name] += path.direction if signed else 1
    wanted[layers[-1].name] += -1 if path.batch.single_logit and path.target == 0 else 1
    arrived = {name: np.zeros_like(each) for name, each in evidence.items()}
    waiting = {layers[-1].name}
    while waiting:  # one sweep, unless a recurrent layer hands something back to itself
        for layer in reversed(layers.all):
            if layer.name in waiting:
                waiting.remove(layer.name)
                amounts = evidence[layer.name].copy(), wanted[layer.name].copy()
                arrived[layer.name] += amounts[0]
                evidence[layer.name][:] = wanted[layer.name][:] = 0
                for name, *added in _handed_back(layer, found, *amounts, signed):
                    evidence[name] += added[0]
                    wanted[name] += added[1]
                    waiting.add(name)
    return arrived


def _handed_back(
    layer: Layer, found: dict[str, LayerPaths], evidence: Array, wanted: Array, signed: bool
) -> Iterator[tuple[str, Array, Array | int]]:
    """For each layer that gets some of the two amounts from this one: its name, and what its neurons get."""
    mine = found[layer.name]
    target, strength = mine.neuron.searchsorted(mine.target), np.abs(mine.contribution, dtype=float) + 1e-300
    shares = strength / np.bincount(target, strength)[target]
    flow, pull = evidence[target] * shares, wanted[target] * shares
    if signed and layer.kind not in _ONE_TERM:
        flow = pull * _sign(mine.contribution)
    moving = (flow != 0) | (pull != 0) if signed else flow != 0
    operand, source = layer.by_operand(mine.source) if len(layer.sources) > 1 else (0, mine.source)
    for i, port in enumerate(layer.sources):
        rows = np.flatnonzero(moving & (operand == i))
        if not len(rows) or port.name not in found or not len(neurons := found[port.name].neuron):
            continue
        place = neurons.searchsorted(source[rows]).clip(max=len(neurons) - 1)
        kept = neurons[place] == source[rows]  # forward selection need not keep what later layers ask for
        rows, place = rows[kept], place[kept]
        pulled: Array | int = 0
        if signed:
            slope = _slope(layer.kind, mine.contribution[rows], found[port.name].activation[place])
            pulled = np.bincount(place, pull[rows] * slope, len(neurons))
        yield port.name, np.bincount(place, flow[rows], len(neurons)), pulled


def _sign(values: Array) -> Array:
    return np.where(values < 0, -1, 1)


def _slope(kind: str, term: Array, source: Array) -> Array:
    """Whether each term rises or falls with its source. An activation rises, unless it is ``abs`` or a square."""
    if kind != "activation":
        return _sign(term) * _sign(source)
    return np.where((source < 0) & ((term == -source) | np.isclose(term, source**2, 1e-6, 0)), -1, 1)


def _over_positions(path: SamplePath, layer: Layer, flow: Array) -> Array:
    port = layer.output
    dense = np.zeros(port.size)
    dense[path.neurons(layer.name)] = flow
    dense = dense.reshape(port.shape)
    axis = port.channel_axis
    return dense.sum(axis) if axis is not None and (dense.ndim > 1 or layer.kind == "embedding") else dense
