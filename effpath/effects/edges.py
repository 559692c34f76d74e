"""Edges: the part of each node's effect that passes to each node that reads it.

A reader's gradient is taken back through whatever is no node, and meets each source's change from its stand-in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from effpath.effects.activation_sites import Key
from effpath.effects.attribution import Attribution
from effpath.effects.axes import SAMPLE, UNIT, Axes
from effpath.effects.channel_edges import ChannelEdges, is_plain, pushed_channels
from effpath.effects.circuit_data import Edges
from effpath.effects.graph_cuts import QUERY, Cutter, GraphCut, pull, pusher
from effpath.effects.matrices import each_times_matrix, times_matrix
from effpath.effects.units import Units
from effpath.kernels.jit import Array
from effpath.trace.indexing import working

FEW_EDGES, FEW_BYTES = 250_000, 1 << 30
"""By default, edges are measured if a sample has at most this many, and a batch's take at most this much memory."""
_AT_ONCE, _WORTH_A_PUSH = 16, 4
Gradients = list[Tensor]
Arrivals = dict[tuple[GraphCut, int], Gradients]
"""Some readers' gradients at a cut, by the port that they came through."""
Link = tuple[Key, Key | None, int]
"""The layers of a source and its reader, and the port. The score reads as ``None``."""


class EdgeSums:
    """The edges among the ``wanted`` nodes [sample, node] of one batch, summed over its passes."""

    def __init__(self, sums: Attribution, units: Units, wanted: Array | None) -> None:
        self._sums, self._units, self._wanted = sums, units, wanted
        self._first: dict[Key, int] = {}
        self._nodes: dict[Key, Tensor] = {}
        """For each layer of nodes, those that some sample wants."""
        self._whole: set[Key] = set()
        self._own: dict[Key, Tensor] = {}
        """Where samples want different nodes: [sample, place], each one's own among ``_nodes``, and then others."""
        differing = wanted is not None and not (wanted == wanted[0]).all()
        for site in sums.reached():
            layer, first = units.named(site.name), units.node_starts[units.numbers[site.name]]
            if layer.nodes:
                mine = (
                    np.ones(layer.nodes) if wanted is None else wanted[:, first : first + layer.nodes].any(0)
                )
                self._first[site.key], self._nodes[site.key] = first, torch.from_numpy(np.flatnonzero(mine))
                if differing and wanted is not None:
                    own = wanted[:, first + np.flatnonzero(mine)]
                    order = np.argsort(~own, axis=1, kind="stable")
                    self._own[site.key] = torch.from_numpy(order[:, : own.sum(1).max()])
            if layer.node in ("mlp", "embedding"):
                self._whole.add(site.key)
        firsts = {first: key for key, first in reversed(self._first.items())}
        self._first_call = {key: firsts[first] for key, first in self._first.items()}
        self._blocks: dict[Link, Tensor] = {}
        """[sample, reader, source], with only each sample's own sources where those differ."""
        self._writes: dict[GraphCut, tuple[Key, Tensor]] = {}
        """For a block, and for the projection after some heads: the change [sample, node, element] of each node."""

    def _key(self, cut: GraphCut) -> Key | None:
        """The key of a cut that holds nodes."""
        return cut.site.key if cut.site is not None and cut.site.key in self._nodes else None

    def _axes(self, key: Key) -> Axes:
        return self._sums.layout.axes(self._sums.sites[key])

    def _kind(self, key: Key) -> str:
        return "whole" if key in self._whole else self._sums.sites[key].kind

    def _change(self, key: Key) -> Tensor:
        return self._sums.change(self._sums.sites[key])

    def are_few(self, cutter: Cutter, samples: int) -> bool:
        """Whether the edges of this batch are, or those of a larger one of ``samples``."""
        sources: dict[GraphCut, set[Key]] = {}
        edges = held = 0
        for cut in cutter.cuts:
            sources[cut] = set()
            for each in cut.reads:
                sources[cut] |= {source} if (source := self._key(each)) else sources[each]
            if key := self._key(cut):
                readers, head = len(self._nodes[key]), self._kind(key) == "head"
                edges += readers * (3 if head else 1) * sum(len(self._nodes[each]) for each in sources[cut])
                held += cut.like.numel() * readers * head
        own = self._sums.layout.samples
        return edges <= FEW_EDGES and 4 * (held / own + edges) * max(own, samples) <= FEW_BYTES

    def add(self, cutter: Cutter) -> None:
        """Add the edges of a pass whose gradients have been taken."""
        self._writes = dict(filter(None, map(self._write, cutter.cuts)))
        self._send({(cut, 0): [each] for cut, each in cutter.from_score.items()}, None, slice(0, 1))
        for cut, gradient in cutter.gradients.items():
            if not (key := self._key(cut)) or not len(nodes := self._nodes[key]) or not cut.reads:
                continue
            if key in self._whole:
                self._send(self._back(cut, 0, [gradient]), key, slice(0, 1))
            elif len(nodes) <= _WORTH_A_PUSH or not self._add_channels(cut, key, gradient):
                for low in range(0, len(nodes), _AT_ONCE):
                    rows = slice(low, low + _AT_ONCE)
                    if self._kind(key) != "head" or not self._add_heads(cut, key, gradient, rows):
                        self._send(self._back(cut, 0, self._apart(key, gradient, nodes[rows])), key, rows)
        self._writes = {}

    def _apart(self, key: Key, tensor: Tensor, units: Tensor) -> Gradients:
        """For each unit, the tensor with zeros in all others."""
        axes = self._axes(key)
        masks = (torch.arange(axes.unit.size) == units[:, None]).to(tensor.device)
        return [(axes.split(tensor) * axes.spread(mask, UNIT)).reshape(tensor.shape) for mask in masks]

    def _write(self, cut: GraphCut) -> tuple[GraphCut, tuple[Key, Tensor]] | None:
        if cut.site is None or cut.site.key not in self._sums.effects:
            return None
        key, axes = self._key(cut), self._axes(cut.site.key)
        if axes.owners is not None:
            return None
        if key and key in self._whole:
            return cut, (key, axes.rows(self._change(key))[:, None][:, : len(self._nodes[key])])
        heads = self._key(cut.reads[0]) if len(cut.reads) == 1 and not key else None
        if not heads or self._kind(heads) != "head" or (matrix := cut.matrix) is None:
            return None
        change, nodes, samples = self._change(heads), self._nodes[heads], axes.sample.size
        written = change.new_empty(samples, len(nodes), cut.like.numel() // samples)
        try:
            push = pusher(cut)
            for number, each in enumerate(self._apart(heads, change, nodes)):
                written[:, number] = axes.rows(times_matrix(push(cut.reads[0], each), matrix.T))
        except RuntimeError:  # gradients then go on through the projection, which is slower
            return None
        return cut, (heads, written)

    def _back(self, cut: GraphCut, port: int, gradients: Gradients) -> Arrivals:
        """Take gradients from a cut to those that it reads."""
        if (matrix := cut.matrix) is not None:
            return _by_source([pull(cut.input, cut.reads, times_matrix(g, matrix)) for g in gradients], port)
        return _by_source([pull(cut.before, cut.reads, each) for each in gradients], port)

    def _is_source(self, cut: GraphCut) -> bool:
        return cut in self._writes or self._key(cut) is not None

    def _follow(self, arrived: Arrivals, head: bool, stops: Callable[[GraphCut], bool]) -> Iterator[Arrivals]:
        """Take gradients on from cut to cut. After each, give those that have come to one that ``stops`` them."""
        waiting: Arrivals = {}
        while True:
            yield {place: gradients for place, gradients in arrived.items() if stops(place[0])}
            for (cut, port), gradients in arrived.items():
                if not stops(cut):
                    place = cut, (port or cut.port) * head
                    waiting[place] = (
                        list(map(torch.add, waiting[place], gradients)) if place in waiting else gradients
                    )
            if not waiting:
                return
            place = max(waiting, key=lambda each: each[0].order)
            arrived = self._back(*place, waiting.pop(place))

    def _send(self, arrived: Arrivals, reader: Key | None, rows: slice) -> None:
        """Take some readers' gradients on, until each has met a source."""
        head = reader is not None and self._kind(reader) == "head"
        for stopped in self._follow(arrived, head, self._is_source):
            stacks: dict[object, Tensor] = {}
            for (cut, port), gradients in stopped.items():
                source, effects = self._met(cut, gradients, stacks)
                self._note((source, reader, (port or QUERY) * head), rows, effects)

    def _add_heads(self, cut: GraphCut, key: Key, gradient: Tensor, rows: slice) -> bool:
        """Try the quick way: heads with their own slices of the projections go back through attention together."""
        axes, heads = self._axes(key), self._nodes[key][rows]
        if len(heads) <= 2:
            return False
        scales = torch.zeros(2, axes.unit.size)
        scales[0, heads], scales[1, heads] = 1, torch.arange(len(heads)).exp2()
        both = [
            (axes.split(gradient) * axes.spread(s.to(gradient), UNIT)).reshape(gradient.shape) for s in scales
        ]
        found = []
        for stopped in self._follow(
            self._back(cut, 0, both), True, lambda each: self._is_source(each) or each.matrix is not None
        ):
            for (projection, port), (total, coded) in stopped.items():
                if self._is_source(projection) or (matrix := projection.matrix) is None:
                    return False
                if (apart := each_times_matrix(total, coded, len(heads), matrix)) is None:
                    return False
                found.append((projection, port, apart))
        for projection, port, apart in found:
            pulled = [pull(projection.input, projection.reads, each) for each in apart]
            self._send(_by_source(pulled, port), key, rows)
        return True

    def _met(self, cut: GraphCut, gradients: Gradients, stacks: dict[object, Tensor]) -> tuple[Key, Tensor]:
        """A source's layer, and the effects [sample, reader, source]."""
        assert cut.site is not None
        axes = self._axes(cut.site.key)
        if cut not in self._writes:
            key, change = cut.site.key, self._change(cut.site.key)
            products = (change * each.reshape(change.shape) for each in gradients)
            effects = torch.stack([axes.total(each, SAMPLE, UNIT) for each in products], 1)
            effects = effects.sum(2, keepdim=True) if key in self._whole else effects
            return key, effects[:, :, self._nodes[key]]
        key, written = self._writes[cut]
        # All that write into one residual stream get the very same gradients, which are stacked once.
        memory = (each.data_ptr() if each.is_contiguous() else id(each) for each in gradients)
        same = axes.sample, cut.like.numel(), *memory
        if same not in stacks:
            stacks.clear()
            stacks[same] = torch.stack([axes.rows(each) for each in gradients], 1).to(written.dtype)
        return key, stacks[same] @ written.mT

    def _note(self, link: Link, rows: slice, effects: Tensor) -> None:
        link = self._first_call[link[0]], link[1] and self._first_call[link[1]], link[2]
        if (own := self._own.get(link[0])) is not None:
            effects = effects.gather(2, own.to(effects.device)[:, None].expand(-1, effects.shape[1], -1))
        if link not in self._blocks:
            readers = 1 if link[1] is None else len(self._nodes[link[1]])
            self._blocks[link] = effects.new_zeros(
                len(effects), readers, effects.shape[2], dtype=working(effects.dtype)
            )
        self._blocks[link][:, rows] += effects

    def _add_channels(self, cut: GraphCut, key: Key, gradient: Tensor) -> bool:
        """Try the quick way to a layer's edges."""
        sources = {each: self._key(each) for each in cut.reads}
        channels = all(each and self._kind(each) == "channel" for each in sources.values())
        if not channels or self._axes(key).owners is not None or not is_plain(cut):
            return False
        found: dict[Key, ChannelEdges] = {}
        try:
            push = pusher(cut)
            for each, source in sources.items():
                if source and len(self._nodes[source]):
                    pushed = pushed_channels(
                        cut, partial(push, each), self._axes(source), self._change(source)
                    )
                    if pushed is None:
                        return False
                    found[source] = ChannelEdges(cut, self._axes(key), gradient, *pushed)
        except RuntimeError:  # from a push
            return False
        for source, edges in found.items():
            for rows, effects in edges.among(
                self._nodes[key], self._nodes[source], self._axes(source).unit.size
            ):
                self._note((source, key, 0), rows, effects)
        return True

    def edges(self) -> list[Edges]:
        """Each sample's edges, in the order of their ends."""
        order = {key: number for number, key in enumerate((*self._nodes, None))}
        links = sorted(self._blocks, key=lambda link: (order[link[1]], order[link[0]], link[2]))
        samples = self._sums.layout.samples
        if self._own:
            each = [self._listed(links, sample) for sample in range(samples)]
            return [Edges(ends, effects[0], False) for ends, effects in each]
        ends, effects = self._listed(links, None)
        return [Edges(ends, row, self._wanted is None) for row in effects]

    def _listed(self, links: list[Link], sample: int | None) -> tuple[Array, Array]:
        """The ends, and the effects [sample, edge], of one sample's own edges or of those that all share."""
        count = self._sums.layout.samples if sample is None else 1
        ends, columns = [np.empty((0, 3), np.int32)], [np.empty((count, 0), np.float32)]
        for link in links:
            sources, readers = (
                self._units.node_starts[-1:] if k is None else self._first[k] + self._nodes[k].numpy()
                for k in link[:2]
            )
            if sample is None:
                block = self._blocks.pop(link).cpu().numpy()
            else:
                assert self._wanted is not None
                wanted, sources = (
                    np.append(self._wanted[sample], True),
                    sources[self._own[link[0]][sample].numpy()],
                )
                block = self._blocks[link][sample].cpu().numpy()[None, wanted[readers]][..., wanted[sources]]
                sources, readers = sources[wanted[sources]], np.asarray(readers)[wanted[readers]]
            grid = np.broadcast_arrays(sources[None], readers[:, None], np.int32(link[2]))
            ends.append(np.stack(grid, -1, dtype=np.int32).reshape(-1, 3))
            columns.append(block.reshape(count, -1))
        return np.concatenate(ends), np.concatenate(columns, 1)


def _by_source(pulled: list[dict[GraphCut, Tensor]], port: int) -> Arrivals:
    return {(source, port): [each[source] for each in pulled] for source in pulled[0]}
