"""What ``effpath repair`` and ``effpath prune`` share: switching units off, and measuring what that costs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from effpath.analysis.editing.repair import choose_repair
from effpath.analysis.editing.switching import switch_off
from effpath.cli.effects import Effects
from effpath.cli.job import Job
from effpath.core.class_indices import by_position
from effpath.core.messages import InputError, some
from effpath.paths.batch import STANDING_ALONE
from effpath.sources.data import Data
from effpath.sources.data.labels import find_class
from effpath.sources.data.numbers import read_numbers
from effpath.sources.data.rows import read_csv

#: A layer's name, and the index of a channel or head in it.
Unit = tuple[str, int]
#: How many samples each trial of ``--undo`` runs on.
_ATTACKED, _CLEAN = 50, 200


def listed_units(file: Path) -> list[Unit]:
    """The rows of a table. Of one from ``differences``, only those that its first group uses more."""
    table = read_csv(file, {"layer", "unit"})
    columns = table.columns
    if not {"layer", "unit"} <= columns.keys():
        raise InputError(f"{file} has the columns {some(columns, 8)}, and needs 'layer' and 'unit'.")
    if "weight" in columns.get("kind", ()):
        raise InputError(f"{file} lists weights, and only channels and heads can be switched off.")
    differences = columns.get("difference", ["1"] * len(table.lines))
    values, units = read_numbers([*differences, *columns["unit"]]), []
    for line, layer, unit, difference in zip(table.lines, columns["layer"], columns["unit"], differences):
        if not (values[unit] >= 0 and values[unit].is_integer()) or np.isnan(values[difference]):
            raise InputError(
                f"{file}, line {line} needs a whole number as its unit, and a number as its difference."
            )
        units += [(layer, int(values[unit]))] * (values[difference] > 0)
    return units


def undoing(
    job: Job, clean: Data, attacked: Data, target: str, units: Iterable[Unit], reference: Data | None
) -> list[Unit]:
    """The few of ``units`` without which ``attacked`` loses the class ``target``."""
    if job.classifier.task != "classification":
        raise InputError("--undo needs a model that gives each sample one class.")
    attacked_x, clean_x = attacked.drawn(_ATTACKED).samples.whole().x, clean.drawn(_CLEAN).samples.whole().x
    if attacked_x is None or clean_x is None:
        raise InputError("None of the drawn samples could be read.")
    chosen = choose_repair(
        job.classifier.module,
        job.classifier.place(attacked_x),
        job.classifier.place(clean_x),
        pd.DataFrame(dict.fromkeys(units).keys(), columns=["layer", "unit"]),
        target=find_class(target, clean.class_names),
        reference=Effects(job, job.request(clean), reference).means(),
    )
    return list(zip(chosen["layer"], chosen["unit"].tolist()))


def switched_off(job: Job, data: Data, units: Iterable[Unit], reference: Data | None) -> nn.Module:
    """A copy of the model. The units give zero, or their means over ``reference``."""
    by_layer = defaultdict(list)
    for layer, index in dict.fromkeys(units):
        by_layer[layer].append(index)
    batch = next(job.batches(data, "", quiet=True))
    assert batch.x is not None
    means = Effects(job, job.request(data), reference).means()
    return switch_off(job.classifier.module, job.classifier.place(batch.x), by_layer, reference=means)


def outcome(job: Job, edited: nn.Module, data: Data, among: Sequence[int] = ()) -> dict[str, Any]:
    """Accuracy before and after, and the share of predictions that changed. ``among`` limits their choice."""
    task = job.classifier.task
    if task in STANDING_ALONE:
        return {}
    choices = torch.tensor(among or range(len(data.class_names)))
    parts = []
    with torch.no_grad():
        for batch in job.batches(data, "check"):
            assert batch.x is not None
            models = job.classifier, replace(job.classifier, module=edited)
            said = [choices[each.scores(batch.x).cpu()[..., choices].argmax(-1)] for each in models]
            labels = torch.full_like(said[0], -1) if batch.labels is None else by_position(batch.labels, task)
            parts.append(torch.stack([*said, labels]).flatten(1))
    before, after, labels = torch.cat(parts, 1).numpy()
    known = labels >= 0
    return {
        "accuracy_before": (before == labels)[known].mean() if known.any() else None,
        "accuracy_after": (after == labels)[known].mean() if known.any() else None,
        "predictions_changed": (before != after)[known if known.any() else ...].mean(),
    }
