"""The paths of the samples that a page scores one by one, and the class paths of all."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from effpath.analysis.accuracy import Accuracy
from effpath.core.messages import InputError, note
from effpath.explaining.explainer import Explainer, comparable_units, counted
from effpath.explaining.samples import Samples, has_labels, is_stored, read
from effpath.paths.classes import ClassPaths
from effpath.paths.examples import DEFAULT_EXAMPLES
from effpath.paths.ranks import of_rank, sample_count
from effpath.paths.sample import SamplePaths
from effpath.sources.data import Data
from effpath.sources.models import load_model
from effpath.store.files import FilePath

_MOST_PATHS, _MOST_BYTES = 5000, 2 * 2**30
_SAMPLES_TO_MEASURE = 4


@dataclass(frozen=True)
class ScoredSet:
    whole: Samples
    paths: SamplePaths
    runner_up: SamplePaths | None
    #: The samples that were not scored, if there are any.
    rest: Data | None

    @property
    def samples(self) -> int:
        """How many the whole set has."""
        return len(self.whole.samples) if isinstance(self.whole, Data) else sample_count(self.paths)

    @property
    def labelled(self) -> bool:
        return self.paths.batches[0].origin.task == "regression" or has_labels(self.whole)


def scored(explainer: Explainer, samples: Samples, most: int | None, runner_up: bool = True) -> ScoredSet:
    """With the runner-up's paths, where classes compete for a sample and its prediction is explained."""
    ranks = (1, 2) if runner_up and explainer.task == "classification" and explainer.target is None else None
    some, rest = samples, None
    if isinstance(samples, Data):
        total = len(samples.samples)
        if (most := most or _fitting(explainer, samples, ranks)) < total:
            note(f"Scoring {most:,} of {total:,} samples one by one.")
            explainer, some = explainer.drawn(samples, most)
            rest = samples.without(some)
    first, *second = explainer.paths(some, ranks)
    if not len(first):
        raise InputError(
            "There are no paths of rank 1, which a report starts from. Extract with rank=1 or, for several "
            "labels, give samples of which some have one."
        )
    return ScoredSet(samples, first, next(filter(len, second), None), rest)


def in_checkpoint(explainer: Explainer, found: ScoredSet, checkpoint: Any) -> SamplePaths:
    """The scored samples' paths in another model, unless ``checkpoint`` is those paths already, or their file."""
    if is_stored(checkpoint):
        checkpoint = read(checkpoint, "sample_paths")
    if isinstance(checkpoint, SamplePaths):
        return of_rank(checkpoint)
    if not isinstance(some := found.whole, Data):
        raise InputError("Stored samples cannot run through a model. Give checkpoint= as its sample paths.")
    if found.rest:
        explainer, some = explainer.drawn(some, found.samples - len(found.rest.samples))
    return replace(explainer, model=load_model(checkpoint, task=explainer.task)).paths(some)[0]


def class_paths_of(
    explainer: Explainer, found: ScoredSet, out: FilePath | None, examples: bool
) -> ClassPaths:
    """Where the scored paths are most of what is needed, their samples do not go through the model again."""
    paths, rest, kept = found.paths, found.rest, DEFAULT_EXAMPLES if examples else 0
    own = explainer.target is not None or explainer.positions is not None or np.ndim(explainer.against) > 0
    own |= bool(rest and explainer.by_relevance and explainer.baseline)
    explainer = replace(explainer, target=None, positions=None)
    if np.ndim(explainer.against):
        explainer = replace(explainer, against="rest")
    if not found.labelled:
        note("The samples have no labels, so each counts for its predicted class.")
        paths = explainer.paths(found.whole)[0] if own else paths
        paths, rest = paths.annotate(labels=paths.predicted), None
    elif (
        own
        or explainer.task in ("multi-label", "next-token")
        or (rest and 2 * len(rest.samples) > found.samples)
    ):
        return explainer.class_paths(found.whole, examples=kept, out=out, if_exists="replace")
    more = (ranks[0] for ranks in explainer.stream(rest)) if rest else ()
    known = (SamplePaths([batch]) for batch in explainer.bar(paths.batches, "count"))
    classes = counted(chain(known, more), comparable_units(found.whole), kept)
    if out is not None:
        classes.save(out, if_exists="replace")
    return classes


def described(name: str, found: ScoredSet, counted: bool) -> str:
    """A sentence on the data. Where no class paths were ``counted`` from it, its accuracy is checked here."""
    if not counted:
        Accuracy.of(found.paths).checked()
    remark = " It has no labels, so each sample counts for its predicted class." * (
        counted and not found.labelled
    )
    if not isinstance(found.whole, Data):
        return f"{name}.{remark}"
    total, some = found.samples, len(set(found.paths.ids))
    part = f", of which {some:,} are scored one by one" if some < total else ""
    size = f"{total:,} samples{part}" if total > 1 else "one sample"
    return f"{name}: {size}.{remark} Preprocessing: {found.whole.samples.preprocessing}."


def _fitting(explainer: Explainer, data: Data, ranks: tuple[int, ...] | None) -> int:
    """How many samples' paths fit the budget, judged by a few."""
    if len(data.samples) <= _SAMPLES_TO_MEASURE:
        return _SAMPLES_TO_MEASURE
    explainer, few = replace(explainer, progress=False).drawn(data, _SAMPLES_TO_MEASURE)
    found = explainer.paths(few, ranks)
    size = sum(a.nbytes for paths in found for batch in paths.batches for layer in batch.found for a in layer)
    return max(
        1, int(_SAMPLES_TO_MEASURE * min(_MOST_PATHS / max(len(found[0]), 1), _MOST_BYTES / max(size, 1)))
    )
