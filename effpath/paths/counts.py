"""Where class paths get their counts: from samples, from a file, or from several such sources added up."""

from __future__ import annotations

import operator
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, Literal

import numpy as np

from effpath.core.errors import MismatchError
from effpath.core.threads import in_threads
from effpath.paths.batch import Origin, PathBatch
from effpath.paths.compatibility import mismatches
from effpath.paths.examples import Examples
from effpath.paths.layers import POSITIONAL, UNITS, Layers, Unit, check_match, checked_unit
from effpath.paths.relevance import as_counted
from effpath.paths.tally import EMPTY, LAYER_SHIFT, MEMBERS, Sum, Tally, stored_units, tally_batch

Group = int | str
Grouping = Literal["classes", "like classes", "numbers"]
"""What whole numbers among the groups are: the model's classes, the caller's numbers where they were the paths'
labels or classes, or other numbers, such as folds."""
_WORTH_THREADS = 200_000


def checked_units(units: str | Iterable[str]) -> tuple[Unit, ...]:
    wanted = {checked_unit(unit) for unit in ([units] if isinstance(units, str) else units)}
    if not wanted:
        raise ValueError(f"units must name at least one of {', '.join(map(repr, UNITS))}.")
    return tuple(unit for unit in UNITS if unit in wanted)


def group_keys(groups: Any, samples: int) -> list[Group]:
    """One whole number or string for each sample."""
    if isinstance(groups, Mapping | Set) or getattr(groups, "ndim", 1) == 0 or isinstance(groups, int):
        raise TypeError(
            f"groups lists one group for each path, in order. It cannot be one {type(groups).__name__}."
        )
    listed = (
        groups.tolist()
        if hasattr(groups, "tolist")
        else [getattr(g, "item", lambda g=g: g)() for g in groups]
    )
    if len(listed) != samples:
        raise ValueError(f"There are {len(listed)} groups for {samples} paths: give one each.")
    if wrong := [each for each in listed if not isinstance(each, int | str)]:
        raise ValueError(f"A group is a whole number or a string, not {wrong[0]!r}.")
    return listed


def _ordered(counts: Mapping[Group, int]) -> dict[Group, int]:
    return dict(sorted(counts.items(), key=lambda item: (isinstance(item[0], str), item[0])))


@dataclass(frozen=True)
class Header:
    """Everything about some class paths but the counts of their units."""

    layers: Layers
    origin: Origin
    units: tuple[Unit, ...]
    samples: dict[Group, int]
    seen: dict[Group, int]
    grouping: Grouping = "classes"

    def name(self, group: Group) -> str:
        return str(group) if self.grouping == "numbers" else self._class_name(group)

    def _class_name(self, group: Group) -> str:
        is_class = type(group) is int and 0 <= group < self.origin.classes
        return self.origin.class_name(int(group)) if is_class else str(group)

    @cached_property
    def _by_name(self) -> dict[str, list[Group]]:
        named = defaultdict(list)
        for key in self.samples:
            for name in {self.name(key), self._class_name(key)}:  # who asks by a class's name means the class
                named[name].append(key)
        return dict(named)

    def key(self, group: Any) -> Group:
        """The group that an index or a class name stands for."""
        group = group.item() if hasattr(group, "item") else group
        is_mask = isinstance(group, bool) and bool not in map(type, self.samples)
        if group in self.samples and not is_mask:
            return group
        named = self._by_name.get(group, [])
        if len(named) != 1:
            some = ", ".join(map(repr, list(self.samples)[:10]))
            raise KeyError(
                f"There is no one class path for {group!r}. There are {len(self.samples)}: {some}."
            )
        return named[0]

    @property
    def layer_starts(self) -> np.ndarray:
        """The lowest key of each layer, and the end of the last."""
        return np.arange(len(self.layers) + 1) << LAYER_SHIFT

    def only(self, groups: Sequence[Group]) -> Header:
        samples, seen = ({key: counts[key] for key in groups} for counts in (self.samples, self.seen))
        return replace(self, samples=samples, seen=seen)

    def plus(self, other: Header) -> Header:
        """The header of two sets of counts added up, which must come from the same model and settings."""
        if differences := self._differences(other):
            raise MismatchError(
                f"These paths cannot be counted together. They differ in {'; '.join(differences)}."
            )
        check_match(self.layers, other.layers, not POSITIONAL.isdisjoint(self.units))
        samples, seen = dict(self.samples), dict(self.seen)
        for key in other.samples:
            samples[key] = samples.get(key, 0) + other.samples[key]
            seen[key] = seen.get(key, 0) + other.seen[key]
        if len(samples) > len(self.samples):
            samples, seen = _ordered(samples), _ordered(seen)
        origin = replace(
            self.origin,
            class_names=self.origin.class_names or other.origin.class_names,
            architecture=self.origin.architecture or other.origin.architecture,
            rank=self.origin.rank if self.origin.rank == other.origin.rank else None,
        )
        grouping = other.grouping if self.grouping == "like classes" else self.grouping
        return replace(self, origin=origin, samples=samples, seen=seen, grouping=grouping)

    def _differences(self, other: Header) -> list[str]:
        mine, theirs = self.origin, other.origin
        differences = mismatches(mine, theirs)
        if self.units != other.units:
            differences.append(f"units ({self.units} against {other.units})")
        if mine.classes != theirs.classes:
            differences.append(f"their number of classes ({mine.classes} against {theirs.classes})")
        elif mine.class_names and theirs.class_names and mine.class_names != theirs.class_names:
            pairs = enumerate(zip(mine.class_names, theirs.class_names))
            differences.append(
                next(f"the name of class {i} ({a!r} against {b!r})" for i, (a, b) in pairs if a != b)
            )
        if {self.grouping, other.grouping} == {"classes", "numbers"}:
            differences.append(
                "their groups, which are classes in one and other numbers in the other (if those are classes "
                "too, annotate the paths with them as labels)"
            )
        return differences


