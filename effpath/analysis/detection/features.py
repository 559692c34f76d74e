"""What a detector measures of each sample's paths, layer by layer.

``measure="overlap"`` is the share of a path's units that lie in the union of the class that it explains. The
layer's size stands beside it, to mark empty layers, and is not fitted on. ``measure="counts"`` gives:

- Size: log(1 + the number of units).
- Contribution: the log of the sum of the synapses' absolute contributions.
- Likelihood: the mean over the units of log((count + 0.1) / samples in the class), plain and weighted by each
  unit's absolute contribution.
- Rarity: log(0.1 + Σ 1 / (1 + count)), about the log of the number of units that the class hardly uses.

Counts are those of the predicted class, the runner-up and all classes, so a linear model can form likelihood
ratios. For synapses, all but the contribution are also taken for the neurons that they start at. An empty
layer's features read 0, and the classifier sees the clean mean in their place. The last columns say whether the
predicted class and the runner-up have a class path.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from effpath.analysis.detection.counts import CountTables, DistinctUnits
from effpath.paths.batch import PathBatch
from effpath.paths.counts import Counts, Group
from effpath.paths.layers import compared
from effpath.paths.similarity import SMOOTHING, members, rows_by_group

ALL_CLASSES = 0
_AGAINST = {1: "predicted class", 2: "runner-up class", ALL_CLASSES: "all classes"}


class Column(NamedTuple):
    """A measure of the path of one ``rank``. It is taken ``against`` the class of a rank, or all classes."""

    layer: str
    rank: int
    unit: str
    measure: str
    against: int | None = None

    def __str__(self) -> str:
        against = "" if self.against is None else f", {_AGAINST[self.against]}"
        return f"{self.layer}, rank {self.rank}: {self.unit} {self.measure}{against}"


class _Comparison(NamedTuple):
    """The group that each sample of a batch is compared with."""

    rows: dict[Group | None, np.ndarray]
    member: np.ndarray  # 1 where the group counted the sample itself
    others: np.ndarray  # how many other samples it counted


class Features:
    """The columns of a detector's feature array. The last ones say which ranks' classes have a class path."""

    def __init__(self, counts: Counts, measure: str, unit: str, ranks: tuple[int, ...]) -> None:
        self.ranks, self.layers = ranks, counts.header.layers.weighted
        self._tables, self._measure, self._unit = CountTables(counts), measure, unit
        self._units = ("synapse", "source") if (measure, unit) == ("counts", "synapse") else (unit,)
        self.columns = [column for each in product(self.layers, ranks) for column in self._columns(*each)]
        # In the paper's method the sizes only mark the empty layers.
        self.used = [i for i, c in enumerate(self.columns) if measure == "counts" or c.measure == "overlap"]
        self.evidence_layers = [self.columns[i].layer for i in self.used]
        self.names = [*map(str, self.columns), *(f"{_AGAINST[rank]} has a class path" for rank in ranks)]

    def _columns(self, layer: str, rank: int) -> Iterator[Column]:
        yield from (Column(layer, rank, unit, "size") for unit in self._units)
        if self._measure == "overlap":
            yield Column(layer, rank, self._unit, "overlap", rank)
            return
        yield Column(layer, rank, self._unit, "contribution")
        measures = ("likelihood", "weighted likelihood", "rarity")
        for unit, against, measure in product(self._units, (*self.ranks, ALL_CLASSES), measures):
            yield Column(layer, rank, unit, measure, against)

    def __call__(self, paths: Sequence[PathBatch]) -> np.ndarray:
        """The features of one batch, from its paths of each rank. What cannot be measured is 0."""
        comparisons = self._comparisons(paths)
        values: dict[Column, np.ndarray] = {}
        for layer in self.layers:
            values |= self._of_layer(layer, paths, comparisons)
        known = [comparisons[rank].others > 0 for rank in self.ranks]
        features = np.column_stack([*(values[column] for column in self.columns), *known])
        features[:, : len(self.columns)][self._undefined(features)] = 0
        return features

    def known(self, features: np.ndarray) -> np.ndarray:
        """Which samples' predicted class has a class path."""
        return features[:, len(self.columns)] > 0

    def evidence(self, features: np.ndarray) -> np.ndarray:
        """The columns for a classifier, with NaN for what it is to leave out."""
        return np.where(self._undefined(features), np.nan, features[:, : len(self.columns)])[:, self.used]

    def _undefined(self, features: np.ndarray) -> np.ndarray:
        """All measures but the size need a layer that isn't empty, and a class that has a class path."""
        places = {column: place for place, column in enumerate(self.columns)}
        undefined = np.zeros((len(features), len(places)), bool)
        for column, place in places.items():
            if column.measure != "size":
                undefined[:, place] = features[:, places[Column(*column[:3], "size")]] == 0
            if column.against in self.ranks:
                undefined[:, place] |= features[:, len(places) + self.ranks.index(column.against)] == 0
        return undefined

    def _comparisons(self, paths: Sequence[PathBatch]) -> dict[int, _Comparison]:
        counts, comparisons = self._tables.counts, {}
        samples = counts.header.samples
        for rank, batch in zip(self.ranks, paths):
            compared(counts.header.layers, batch.layers, self._unit, None)
            groups = batch.samples.target.tolist()
            rows = {group: found for group, found in rows_by_group(groups).items() if group in samples}
            member = members(counts, paths[0], rows)
            others = np.array([samples.get(group, 0) for group in groups]) - member
            comparisons[rank] = _Comparison(dict(rows.items()), member, others)
        member = np.sum([each.member for each in comparisons.values()], 0)
        everyone = _Comparison({None: np.arange(len(member))}, member, sum(samples.values()) - member)
        return comparisons | {ALL_CLASSES: everyone}

    def _of_layer(
        self, layer: str, paths: Sequence[PathBatch], comparisons: dict[int, _Comparison]
    ) -> dict[Column, np.ndarray]:
        by_unit = {self._unit: [DistinctUnits.of(batch, layer, self._unit) for batch in paths]}
        if "source" in self._units:
            source_size = paths[0].layers.named(layer).source_size
            by_unit["source"] = [synapses.sources(source_size) for synapses in by_unit["synapse"]]
        values = {}
        for unit, by_rank in by_unit.items():
            for rank, units in zip(self.ranks, by_rank):
                size, weight = units.total(), units.total(units.contribution)
                values[Column(layer, rank, unit, "size")] = np.log1p(size)
                values[Column(layer, rank, unit, "contribution")] = np.log(np.where(weight > 0, weight, 1))
                # A profiled sample added its rank-1 path to the counts, and is scored without it.
                own = units.count_in(by_rank[0]) if comparisons[ALL_CLASSES].member.any() else None
                for against in [rank] if self._measure == "overlap" else comparisons:
                    rows, member, others = comparisons[against]
                    counts = self._tables.look_up(layer, unit, units, rows)
                    if own is not None:
                        counts = (counts - own * member[units.row]).clip(min=0)
                    for measure, value in self._measures(units, counts, others, size, weight):
                        values[Column(layer, rank, unit, measure, against)] = value
        return values

    def _measures(
        self,
        units: DistinctUnits,
        counts: np.ndarray,
        samples: np.ndarray,
        size: np.ndarray,
        weight: np.ndarray,
    ) -> Iterator[tuple[str, np.ndarray]]:
        if self._measure == "overlap":
            yield "overlap", units.total(counts > 0) / size.clip(min=1)
            return
        logs, log_samples = np.log(counts + SMOOTHING), np.log(samples.clip(min=1))
        yield "likelihood", units.total(logs) / size.clip(min=1) - log_samples
        weighted = units.total(logs * units.contribution) / np.where(weight > 0, weight, 1)
        yield "weighted likelihood", weighted - log_samples
        # A sum, unlike the means above, lets a handful of unheard-of units stand out among thousands.
        yield "rarity", np.log(SMOOTHING + units.total(1 / (1 + counts)))
