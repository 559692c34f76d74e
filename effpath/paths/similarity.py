"""Comparing class with class, and sample with class."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from effpath.kernels.select import Array
from effpath.paths import keys
from effpath.paths.batch import PathBatch
from effpath.paths.counts import Counts, Group
from effpath.paths.layers import compared
from effpath.paths.sample import SamplePaths
from effpath.paths.tally import LAYER_SHIFT, MEMBERS, local, member_keys

SMOOTHING = 0.1
"""What the likelihood adds to every count, so that an unseen unit has a finite cost."""


@dataclass(frozen=True, eq=False)
class Similarity:
    """How like its class each sample's path is."""

    values: Array
    """[sample, layer]. NaN where the sample's layer is empty, or the class has no other sample."""
    sizes: Array
    """[sample, layer]: how many units the sample has there."""
    layers: list[str]

    @property
    def overall(self) -> Array:
        """For each sample, the measure over the units of all weighted layers together."""
        sizes = np.where(np.isnan(self.values), 0, self.sizes)
        total = sizes.sum(1)
        return np.nansum(self.values * sizes, axis=1) / np.where(total, total, np.nan)

    def __repr__(self) -> str:
        return f"<Similarity: {len(self.values):,} samples, {len(self.layers)} layers>"


def rows_by_group(groups: Sequence[Group]) -> dict[Group, Array]:
    rows = defaultdict(list)
    for row, group in enumerate(groups):
        rows[group].append(row)
    return {group: np.array(found) for group, found in rows.items()}


def members(counts: Counts, batch: PathBatch, rows: dict[Group, Array]) -> Array:
    """1 for each sample whose own path is among its group's counts, and else 0."""
    own = np.zeros(len(batch), np.int64)
    origin = counts.header.origin
    if origin.fingerprint.startswith("mixed"):
        origin = replace(origin, fingerprint=batch.origin.fingerprint)
    if not replace(origin, direction=batch.origin.direction).differences(batch.origin):
        identities = member_keys(batch.samples)
        for group, mine in rows.items():
            own[mine] = counts.read_layer(group, MEMBERS, 0).has(identities[mine])
        as_counted = replace(batch, origin=replace(batch.origin, direction=origin.direction))
        own *= batch.directions == as_counted.directions  # the other direction gives another path
    return own


def unit_counts(
    counts: Counts, layer: str, unit: str, offsets: Array, units: Array, rows: dict[Group, Array]
) -> Array:
    """For each of a layer's ``units``, its count in its sample's group."""
    number, found = counts.header.layers.index(layer), np.zeros(len(units), np.int32)
    for group, mine in rows.items():
        if (offsets[mine + 1] > offsets[mine]).any():
            tally = counts.read_layer(group, unit, number)
            keys.look_up(offsets, units, mine, tally.keys, tally.counts, number << LAYER_SHIFT, found)
    return found


def score(counts: Counts, paths: SamplePaths, groups: list[Group], unit: str, measure: str) -> Similarity:
    if measure not in ("overlap", "likelihood"):
        raise ValueError(f'measure must be "overlap" or "likelihood", not {measure!r}.')
    header = counts.header
    layers = header.layers.weighted
    values, sizes = np.empty((len(paths), len(layers))), np.empty((len(paths), len(layers)), np.int64)
    if not len(paths):
        return Similarity(values, sizes, list(layers))
    for batch in paths.batches:
        compared(header.layers, batch.layers, unit, None)
    own = np.concatenate(
        [members(counts, batch, rows_by_group(groups[span])) for batch, span in paths.spans()]
    )
    others = np.array([header.samples[group] for group in groups]) - own
    logs = np.log(np.arange(others.max() + 2) + SMOOTHING)
    log_others, rows = np.log(np.where(others > 0, others, np.nan)), rows_by_group(groups)
    for i, layer in enumerate(layers):  # all samples at once, so that a file's counts are read only once
        each_offsets, each_units = zip(*(batch.units(layer, unit) for batch in paths.batches))
        sizes[:, i] = np.concatenate(list(map(np.diff, each_offsets)))
        offsets = np.concatenate([[0], sizes[:, i].cumsum()])
        found = unit_counts(counts, layer, unit, offsets, np.concatenate(each_units), rows)
        overlap, mean_log = keys.row_means(offsets, found, own, logs)
        values[:, i] = (
            np.where(others > 0, overlap, np.nan) if measure == "overlap" else mean_log - log_others
        )
    return Similarity(values, sizes, list(layers))


def jaccard(first: Counts, second: Counts, unit: str, layer: str | None) -> Array:
    both = either = np.zeros((len(first.header.samples), len(second.header.samples)))
    for name in compared(first.header.layers, second.header.layers, unit, layer):
        shared, mine, theirs = shared_units(first, second, unit, name)
        both, either = both + shared, either + mine[:, None] + theirs - shared
    return both / np.where(either, either, np.nan)


def shared_units(first: Counts, second: Counts, unit: str, layer: str) -> tuple[Array, Array, Array]:
    """In one layer: how many units each two classes share, and how many each class of either side has."""
    from scipy import sparse

    sides = [first] if first is second else [first, second]
    rows = [
        local(c.read_layer(group, unit, c.header.layers.index(layer)))
        for c in sides
        for group in c.header.samples
    ]
    sizes = np.array(list(map(len, rows)))
    _, column, holders = np.unique(np.concatenate(rows), return_inverse=True, return_counts=True)
    offsets = np.concatenate([[0], sizes.cumsum()])
    table = sparse.csr_array(
        (np.ones(len(column), np.int32), column, offsets), shape=(len(rows), len(holders))
    ).tocsc()
    left, right = slice(len(first.header.samples)), slice(len(rows) - len(second.header.samples), None)
    common = holders > max(16, len(rows) // 32)  # a unit that many classes hold is cheaper in a dense product
    rare = table[:, ~common]
    shared = (rare @ rare.T).toarray().astype(np.float64)
    dense, step = np.flatnonzero(common), max(1, (1 << 24) // len(rows))
    for low in range(0, len(dense), step):
        block = table[:, dense[low : low + step]].astype(np.float32).toarray()
        shared += block @ block.T
    return shared[left, right], sizes[left], sizes[right]
