"""Which method and which stand-ins explain a model best, and a sentence that says so."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from effpath.capture.running import ModelInputs, evaluating
from effpath.core.selection import Relevance, Selection
from effpath.effects.activation_sites import SiteFinder
from effpath.effects.passes import Pass
from effpath.explaining.explainer import REFERENCE_SAMPLES, Explainer
from effpath.sources.data import Data
from effpath.walk.request import Request

#: A story's graph has the synapses into this many of the strongest neurons: as many as the page draws.
_DRAWN_OF_FEW, _DRAWN_OF_MANY, _FEW_STORIES = 30, 16, 8
_SAMPLES_FOR_MEANS = 32


def for_stories(explainer: Explainer, data: Data, select: Selection | None, graphs: bool) -> Relevance | None:
    """Relevance for a model with attention, unless the caller chose. ``None`` stands for the paper's walk."""
    if select is None and _has_attention(explainer, data):
        select = Relevance()
    if not isinstance(select, Relevance):
        return None
    drawn = _DRAWN_OF_FEW if len(data.samples) <= _FEW_STORIES else _DRAWN_OF_MANY
    return replace(select, synapses=select.synapses or (graphs and drawn))


def with_stand_ins(explainer: Explainer, data: Data) -> Explainer:
    """Unless the caller chose: the data's means. One sample's own would leave it little effect, so it gets zero."""
    if explainer.reference is None and explainer.baseline is None and len(data.samples) > 1:
        return replace(explainer, reference=data.drawn(_SAMPLES_FOR_MEANS))
    return explainer


def in_words(stories: Any, others: Any, explainer: Explainer) -> str:
    """``stories`` and ``others`` are the selections of the paths that the page tells of, and of those it counts."""
    if isinstance(stories, Relevance):
        text = (
            f"Relevance paths: the {stories.neurons:,} neurons of largest effect, by the {stories.rule} rule."
        )
        if not isinstance(others, Relevance):
            text += f" Class paths and typicality come from the paper's walk, {others}."
    else:
        text = f"The paper's walk, {stories}."
    if explainer.model is None:
        return text
    if isinstance(explainer.reference, Data):
        count = min(len(explainer.reference.samples), REFERENCE_SAMPLES)
        return (
            f"{text} Effects are measured against each unit's mean over {count:,} sample{'s' * (count > 1)}."
        )
    given = "the baseline" if explainer.baseline else "the given means" if explainer.reference else "zero"
    return f"{text} Effects are measured against {given}."


def _has_attention(explainer: Explainer, data: Data) -> bool:
    x = next(replace(data, batch_size=1, workers=0).batches()).x
    with evaluating(explainer.loaded) as module:
        run = Pass(module, ModelInputs.of(x, module), SiteFinder({}), Request.of(task=explainer.task))
    return any(site.kind == "head" for site in run.sites)
