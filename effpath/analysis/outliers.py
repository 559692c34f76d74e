"""The samples that a model treats unlike the rest of their class, and the clusters within a class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.preprocessing import normalize

from effpath.analysis.usage import Kind, usage
from effpath.kernels.select import Array
from effpath.paths.counts import group_keys
from effpath.paths.similarity import rows_by_group


def outliers(
    found: Any, groups: Any = None, *, unit: Kind | None = None, layers: Sequence[str] | None = None
) -> Array:
    """For each sample, how unlike the others of its target it is. No trusted data is needed."""
    profiles, members = _profiles(found, groups, unit, layers)
    result = np.full(profiles.shape[0], np.nan)
    for rows in members:
        if len(rows) > 1:
            mine = profiles[rows]
            total = np.asarray(mine.sum(0, dtype=np.float64))
            own, shared = mine.multiply(mine).sum(1), mine @ total
            lengths = np.sqrt(own * (total @ total - 2 * shared + own).clip(min=0))
            result[rows] = 1 - (shared - own) / np.where(lengths > 0, lengths, np.inf)
    return result


def clusters(
    found: Any,
    groups: Any = None,
    *,
    count: int = 2,
    unit: Kind | None = None,
    layers: Sequence[str] | None = None,
) -> Array:
    """For each sample, its cluster among the samples of its target. 0 is the largest."""
    profiles, members = _profiles(found, groups, unit, layers)
    result = np.zeros(profiles.shape[0], np.int64)
    for rows in members:
        if len(rows) > count:
            points = TruncatedSVD(min(10, profiles.shape[1]), random_state=0).fit_transform(profiles[rows])
            labels = KMeans(count, n_init=10, random_state=0).fit_predict(points)
            result[rows] = np.argsort(-np.bincount(labels), kind="stable").argsort()[labels]
    return result


def _profiles(
    found: Any, groups: Any, unit: Kind | None, layers: Any
) -> tuple[sparse.csr_array, list[Array]]:
    used = usage(found, unit or "weight", layers)
    profiles = sparse.hstack([normalize(used.values(units)) for units in used.units], format="csr")
    members = rows_by_group(group_keys(used.targets if groups is None else groups, used.samples))
    return sparse.csr_array(profiles), list(members.values())
