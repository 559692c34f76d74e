"""The Jaccard index that two groups of samples would have if they were of one kind.

Pool the samples, and deal them out at random into groups of the same two sizes, as a permutation test does. The
union stays as it is, and the chance that both groups get a unit follows from its count. So the mean index of all
such deals is exact, and needs only the counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from effpath.kernels.jit import Array
from effpath.paths.counts import Counts, Group
from effpath.paths.tally import Tally, local

_Z = 1.96


class NoiseFloor(NamedTuple):
    """A Jaccard index, the mean index of random deals of its samples, and a range that holds most of those."""

    jaccard: float
    floor: float
    low: float
    high: float

    @property
    def differ(self) -> bool:
        return self.jaccard < self.low - 1e-9


def missed(samples: int, counts: Array, drawn: Array | float) -> Array:
    """The chance that none of ``drawn`` samples has a unit that ``counts`` of all have: C(n - k, m) / C(n, m)."""
    left = samples - counts - drawn + 1
    logs = gammaln(samples - counts + 1) - gammaln(np.where(left > 0, left, 1)) - gammaln(samples + 1)
    return np.exp(np.where(left > 0, logs + gammaln(samples - drawn + 1), -np.inf))


def dealt(frequencies: Array, first: int, second: int) -> tuple[float, float, float]:
    """The mean index of random groups of two sizes, and its interval. ``frequencies[k]`` units are on k paths."""
    samples, smaller, counts = first + second, min(first, second), np.flatnonzero(frequencies)
    if not smaller or not len(counts):
        return np.nan, np.nan, np.nan
    shares = frequencies[counts] / frequencies.sum()

    def in_both(drawn: float) -> Array:
        return (1 - missed(samples, counts, drawn) - missed(samples, counts, samples - drawn)).clip(0, 1)

    chances = in_both(smaller)
    mean = shares @ chances
    # Units come in whole paths, and a group that is dealt poor ones acts as a smaller group would. Counts do not
    # record how much paths vary in what they add, so that coefficient of variation was fitted on two CNNs.
    variation = 0.5 * smaller**0.25
    poor = smaller * np.exp(-_Z * variation * np.sqrt(1 / smaller - 1 / samples))
    by_units = np.sqrt(shares @ (chances * (1 - chances)) / frequencies.sum())
    width = abs(mean - shares @ in_both(poor)) + _Z * by_units
    return float(mean), float(max(mean - width, 0)), float(min(mean + width, 1))


def halves(frequencies: Array, samples: int) -> tuple[float, float, float]:
    """A class's index with itself, between random halves of its samples, and its interval."""
    return dealt(frequencies, samples // 2, samples - samples // 2)


def frequencies_of(tally: Tally, samples: int) -> Array:
    """How many units are on 0 (not counted), 1, 2, ... of the paths."""
    return np.bincount(tally.counts, minlength=samples + 1)


def pair_floors(
    first: Counts, second: Counts, pairs: Sequence[tuple[Group, Group]], unit: str, layers: Sequence[str]
) -> tuple[list[NoiseFloor], Array]:
    """For pairs of a class of each side: the floor over ``layers`` together, and [layer, pair, field] in each."""
    sizes = [(first.header.samples[one], second.header.samples[other]) for one, other in pairs]
    pooled = [np.zeros(sum(each) + 1, np.int64) for each in sizes]
    shared, by_layer = np.zeros(len(pairs)), np.empty((len(layers), len(pairs), len(NoiseFloor._fields)))

    def read(counts: Counts, group: Group, layer: str) -> Tally:
        tally = counts.read_layer(group, unit, counts.header.layers.index(layer))
        return Tally(local(tally), tally.counts)

    def floor(both: float, frequencies: Array, pair: int) -> NoiseFloor:
        return NoiseFloor(float(both / (frequencies.sum() or np.nan)), *dealt(frequencies, *sizes[pair]))

    for row, layer in enumerate(layers):
        for pair, (one, other) in enumerate(pairs):
            mine, theirs = read(first, one, layer), read(second, other, layer)
            frequencies = frequencies_of(mine.union(theirs), sum(sizes[pair]))
            both = len(mine.keys) + len(theirs.keys) - frequencies.sum()
            by_layer[row, pair] = floor(both, frequencies, pair)
            shared[pair] += both
            pooled[pair] += frequencies
    return list(map(floor, shared, pooled, range(len(pairs)))), by_layer
