"""The samples that a model treats unlike the rest of their class, and the clusters within a class."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.covariance import ShrunkCovariance
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.preprocessing import StandardScaler, normalize

from effpath.analysis.groups.usage import Kind, of_samples, usage
from effpath.kernels.jit import Array
from effpath.paths.counts import group_keys
from effpath.paths.sample import SamplePaths
from effpath.paths.similarity import rows_by_group

CORE = 0.7
"""The share of a class, its most typical samples, that each sample is compared with."""
ROUNDS = 4
COMPONENTS = 15
MOST_CHANNELS = 2000
"""Of relevance paths, the sizes of so many channels' effects are compared, the largest. Their angle takes all."""
CLUSTERED = 50
"""From this many samples on, the search for a class's core begins at the larger of two clusters."""


def outliers(
    found: Any, groups: Any = None, *, unit: Kind | None = None, layers: Sequence[str] | None = None
) -> Array:
    """For each sample, how unlike the others of its target it is. No trusted data is needed.

    0 is typical of the class, and the unit is the class's median deviation from that, so classes compare. A
    sample that is alone in its class gets NaN. To audit a data set, explain each sample's own label.

    Args:
        found: The paths or the circuits of samples.
        groups: A whole number or a string for each sample, in place of its target.
        unit: ``"channel"``, ``"head"`` or ``"weight"``. By default weights for the paths of the paper's walk, and
            otherwise all units, by their effects.
        layers: The layers to look at, by default all.
    """
    found = of_samples(found)
    result = np.full(len(found), np.nan)
    for rows, values in _by_group(found, groups, unit, layers):
        if len(rows) < 2:
            continue
        # Poisoned samples are so alike that they would seem the most typical of a core that began with them.
        start = _clustered(abs(values), 2 if len(rows) >= CLUSTERED else 1) == 0
        if _by_walk(found):
            result[rows] = _against_core(_rarity, values, start)
            continue
        if not values.shape[1]:  # no neuron has an effect
            result[rows] = 0
            continue
        measures = [_against_core(_angle, normalize((values + abs(values)) / 2), start)]
        if sparse.issparse(values):
            values = values[:, np.argsort(-abs(values).sum(0), kind="stable")[:MOST_CHANNELS]].toarray()
        if len(rows) >= 10 and np.ptp(np.abs(values), axis=0).any():
            measures.append(_against_core(_distance, _sizes(values), start))
        result[rows] = np.mean(measures, axis=0)
    return result


def clusters(
    found: Any,
    groups: Any = None,
    *,
    count: int = 2,
    unit: Kind | None = None,
    layers: Sequence[str] | None = None,
) -> Array:
    """For each sample, its cluster among the samples of its target. 0 is the largest, 1 the next, and so on.

    Each class is split into ``count`` clusters by k-means, whether or not it has so many kinds of sample. The
    other arguments are those of ``outliers``.
    """
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"count is the number of clusters in each class: 1 or more, not {count!r}.")
    found = of_samples(found)
    result = np.zeros(len(found), np.int64)
    for rows, values in _by_group(found, groups, unit, layers):
        result[rows] = _clustered(values, count)
    return result


def _clustered(values: Any, count: int) -> Array:
    """Each row's cluster, numbered by size. The order of the rows plays no part."""
    if count == 1 or not values.shape[1] or not (values[1:] != values[:-1]).sum():
        return np.zeros(values.shape[0], np.int64)
    points = normalize(values)
    order = np.argsort(points @ np.random.default_rng(0).random(points.shape[1]))
    points = points[order]
    if points.shape[1] > COMPONENTS:
        points = TruncatedSVD(COMPONENTS, random_state=0).fit_transform(points)
    points = points.toarray() if sparse.issparse(points) else points
    most = min(count, len(np.unique(points.round(6), axis=0)))
    labels = KMeans(most, n_init=10, random_state=0).fit_predict(points)
    return np.argsort(-np.bincount(labels), kind="stable").argsort()[labels][order.argsort()]


def _by_group(found: Any, groups: Any, unit: Kind | None, layers: Any) -> Iterator[tuple[Array, Any]]:
    """Each group's rows, and its values [sample, unit]. For paths they are sparse, and only the units in use."""
    paths = isinstance(found, SamplePaths)
    used = usage(found, unit or ("weight" if _by_walk(found) else None), layers)
    parts = [used.values(units) for units in used.units]
    values = sparse.hstack(parts, format="csr") if paths else np.hstack(parts)
    for rows in rows_by_group(group_keys(found.targets if groups is None else groups, len(found))).values():
        mine = values[rows]
        if paths:  # indexing by columns would pass over every weight of the model
            mine.eliminate_zeros()
            in_use, columns = np.unique(mine.indices, return_inverse=True)
            mine = sparse.csr_array((mine.data, columns, mine.indptr), (len(rows), len(in_use)))
        yield rows, mine


def _by_walk(found: Any) -> bool:
    return isinstance(found, SamplePaths) and not found.batches[0].layers.by_relevance


def _against_core(measure: Callable[[Any, Array], Array], values: Any, core: Array) -> Array:
    """A measure of oddness, taken against ever more typical samples, so that many odd ones cannot hide each other."""
    for _ in range(ROUNDS):
        oddness = measure(values, core).round(9)
        core = oddness <= np.sort(oddness)[math.ceil(CORE * len(core)) - 1]
    deviation = oddness - np.median(oddness)
    return deviation / (np.median(np.abs(deviation)) or np.abs(deviation).mean() or 1)


def _rarity(on_path: sparse.csr_array, core: Array) -> Array:
    """Minus the summed root of how often the core's other paths have each of a path's units.

    It is divided by a power of the path's size. At 1, small paths would seem typical, and at 1/2 large ones.
    """
    counts, others = on_path.T @ core.astype(float), core.sum()
    inside, outside = np.sqrt((counts - 1).clip(min=0) / (others - 1)), np.sqrt(counts / others)
    return -np.where(core, on_path @ inside, on_path @ outside) / on_path.sum(1).clip(min=1) ** 0.8


def _angle(directions: Array, core: Array) -> Array:
    """Minus the mean cosine to the core's other samples."""
    own = core * (directions.sum(1) > 0)
    return -(directions @ directions[core].sum(0) - own) / (core.sum() - core)


def _sizes(effects: Array) -> Array:
    """The main ways in which the sizes of a class's effects vary, on a logarithmic scale."""
    sizes = np.abs(effects[:, effects.any(0)])
    logs = StandardScaler().fit_transform(np.log(sizes + sizes.mean(0)))
    return PCA(min(COMPONENTS, len(logs) // 10, logs.shape[1]), random_state=0).fit_transform(logs)


def _distance(points: Array, core: Array) -> Array:
    """Mahalanobis's distance to the core."""
    return np.sqrt(ShrunkCovariance(shrinkage=0.01).fit(points[core]).mahalanobis(points).clip(min=0))
