"""How often a sample's units occur in a class: the look-ups behind a detector's features.

Beside synapses and weights there is a third unit here. A *source* is a neuron that a layer's synapses start
at, and its count is that of all those synapses together. There are far fewer sources than synapses, so a
source that the class never used is much stronger evidence.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from effpath.paths import keys
from effpath.paths.batch import PathBatch
from effpath.paths.counts import Counts, Group
from effpath.paths.tally import Sum, local

_CACHE_BYTES = 1 << 28


class DistinctUnits(NamedTuple):
    """The distinct units of a batch's paths in one layer, ordered by sample and key."""

    samples: int
    space: int
    row: np.ndarray
    key: np.ndarray
    contribution: np.ndarray  # absolute, summed over the unit's synapses
    uses: np.ndarray  # what the sample would add to the unit's count in a class

    @staticmethod
    def of(batch: PathBatch, layer: str, unit: str) -> DistinctUnits:
        info, found = batch.layers.named(layer), batch.found[batch.layers.index(layer)]
        row = np.arange(len(batch)).repeat(np.diff(found.synapse_offsets))
        key, once = found.term_keys(info, unit).astype(np.int64, copy=False), np.ones(len(row), np.int64)
        terms = DistinctUnits(
            len(batch), info.space(unit), row, key, np.abs(found.contribution, dtype=float), once
        )
        if unit == "synapse" and not info.repeats:
            return terms
        merged = terms._merged()
        return merged._replace(uses=once[: len(merged.key)])

    def sources(self, source_size: int) -> DistinctUnits:
        """From synapses, the neurons that they start at."""
        return self._replace(space=source_size, key=self.key % source_size)._merged()

    def total(self, values: np.ndarray | None = None) -> np.ndarray:
        """For each sample, the sum of a value of each unit, by default 1."""
        return np.bincount(self.row, values, self.samples)

    def count_in(self, other: DistinctUnits) -> np.ndarray:
        """What the same sample's ``other`` path adds to the count of each of these units."""
        _, mine, theirs = np.intersect1d(self._codes(), other._codes(), True, return_indices=True)
        return np.bincount(mine, other.uses[theirs], len(self.key))

    def _codes(self) -> np.ndarray:
        return self.row * self.space + self.key

    def _merged(self) -> DistinctUnits:
        codes, place = np.unique(self._codes(), return_inverse=True)
        sums = (np.bincount(place, each, len(codes)) for each in (self.contribution, self.uses))
        return DistinctUnits(self.samples, self.space, *np.divmod(codes, self.space), *sums)


class CountTables:
    """The counts of each class, and of all classes together under the group ``None``."""

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        self._tables: dict[tuple[Group | None, str, str], tuple[np.ndarray, np.ndarray]] = {}
        self._bytes = 0

    def look_up(
        self, layer: str, unit: str, units: DistinctUnits, rows: dict[Group | None, np.ndarray]
    ) -> np.ndarray:
        """Each unit's count in its sample's group. ``rows`` lists the samples of each group."""
        offsets = np.concatenate([[0], units.total().cumsum()])
        found = np.zeros(len(units.key), np.int64)
        for group, mine in rows.items():
            if (offsets[mine + 1] > offsets[mine]).any():
                keys.look_up(offsets, units.key, mine, *self._table(group, layer, unit), 0, found)
        return found

    def _table(self, group: Group | None, layer: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
        if (group, layer, unit) not in self._tables:
            if self._bytes > _CACHE_BYTES:  # those of all classes stay: each took a pass over every class
                self._tables = {name: table for name, table in self._tables.items() if name[0] is None}
                self._bytes = 0
            table = self._tables[group, layer, unit] = self._read(group, layer, unit)
            self._bytes += 0 if group is None else 2 * table[0].nbytes
        return self._tables[group, layer, unit]

    def _read(self, group: Group | None, layer: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
        header = self.counts.header
        if unit == "source":
            synapses, counts = self._table(group, layer, "synapse")
            totals = np.bincount(synapses % header.layers.named(layer).source_size, counts)
            return np.flatnonzero(totals), totals[totals > 0].astype(np.int64)
        groups = header.samples if group is None else [group]
        tally = Sum(self.counts.read_layer(each, unit, header.layers.index(layer)) for each in groups).total()
        return local(tally), tally.counts.astype(np.int64)
