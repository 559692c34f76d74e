"""Paths as networkx graphs. Attributes are plain numbers and strings, so GraphML and GEXF can hold them."""

import warnings
from functools import cache
from typing import NamedTuple, Protocol

import networkx as nx
import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.layers import Layer, Layers, Level

_COARSER = {"neuron": 'level="channel"', "channel": 'level="layer"', "layer": "a larger max_edges="}


class Drawable(Protocol):
    """What a graph needs of a path."""

    layer_table: Layers
    connected: bool

    def _edges(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]: ...
    def _nodes(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]: ...


class _Edges(NamedTuple):
    """The edges from one layer into another."""

    source_layer: str
    target_layer: str
    source: Array
    target: Array
    attributes: dict[str, Array]


def build(path: Drawable, level: Level, threshold: float, max_edges: int) -> nx.DiGraph:
    if level not in _COARSER:
        raise ValueError(f'level must be "neuron", "channel" or "layer", not {level!r}.')
    if path.layer_table.by_relevance and not path.layer_table[-1].sources:
        warnings.warn(
            "The graph has only nodes. For edges, select with Relevance(synapses=True).", stacklevel=3
        )
    nodes, edges = _reaching_logit(path, level, threshold, max_edges)
    graph = nx.DiGraph(level=level)
    for number, layer in enumerate(path.layer_table):
        if len(index := nodes.get(layer.name, np.empty(0))):
            graph.add_nodes_from(zip(_ids(level, layer.name, index), _attributes(path, level, number, index)))
    for each in reversed(edges):
        ends = zip(_ids(level, each.source_layer, each.source), _ids(level, each.target_layer, each.target))
        for (u, v), *values in zip(ends, *(column.tolist() for column in each.attributes.values())):
            data = dict(zip(each.attributes, values))
            if graph.has_edge(u, v):  # both operands are one tensor, as in x + x
                data = {
                    k: max(n, graph[u][v][k]) if k == "count" else n + graph[u][v][k] for k, n in data.items()
                }
            graph.add_edge(u, v, **data)
    return graph


def _reaching_logit(
    path: Drawable, level: Level, threshold: float, limit: int
) -> tuple[dict[str, Array], list[_Edges]]:
    """From the logit back, the nodes and edges that are strong enough and lead to it.

    An intersection or a difference has gaps, so all its edges that are strong enough are kept.
    """
    layers = path.layer_table
    last, none = len(layers) - 1, np.empty(0, np.int64)
    into = cache(lambda number: _strong_edges(path, level, number, threshold))
    if layers.by_relevance:  # a critical neuron counts, whether or not a critical one reads it
        own = (n for n, layer in enumerate(layers) if layer.kind in ("neurons", "score"))
        unexplored = {number: path._nodes(level, number)[0] for number in own}
    elif path.connected:
        unexplored = {last: np.union1d(path._nodes(level, last)[0], _strong_edges(path, level, last, 0)[0])}
    else:
        unexplored = {number: np.unique(into(number)[0]) for number in range(len(layers))}
    nodes: dict[str, Array] = {}
    edges: list[_Edges] = []
    total = 0
    while unexplored:  # each layer comes once, but for recurrent ones, whose sources may come after them
        layer, new = layers[number := max(unexplored)], unexplored.pop(number)
        nodes[layer.name] = np.union1d(nodes.get(layer.name, none), new)
        target, operand, source, attributes = into(number)
        keep = np.isin(target, new)
        if (total := total + keep.sum()) > limit:
            raise ValueError(
                f"The {level}-level graph has more than {limit:,} edges, at about a kilobyte each. Use "
                f"{_COARSER[level]}, drop weak edges with threshold=, or raise max_edges=."
            )
        for i in np.unique(operand[keep]):
            name, mine = layer.sources[i].name, keep & (operand == i)
            if name in layers.numbers and len(new := np.setdiff1d(source[mine], nodes.get(name, none))):
                unexplored[layers.index(name)] = np.union1d(unexplored.get(layers.index(name), none), new)
            edges.append(
                _Edges(
                    name, layer.name, source[mine], target[mine], {k: v[mine] for k, v in attributes.items()}
                )
            )
    return nodes, edges


def _strong_edges(
    path: Drawable, level: Level, number: int, threshold: float
) -> tuple[Array, Array, Array, dict[str, Array]]:
    """The targets, operands, sources and attributes of the edges into a layer that reach the threshold."""
    keys, attributes = path._edges(level, number)
    strong = np.abs(next(iter(attributes.values()))) >= threshold
    return *_decode(path.layer_table[number], level, keys[strong]), {
        k: v[strong] for k, v in attributes.items()
    }


def _decode(layer: Layer, level: Level, keys: Array) -> tuple[Array, Array, Array]:
    if level == "layer":
        return np.zeros_like(keys), keys, np.zeros_like(keys)
    target, source = np.divmod(
        keys, max(layer.source_channels if level == "channel" else layer.source_size, 1)
    )
    return target, *layer.by_operand(source, channels=level == "channel")


def _ids(level: Level, layer: str, index: Array) -> list[str]:
    return [layer if level == "layer" else f"{layer}:{i}" for i in index.tolist()]


def _attributes(path: Drawable, level: Level, number: int, index: Array) -> list[dict[str, object]]:
    layer = path.layer_table[number]
    port = layer.output
    common: dict[str, object] = {"layer": layer.name, "kind": layer.kind, "depth": number}
    if level == "neuron":
        coordinates = zip(*(each.tolist() for each in np.unravel_index(index, port.shape or (1,))))
        columns = {"index": index.tolist(), "channel": port.channel_of(index).tolist()}
        columns["position"] = [",".join(map(str, each)) for each in coordinates]
    elif level == "channel":
        columns = {"channel": index.tolist(), "position": list(map(str, index.tolist()))}
    else:
        columns = {"position": [str(number)], "shape": ["x".join(map(str, port.shape))]}
    rows = [common | dict(zip(columns, values)) for values in zip(*columns.values())]
    known, measures = path._nodes(level, number)
    _, mine, theirs = np.intersect1d(index, known, assume_unique=True, return_indices=True)
    for name, column in measures.items():
        for row, value in zip(mine.tolist(), column[theirs].tolist()):
            if value == value:
                rows[row][name] = value
    return rows
