"""Which channels, heads or weights set two groups of samples apart."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from effpath.analysis.groups.usage import (
    CircuitUsage,
    ClassPathUsage,
    Kind,
    UnitsOf,
    check_same_units,
    class_mix,
    dense,
    usage,
)
from effpath.core.errors import MismatchError
from effpath.effects.reference import Reference
from effpath.kernels.jit import Array
from effpath.paths.class_path import ClassPath
from effpath.paths.compatibility import MODEL, check_pairs, check_together, weights_of

_REFUSAL = "These groups cannot be compared"
_TESTS = {
    (False, False): "Fisher's exact test",
    (False, True): "McNemar's exact test",
    (True, False): "Student's and Welch's t-tests",
    (True, True): "the t-test of pairs",
}


def differences(
    first: Any,
    second: Any,
    *,
    unit: Kind | None = None,
    layers: Sequence[str] | None = None,
    paired: bool = False,
) -> pd.DataFrame:
    """A table of the units that two groups use, with the largest difference first.

    Its columns are ``layer``, ``kind``, ``unit``, ``first``, ``second``, ``difference`` and ``p``. For paths,
    ``first`` and ``second`` are the share of each group's paths that have the unit. For circuits and relevance
    paths they are its mean effect, a first-order estimate. ``p`` is corrected for the number of rows, after
    Benjamini and Hochberg: of the rows with ``p < 0.05``, about one in twenty is there by chance.

    It measures use, and not change: where one layer was retrained, frozen layers are used differently too.
    ``compare`` finds the layer at which two checkpoints part.

    The table's ``attrs`` say what it ``compares`` and by which ``test``, each group's number of ``samples`` and mix
    of ``classes``, and have ``notes`` on how to read it.

    Args:
        first, second: Each sample paths or a class path, or both circuits. The models' weights may differ,
            but not the settings.
        unit: ``"channel"``, ``"head"`` or, for paths, ``"weight"``. By default, channels and heads.
        layers: The layers to compare. By default all, but for the channels that are the scores themselves.
        paired: The groups are the same samples in the same order, as for two checkpoints, or for images with
            and without a mark. The test then finds smaller differences.
    """
    if unit is None and any(isinstance(each, ClassPath) for each in (first, second)):
        unit = "channel"
    one, other = (
        ClassPathUsage(each, unit, layers) if isinstance(each, ClassPath) else usage(each, unit, layers)
        for each in (first, second)
    )
    if isinstance(one, CircuitUsage) != isinstance(other, CircuitUsage):
        raise TypeError("One group is of paths and the other of circuits. Give two of a kind.")
    check_same_units(one.units, other.units)
    if not (one.samples and other.samples):
        raise ValueError("There are no samples in this group.")
    check_together(one.found, other.found, _REFUSAL, ignore=MODEL)
    if isinstance(one, CircuitUsage) and isinstance(other, CircuitUsage):
        _check_same_means(one.found.reference, other.found.reference)
    if paired:
        if any(isinstance(each, ClassPathUsage) for each in (one, other)):
            raise ValueError("A class path does not keep its samples apart, so it cannot be paired.")
        check_pairs(one.found, other.found)
    test = _effects if one.has_effects and other.has_effects else _rates
    table = pd.concat([test(one, other, units, paired) for units in one.units], ignore_index=True)
    table.insert(5, "difference", table["first"] - table["second"])
    table["p"] = stats.false_discovery_control(table["p"].clip(0, 1))
    table = table.iloc[np.lexsort((table["p"], -table["difference"].abs()))].reset_index(drop=True)
    table.attrs = _described(one, other, paired) | {"fingerprint": weights_of(one.found, other.found)}
    return table


def _check_same_means(mine: Reference | None, theirs: Reference | None) -> None:
    """Each group's own means would hide what all its samples have in common. Two checkpoints have their own."""
    if mine is None or theirs is None:
        return
    if mine.by_position != theirs.by_position:
        raise MismatchError(f"{_REFUSAL}. The stand-ins of only one are means by position.")
    for layer in mine.means.keys() & theirs.means.keys() if mine.fingerprint == theirs.fingerprint else ():
        a, b = mine.means[layer], theirs.means[layer]
        if a.shape != b.shape or np.abs(a - b).max(initial=0) > 0.01 * np.abs(a).max(initial=0):
            raise MismatchError(
                f"{_REFUSAL}. Their stand-ins are the means of different samples. Give both one reference=, "
                "such as the clean group's."
            )


