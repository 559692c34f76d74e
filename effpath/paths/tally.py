"""Units with counts: the content of a class path."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from effpath.core.errors import UnsupportedError
from effpath.kernels.jit import Array
from effpath.paths import keys
from effpath.paths.batch import LayerPaths, PathBatch, SampleFacts
from effpath.paths.layers import EDGE_UNITS, Layers

LAYER_SHIFT = 50
"""A key is ``layer number << LAYER_SHIFT | key within the layer``, so one rising array serves all layers."""
ACTIVATION_SCALE = 2.0**24
"""Activations are summed as whole multiples of its inverse, so that sums do not depend on their order."""
MEMBERS = "member"
"""The unit that lists a class path's own samples."""
_NO_TOTALS = np.empty(0, np.int64)


class Tally(NamedTuple):
    """Rising keys, the number of samples that have each and, for neurons, their summed activations."""

    keys: Array
    counts: Array
    totals: Array = _NO_TOTALS

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self)

    def where(self, index: Array | slice) -> Tally:
        return Tally(
            self.keys[index], self.counts[index], self.totals[index] if len(self.totals) else _NO_TOTALS
        )

    def of_layer(self, layer: int) -> Tally:
        """One layer's part, with the layer's number still in its keys."""
        return self.where(slice(*self.keys.searchsorted([layer << LAYER_SHIFT, (layer + 1) << LAYER_SHIFT])))

    def has(self, wanted: Array) -> Array:
        """Which of some keys are here, in time that barely grows with the tally."""
        if not len(self.keys):
            return np.zeros(len(wanted), bool)
        return self.keys.take(self.keys.searchsorted(wanted), mode="clip") == wanted

    def union(self, other: Tally) -> Tally:
        if not len(self.keys) or not len(other.keys):
            return self if len(self.keys) else other
        return Tally(*keys.merge(self, other))

    def intersection(self, other: Tally) -> Tally:
        """The units of both, each with its smaller count."""
        first = self.where(other.has(self.keys))
        second = other.where(other.keys.searchsorted(first.keys))
        smaller = first.counts <= second.counts
        totals = np.where(smaller, first.totals, second.totals) if len(first.totals) else _NO_TOTALS
        return Tally(first.keys, np.minimum(first.counts, second.counts), totals)

    def difference(self, other: Tally) -> Tally:
        return self.where(~other.has(self.keys))


EMPTY = Tally(np.empty(0, np.int64), np.empty(0, np.int32))


def stored_units(units: Sequence[str]) -> tuple[str, ...]:
    """The units that a caller asked for, and those that effpath keeps beside them."""
    return (*units, *(EDGE_UNITS if "channel" in units else ()), MEMBERS)


def local(tally: Tally) -> Array:
    """The keys without their layer's number."""
    return tally.keys & ((1 << LAYER_SHIFT) - 1)


def holding(edges: Tally, unit: str, finer: Tally, finer_unit: str, layers: Layers) -> Tally:
    """Those edges between channels, or layers, in which one of some synapses or finer edges lies."""
    found = [EMPTY.keys]
    for number, layer in enumerate(layers):
        by_channel = finer_unit == "channel_edge"
        base = layer.source_channels if by_channel else layer.source_size
        target, source = np.divmod(local(finer.of_layer(number)), max(base, 1))
        if by_channel:
            coarse = layer.by_operand(source, channels=True)[0]
        else:
            terms = LayerPaths.empty(0)._replace(
                source=source.astype(np.int32), target=target.astype(np.int32)
            )
            coarse = terms.term_keys(layer, unit)
        found.append(coarse.astype(np.int64) + (number << LAYER_SHIFT))
    return edges.where(np.isin(edges.keys, np.concatenate(found)))


class Sum:
    """A growing union. Tallies of like size are merged, so each key is merged a logarithmic number of times."""

    def __init__(self, tallies: Iterable[Tally] = ()) -> None:
        self._runs: list[Tally] = []
        for tally in tallies:
            self.add(tally)

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes for run in self._runs)

    def add(self, tally: Tally, borrowed: bool = False) -> int:
        """Gives the bytes by which the sum grew. A ``borrowed`` tally is a view that must not be kept."""
        if not len(tally.keys):
            return 0
        before = self.nbytes
        while self._runs and len(self._runs[-1].keys) <= 2 * len(tally.keys):
            tally, borrowed = self._runs.pop().union(tally), False
        self._runs.append(Tally(*(each.copy() for each in tally)) if borrowed else tally)
        return self.nbytes - before

    def total(self) -> Tally:
        tally = EMPTY
        while self._runs:
            tally = self._runs.pop().union(tally)
        self._runs = [tally] if len(tally.keys) else []
        return tally


def member_keys(samples: SampleFacts) -> Array:
    """A key for each pair of an input and what its path explains: class, other class and position."""
    explained = (samples.target, samples.against + 1, samples.position + 1)
    odd = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9)
    mixed = samples.key + sum(each.astype(np.uint64) * np.uint64(k) for each, k in zip(explained, odd))
    return (mixed >> np.uint64(64 - LAYER_SHIFT)).astype(np.int64)


def tally_batch(batch: PathBatch, unit: str, group: Array, groups: int) -> Iterator[Tally]:
    """A batch's counts of one unit for each group, where ``group`` numbers the samples' groups from 0."""
    if unit == MEMBERS:
        one_each, members = np.arange(len(batch) + 1), member_keys(batch.samples)
        rows = [(0, *keys.count_by_group(one_each, members, group, groups, 1 << LAYER_SHIFT), _NO_TOTALS)]
    else:
        rows = list(_count_layers(batch, unit, group, groups))
    lengths = np.array([np.diff(offsets) for _, offsets, *_ in rows], np.int64).reshape(len(rows), groups).T
    starts = np.concatenate([[0], lengths.cumsum()])
    total = starts[-1]
    whole = Tally(
        np.empty(total, np.int64), np.empty(total, np.int32), np.empty(total * (unit == "neuron"), np.int64)
    )
    for i, (layer, offsets, *columns) in enumerate(rows):
        first = np.ascontiguousarray(starts[i : -1 : len(rows)])
        for column, add, out in zip(columns, (layer << LAYER_SHIFT, 0, 0), whole):
            if len(out):
                keys.scatter_rows(offsets, column, add, first, out)
    for g in range(groups):
        yield whole.where(slice(starts[g * len(rows)], starts[(g + 1) * len(rows)]))


def _count_layers(
    batch: PathBatch, unit: str, group: Array, groups: int
) -> Iterator[tuple[int, Array, Array, Array, Array]]:
    for number, (layer, found) in enumerate(zip(batch.layers, batch.found)):
        space = layer.space(unit)
        if space > 1 << LAYER_SHIFT or number >= (1 << 63 - LAYER_SHIFT) - 1:
            raise UnsupportedError(
                f"Layer {layer.name!r} is past the limits of a class path: 2**{LAYER_SHIFT} pairs of neurons "
                "in a layer, and 8,191 layers. Keep fewer units, or stop early with effpath.LastLayers."
            )
        offsets, units = found.units(layer, unit)
        if len(units):
            starts, distinct, counts = keys.count_by_group(offsets, units, group, groups, space)
            totals = _NO_TOTALS
            if unit == "neuron":
                amounts = (
                    np.rint(found.activation * ACTIVATION_SCALE).clip(-(2.0**62), 2.0**62).astype(np.int64)
                )
                totals = keys.totals_by_group(
                    offsets, units, amounts, group, group.argsort(), starts, distinct, space
                )
            yield number, starts, distinct, counts, totals
