"""Choosing the few units whose removal undoes a backdoor, by really removing them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from effpath.analysis.editing.switching import chosen_units, held_at, switch_off
from effpath.capture.batches import arguments_first, batches_of
from effpath.capture.running import evaluating
from effpath.core.errors import NonFiniteError
from effpath.effects.activation_sites import SiteFinder
from effpath.effects.passes import Pass
from effpath.effects.stand_ins import reference_of
from effpath.effects.unit_set import UnitSet, unit_table
from effpath.walk.request import Request

_CURED = -3.0
"""Log odds below which a sample has nothing more to gain."""
_LEAST_COST = 0.002
"""Added to each cost, so that a unit which does next to nothing does not come first for being free."""


class _Outcome(NamedTuple):
    odds: float
    """The attacked samples' mean log odds of the target."""
    divergence: float
    """Kullback and Leibler's, from what the whole model says of the clean samples."""
    fooled: float
    changed: float

    def worth(self, before: _Outcome) -> float:
        return (before.odds - self.odds) / (max(self.divergence - before.divergence, 0) + _LEAST_COST)


def choose_repair(
    model: nn.Module,
    attacked: Any,
    clean: Any,
    units: Any,
    *,
    target: int,
    reference: Any = None,
    until: float = 0.02,
    scores: Callable[[Any], Tensor] | None = None,
) -> pd.DataFrame:
    """The rows of ``units`` to give to ``switch_off``, so that attacked inputs lose the attacker's class.

    Each next row is the one that lowers the attacked samples' log odds most, for the least change in the
    clean samples' probabilities. Two columns are added, which hold with that row and all before it switched
    off: ``fooled``, the share of the attacked samples that get ``target``, and ``changed``, the share of the
    clean predictions that differ from the model's.

    Args:
        attacked: Inputs that bear the trigger, and do not belong to ``target``.
        clean: Ordinary inputs. They need no labels.
        units: The candidates, in any form that ``switch_off`` takes, such as the first rows of a table from
            ``differences``. Each takes a few passes.
        target: The class that the trigger leads to.
        reference, scores: As for ``switch_off``.
        until: The share of fooled samples at which to stop.
    """
    reference, units = held_at(chosen_units(units, model), reference), unit_table(units, model)
    if not 0 <= until <= 1:
        raise ValueError(f"until is a share of the attacked samples, from 0 to 1, not {until!r}.")
    request = Request.of(scores=scores)
    with evaluating(model) as inner:
        neurons = "neuron" in set(units.get("kind", ()))
        layers = list(UnitSet.of(units, model).layers) if neurons else None
        means = reference_of(inner, reference, layers, request)
        attacked, clean = (
            list(batches_of(arguments_first(each, inner), inner)) for each in (attacked, clean)
        )
    usual = _log_probabilities(model, clean, request)
    if isinstance(target, bool) or not isinstance(target, Integral) or not 0 <= target < usual.shape[1]:
        raise ValueError(f"target is one of the model's classes, 0 to {usual.shape[1] - 1}, not {target!r}.")

    def without(rows: list[int]) -> _Outcome:
        layers = UnitSet.of(units.iloc[rows], model).layers
        chosen = UnitSet({name: each._replace(stand_in=None) for name, each in layers.items()})
        edited = switch_off(model, attacked, chosen, reference=means, scores=scores)
        theirs, others = (_log_probabilities(edited, each, request) for each in (attacked, clean))
        rest = theirs.index_fill(1, torch.tensor(int(target)), -math.inf).logsumexp(1)
        return _Outcome(
            (theirs[:, target] - rest).clamp(min=_CURED).mean().item(),
            (usual.exp() * (usual - others)).sum(1).mean().item(),
            (theirs.argmax(1) == target).double().mean().item(),
            (others.argmax(1) != usual.argmax(1)).double().mean().item(),
        )

    chosen = _greedily(without, len(units), until)
    return units.iloc[list(chosen)].assign(
        fooled=[each.fooled for each in chosen.values()], changed=[each.changed for each in chosen.values()]
    )


def _greedily(without: Callable[[list[int]], _Outcome], count: int, until: float) -> dict[int, _Outcome]:
    """A row's worth seldom rises as others go, so it is measured again only when it seems the best."""
    chosen: dict[int, _Outcome] = {}
    now, worth = without([]), dict.fromkeys(range(count), math.inf)
    while now.fooled > until and worth:
        tried: dict[int, _Outcome] = {}
        while (best := max(worth, key=worth.__getitem__)) not in tried:
            tried[best] = without([*chosen, best])
            worth[best] = tried[best].worth(now)
        if worth.pop(best) <= 0:
            break
        now = chosen[best] = tried[best]
    if now.fooled > until:
        warnings.warn(
            f"{now.fooled:.0%} of the attacked samples still get the target, and no other of these units helps. "
            "Give more candidates, or train the model further.",
            stacklevel=3,
        )
    return chosen


def _log_probabilities(model: nn.Module, x: Any, request: Request) -> Tensor:
    with evaluating(model) as inner:
        runs = (Pass(inner, each.inputs, SiteFinder({}), request) for each in x)
        logits = torch.cat([run.logits(run.layout.score_index(None)).cpu().double() for run in runs])
    if not logits.isfinite().all():
        raise NonFiniteError("The model's scores hold NaN or infinity, so no repair can be chosen.")
    if logits.shape[1] == 1:  # a single logit is the log odds of class 1
        logits = nn.functional.pad(logits, (1, 0))
    return logits.log_softmax(1)
