"""One question to one model, put to data, to a recording or to stored paths."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from tqdm.auto import tqdm

from effpath.analysis.accuracy import Accuracy
from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.analysis.faithfulness.measure import faithfulness
from effpath.capture.running import evaluating
from effpath.core.class_indices import IGNORED, whole_numbers
from effpath.core.messages import InputError, warn
from effpath.core.selection import Relevance, Selection
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.effects.circuits import circuits
from effpath.effects.stand_ins import means
from effpath.explaining.samples import Samples, has_labels, is_text, origin_of
from effpath.extraction.live import DEFAULT_MEMORY, Extractor
from effpath.extraction.recorded import from_recording
from effpath.paths.batch import STANDING_ALONE, Origin
from effpath.paths.classes import ClassPaths
from effpath.paths.counts import checked_units
from effpath.paths.examples import DEFAULT_EXAMPLES
from effpath.paths.layers import UNITS, Unit
from effpath.paths.ranks import of_rank
from effpath.paths.sample import SamplePaths
from effpath.profiling.distributed import Processes
from effpath.profiling.labels import annotated
from effpath.profiling.parts import Parts
from effpath.profiling.profile import profile
from effpath.recording.run import Run
from effpath.sources.data import Data
from effpath.sources.data.labels import class_index
from effpath.sources.data.samples import LoadedBatch
from effpath.sources.models import LoadedModel
from effpath.walk.request import Request

#: As a target: each sample's own label.
LABEL = "label"
#: As a contrast: that of any stored paths, and else the caller's default.
USUAL: Any = ...
#: How many samples give the means that stand in for units.
REFERENCE_SAMPLES = 128
_SECONDS_UNTIL_A_BAR = 1
_CONTRASTS = ("rest", "runner-up")


@dataclass(frozen=True)
class Explainer:
    """Make one with ``Explainer.of``. The fields are keywords of ``extract``, with classes by index."""

    model: LoadedModel | None
    task: str
    select: Selection | None = None
    target: Any = None
    against: Any = None
    positions: Any = None
    direction: int | None = None
    old_contrast: bool = False
    #: Data whose means stand in for units, or those means. With no baseline either, zero stands in.
    reference: Any = None
    baseline: Data | None = None
    progress: bool = True

    @staticmethod
    def of(
        model: LoadedModel | None,
        samples: Samples,
        like: Origin | None = None,
        *,
        target: Any = None,
        against: Any = USUAL,
        usual: str | None = None,
        **fields: Any,
    ) -> Explainer:
        """Classes may go by name. New paths are found ``like`` stored ones, so that they compare."""
        names = samples.class_names or ()
        if isinstance(samples, SamplePaths):
            like = like or origin_of(samples)
        if isinstance(samples, Data):
            fields["task"] = samples.task
        elif not fields.get("task"):
            fields["task"] = (
                like.task if like else cast(Run, samples).provenance.get("task", "classification")
            )
        words = () if fields["task"] == "next-token" else names  # a vocabulary has every word
        if not _is_word(target, LABEL) or LABEL in words:
            target = _by_index(target, names)
        elif not has_labels(samples):
            raise InputError(
                'target="label" needs labels. Sort pictures into class folders, or give labels=.'
            )
        if _is_word(against, *_CONTRASTS) and against in words:
            warn(f"against={against!r} does not mean the class of that name. For that, give its index.")
        elif against is not USUAL and not _is_word(against, *_CONTRASTS):
            against = _by_index(against, names)
        asked = Explainer(model, target=target, against=against, **fields)
        if asked.baseline is not None:
            _check_paired(samples, asked.baseline)
        if like is not None:
            return asked._like(like, finding=not isinstance(samples, SamplePaths))
        return replace(asked, against=usual) if against is USUAL else asked

    def _like(self, stored: Origin, finding: bool) -> Explainer:
        select = self.select
        if isinstance(select, Relevance) and select.rule is None:
            select = replace(select, rule=getattr(stored.select, "rule", None))
        if select not in (None, stored.select):
            raise InputError(
                f"The stored paths have been selected already, by {stored.select}. Leave out theta= and select=."
            )
        if self.task != stored.task:
            raise InputError(f'The stored paths are for task="{stored.task}". Leave out task=.')
        if self.against is not USUAL and Request.of(against=self.against).contrast != stored.against:
            raise InputError("The stored paths have another contrast, and say which. Leave out against=.")
        if stored.against == "chosen" and finding:
            raise InputError(
                "The stored paths are each against a class of their own, so no others can be found like them."
            )
        given = "baseline" if self.baseline else "zero" if self.reference is None else "mean"
        if finding and isinstance(stored.select, Relevance) and stored.stand_in != given:
            wanted = {"zero": "no stand-ins", "mean": "their reference=", "baseline": "a baseline="}
            raise InputError(
                f"To find relevance paths like the stored ones, give {wanted[str(stored.stand_in)]}."
            )
        against = None if stored.against == "chosen" else stored.against
        return replace(
            self,
            select=stored.select,
            against=against,
            direction=stored.direction,
            old_contrast=stored.old_contrast,
        )

    @property
    def loaded(self) -> LoadedModel:
        assert self.model is not None, "data comes with its model"
        return self.model

    @property
    def by_relevance(self) -> bool:
        """Only then do paths have stand-ins."""
        return isinstance(self.select, Relevance)

    @property
    def question(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("target", "against", "task", "positions")}

    def bar(self, batches: Iterable[Any], title: str, total: int | None = None) -> Iterable[Any]:
        """A progress bar, once the work has taken a moment."""
        return tqdm(batches, title, total, unit="step", delay=_SECONDS_UNTIL_A_BAR, disable=not self.progress)

    def stage(self, title: str) -> AbstractContextManager[Any]:
        """Shows what is being done, for work that has no batches to count."""
        return tqdm(desc=title, bar_format="{desc} ...", leave=False, disable=not self.progress)

    def drawn(self, data: Data, count: int) -> tuple[Explainer, Data]:
        """Some of the samples, and what is asked of those."""
        some = data.drawn(count)
        kept, axes = (
            np.isin(data.samples.rows, some.samples.rows),
            {"target": 1, "against": 1, "positions": 2},
        )
        own = {name: each for name, least in axes.items() if np.ndim(each := getattr(self, name)) >= least}
        if wrong := [name for name, each in own.items() if len(each) != len(kept)]:
            raise ValueError(
                f"{wrong[0]} has {len(own[wrong[0]])} entries for {len(kept)} samples: give one each."
            )
        rows: dict[str, Any] = {name: whole_numbers(each, name)[kept.tolist()] for name, each in own.items()}
        return replace(self, baseline=self.baseline and self.baseline.drawn(count), **rows), some

    def paths(self, samples: Samples, ranks: Sequence[int] | None = None) -> list[SamplePaths]:
        """The paths of each rank. Stored paths come as they are, and may lack one."""
        return [sum(parts, SamplePaths()) for parts in zip(*self.stream(samples, ranks))]

    def stream(self, samples: Samples, ranks: Sequence[int] | None = None) -> Iterator[list[SamplePaths]]:
        """The same, a batch at a time."""
        if isinstance(samples, SamplePaths):
            if self.target is not None or self.positions is not None:
                raise InputError(
                    "Stored paths explain their classes already. Leave out target= and positions=."
                )
            yield [of_rank(samples, rank) for rank in ranks] if ranks else [of_rank(samples)]
            return
        request = Request.about(
            self.model, samples, select=self.select, rank=ranks, direction=self.direction, **self.question
        )
        request = replace(request, old_contrast=self.old_contrast)
        if not isinstance(samples, Data):
            for found in self.bar(from_recording(samples, request), "extract", len(samples.batches)):
                yield [SamplePaths([each]) for each in found]
            return
        reference = self.with_means().reference if self.by_relevance else None
        with evaluating(self.loaded) as module:
            pairs = self._pairs() if self.by_relevance else None
            loader = iter(self.bar(self.answered(samples), "extract"))
            parts = Extractor(module, request, None, DEFAULT_MEMORY, reference).over(loader, baseline=pairs)
        while True:
            with evaluating(self.loaded):  # the model is not held between batches
                found = next(parts, [])
            if not found:
                return
            yield [SamplePaths([each]) for each in found]

    def answered(self, data: Data) -> Data:
        """Where labels are explained, a language model's prompts are followed by their own answers."""
        return data.answered() if _is_word(self.target, LABEL) else data

    def class_paths(self, samples: Samples, units: Sequence[Unit] = (), **options: Any) -> ClassPaths:
        """As ``profile``, with a warning if accuracy is near chance. Positions do not compare between texts."""
        if self.task != "regression" and not has_labels(samples):
            raise InputError("The samples have no labels. Sort pictures into class folders, or give labels=.")
        options["units"] = units or comparable_units(samples)
        if isinstance(samples, SamplePaths):
            return counted([samples], **options)
        if self.by_relevance and self.baseline:
            return counted((ranks[0] for ranks in self.stream(samples)), **options)
        options |= {
            "select": self.select,
            "against": self.against,
            "task": self.task,
            "progress": self.progress,
        }
        if not isinstance(samples, Data):
            return _with_accuracy_checked(profile(samples, **options))
        reference = self.with_means().reference if self.by_relevance else None
        classes = profile(self.loaded, samples, reference=reference, **options)
        skipped = len(samples.samples) - int(classes.seen.sum())
        if skipped and self.task == "classification":
            warn(f"{skipped:,} of {len(samples.samples):,} samples could not be read, and were left out.")
        return _with_accuracy_checked(classes)

    def with_means(self, layers: Sequence[str] | None = None) -> Explainer:
        """With the means of a reference worked out, once for many calls."""
        if not isinstance(self.reference, Data):
            return self
        drawn = self.reference.drawn(REFERENCE_SAMPLES)
        found = means(self.loaded, iter(self.bar(drawn, "means")), layers=layers, task=self.task)
        return replace(self, reference=found)

    def circuits(self, samples: Samples, **options: Any) -> Any:
        """``effpath.circuits``, with this question and these stand-ins."""
        if isinstance(self.reference, Samples) and type(self.reference) is not type(samples):
            raise InputError("The samples and their reference= must both be data, or both be recordings.")
        if isinstance(samples, SamplePaths):
            raise InputError(
                "The file holds paths, and circuits need gradients. Give samples or a recording."
            )
        options = self.question | options | {"reference": self.with_means(options.get("layers")).reference}
        if not isinstance(samples, Data):
            if self.target is None and self.task == "classification" and has_labels(samples):
                options["target"] = LABEL  # the gradients are those of the loss against the labels
            return circuits(samples, **options)
        if self.task == "next-token" and _is_word(self.target, LABEL):
            options["target"] = _first_tokens(samples)
        options |= {"baseline": self._pairs(), "class_names": samples.class_names}
        return circuits(self.loaded, iter(self.bar(samples, "circuits")), **options)

    def class_circuits(self, samples: Samples, edges: Any = False, **options: Any) -> ClassCircuits:
        """Means by label, or else by target. A number of ``edges`` means those among each mean's strongest nodes."""
        labelled = isinstance(samples, Data) and samples.labelled and self.task == "classification"
        options["mean"] = "label" if labelled or _is_word(self.target, LABEL) else "target"
        if isinstance(edges, bool) or not labelled or self.baseline is not None:
            return self.circuits(samples, edges=edges, **options)
        assert isinstance(samples, Data)
        find = self.with_means(options.get("layers")).circuits
        rough = find(samples, edges=False, **options).items()
        return ClassCircuits(
            {k: find(samples.of_class(k), edges=each.top(edges), **options)[k] for k, each in rough}
        )

    def circuits_like(self, stored: Circuits, samples: Samples) -> Circuits:
        """With the settings of stored circuits, so that they compare."""
        settings = stored.settings
        if settings.stand_in == "baseline" or settings.against == "chosen":
            raise InputError(
                "The stored circuits have a pair or a contrast for each sample. Give two such files."
            )
        alike = replace(self, against=settings.against, reference=stored.reference)
        layers = stored.layers if settings.own_layers else None
        return alike.circuits(samples, steps=settings.steps, rule=settings.rule, layers=layers, edges=False)

    def faithfulness(self, data: Data, count: int, **options: Any) -> Faithfulness:
        """Of the circuits of so many drawn samples."""
        mine, some = self.with_means(options.get("layers")).drawn(data, count)
        found = mine.circuits(some, edges=False, **options)
        return faithfulness(self.loaded.module, some, found, baseline=mine._pairs())

    def _pairs(self) -> Iterator[tuple[Any]] | None:
        return None if self.baseline is None else map(_whole, self.baseline.batches())


