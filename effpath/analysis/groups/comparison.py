"""``compare``: class with class, sample with class, or one checkpoint with another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

import numpy as np
import pandas as pd

from effpath.analysis.groups import checkpoints
from effpath.core.errors import MismatchError, unknown_layer
from effpath.core.messages import some
from effpath.kernels.jit import Array
from effpath.paths import similarity
from effpath.paths.class_path import check_kept
from effpath.paths.classes import ClassPaths
from effpath.paths.compatibility import MODEL, check_together, mismatches
from effpath.paths.counts import Counts
from effpath.paths.layers import UNITS, Layers, Unit, compared
from effpath.paths.noise_floor import NoiseFloor, frequencies_of, halves, pair_floors
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.similarity import Similarity, SomeClasses
from effpath.paths.tally import MEMBERS

MOST_PAIRS = 50
"""The most alike pairs of classes get a noise floor. Each costs a merge of two class paths."""
Measure = Literal["overlap", "likelihood"]


@dataclass(frozen=True, eq=False)
class Comparison:
    """What ``compare`` found. A table that does not apply is ``None``."""

    unit: Unit
    measure: str
    """``"jaccard"``, ``"overlap"`` or ``"likelihood"``: the name of the tables' main column."""
    mean: float
    verdict: str
    layers: pd.DataFrame
    pairs: pd.DataFrame | None = None
    classes: pd.DataFrame | None = None
    samples: pd.DataFrame | None = None
    first_layer: str | None = None
    """For two checkpoints: the first layer at which they are seen to part."""
    unseen: tuple[str, ...] = ()
    """The layers before it in which they may have parted, since their paths share no neuron there."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        names = ("pairs", "classes", "layers", "samples")
        return {name: table for name in names if (table := getattr(self, name)) is not None}

    def _repr_html_(self) -> str:
        tables = (f"<b>{name}</b>{table.to_html(max_rows=40)}" for name, table in self.tables.items())
        return f"<p>{escape(self.verdict)}</p>{''.join(tables)}"

    def __repr__(self) -> str:
        return f"<Comparison of {self.unit}s, with tables of {', '.join(self.tables)}: {self.verdict}>"


def compare(
    first: ClassPaths | SamplePath | Iterable[SamplePath],
    second: ClassPaths | SamplePath | Iterable[SamplePath] | None = None,
    *,
    unit: Unit | None = None,
    layers: Sequence[str] | None = None,
    measure: Measure | None = None,
) -> Comparison:
    """Compare paths, and say in a ``verdict`` whether and where they differ. Each form has a table of ``layers``.

    - Class paths alone: ``pairs`` has the Jaccard index of each two classes beside its noise floor, and ``classes``
      each class's index with itself, between halves of its samples.
    - Two sets of class paths: ``classes`` has each class's index with its namesake, beside its noise floor.
    - Class paths and sample paths: ``samples`` has each sample's score against the class that it explains.
    - Two checkpoints' paths of the same samples: ``first_layer`` is where the models part.

    Args:
        unit: What is compared. By default synapses or, for relevance paths, neurons or channels, if they are kept.
        layers: The layers to compare, by default all weighted ones.
        measure: How samples are scored against their class: ``"overlap"``, the default, or ``"likelihood"``.
    """
    one = first if isinstance(first, ClassPaths) else SamplePaths.of(first)
    other = second if second is None or isinstance(second, ClassPaths) else SamplePaths.of(second)
    if isinstance(other, ClassPaths) and isinstance(one, SamplePaths):
        one, other = other, one
    if any(isinstance(each, SamplePaths) and not len(each) for each in (one, other)):
        raise ValueError("There are no paths to compare.")
    unit = _settled_unit(unit, one, other)
    named = None if layers is None else list(dict.fromkeys([layers] if isinstance(layers, str) else layers))
    if named == []:
        raise ValueError("Name at least one layer, or leave layers out for all weighted ones.")
    if isinstance(one, ClassPaths) and isinstance(other, SamplePaths):
        return _with_classes(one, other, unit, named, measure or "overlap")
    if measure:
        raise ValueError(
            "measure= scores samples against their class. These are compared by their Jaccard index."
        )
    if isinstance(one, SamplePaths):
        if not isinstance(other, SamplePaths):
            raise ValueError(
                "Sample paths compare with class paths, or another checkpoint's. Give those too."
            )
        return _checkpoints(one, other, unit, named)
    assert not isinstance(other, SamplePaths)
    names = _compared(one.header.layers, (one if other is None else other).header.layers, unit, named)
    return _classes_alone(one, unit, names) if other is None else _namesakes(one, other, unit, names)


def _settled_unit(unit: Unit | None, one: ClassPaths | SamplePaths, other: object) -> Unit:
    kept = [each.units for each in (one, other) if isinstance(each, ClassPaths)]
    layers = one.header.layers if isinstance(one, ClassPaths) else one[0].layer_table
    # Paths of the same samples compare by position, whatever their lengths.
    usual = layers.unit_or_default(None) if kept or not layers.by_relevance else "neuron"
    unit = unit or max((usual, *UNITS), key=lambda each: sum(each in units for units in kept))
    layers.countable((layers.unit_or_default(unit),))
    for units in kept:
        check_kept(unit, units)
    return unit


def _compared(first: Layers, second: Layers, unit: Unit, named: list[str] | None) -> list[str]:
    asked: Sequence[str | None] = named or (None,)
    return [name for each in asked for name in compared(first, second, unit, each)]


def _classes_alone(classes: ClassPaths, unit: Unit, layers: list[str]) -> Comparison:
    groups = [group for group, samples in classes.header.samples.items() if samples]
    if len(groups) < 2:
        raise ValueError("Fewer than two classes have a path, so there is no pair. Profile more classes.")
    counts, numbers = SomeClasses(classes.counts, groups), list(map(classes.header.layers.index, layers))
    frequencies = [
        np.sum([frequencies_of(counts.read_layer(group, unit, each), samples) for each in numbers], 0)
        for group, samples in counts.header.samples.items()
    ]
    jaccard = similarity.jaccard(counts, counts, unit, *layers)
    return class_pairs(counts, list(map(counts.header.name, groups)), unit, layers, jaccard, frequencies)


def class_pairs(
    counts: Counts,
    names: list[str],
    unit: Unit,
    layers: Sequence[str],
    jaccard: Array,
    frequencies: list[Array],
) -> Comparison:
    """For classes that all have a path, from their matrix, and each one's ``frequencies_of`` over the layers."""
    groups, samples = list(counts.header.samples), counts.header.samples.values()
    rows, columns = np.triu_indices(len(groups), 1)
    order = np.argsort(-jaccard[rows, columns], kind="stable")
    rows, columns, named = rows[order], columns[order], np.array(names, object)
    tested = [(groups[row], groups[column]) for row, column in zip(rows[:MOST_PAIRS], columns)]
    floors, by_layer = pair_floors(counts, counts, tested, unit, layers)
    pairs = pd.DataFrame({"class": named[rows], "other": named[columns], "jaccard": jaccard[rows, columns]})
    pairs = pairs.join(_floor_table(floors).drop(columns="jaccard"))
    own = pd.DataFrame(
        [(name, count, *halves(each, count)) for name, count, each in zip(names, samples, frequencies)],
        columns=["class", "samples", "itself", "low", "high"],
    )
    which = "pairs of classes" if len(tested) == len(pairs) else "most alike pairs of classes"
    table = _layer_table(layers, by_layer)
    verdict = _floor_verdict(floors, which, unit, "The two classes") + _single_layers(floors, table)
    return Comparison(unit, "jaccard", pairs["jaccard"].mean(), verdict, table, pairs, own)


