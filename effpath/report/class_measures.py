"""What the class paths say by themselves: how alike, how dense, and how saturated they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.counts import Counts
from effpath.paths.layers import Unit
from effpath.paths.noise_floor import missed
from effpath.paths.similarity import shared_units
from effpath.paths.tally import Sum, Tally

SATURATED = 0.05
"""A class path counts as saturated when less than this share of a further sample's units would be new."""
_GROWTH_POINTS = 40


@dataclass(frozen=True, eq=False)
class ClassMeasures:
    """The measures of one unit. A layer is a weighted layer, and a class is one that has a path."""

    unit: Unit
    samples: Array
    """[class]"""
    totals: Array
    """[layer]: how many units the model has."""
    sizes: Array
    """[class, layer]: how many units the class's union has."""
    uses: Array
    """[class, layer]: the sum of the counts."""
    together: Array
    """[layer]: how many units all classes have together."""
    jaccard: Array
    """[class, class], over all layers."""
    layer_jaccard: Array
    """[layer, class, class], for the classes that were chosen for it."""
    mean_jaccard: Array
    """[layer], over all pairs of classes."""
    frequencies: list[Array]
    """For each class, how many units were seen 0 (not counted), 1, 2, ... times."""

    @property
    def density(self) -> Array:
        """[class], over all layers."""
        return self.sizes.sum(1) / self.totals.sum()

    @property
    def sample_density(self) -> Array:
        """[layer]: the mean density of one sample's path."""
        return self.uses.sum(0) / self.samples.sum() / self.totals

    @property
    def novelty(self) -> Array:
        """[class]: the share of a sample's units that no other sample has (the Good-Turing estimate)."""
        return ratio(np.array([each[1] for each in self.frequencies]), self.uses.sum(1))

    def growth(self, row: int) -> tuple[Array, Array]:
        """Numbers of samples, and the expected size of the union of that many of a class's samples."""
        n, seen = int(self.samples[row]), self.frequencies[row]
        steps = np.concatenate([space(1, n, _GROWTH_POINTS // 2) for space in (np.linspace, np.geomspace)])
        drawn, counts = np.unique(np.rint(steps).astype(np.int64)), np.flatnonzero(seen)
        return drawn, (1 - missed(n, counts, drawn[:, None])) @ seen[counts]


def ratio(top: Array, bottom: Array) -> Array:
    """NaN where the bottom is 0."""
    return top / np.where(bottom, bottom, np.nan)


def mean_of_pairs(matrix: Array) -> float:
    """The mean above the diagonal, without the NaNs."""
    pairs = matrix[np.triu_indices(len(matrix), 1)]
    return float(ratio(np.nansum(pairs), np.isfinite(pairs).sum()))


def measure_classes(
    counts: Counts, unit: Unit, by_layer: Array, bar: Callable[..., Iterable[str]]
) -> ClassMeasures:
    """``by_layer`` lists the rows of the classes to keep a matrix of for every layer."""
    layers, groups = counts.header.layers, counts.header.samples
    sizes, uses = np.zeros((2, len(groups), len(layers.weighted)), np.int64)
    both, together, matrices, means = np.zeros((len(groups), len(groups))), [], [], []
    frequencies = [np.zeros(n + 1, np.int64) for n in groups.values()]
    for column, name in enumerate(bar(layers.weighted, desc=f"comparing {unit}s", unit="layer")):
        union = Sum()
        for row, group in enumerate(groups):
            tally = counts.read_layer(group, unit, layers.index(name))
            uses[row, column] = tally.counts.sum(dtype=np.int64)
            frequencies[row] += np.bincount(tally.counts, minlength=len(frequencies[row]))
            union.add(Tally(tally.keys, tally.counts))
        together.append(len(union.total().keys))
        shared, sizes[:, column], _ = shared_units(counts, counts, unit, name)
        matrix = _jaccard(shared, sizes[:, column])
        both += shared
        matrices.append(matrix[np.ix_(by_layer, by_layer)])
        means.append(mean_of_pairs(matrix))
    return ClassMeasures(
        unit=unit,
        samples=np.array(list(groups.values())),
        totals=np.array([layers.named(name).total(unit) for name in layers.weighted]),
        sizes=sizes,
        uses=uses,
        together=np.array(together),
        jaccard=_jaccard(both, sizes.sum(1)),
        layer_jaccard=np.array(matrices),
        mean_jaccard=np.array(means),
        frequencies=frequencies,
    )


def _jaccard(shared: Array, sizes: Array) -> Array:
    return ratio(shared, sizes[:, None] + sizes - shared)
