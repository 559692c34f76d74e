"""The stages of ``explain``, in order: the method, the scored samples, class paths, stories and tests."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from effpath.core.errors import UnsupportedError
from effpath.core.selection import Relevance, Selection
from effpath.explaining import method
from effpath.explaining.explainer import Explainer
from effpath.explaining.explanation import Explanation
from effpath.explaining.samples import Samples, origin_of
from effpath.explaining.scoring import ScoredSet, class_paths_of, described, in_checkpoint, scored
from effpath.explaining.stories import Stories, with_groups, without
from effpath.paths.compatibility import MODEL, TRAITS, check_together
from effpath.paths.sample import SamplePaths
from effpath.report.content import Content, identity
from effpath.sources.data import Data
from effpath.store.files import FilePath


class NamedSet(NamedTuple):
    """One of a page's one or two sets of samples."""

    explainer: Explainer
    samples: Samples
    name: str


@dataclass(frozen=True)
class Plan:
    """The arguments of ``explain`` that say how much is done."""

    select: Selection | None
    samples: int | None
    brief: bool
    classes_out: FilePath | None
    checkpoint: Any


def explained(content: Content, sides: list[NamedSet], plan: Plan) -> Explanation:
    (asked, data, name), *others = sides
    relevance = None
    if isinstance(data, Data):
        relevance = method.for_stories(
            asked, data, asked.select if asked.by_relevance else plan.select, not plan.brief
        )
        if not (
            asked.by_relevance and (content.classes or content.detector or plan.select is None)
        ):  # stored relevance paths have said which
            asked = method.with_stand_ins(asked, data)
    explainer = asked.with_means() if asked.by_relevance else asked

    found, classes = None, content.classes
    alone = isinstance(data, Data) and len(data.samples) == 1 and not (classes or others or plan.checkpoint)
    if alone and relevance:  # nothing needs the paper's walk
        try:
            explainer = explainer.with_means()
            found = scored(replace(explainer, select=relevance), data, 1, runner_up=False)
        except UnsupportedError as error:
            if asked.by_relevance:
                raise
            content, relevance = without(content, "relevance", error), None
    if found is None or plan.classes_out is not None:
        counted = scored(explainer, data, plan.samples, runner_up=not alone)
        found = found or counted
        if classes is None and (counted.samples > 1 or plan.classes_out is not None):
            classes = class_paths_of(explainer, counted, plan.classes_out, examples=not plan.brief)
    own_classes = content.classes is None and found.samples > 1
    if own_classes and asked.task == "next-token" and classes is not None and plan.classes_out is None:
        own_classes = bool(classes.samples.any())  # short prompts may have no token that the model foresaw
    content = replace(
        content,
        classes=classes if own_classes else content.classes,
        paths=found.paths,
        runner_up=found.runner_up,
        data=described(name, found, own_classes),
    )
    if plan.checkpoint is not None:
        content = replace(content, checkpoint=in_checkpoint(asked, found, plan.checkpoint))
    for side in others:
        more = scored(replace(side.explainer, reference=explainer.reference), side.samples, plan.samples)
        content = replace(content, other=more.paths, other_runner_up=more.runner_up)
    if not plan.brief and not alone:
        with explainer.stage("outliers and differences"):
            content = with_groups(content)
    if isinstance(data, Data):
        stories = Stories(content, explainer, [side.samples for side in sides], relevance)
        content, explainer = stories.told(plan.brief), stories.explainer
    told, others_by = origin_of(content.relevance or content.paths), origin_of(content.paths)
    content = replace(content, method=method.in_words(told.select, others_by.select, asked))
    by_walk = content.relevance and not asked.by_relevance
    find = partial(_by_relevance, content, explainer, found) if by_walk else None
    return Explanation(content, classes, found.labelled, asked.progress, find)


def _by_relevance(content: Content, explainer: Explainer, found: ScoredSet) -> SamplePaths:
    """Those of the stories, if every scored sample has one. Else they are found now, without synapses."""
    told = {(path.id, identity(path)): path for path in content.relevance}
    if all((path.id, identity(path)) in told for path in found.paths):
        return SamplePaths.of(told[path.id, identity(path)] for path in found.paths)
    select = origin_of(content.relevance).select
    assert isinstance(select, Relevance) and isinstance(found.whole, Data)
    explainer = replace(explainer, select=replace(select, synapses=False), direction=None)
    explainer, some = explainer.drawn(
        found.whole, found.samples - len(found.rest.samples if found.rest else ())
    )
    (paths,) = explainer.paths(some)
    check_together(paths, found.paths, "The model has changed since explain ran", TRAITS.keys() - MODEL)
    return paths