def _whole(pairs: LoadedBatch) -> tuple[Any]:
    if pairs.skipped:
        raise InputError(
            f"{pairs.skipped[0].id} cannot be read, so baseline= cannot be paired. Remove its pair."
        )
    return (pairs.x,)


def comparable_units(samples: Samples) -> tuple[Unit, ...]:
    return ("weight", "channel") if is_text(samples) else UNITS


def counted(
    found: Iterable[SamplePaths],
    units: Sequence[Unit],
    examples: int = DEFAULT_EXAMPLES,
    out: Any = None,
    if_exists: str = "error",
) -> ClassPaths:
    """What ``profile`` would give for the samples of these paths, which are dropped as they are counted."""
    alone = Processes(shard=False)
    parts = Parts(checked_units(units), out, if_exists, alone, math.inf, DEFAULT_MEMORY, examples)
    for paths in found:
        batches = [b for b in paths.batches if b.origin.rank == 1 or b.origin.task in STANDING_ALONE]
        if len(paths) and not batches:
            raise InputError("Class paths count paths of rank 1, and there are none. Extract with rank=1.")
        for batch in batches:
            (batch,) = annotated([batch], 0, None, None, {})
            batch = batch.take((batch.samples.label >= 0).nonzero()[0])
            parts.offer(batch.samples.key.tolist(), partial(list, [batch]))
    return _with_accuracy_checked(parts.finish())


