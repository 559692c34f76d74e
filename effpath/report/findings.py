"""Everything that a report says, measured when it is first asked for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import product
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from effpath.analysis.groups.comparison import Comparison, class_pairs, compare
from effpath.core.errors import MismatchError
from effpath.effects.circuit import Circuit
from effpath.kernels.jit import Array
from effpath.paths.counts import Group
from effpath.paths.layers import Unit, compared
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.similarity import Similarity, SomeClasses
from effpath.report.class_measures import ClassMeasures, measure_classes
from effpath.report.content import Content, check_one_story, check_opposite, identity
from effpath.report.sample_measures import (
    MEASURES,
    Measure,
    Roc,
    auc,
    layer_mean,
    own_classes,
    roc,
    similarities,
)
from effpath.report.wording import shown_names

MOST_CLASSES = 1000
"""The most classes in a report. Those with the most samples are kept."""
MOST_LAYER_CELLS = 400_000
"""The most pairs of classes in the matrices of all layers and units together."""
_Found = TypeVar("_Found", Circuit, SamplePath)


class Findings:
    """The measures of a report's inputs. ``side`` is 0 for the first set of samples, 1 for the other."""

    def __init__(self, content: Content, *, progress: bool = False) -> None:
        self.bar = partial(tqdm, disable=not progress, delay=2, leave=False)
        self.content, self.classes, self.sets = content, content.classes, content.sets
        self.detector, self.set_names = content.detector, content.set_names
        self.circuits = self._matched("circuits", content.circuits)
        self.opposite = self._matched("opposite", content.opposite)
        self.relevance = self._matched("relevance", content.relevance)
        for (side, row), opposite in self.opposite.items():
            check_opposite(self.sets[side].paths[row], opposite)
        self.checkpoints = None if content.checkpoint is None else compare(content.paths, content.checkpoint)
        self.suspicion = self._detector_scores()
        """The detector's scores for each set, if there is a detector."""
        self.units: tuple[Unit, ...] = ()
        self.sample_units: tuple[Unit, ...] = ()
        """The units in which the samples compare with the classes. Other input shapes rule out positions."""
        self.groups: list[Group] = []
        """The classes that are the rows of every class measure."""
        self._of_classes: dict[Unit, ClassMeasures] = {}
        self._class_comparisons: dict[Unit, Comparison] = {}
        self._of_samples: dict[tuple[int, int, Unit], dict[str, Similarity]] = {}
        self._typicality: dict[tuple[int, Unit], Array] = {}
        source = content.paths.batches[0] if self.classes is None else self.classes.header
        self.origin, self.layer_table = source.origin, source.layers
        self.layers = self.layer_table.weighted
        if self.classes is not None:
            self._choose_classes()

    def _choose_classes(self) -> None:
        self.header, self.units = self.classes.header, self.classes.units
        self.layers = self.classes.weighted_layers
        self.populated = [group for group, samples in self.header.samples.items() if samples]
        """The classes that have a path."""
        self.groups = [self.populated[row] for row in self._largest(self.populated, MOST_CLASSES)]
        self.counts = SomeClasses(self.classes.counts, self.groups)
        pairs = MOST_LAYER_CELLS // (len(self.layers) * len(self.units))
        self.by_layer = self._largest(self.groups, max(2, math.isqrt(2 * pairs)))
        """The rows of the classes that have a matrix for each layer."""
        self.sample_units = self._comparable_units()

    def _largest(self, groups: Sequence[Group], most: int) -> Array:
        return np.sort(np.argsort([-self.header.samples[group] for group in groups], kind="stable")[:most])

    def _matched(self, name: str, given: Iterable[_Found] | None) -> dict[tuple[int, int], _Found]:
        """By side and row, for the samples that have one."""
        known = {identity(each): each for each in given or ()}
        found = {
            (side, row): known[identity(path)]
            for side, each in enumerate(self.sets if known else ())
            for row, path in enumerate(each.paths)
            if identity(path) in known
        }
        for (side, row), each in found.items():
            refusal = f"Something in {name} does not belong to the path of its sample"
            check_one_story(self.sets[side].paths[row], each, refusal)
        if known and not found:
            raise MismatchError(
                f"Nothing in {name} is of a sample in paths, with the same target. Make both from the very same inputs."
            )
        return found

    def given_name(self, group: Group) -> str | None:
        return self._names.get(group)

    def name(self, group: Group) -> str:
        """A class's name on the page, without its synonyms."""
        return self._names.get(group, str(group))

    def full_name(self, group: Group) -> str:
        """A class's name in the tables."""
        return self._full_names.get(group, str(group))

    @cached_property
    def _names(self) -> dict[Group, str]:
        return dict(zip(self._full_names, shown_names(list(self._full_names.values()), self.origin.task)))

    @cached_property
    def _full_names(self) -> dict[Group, str]:
        """ImageNet has two cranes, so a name that repeats carries its index."""
        given = [self.origin.class_names, *(each.paths.class_names for each in self.sets)]
        names: dict[Group, str] = dict(enumerate(next(filter(None, given), ())))
        counted = () if self.classes is None else self.header.samples
        names |= {group: str(group) for group in counted if type(group) is not int}
        repeats = Counter(names.values())
        return {group: name if repeats[name] == 1 else f"{name} ({group})" for group, name in names.items()}

    @property
    def names(self) -> list[str]:
        return [self.name(group) for group in self.groups]

    def of_classes(self, unit: Unit) -> ClassMeasures:
        if unit not in self._of_classes:
            self._of_classes[unit] = measure_classes(self.counts, unit, self.by_layer, self.bar)
        return self._of_classes[unit]

    def class_comparison(self, unit: Unit) -> Comparison:
        """The classes' indices beside their noise floors."""
        if unit not in self._class_comparisons:
            known = self.of_classes(unit)
            found = class_pairs(self.counts, self.names, unit, self.layers, known.jaccard, known.frequencies)
            self._class_comparisons[unit] = found
        return self._class_comparisons[unit]

    def _comparable_units(self) -> tuple[Unit, ...]:
        shapes = [b.layers for each in self.sets for paths in each.ranks.values() for b in paths.batches]
        units = []
        for unit in self.units:
            try:
                for layers in shapes:
                    compared(self.header.layers, layers, unit, None)
                units.append(unit)
            except MismatchError:
                if unit == self.units[-1] and not units:
                    raise
        return tuple(units) if self.sets else ()

    def of_samples(self, side: int, rank: int, unit: Unit, measure: Measure) -> Similarity:
        """Each path against the class that it explains."""
        if (side, rank, unit) not in self._of_samples:
            paths = self.sets[side].ranks[rank]
            self._of_samples[side, rank, unit] = similarities(self.classes, paths, paths.targets, unit)
        return self._of_samples[side, rank, unit][measure]

    def layer_aucs(self, rank: int, unit: Unit, measure: Measure) -> Array:
        """[layer]: how well a low value there picks out the second set. NaN if a set lacks the rank."""
        if any(rank not in each.ranks for each in self.sets):
            return np.full(len(self.layers), np.nan)
        first, second = (-self.of_samples(side, rank, unit, measure).values.T for side in (0, 1))
        return np.array(list(map(auc, first, second)))

    def typicality(self, side: int, unit: Unit) -> Array:
        """The mean over layers of each sample's overlap with its label's class or, without one, its target's."""
        if (side, unit) not in self._typicality:
            overlap = self.of_samples(side, 1, unit, "overlap").values.copy()
            rows, paths = self._mistaken[side]
            if len(rows):
                overlap[rows] = similarities(self.classes, paths, paths.labels, unit)["overlap"].values
            self._typicality[side, unit] = layer_mean(overlap)
        return self._typicality[side, unit]

    @cached_property
    def _mistaken(self) -> list[tuple[Array, SamplePaths]]:
        """For each set, the rows whose path explains another class than their label, and those paths."""
        wrong = [np.flatnonzero(own_classes(each.paths) != each.paths.targets) for each in self.sets]
        return [(rows, each.paths[rows]) for rows, each in zip(wrong, self.sets)]

    def _detector_scores(self) -> list[Array]:
        if self.detector is None:
            return []
        if self.detector.runner_up and any(each.runner_up is None for each in self.sets):
            raise ValueError(
                "This detector needs each sample's rank-2 path too. Pass runner_up (and other_runner_up "
                "with other), from extract(..., rank=(1, 2))."
            )
        return [self.detector.suspicion(list(each.ranks.values())) for each in self.sets]

    @cached_property
    def rocs(self) -> list[Roc]:
        """For two sets: the detector's curve, then those of low overall similarity alone."""
        if len(self.sets) < 2:
            return []
        curves = [roc("detector", *self.suspicion)] if self.suspicion else []
        for unit, measure in product(self.sample_units[:1], MEASURES):
            first, second = (-self.of_samples(side, 1, unit, measure).overall for side in (0, 1))
            if np.isfinite(first).any():
                curves.append(roc(f"low {unit} {measure}", first, second))
        return curves
