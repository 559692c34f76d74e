"""Switching units off in a loaded model, and measuring on data what that costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from torch import nn

from effpath.analysis.editing.outcome import outcome
from effpath.analysis.editing.repair import choose_repair
from effpath.core.fingerprints import ModelId
from effpath.core.messages import InputError
from effpath.explaining.explainer import Explainer
from effpath.paths.batch import STANDING_ALONE
from effpath.paths.compatibility import check_together
from effpath.sources.data import Data
from effpath.sources.data.labels import find_class
from effpath.sources.models import LoadedModel

#: How many samples each trial of a repair runs on.
_ATTACKED, _CLEAN = 50, 200


def check_ranked_for(model: LoadedModel, found: Any) -> None:
    """Class paths of a whole training run have mixed weights on purpose."""
    refusal = "The ranking comes from other model weights or layers, whose channels mean something else"
    mixed = all(each.fingerprint.startswith("mixed") for each in found.origins)
    check_together(found, ModelId.of(model.module), refusal, ["fingerprint"] * mixed)


def undoing(
    explainer: Explainer, clean: Data, attacked: Data, target: str, units: pd.DataFrame
) -> pd.DataFrame:
    """The few of ``units`` without which ``attacked`` loses the class ``target``."""
    if explainer.task != "classification":
        raise InputError("Only a model that gives each sample one class can have a class undone.")
    sets, index = (attacked.drawn(_ATTACKED), clean.drawn(_CLEAN)), find_class(target, clean.class_names)
    return choose_repair(explainer.loaded.module, *sets, units, target=index, reference=explainer.reference)


def cost(explainer: Explainer, edited: nn.Module, data: Data, among: Sequence[int] = ()) -> dict[str, Any]:
    """``outcome`` by name. There is none where the outputs do not compete."""
    if explainer.task in STANDING_ALONE:
        return {}
    model, loader = explainer.loaded, ((batch.x, batch.labels) for batch in data.batches())
    after = replace(model, module=edited).scores
    return outcome(model.scores, after, explainer.bar(loader, "check", len(data)), data.task, among)._asdict()