def _with_accuracy_checked(classes: ClassPaths) -> ClassPaths:
    Accuracy(len(classes), classes.task, int(classes.seen.sum()), int(classes.samples.sum())).checked()
    return classes


def _check_paired(samples: Samples, baseline: Data) -> None:
    if not isinstance(samples, Data):
        raise InputError("A baseline has to run through the model, and so do its samples.")
    counts = [len(each.samples) for each in (baseline, samples)]
    wholes = [len(each.samples.source.ids) for each in (baseline, samples)]
    if all(count < whole for count, whole in zip(counts, wholes)) and counts[0] == counts[1]:
        counts = wholes  # draws from sets of different sizes take different rows
    if counts[0] != counts[1]:
        raise InputError(
            f"baseline= pairs each sample with one of its own, but has {counts[0]:,} for {counts[1]:,}."
        )


def _first_tokens(prompts: Data) -> list[int]:
    """Of each prompt's own answer, since a circuit explains one score."""
    if prompts.answers is None:
        raise InputError('target="label" needs an answer for each prompt. Give labels=.')
    answered = prompts.answered().samples
    rows = (answered[place].label for place in range(len(answered)))
    return [int(row[row != IGNORED][0]) for row in rows if row is not None]


def _is_word(given: Any, *words: str) -> bool:
    return isinstance(given, str) and given in words


def _by_index(classes: Any, names: Sequence[str]) -> Any:
    """One class, or one for each sample."""
    if isinstance(classes, str):
        return class_index(classes, names)
    if np.ndim(classes) == 1 and any(isinstance(each, str) for each in classes):
        return [_by_index(each, names) for each in classes]
    return classes