def _namesakes(first: ClassPaths, second: ClassPaths, unit: Unit, layers: list[str]) -> Comparison:
    groups = [
        key for key, samples in first.header.samples.items() if samples and second.header.samples.get(key)
    ]
    if not groups:
        raise MismatchError("No class has a path in both. Profile the same classes.")
    for group in groups:
        name, theirs = first.header.name(group), second.header.name(group)
        if name != theirs and name in (second.header.origin.class_names or ()):
            raise MismatchError(
                f"Class {group} is {name!r} in one and {theirs!r} in the other. Use one order of classes."
            )
    floors, by_layer = pair_floors(first.counts, second.counts, [(g, g) for g in groups], unit, layers)
    table = _floor_table(floors)
    table.insert(0, "class", [first.header.name(group) for group in groups])
    means = _layer_table(layers, by_layer)
    verdict = _floor_verdict(floors, "classes", unit, "The two class paths") + _single_layers(floors, means)
    if settings := mismatches(first, second, MODEL):
        verdict += f" Their settings differ too: {'; '.join(settings)}."
    members = ([each.counts.read(group, MEMBERS) for each in (first, second)] for group in groups)
    if common := sum(int(one.has(other.keys).sum()) for one, other in members):
        verdict += (
            f" Both counted {common:,} of the same samples, which raises the index, so small changes go unseen. "
            "To find the layer at which two checkpoints part, compare their sample paths."
        )
    return Comparison(unit, "jaccard", table["jaccard"].mean(), verdict, means, classes=table)


