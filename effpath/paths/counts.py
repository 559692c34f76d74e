"""Where class paths get their counts: from samples, from a file, or from several such sources added up."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from effpath.core.errors import MismatchError
from effpath.paths.batch import Origin, PathBatch
from effpath.paths.examples import Examples
from effpath.paths.layers import EDGE_UNITS, POSITIONAL, UNITS, Layers, Unit, check_match, checked_unit
from effpath.paths.tally import EMPTY, MEMBERS, Sum, Tally, tally_batch

Group = int | str


def stored_units(units: Sequence[str]) -> tuple[str, ...]:
    """The units that a caller asked for, and those that effpath keeps beside them."""
    return (*units, *(EDGE_UNITS if "channel" in units else ()), MEMBERS)


def checked_units(units: str | Iterable[str]) -> tuple[Unit, ...]:
    wanted = {checked_unit(unit) for unit in ([units] if isinstance(units, str) else units)}
    if not wanted:
        raise ValueError(f"units must name at least one of {', '.join(map(repr, UNITS))}.")
    return tuple(unit for unit in UNITS if unit in wanted)


def group_keys(groups: Any, samples: int) -> list[Group]:
    """One whole number or string for each sample."""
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

    def name(self, group: Group) -> str:
        is_class = type(group) is int and 0 <= group < self.origin.classes
        return self.origin.class_name(int(group)) if is_class else str(group)

    def key(self, group: Any) -> Group:
        """The group that an index or a class name stands for."""
        group = group.item() if hasattr(group, "item") else group
        if group in self.samples:
            return group
        named = [key for key in self.samples if self.name(key) == group]
        if len(named) != 1:
            some = ", ".join(map(repr, list(self.samples)[:10]))
            raise KeyError(
                f"There is no one class path for {group!r}. There are {len(self.samples)}: {some}."
            )
        return named[0]

    def plus(self, other: Header) -> Header:
        """The header of two sets of counts added up, which must come from the same model and settings."""
        differences = self.origin.differences(other.origin)
        if self.units != other.units:
            differences.append(f"units ({self.units} against {other.units})")
        if differences:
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
        origin = (
            self.origin
            if self.origin.class_names
            else replace(self.origin, class_names=other.origin.class_names)
        )
        return replace(self, origin=origin, samples=samples, seen=seen)


class Counts(ABC):
    """The tallies behind a ``ClassPaths``."""

    header: Header

    @abstractmethod
    def read(self, group: Group, unit: str) -> Tally:
        """A group's tally over all layers. It is empty for a group that is not here."""

    def read_layer(self, group: Group, unit: str, layer: int) -> Tally:
        return self.read(group, unit).of_layer(layer)

    def examples(self) -> Examples | None:
        """The units' strongest examples, if they were kept."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of any file."""


class Counter(Counts):
    """Counts in memory, to which batches of paths are added."""

    def __init__(self, units: Iterable[str], examples: int = 0) -> None:
        self._units, self._examples = checked_units(units), Examples(examples)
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
        if counted is not None:
            group[~counted] = len(
                numbers
            )  # a group of their own, which is dropped: cheaper than a copy without them
        samples = np.bincount(group, minlength=len(numbers)).tolist()
        self.note(
            Header(
                batch.layers, batch.origin, self._units, dict(zip(numbers, samples)), dict(zip(numbers, seen))
            )
        )
        self._examples.add(batch)
        for unit in stored_units(self._units):
            for key, tally in zip(numbers, tally_batch(batch, unit, group, len(numbers) + 1)):
                total = self._sums[key, unit]
                self.nbytes -= total.nbytes
                total.add(Tally(*(each.copy() for each in tally)))  # a view would keep the whole batch alive
                self.nbytes += total.nbytes

    def read(self, group: Group, unit: str) -> Tally:
        return self._sums[group, unit].total() if (group, unit) in self._sums else EMPTY

    def examples(self) -> Examples | None:
        return self._examples if self._examples.most else None


class Merged(Counts):
    """Several sources, added up one class at a time as they are read."""

    def __init__(self, sources: Sequence[Counts]) -> None:
        self._sources = sources
        self.header = sources[0].header
        for source in sources[1:]:
            self.header = self.header.plus(source.header)

    def read(self, group: Group, unit: str) -> Tally:
        return Sum(each.read(group, unit) for each in self._sources if each.header.samples.get(group)).total()

    def examples(self) -> Examples | None:
        return Examples.joined(each.examples() for each in self._sources)
