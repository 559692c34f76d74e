"""The passes with gradients over one batch: at the sample, and on the way to it from its stand-in."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.running import ModelInputs
from effpath.core.errors import NonFiniteError
from effpath.core.inputs import copied
from effpath.effects.activation_sites import Site
from effpath.effects.gradient_hooks import Blend, GradientWatcher
from effpath.effects.passes import Pass
from effpath.effects.stand_ins import StandIns, first_non_finite, input_sites
from effpath.trace.lookups import arguments_behind, codes
from effpath.walk.explained_score import ExplainedScore, explained_score
from effpath.walk.question import Question
from effpath.walk.request import Request

NO_GRADIENT = (
    "The score has no gradient with respect to any unit. The model or scores= detaches it, runs under no_grad, "
    "or passes through an op that has none, such as a quantised layer."
)
_PLACES = re.compile("position_(ids|emb)|embed_positions|token_type|cache_position|mask")
_HALF_PEAK = 2048
"""float16 ends at 65,504, and gradients between the sites may be larger than those at them."""


class GradientPasses:
    """Makes the first pass. ``watcher`` gives the observer of each pass, from its function for the embeddings."""

    def __init__(
        self,
        model: nn.Module,
        inputs: ModelInputs,
        request: Request,
        stand_ins: StandIns,
        watcher: Callable[[Blend | None], GradientWatcher],
    ) -> None:
        self._model, self.stand_ins, self._watcher = model, stand_ins, watcher
        self.first = self._run(inputs, request, None)
        self.layout = self.first.layout
        self.layout.warn_if_coupled()
        self._embeddings = {
            site.key: (site, site.data) for site in self.first.sites if site.kind == "embedding"
        }
        self.scale = 1.0
        """What ``points`` multiplies its seeds by, and so what effects must be divided by."""

    def _run(self, inputs: ModelInputs, request: Request, blend: Any) -> Pass:
        recurrent = torch.cuda.is_initialized() and any(
            isinstance(m, nn.RNNBase) for m in self._model.modules()
        )
        # cuDNN's recurrent layers have no gradient in eval mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext():
            return Pass(self._model, inputs, self._watcher(blend), request)

    def explained_by(self, run: Pass, question: Question) -> tuple[Tensor, ExplainedScore]:
        """A pass's logits, and the score that is explained."""
        with torch.enable_grad():
            logits = run.logits(self.layout.score_index(question.position))
        explained = explained_score(logits, question.request)
        if not explained.score.isfinite().all():
            raise NonFiniteError(
                f"NaN or infinity appears first in {first_non_finite(run)}, so the score has no gradient."
            )
        return logits, explained

    def points(self, question: Question, steps: int) -> Iterable[tuple[Any, Tensor, Tensor]]:
        """Each pass with its logits and their seeds, which are times ``scale`` and over ``steps``."""
        for step in range(steps, 0, -1):
            if step == steps:
                run = self.first
            else:
                inputs, blend = self._toward_start(step / steps)
                run = self._run(inputs, question.request, blend)
            logits, explained = self.explained_by(run, question)
            if not logits.requires_grad:
                raise ValueError(NO_GRADIENT)
            question = question.pinned(explained) if step == steps else question
            seeds = explained.seeds / steps
            if step == steps and logits.dtype == torch.float16:
                self.scale = _loss_scale(run, logits, explained.seeds)
            yield run, logits, (seeds * self.scale).to(logits)

    def _toward_start(self, share: float) -> tuple[ModelInputs, Callable[[Site, Tensor], Tensor]]:
        """The inputs, and a function for the embeddings, at ``share`` of the way from the stand-in to the sample."""

        def blended(site: Site, tensor: Tensor) -> Tensor:
            axes = self.layout.axes(site)
            start = self.stand_ins.at(site, axes, tensor).to(tensor)
            return (start + share * (axes.split(tensor) - start)).reshape(tensor.shape)

        def embedding(site: Site, tensor: Tensor) -> Tensor:
            mine, data = self._embeddings.get(site.key, (None, None))
            if mine is None or mine.value not in self.layout.placements or self._marks_places(mine):
                return tensor
            return blended(mine, data if data is not None and data.shape == tensor.shape else tensor)

        def given(tensor: Tensor) -> Tensor:
            """A code half way to another is no code. Its embedding moves instead."""
            if (site := sites.get(id(tensor))) is None:
                return tensor
            fixed = codes(self.layout.trace, site.value).to(tensor.device)
            return torch.where(fixed, tensor.detach(), blended(site, tensor.detach()))

        sites = {id(site.data): site for site in input_sites(self.first)}
        if not sites and not self._embeddings:
            raise ValueError(
                "steps= needs an input of real numbers or an embedding, and this model has neither."
            )
        return copied(self.first.inputs, given), embedding

    def _marks_places(self, site: Site) -> bool:
        """Embeddings of positions and token types stay, as they do where the model makes them itself."""
        if self.stand_ins.kind == "baseline":
            return False
        names = arguments_behind(self.layout.trace, site.value)
        return all(map(_PLACES.search, names)) or (
            len(self._embeddings) > 1 and bool(_PLACES.search(site.name))
        )


def _loss_scale(run: Pass, logits: Tensor, seeds: Tensor) -> float:
    """Gradients below 6e-5 lose digits in float16. One more backward pass shows how far they can be raised."""
    peaks = [seeds.abs().max()]
    assert isinstance(run.finder, GradientWatcher)
    run.finder.backward(logits, seeds.to(logits), lambda _, each: peaks.append(each.abs().max()), again=True)
    peak = max(map(float, peaks))
    return 2.0 ** max(0, math.floor(math.log2(_HALF_PEAK / peak))) if 0 < peak < math.inf else 1.0