def _floor_table(floors: Sequence[NoiseFloor]) -> pd.DataFrame:
    return pd.DataFrame(floors).assign(differ=[each.differ for each in floors])


def _layer_table(layers: Sequence[str], floors: Array) -> pd.DataFrame:
    """Means over the pairs, and how many of them differ."""
    each = NoiseFloor(*floors.T)
    means = {name: pd.DataFrame(values).mean() for name, values in each._asdict().items()}
    return pd.DataFrame({"layer": layers, **means, "differ": np.sum(each.differ, axis=0)})


def _floor_verdict(floors: Sequence[NoiseFloor], which: str, unit: Unit, one: str) -> str:
    """``which`` names the pairs, and ``one`` the two sides of a single pair."""
    differ, tested = sum(each.differ for each in floors), len(floors)
    beyond = f"differ in their {unit}s by more than the choice of samples explains"
    if differ == tested:
        return f"{one if tested == 1 else f'All {tested} {which}'} {beyond}."
    if not differ:
        subject = one if tested == 1 else f"The {tested} {which}"
        return f"{subject} cannot be told apart by their {unit}s: they are alike, or have too few samples."
    return f"{differ} of the {tested} {which} {beyond}. The others are alike, or have too few samples."


def _single_layers(floors: Sequence[NoiseFloor], table: pd.DataFrame) -> str:
    """Large layers that are alike can hide small ones that are not."""
    differing = table["layer"][2 * table["differ"] > len(floors)].tolist()
    if not differing or 2 * sum(each.differ for each in floors) > len(floors):
        return ""
    whom = "them" if len(floors) == 1 else "most"
    return (
        f" That is over all layers together. Taken alone, these layers set {whom} apart: {some(differing)}."
    )


def _with_classes(
    classes: ClassPaths, paths: SamplePaths, unit: Unit, named: list[str] | None, measure: Measure
) -> Comparison:
    for name in named or ():
        if name not in classes.weighted_layers:
            raise unknown_layer(name, classes.weighted_layers)
    found = classes.similarity(paths, unit=unit, measure=measure)
    columns = [found.layers.index(name) for name in named or found.layers]
    found = Similarity(found.values[:, columns], found.sizes[:, columns], named or found.layers)
    names = [classes.header.name(target) for target in paths.targets.tolist()]
    samples = pd.DataFrame({"id": paths.ids, "class": names, measure: found.overall})
    layers = pd.DataFrame({"layer": found.layers, measure: pd.DataFrame(found.values).mean()})
    mean = samples[measure].mean()
    verdict = f"The samples' {unit}s have a mean {measure} of {mean:.3g} with those of their classes."
    if settings := mismatches(classes, paths):
        verdict += f" The samples' paths and the class paths differ in {'; '.join(settings[:4])}."
    samples = samples.sort_values(measure, kind="stable", ignore_index=True)
    return Comparison(unit, measure, mean, verdict, layers, samples=samples)


def _checkpoints(first: SamplePaths, second: SamplePaths, unit: Unit, named: list[str] | None) -> Comparison:
    check_together(first, second, "These paths cannot be compared as two checkpoints'", ignore=MODEL)
    pairs = checkpoints.paired(first, second)
    names = _compared(pairs[0][0].layer_table, pairs[0][1].layer_table, unit, named)
    table = checkpoints.by_layer(pairs, unit)
    parting = checkpoints.parting(pairs, table)
    counted = table[table["layer"].isin(names)]
    mean = counted["both"].sum() / (counted["either"].sum() or np.nan)
    table = table[table["layer"].isin(names if named else [*names, parting.layer])].reset_index(drop=True)
    table.insert(1, "jaccard", table.pop("both") / table.pop("either"))
    verdict = parting.verdict
    if len(pairs) < (given := max(len(first), len(second))):
        verdict += (
            f" This rests on {len(pairs):,} of {given:,} paths: the others are of other inputs, repeat one, or "
            "explain another class in each model."
        )
    return Comparison(unit, "jaccard", mean, verdict, table, first_layer=parting.layer, unseen=parting.unseen)
