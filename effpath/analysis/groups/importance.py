"""Ranking channels and heads by what a few classes need of them, for pruning."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from effpath.analysis.groups.usage import CircuitUsage, ClassPathUsage, UnitsOf, of_samples, usage
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.paths.class_path import ClassPath
from effpath.paths.classes import ClassPaths
from effpath.paths.compatibility import MODEL, check_together, weights_of
from effpath.paths.counts import group_keys


def importance(
    found: Any,
    classes: Iterable[int | str] | int | str | None = None,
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
    if not isinstance(found, ClassPaths | ClassCircuits):
        found = of_samples(found)
        check_together(found.origins[0], found, "These samples cannot be ranked together", ignore=MODEL)
    needs: dict[UnitsOf, Any] = defaultdict(float)
    count = 0
    for group in _kept(found, classes):  # one class at a time
        used, count = _usage(group, unit, layers), count + 1
        for units in used.units:
            needs[units] += _need(used, units)
    tables = [units.table(np.arange(units.size), importance=need / count) for units, need in needs.items()]
    table = pd.concat(tables).sort_values("importance", ascending=False, kind="stable", ignore_index=True)
    table.attrs = {"fingerprint": weights_of(found)}
    return table


def _kept(found: Any, classes: Any) -> Iterator[Any]:
    """What ``found`` has of each class."""
    by_class = isinstance(found, Mapping)
    if classes is None:
        wanted = (
            [key for key, n in zip(found, found.samples) if n]
            if by_class
            else np.unique(found.targets).tolist()
        )
        if not wanted:
            raise ValueError("There is no sample of any class, so what they need is unknown.")
    else:
        classes = classes.tolist() if hasattr(classes, "tolist") else classes
        wanted = (
            [classes] if isinstance(classes, int | str) else group_keys(listed := list(classes), len(listed))
        )
        if not wanted:
            raise ValueError("Give at least one class to keep.")
    names, targets = found.class_names or (), None if by_class else found.targets
    for each in dict.fromkeys(wanted):
        group = found[
            each if by_class else targets == np.asarray(names.index(each) if each in names else each)
        ]
        if not (group.samples if by_class else len(group)):
            raise ValueError(f"There is no sample of class {each!r}, so what it needs is unknown.")
        yield group


def _usage(group: Any, unit: Any, layers: Any) -> Any:
    if isinstance(group, ClassPath):
        return ClassPathUsage(group, unit, layers)
    return (
        CircuitUsage(Circuits([group]), unit, layers)
        if isinstance(group, Circuit)
        else usage(group, unit, layers)
    )


def _need(group: Any, units: Any) -> Any:
    if group.has_effects:
        return abs(group.values(units)).mean(0)
    return group.counts(units) / group.samples
