"""A path's map over the input."""

import numpy as np

from effpath.kernels.select import Array
from effpath.paths.layers import Layer
from effpath.paths.sample import SamplePath
from effpath.trace.graph import ENDS


def input_map(path: SamplePath, name: str | None) -> Array:
    layers, flows = path.layer_table, neuron_flows(path)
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


def neuron_flows(path: SamplePath) -> dict[str, Array]:
    """What arrives at each critical neuron, when one unit leaves the logit."""
    layers = path.layer_table
    found = {layer.name: path.found_in(i) for i, layer in enumerate(layers)}
    flows = {name: np.zeros(len(each.neuron)) for name, each in found.items()}
    flows[layers[-1].name] += 1
    for layer in reversed(layers.all):
        mine = found[layer.name]
        target, strength = (
            mine.neuron.searchsorted(mine.target),
            np.abs(mine.contribution, dtype=np.float64) + 1e-300,
        )
        shares = flows[layer.name][target] * (strength / np.bincount(target, strength)[target])
        operand, source = layer.by_operand(mine.source)
        for i in np.unique(operand):
            name = layer.sources[i].name
            neurons, asked = found[name].neuron, source[operand == i]
            kept = np.isin(asked, neurons)  # forward selection need not keep what later layers ask for
            flows[name] += np.bincount(
                neurons.searchsorted(asked[kept]), shares[operand == i][kept], len(neurons)
            )
    return flows


def _over_positions(path: SamplePath, layer: Layer, flow: Array) -> Array:
    port = layer.output
    dense = np.zeros(port.size)
    dense[path.neurons(layer.name)] = flow
    dense = dense.reshape(port.shape)
    strides = np.array(dense.strides) // dense.itemsize
    axes = [
        a for a, size in enumerate(port.shape) if size == port.channels and strides[a] == port.channel_stride
    ]
    return dense.sum(axes[0]) if axes and (dense.ndim > 1 or layer.kind == "embedding") else dense
