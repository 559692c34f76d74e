"""Comparing class with class, and sample with class."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths import keys
from effpath.paths.batch import PathBatch
from effpath.paths.compatibility import mismatches
from effpath.paths.counts import Counts, Group
from effpath.paths.layers import compared
from effpath.paths.relevance import as_counted
from effpath.paths.sample import SamplePaths
from effpath.paths.tally import LAYER_SHIFT, MEMBERS, Sum, Tally, local, member_keys

SMOOTHING = 0.1
"""What the likelihood adds to every count, so that an unseen unit has a finite cost."""
_FEW_CLASSES = 12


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


class SomeClasses(Counts):
    """The counts of some classes only, so that a thousand empty ones cost nothing."""

    def __init__(self, counts: Counts, groups: list[Group]) -> None:
        self._all, self.header = counts, counts.header.only(groups)

    def read(self, group: Group, unit: str) -> Tally:
        return self._all.read(group, unit)

    def read_layer(self, group: Group, unit: str, layer: int) -> Tally:
        return self._all.read_layer(group, unit, layer)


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
    if not mismatches(replace(origin, direction=batch.origin.direction), batch.origin):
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
    return scores(counts, paths, groups, unit)[measure]


def scores(counts: Counts, paths: SamplePaths, groups: list[Group], unit: str) -> dict[str, Similarity]:
    """Both measures of each path against its group, for the price of one."""
    header = counts.header
    layers = list(header.layers.weighted)
    overlap, likelihood = np.empty((2, len(paths), len(layers)))
    sizes = np.empty(overlap.shape, np.int64)
    both = {
        "overlap": Similarity(overlap, sizes, layers),
        "likelihood": Similarity(likelihood, sizes, layers),
    }
    if not len(paths):
        return both
    for batch in paths.batches:
        compared(header.layers, batch.layers, unit, None)
    own = np.concatenate(
        [members(counts, batch, rows_by_group(groups[span])) for batch, span in paths.spans()]
    )
    others = np.array([header.samples[group] for group in groups]) - own
    logs = np.log(np.arange(others.max() + 2) + SMOOTHING)
    log_others, rows = np.log(np.where(others > 0, others, np.nan)), rows_by_group(groups)
    batches = list(map(as_counted, paths.batches))
    for i, layer in enumerate(layers):  # all samples at once, so that a file's counts are read only once
        each_offsets, each_units = zip(*(batch.units(layer, unit) for batch in batches))
        sizes[:, i] = np.concatenate(list(map(np.diff, each_offsets)))
        offsets = np.concatenate([[0], sizes[:, i].cumsum()])
        found = unit_counts(counts, layer, unit, offsets, np.concatenate(each_units), rows)
        shares, mean_log = keys.row_means(offsets, found, own, logs)
        overlap[:, i], likelihood[:, i] = np.where(others > 0, shares, np.nan), mean_log - log_others
    return both


def jaccard(first: Counts, second: Counts, unit: str, *layers: str | None) -> Array:
    """[class of the first, class of the second], over some layers together. ``None`` is all weighted ones."""
    both = either = np.zeros((len(first.header.samples), len(second.header.samples)))
    for name in (
        n for each in layers for n in compared(first.header.layers, second.header.layers, unit, each)
    ):
        shared, mine, theirs = shared_units(first, second, unit, name)
        both, either = both + shared, either + mine[:, None] + theirs - shared
    return both / np.where(either, either, np.nan)


def shared_units(first: Counts, second: Counts, unit: str, layer: str) -> tuple[Array, Array, Array]:
    """In one layer: how many units each two classes share, and how many each class of either side has."""
    sides = [first] if first is second else [first, second]
    rows = [
        c.read_layer(group, unit, c.header.layers.index(layer)) for c in sides for group in c.header.samples
    ]
    sets = [Tally(local(each), np.ones(len(each.keys), np.int32)) for each in rows]
    sizes = np.array([len(each.keys) for each in sets])
    shared = _shared_by_pairs(sets) if len(sets) <= _FEW_CLASSES else _shared_by_product(sets)
    np.fill_diagonal(shared, sizes)
    left, right = slice(len(first.header.samples)), slice(len(rows) - len(second.header.samples), None)
    return shared[left, right], sizes[left], sizes[right]


def _shared_by_pairs(sets: list[Tally]) -> Array:
    shared = np.zeros((len(sets), len(sets)))
    for (i, one), (j, other) in itertools.combinations(enumerate(sets), 2):
        shared[i, j] = shared[j, i] = len(one.keys) + len(other.keys) - len(one.union(other).keys)
    return shared


def _shared_by_product(sets: list[Tally]) -> Array:
    """From a table of which set holds which unit. The diagonal lacks the units that only one set holds."""
    from scipy import sparse

    every = Sum(sets).total()
    every = every.where(every.counts > 1)
    listed = np.concatenate([each.keys for each in sets])
    column = np.empty(len(listed), np.int32)
    offsets = np.cumsum([0, *(len(each.keys) for each in sets)])
    numbers = np.arange(1, len(every.keys) + 1, dtype=np.int32)
    keys.look_up(offsets, listed, np.arange(len(sets)), every.keys, numbers, 0, column)
    kept = np.flatnonzero(column)
    entries = np.ones(len(kept), np.int32), column[kept] - 1, kept.searchsorted(offsets)
    table = sparse.csr_array(entries, shape=(len(sets), len(numbers))).tocsc()
    common = every.counts > max(
        4, len(sets) // 32
    )  # a unit that many classes hold is cheaper in a dense product
    rare = table[:, ~common]
    shared = (rare @ rare.T).toarray().astype(np.float64)
    dense, step = np.flatnonzero(common), max(1, (1 << 24) // len(sets))
    for low in range(0, len(dense), step):
        block = table[:, dense[low : low + step]].astype(np.float32).toarray()
        shared += block @ block.T
    return shared