class Counts(ABC):
    """The tallies behind a ``ClassPaths``."""

    header: Header

    @abstractmethod
    def read(self, group: Group, unit: str) -> Tally:
        """A group's tally over all layers. It is empty for a group that is not here."""

    def read_layer(self, group: Group, unit: str, layer: int) -> Tally:
        return self.read(group, unit).of_layer(layer)

    def sizes(self, group: Group, unit: str) -> np.ndarray:
        """How many keys a group has in each layer."""
        return np.diff(self.read(group, unit).keys.searchsorted(self.header.layer_starts))

    def examples(self) -> Examples | None:
        """The units' strongest examples, if they were kept."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of any file."""


class Counter(Counts):
    """Counts in memory, to which batches of paths are added."""

    def __init__(self, units: Iterable[str], examples: int = 0, grouping: Grouping = "classes") -> None:
        self._grouping = grouping
        self._units = checked_units(units)
        self._examples: Examples = Examples(examples)
        self._sums: dict[tuple[Group, str], Sum] = defaultdict(Sum)
        self.started = False
        self.nbytes = 0

    @staticmethod
    def holding(counts: Counts) -> Counter:
        counter = Counter(counts.header.units)
        counter.note(counts.header)
        counter._examples = counts.examples() or counter._examples
        for group in counts.header.samples:
            for unit in stored_units(counts.header.units):
                counter._sums[group, unit].add(counts.read(group, unit))
        return counter

    def note(self, header: Header) -> None:
        self.header, self.started = self.header.plus(header) if self.started else header, True

    def add(self, batch: PathBatch, groups: Sequence[Group], counted: np.ndarray | None = None) -> None:
        """Add each sample to its group. Those outside the mask ``counted`` are only noted as seen."""
        numbers = {key: number for number, key in enumerate(_ordered(dict.fromkeys(groups, 0)))}
        group = np.array([numbers[key] for key in groups], np.int64)
        seen = np.bincount(group, minlength=len(numbers)).tolist()
        if counted is not None:  # a group of their own, which is dropped: cheaper than a copy without them
            group[~counted] = len(numbers)
        samples = np.bincount(group, minlength=len(numbers)).tolist()
        counts = dict(zip(numbers, samples)), dict(zip(numbers, seen))
        units, batch = batch.layers.countable(self._units), as_counted(batch)
        self.note(Header(batch.layers, batch.origin, units, *counts, self._grouping))

        def count(unit: str) -> int:
            tallies = zip(numbers, tally_batch(batch, unit, group, len(numbers) + 1))
            return sum(self._sums[key, unit].add(tally, borrowed=True) for key, tally in tallies)

        jobs: list[Callable[[], Any]] = [partial(self._examples.add, batch)]
        jobs += [partial(count, unit) for unit in stored_units(units)]
        terms = sum(len(each.source) for each in batch.found)
        _, *grown = in_threads(operator.call, jobs, terms > _WORTH_THREADS)
        self.nbytes += sum(grown)

    def read(self, group: Group, unit: str) -> Tally:
        return self._sums[group, unit].total() if (group, unit) in self._sums else EMPTY

    def examples(self) -> Examples | None:
        return self._examples if self._examples.most else None


class Merged(Counts):
    """Several sources, added up one class at a time as they are read."""

    def __init__(self, sources: Sequence[Counts], only: Header | None = None, examples: bool = True) -> None:
        """``only`` is the header of the sum, if that is to hold just some of the classes."""
        self.sources, self._with_examples = sources, examples
        self.header = only or reduce(Header.plus, (each.header for each in sources))

    def read(self, group: Group, unit: str) -> Tally:
        return Sum(each.read(group, unit) for each in self.sources if each.header.samples.get(group)).total()

    def examples(self) -> Examples | None:
        return Examples.joined(each.examples() for each in self.sources if self._with_examples)


def merged_jobs(jobs: Sequence[Counts]) -> Merged:
    """The sum of separate jobs. It refuses those of different ranks, and warns if they share samples."""
    merged = Merged(jobs)
    if len(ranks := sorted({rank for each in jobs if (rank := each.header.origin.rank)})) > 1:
        raise MismatchError(
            f"These paths cannot be counted together. They differ in rank ({ranks[0]} against {ranks[1]})."
        )
    repeated = sum(
        sum(len(each.read(group, MEMBERS).keys) for each in jobs if each.header.samples.get(group))
        - len(merged.read(group, MEMBERS).keys)
        for group in merged.header.samples
    )
    if repeated:
        warnings.warn(
            f"{repeated:,} samples are in more than one of the merged class paths, and count each time.",
            stacklevel=3,
        )
    return merged
