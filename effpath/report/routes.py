"""The strongest routes of a sample's channel-level path, few enough to draw."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths import similarity
from effpath.paths.classes import ClassPaths
from effpath.paths.counts import Group
from effpath.paths.flow import Flow
from effpath.paths.layers import Layer
from effpath.paths.sample import SamplePath

MOST_EDGES = 500
EDGES_PER_ROW = 30


class RouteEdges(NamedTuple):
    """Parallel arrays. A node is a channel of a row."""

    source_row: Array
    source: Array
    target_row: Array
    target: Array
    flow: Array
    """What passes along the edge when one unit leaves the logit, as in ``SamplePath.input_map``."""
    support: Array
    """The share of the class's other samples that have the edge. NaN where the class path cannot say."""

    def where(self, index: Array) -> RouteEdges:
        return RouteEdges(*(column[index] for column in self))


@dataclass(frozen=True, eq=False)
class Routes:
    rows: list[Layer]
    """The layers on the path that start it or mix channels. One that hands channels on joins its source."""
    edges: RouteEdges
    drawn: Array
    """The indices of the edges to draw."""

    @property
    def shared(self) -> float:
        """The share of all edges, drawn or not, that the class path has."""
        support = self.edges.support[np.isfinite(self.edges.support)]
        return float((support > 0).mean()) if len(support) else np.nan


def routes(paths: Sequence[SamplePath], classes: ClassPaths) -> list[Routes]:
    """The routes of some paths of one sample. They get the same rows, so that they can stand side by side."""
    layers, by_layer = paths[0].layer_table, [list(_channel_edges(path, classes)) for path in paths]
    rows: list[Layer] = []
    row_of: dict[str, int] = {}
    parts = [[each[0].where(np.arange(0))] for each in by_layer]
    for number, (layer, *found) in enumerate(zip(layers, *by_layer)):
        if not any(len(path.found_in(number).neuron) for path in paths):
            continue
        if all(_hands_on(layer, each) for each in found) and layer.sources[0].name in row_of:
            row_of[layer.name] = row_of[layer.sources[0].name]
            continue
        source_rows = np.array([row_of.get(port.name, -1) for port in layer.sources], np.int64)
        for part, each in zip(parts, found):
            each = each._replace(
                source_row=source_rows[each.source_row], target_row=each.target_row + len(rows)
            )
            part.append(each.where(each.source_row >= 0))
        row_of[layer.name] = len(rows)
        rows.append(layer)
    whole = [RouteEdges(*map(np.concatenate, zip(*part))) for part in parts]
    return [
        Routes(rows, each, _strongest(each, min(MOST_EDGES, EDGES_PER_ROW * len(rows)))) for each in whole
    ]


def _channel_edges(path: SamplePath, classes: ClassPaths) -> Iterator[RouteEdges]:
    """Each layer's edges, before there are rows: ``source_row`` is the operand, and ``target_row`` 0."""
    flows, of_class = Flow(path.batch, path.row).arriving(), _ClassEdges(path, classes)
    for number, layer in enumerate(path.layer_table):
        keys, flow = _edge_flows(path, number, flows[layer.name])
        target, joined = np.divmod(keys, max(layer.source_channels, 1))
        operand, source = layer.by_operand(joined, channels=True)
        yield RouteEdges(operand, source, np.zeros_like(keys), target, flow, of_class.support(layer, keys))


def _hands_on(layer: Layer, edges: RouteEdges) -> bool:
    single = not layer.weighted and [port.channels for port in layer.sources] == [layer.output.channels]
    return single and np.array_equal(edges.source, edges.target)


def _edge_flows(path: SamplePath, number: int, arriving: Array) -> tuple[Array, Array]:
    """The keys of the channel edges into one layer, and the flow of their synapses added up."""
    found = path.found_in(number)
    if not len(found.source):
        return np.empty(0, np.int64), np.empty(0)
    target, strength = (
        found.neuron.searchsorted(found.target),
        np.abs(found.contribution, dtype=float) + 1e-300,
    )
    shares = arriving[target] * (strength / np.bincount(target, strength)[target])
    keys, edge = np.unique(found.term_keys(path.layer_table[number], "channel_edge"), return_inverse=True)
    return keys.astype(np.int64), np.bincount(edge, shares)


class _ClassEdges:
    """The channel edges of the class that a path explains, without the path's own sample."""

    def __init__(self, path: SamplePath, classes: ClassPaths) -> None:
        self.counts, header = classes.counts, classes.header
        self._rows: dict[Group, Array] = {path.target: np.array([0])}
        self._own = self._others = 0
        if "channel" in header.units and header.samples.get(path.target):
            mine = similarity.members(self.counts, path.batch, {path.target: np.array([path.row])})
            self._own = int(mine[path.row])
            self._others = header.samples[path.target] - self._own

    def support(self, layer: Layer, keys: Array) -> Array:
        layers = self.counts.header.layers
        known = self._others and len(keys) and layer.name in layers.numbers
        if not known or layers.named(layer.name).source_channels != layer.source_channels:
            return np.full(len(keys), np.nan)
        offsets = np.array([0, len(keys)])
        counts = similarity.unit_counts(self.counts, layer.name, "channel_edge", offsets, keys, self._rows)
        return (counts - self._own).clip(min=0) / self._others


def _strongest(edges: RouteEdges, most: int) -> Array:
    """Take edges by falling flow, and continue each along the strongest edges to both ends of the path."""
    order = np.argsort(-edges.flow, kind="stable")
    sources, targets = (
        (row[order] << 32) + channel[order]
        for row, channel in ((edges.source_row, edges.source), (edges.target_row, edges.target))
    )
    ways = []
    for here, there in ((sources, targets), (targets, sources)):
        nodes, first = np.unique(there, return_index=True)
        ways.append((here, dict(zip(nodes.tolist(), first.tolist()))))
    drawn: set[int] = set()
    for seed in range(len(order)):
        if len(drawn) >= most:
            break
        drawn.add(seed)
        for here, strongest in ways:
            edge = strongest.get(here[seed])
            while edge is not None and edge not in drawn:
                drawn.add(edge)
                edge = strongest.get(here[edge])
    return order[sorted(drawn)]