def _described(one: Any, other: Any, paired: bool) -> dict[str, Any]:
    """The table's ``attrs``. It warns of groups that are too small to test."""
    sizes, mixes, notes = (one.samples, other.samples), (class_mix(one.found), class_mix(other.found)), []
    effects = one.has_effects and other.has_effects
    least_p = 0 if effects else 2 * 0.5 ** sizes[0] if paired else 2 / special.comb(sum(sizes), sizes[0])
    if min(sizes) == 1 or least_p >= 0.05:
        notes.append(
            f"Groups of {sizes[0]:,} and {sizes[1]:,} samples are too small for a test, so a large p does not "
            "say that they are alike."
        )
        warnings.warn(notes[0], stacklevel=3)
    if sum(min(count / sizes[0], mixes[1].get(name, 0) / sizes[1]) for name, count in mixes[0].items()) < 0.9:
        notes.append(
            "The groups explain different mixes of classes, so a unit may differ for that reason alone."
        )
    test = _TESTS[effects, paired]
    values = "mean effect on the score" if effects else "share of the paths that have it"
    return {"compares": values, "test": test, "samples": sizes, "classes": mixes, "notes": notes}


def _effects(one: Any, other: Any, units: UnitsOf, paired: bool) -> pd.DataFrame:
    """The larger p of Student's and Welch's t-tests, or a t-test of pairs. Units with no effect are not tested.

    Welch's alone raises false alarms where a unit that seldom fires misses all of a small group, and
    Student's where it fires once in one.
    """
    mine, theirs = dense(one.values(units)), dense(other.values(units))
    used = np.flatnonzero(mine.any(0) | theirs.any(0))
    mine, theirs = mine[:, used], theirs[:, used]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for units that never vary
        if paired:
            p = stats.ttest_rel(mine, theirs).pvalue
        else:
            p = np.maximum(*(stats.ttest_ind(mine, theirs, equal_var=each).pvalue for each in (True, False)))
    return units.table(used, first=mine.mean(0), second=theirs.mean(0), p=np.nan_to_num(p, nan=1))


def _rates(one: Any, other: Any, units: UnitsOf, paired: bool) -> pd.DataFrame:
    """Fisher's exact test or, for pairs, McNemar's. Units on no path are not tested."""
    mine, theirs = one.counts(units), other.counts(units)
    used = np.flatnonzero(mine + theirs)
    mine, theirs = mine[used], theirs[used]
    if paired:
        both = one.values(units).multiply(other.values(units)).sum(0)[used].astype(np.int64)
        p = 2 * stats.binom.cdf(np.minimum(mine, theirs) - both, mine + theirs - 2 * both, 0.5)
    else:
        distinct, inverse = np.unique(mine * (other.samples + 1) + theirs, return_inverse=True)
        p = _fisher(*np.divmod(distinct, other.samples + 1), one.samples, other.samples)[inverse]
    return units.table(used, first=mine / one.samples, second=theirs / other.samples, p=p)


def _fisher(mine: Array, theirs: Array, my_samples: int, their_samples: int) -> Array:
    """Twice the smaller tail."""
    chance = my_samples + their_samples, mine + theirs, my_samples
    return 2 * np.minimum(stats.hypergeom.cdf(mine, *chance), stats.hypergeom.sf(mine - 1, *chance))
