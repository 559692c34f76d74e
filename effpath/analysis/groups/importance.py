"""Ranking channels and heads by what a few classes need of them, for pruning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from effpath.analysis.groups.usage import CircuitUsage, ClassPathUsage, of_samples, usage
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.paths.class_path import ClassPath
from effpath.paths.classes import ClassPaths


def importance(
    found: Any,
    classes: Iterable[int | str] | None = None,
    *,
    unit: Literal["channel", "head"] | None = None,
    layers: Sequence[str] | None = None,
) -> pd.DataFrame:
    """A table of all channels and heads, with those that some classes need most first.

    Its columns are ``layer``, ``kind``, ``unit`` and ``importance``. ``switch_off`` takes its last rows.

    Args:
        found: Class paths or class circuits, or the paths or circuits of samples.
        classes: The classes to keep, by number or name. By default, all that ``found`` has.
        unit, layers: As for ``differences``.
    """
    if unit not in (None, "channel", "head"):
        raise ValueError(f'unit must be "channel" or "head", not {unit!r}.')
    groups = [_usage(each, unit, layers) for each in _kept(found, classes)]
    tables = [
        units.table(np.arange(units.size), importance=_need(group, units))
        for group in groups
        for units in group.units
    ]
    table = pd.concat(tables).groupby(["layer", "kind", "unit"], sort=False, as_index=False).sum()
    table["importance"] /= len(groups)
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _kept(found: Any, classes: Any) -> list[Any]:
    """What ``found`` has of each class."""
    classes = [classes] if isinstance(classes, int | str) else classes if classes is None else list(classes)
    if classes is not None and not classes:
        raise ValueError("Give at least one class to keep.")
    if isinstance(found, ClassPaths | ClassCircuits):
        kept: dict[Any, Any] = {each: found[each] for each in classes or found}
        sizes = {each: group.samples for each, group in kept.items()}
    else:
        found = of_samples(found)
        names, targets = found.class_names or (), found.targets
        numbers = {
            each: names.index(each) if each in names else each for each in classes or np.unique(targets)
        }
        kept = {each: found[targets == np.asarray(number)] for each, number in numbers.items()}
        sizes = {each: len(group) for each, group in kept.items()}
    empty = [each for each, size in sizes.items() if not size]
    if empty and (classes or len(empty) == len(kept)):
        raise ValueError(f"There is no sample of class {empty[0]!r}, so what it needs is unknown.")
    return [group for each, group in kept.items() if sizes[each]]


def _usage(group: Any, unit: Any, layers: Any) -> Any:
    if isinstance(group, ClassPath):
        return ClassPathUsage(group, unit, layers)
    return (
        CircuitUsage(Circuits([group]), unit, layers)
        if isinstance(group, Circuit)
        else usage(group, unit, layers)
    )


def _need(group: Any, units: Any) -> Any:
    if isinstance(group, CircuitUsage):
        return np.abs(group.values(units)).mean(0)
    return group.counts(units) / group.samples
