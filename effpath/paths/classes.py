"""Class paths: one for each group of samples, and the measures between them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from html import escape
from typing import Any, Literal

import numpy as np

from effpath.core.errors import NotRecordedError
from effpath.core.fingerprints import content_digest
from effpath.core.selection import Selection
from effpath.kernels.jit import Array
from effpath.paths import similarity
from effpath.paths.batch import Origin
from effpath.paths.class_files import StoredCounts, save_counts
from effpath.paths.class_path import ClassPath, check_kept
from effpath.paths.compatibility import MODEL, mismatches
from effpath.paths.counts import Counter, Counts, Group, Grouping, Header, group_keys, merged_jobs
from effpath.paths.examples import Examples
from effpath.paths.layers import UNITS, Unit
from effpath.paths.results import ByClass
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.similarity import Similarity
from effpath.paths.tally import Sum
from effpath.store.files import IfExists
from effpath.store.reading import Reader


def _grouping(keys: list[Group], paths: SamplePaths) -> Grouping:
    rows = [row for row, key in enumerate(keys) if type(key) is int]
    numbers = [keys[row] for row in rows]
    known = (paths.labels, paths.targets, paths.predicted)
    return "like classes" if any(each[rows].tolist() == numbers for each in known) else "numbers"


class ClassPaths(ByClass[ClassPath]):
    """A mapping from each class, or group, to its ``ClassPath``. From a file, each is read when it is used."""

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        self.header: Header = counts.header

    @staticmethod
    def from_paths(
        paths: Iterable[SamplePath],
        groups: Iterable[Any] | None = None,
        *,
        units: Sequence[Unit] = UNITS,
        mixed_weights: bool = False,
    ) -> ClassPaths:
        """Count sample paths by group: a whole number or a string for each path, by default its target.

        Numbers take the classes' names if they are the paths' labels, targets or predictions.
        The paths must come from the same weights, unless ``mixed_weights`` allows those of a training run.
        """
        paths = SamplePaths.of(paths)
        keys = group_keys(paths.targets if groups is None else groups, len(paths))
        if not len(paths):
            raise ValueError("There are no paths to count.")
        counter = Counter(units, grouping="classes" if groups is None else _grouping(keys, paths))
        mixture = "mixed " + content_digest([batch.origin.fingerprint for batch in paths.batches]).hex()
        for batch, span in paths.spans():
            if mixed_weights:
                batch = replace(batch, origin=replace(batch.origin, fingerprint=mixture))
            counter.add(batch, keys[span])
        return ClassPaths(counter)

    def __getitem__(self, group: Any) -> ClassPath:
        header = self.header
        key = header.key(group)
        read = partial(self.counts.read, key)
        return ClassPath(
            header.name(key), header.samples[key], header.layers, header.units, read, origins=self.origins
        )

    def __iter__(self) -> Iterator[Group]:
        return iter(self.header.samples)

    def __len__(self) -> int:
        return len(self.header.samples)

    @property
    def names(self) -> list[str]:
        return [self.header.name(key) for key in self]

    @property
    def samples(self) -> Array:
        """How many paths each class counted."""
        return np.array(list(self.header.samples.values()))

    @property
    def seen(self) -> Array:
        """How many samples of each class ``profile`` met, wrongly predicted ones included."""
        return np.array([self.header.seen[key] for key in self])

    @property
    def layers(self) -> list[str]:
        return list(self.header.layers.numbers)

    @property
    def weighted_layers(self) -> list[str]:
        return list(self.header.layers.weighted)

    @property
    def units(self) -> tuple[Unit, ...]:
        return self.header.units

    @property
    def select(self) -> Selection:
        return self.header.origin.select

    @property
    def origins(self) -> list[Origin]:
        return [self.header.origin]

    @cached_property
    def examples(self) -> Examples:
        """For each channel and head, the samples in whose paths it fired most."""
        if found := self.counts.examples():
            return found
        raise NotRecordedError(
            "These class paths keep no examples. Profile with examples=8, or use effpath.Examples.from_paths(paths)."
        )

    def density(self, *, unit: Unit | None = None, layer: str | None = None) -> Array:
        """Each class's density: in one layer, or over all weighted layers."""
        unit = self.header.layers.unit_or_default(unit)
        check_kept(unit, self.units)
        layers = self.header.layers
        numbers = [layers.index(name) for name in (layers.weighted if layer is None else (layer,))]
        total = sum(layers[number].total(unit) for number in numbers)
        return np.array([self.counts.sizes(key, unit)[numbers].sum() for key in self]) / (total or np.nan)

    def union(self) -> ClassPath:
        """The path of all classes together."""
        header, read = self.header, self.counts.read
        return ClassPath(
            "all classes",
            int(self.samples.sum()),
            header.layers,
            header.units,
            lambda unit: Sum(read(key, unit) for key in header.samples).total(),
            origins=self.origins,
        )

    def jaccard(
        self, other: ClassPaths | None = None, *, unit: Unit | None = None, layer: str | None = None
    ) -> Array:
        """The Jaccard index of each two classes' unions: in one layer, or over all weighted layers.

        Rows are these classes, and columns those of ``other``, by default these again. Two empty paths give NaN.
        """
        unit = self.header.layers.unit_or_default(unit)
        other = self if other is None else other
        for each in (self, other):
            check_kept(unit, each.units)
        return similarity.jaccard(self.counts, other.counts, unit, layer)

    def similarity(
        self,
        paths: SamplePath | Iterable[SamplePath],
        *,
        unit: Unit | None = None,
        measure: Literal["overlap", "likelihood"] = "overlap",
        against: Any = None,
    ) -> Similarity:
        """How like a class each sample's path is, in each weighted layer.

        ``"overlap"`` is the share of the sample's units that lie in the class's union. ``"likelihood"`` is the
        mean of log((count + 0.1) / samples in the class) over them. ``against`` is a class, or one for each
        path, and by default each path's target. A sample that the class counted is scored without itself.
        """
        unit = self.header.layers.unit_or_default(unit)
        check_kept(unit, self.units)
        paths = SamplePaths.of(paths)
        mixed = MODEL if self.header.origin.fingerprint.startswith("mixed") else ()
        if found := mismatches(self, paths, ("direction", "against", *mixed)):
            warnings.warn(f"The class paths and these paths differ in {'; '.join(found)}.", stacklevel=2)
        if against is not None and np.ndim(against) == 0:
            against = [against] * len(paths)
        keys = [
            self.header.key(each)
            for each in group_keys(paths.targets if against is None else against, len(paths))
        ]
        return similarity.score(self.counts, paths, keys, unit, measure)

    def merge(
        self, *others: ClassPaths, out: str | os.PathLike[str] | None = None, if_exists: IfExists = "error"
    ) -> ClassPaths:
        """Add the counts of other jobs with the same model and settings. With ``out``, class by class on disk."""
        if wrong := [each for each in others if not isinstance(each, ClassPaths)]:
            raise TypeError(f"merge takes class paths, each as an argument, not a {type(wrong[0]).__name__}.")
        merged = ClassPaths(merged_jobs([self.counts, *(each.counts for each in others)]))
        if out is None:
            return ClassPaths(Counter.holding(merged.counts))
        merged.save(out, if_exists=if_exists)
        return ClassPaths(StoredCounts(Reader(out)))

    def save(self, file: str | os.PathLike[str], *, if_exists: IfExists = "error") -> None:
        """Write to HDF5. An existing file is refused, or with ``"replace"`` swapped for a whole one."""
        save_counts(self.counts, file, if_exists)

    def close(self) -> None:
        """Close the file that the paths are read from, if there is one."""
        self.counts.close()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ClassPaths):
            return NotImplemented
        mine, theirs = ((each.select, each.against, each.task, each.header.seen) for each in (self, other))
        return mine == theirs and all(self[key] == other[key] for key in self)

    def _repr_html_(self) -> str:
        """In a notebook: the first classes that have a path. Only those are read."""
        unit, filled = self.units[0], [key for key, samples in self.header.samples.items() if samples]
        rows = "".join(
            f'<tr><td style="text-align:left">{escape(path.name)}</td><td>{path.samples:,}</td>'
            f"<td>{path.size(unit=unit):,}</td><td>{100 * path.density(unit=unit):.3g}%</td></tr>"
            for path in map(self.__getitem__, filled[:20])
        )
        head = (
            f'<tr><th style="text-align:left">class</th><th>samples</th><th>{unit}s</th><th>density</th></tr>'
        )
        rest = f"{len(filled):,} classes have a path" + ("; these are the first 20." if filled[20:] else ".")
        return f"<b>{escape(repr(self))}</b><table>{head}{rows}</table>{rest}"

    def __repr__(self) -> str:
        return (
            f"<ClassPaths: {len(self):,} classes, {self.samples.sum():,} samples, "
            f"{len(self.weighted_layers)} weighted layers, {self.select}{self.header.origin.question}>"
        )
