"""The deletion test of a map: take its top tokens or patches out of the input, beside random ones and its lowest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from effpath.analysis.faithfulness.rankings import JudgedExplanation, found_again
from effpath.analysis.faithfulness.trials import Choices, ScoredBatch, Trial, TrialPlan, pinned
from effpath.capture.running import evaluating
from effpath.core.errors import EffpathError, MismatchError
from effpath.core.inputs import copied
from effpath.core.models import Model
from effpath.core.selection import Relevance
from effpath.effects.activation_sites import Site, SiteFinder
from effpath.effects.axes import POSITION, SAMPLE
from effpath.effects.passes import Pass
from effpath.effects.stand_ins import StandIns, input_sites, reference_of
from effpath.kernels.jit import Array
from effpath.paths.maps import evidence_map
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.tokens import is_special, words

PERCENTS = (10, 20, 40)
"""How much of each sample is deleted. The test is judged at the middle one."""
_PATCHES = 14
"""A picture is cut into at most this many patches a side."""


def deletion_test(
    model: Model,
    x: Any,
    paths: Sequence[SamplePath],
    *,
    opposite: Sequence[SamplePath] | None = None,
    baseline: Any = None,
    reference: Any = None,
    scores: Callable[[Any], Tensor] | None = None,
    batch_size: int | None = None,
    markers: Sequence[Sequence[bool]] = (),
    seed: int = 0,
) -> Trial:
    """Delete what each path's map ranks highest, and measure its score. ``verdict.judged`` words the result.

    A token is deleted by giving its embedding the stand-in, and a feature by giving it its own. A patch takes
    the baseline's pixels, or else the picture's median colour. Special tokens and padding are left alone.

    Args:
        paths: One for each sample of ``x``, best annotated with its tokens.
        opposite: Their opposites, if the maps are shown with both sides.
        markers: For each sample, the tokens that a chat template wrote.
    """
    explanation, generator = JudgedExplanation.of(SamplePaths.of(paths)), np.random.default_rng(seed)
    request = explanation.request(None, None, scores)
    direction = explanation.directions(len(paths))
    maps = [evidence_map(path, opposite[row] if opposite else None) for row, path in enumerate(paths)]
    with evaluating(model) as inner:
        parts = explanation.scored_batches(inner, x, baseline, batch_size, request)
        means = reference_of(inner, reference, None, request)
        inputs = {
            each: _deletable(each, paths[part.span], maps[part.span.start], means)
            for part in parts
            for each in {part, part.runner}
        }

        for row, marked in zip((row for part in parts for row in inputs[part].eligible), markers):
            row[: len(marked)] &= ~np.array(marked, bool)[: len(row)]
        ranked = {"ranked": maps, "reverse": [-each for each in maps], "random": [0 * each for each in maps]}
        with suppress(EffpathError, ValueError):  # a model with no gradient, or no neurons
            again = partial(
                found_again, request=pinned(parts), select=Relevance(1, rule="gradient"), means=means
            )
            plain = (each for part in parts for each in part.by_gradient or again([part]))
            ranked["gradient"] = [each.input_effects().astype(float) for each in plain]

        def ranking(part: ScoredBatch, name: str) -> Callable[[int], Choices]:
            cells = inputs[part]
            merit = (
                np.stack([cells.merit(each) for each in ranked[name][part.span]]) * direction[part.span, None]
            )
            place = np.lexsort((generator.random(merit.shape), -merit, ~cells.eligible)).argsort(1)
            available = cells.eligible.sum(1, keepdims=True)

            def first(percent: int) -> Choices:
                chosen = place < np.maximum(np.rint(available * percent / 100), percent > 0)
                return list(np.stack([chosen & cells.eligible, ~chosen & cells.eligible], 1))

            return first

        def intervene(the_others: bool, part: ScoredBatch, chosen: Choices) -> Pass:
            return inputs[part].deleted(torch.from_numpy(np.stack(chosen)[:, int(the_others)]))

        plan = TrialPlan(inputs[parts[0]].noun, PERCENTS, list(ranked), ranking, intervene, direction)
        return plan.run(parts, ("deleted",))["deleted"]


def _deletable(part: ScoredBatch, paths: Sequence[SamplePath], example: Array, means: Any) -> _Cells:
    patcher = part.patcher
    stand_ins = StandIns.of(patcher.model, part.baseline, means, None, patcher.request)
    for site in input_sites(patcher.plain)[:1]:
        shape = site.value.shape
        if (
            shape[0] == patcher.samples
            and example.ndim > 1
            and min(example.shape[-2:]) > 1
            and len(shape) > 2
        ):
            return _Patches(part, site, stand_ins)
        if shape[0] == patcher.samples and example.size in (math.prod(shape[1:]), *shape[1:]):
            return _Features(part, site, stand_ins, example.size)
    for site in patcher.plain.sites:
        if site.kind == "embedding" and site.value in patcher.layout.placements:
            axes = patcher.layout.axes(site)
            if axes.owners is None and axes.positions == (example.size,):
                return _Tokens(part, site, stand_ins, paths)
    raise MismatchError(
        f"A map of shape {example.shape} fits neither the tokens nor the pixels or features of these inputs, so "
        "nothing can be deleted by it."
    )


class _Cells:
    """The parts of a batch's input that can be deleted."""

    noun: str

    def __init__(self, part: ScoredBatch, site: Site, stand_ins: StandIns, count: int) -> None:
        self.patcher, self.site, self.stand_ins = part.patcher, site, stand_ins
        self.axes = part.patcher.layout.axes(site)
        self.eligible = np.ones((part.patcher.samples, count), bool)

    def merit(self, values: Array) -> Array:
        """A map's value for each cell."""
        return values.ravel()

    def deleted(self, chosen: Tensor) -> Pass:
        """One pass without the cells [sample, cell]."""
        tensor, patcher = self.site.data, self.patcher
        assert tensor is not None
        edited = torch.where(self._elements(chosen).to(tensor.device), self._filling(tensor), tensor)
        inputs = copied(patcher.inputs, lambda each: edited if each is tensor else each)
        return Pass(patcher.model, inputs, SiteFinder({}), patcher.request)

    def _elements(self, chosen: Tensor) -> Tensor:
        """Cells as a mask that broadcasts against the input. A series is deleted in all its channels at once."""
        shape = self.site.value.shape
        if chosen.numel() == self.site.value.size:
            return chosen.reshape(shape)
        axis = max(axis for axis, size in enumerate(shape) if size == chosen.shape[1])
        return chosen.reshape([size if each in (0, axis) else 1 for each, size in enumerate(shape)])

    def _filling(self, tensor: Tensor) -> Tensor:
        stand_in = self.stand_ins.at(self.site, self.axes, tensor).to(tensor)
        return stand_in.expand_as(self.axes.split(tensor)).reshape(tensor.shape)


class _Features(_Cells):
    noun = "feature"


class _Patches(_Cells):
    noun = "patch"

    def __init__(self, part: ScoredBatch, site: Site, stand_ins: StandIns) -> None:
        shape = site.value.shape
        self._channels_last = len(shape) == 4 and shape[3] <= 4 < shape[1]
        self._plane = shape[1:3] if self._channels_last else shape[-2:]
        self._grid = min(self._plane[0], _PATCHES), min(self._plane[1], _PATCHES)
        super().__init__(part, site, stand_ins, math.prod(self._grid))

    def merit(self, values: Array) -> Array:
        if self._channels_last and values.shape == self.site.value.shape[1:]:
            values = values.sum(-1)
        plane = torch.from_numpy(values.reshape(-1, *values.shape[-2:]).sum(0, keepdims=True))
        return adaptive_avg_pool2d(plane, self._grid).numpy().ravel()

    def _elements(self, chosen: Tensor) -> Tensor:
        pixels = (
            interpolate(chosen.view(-1, 1, *self._grid).float(), self._plane, mode="nearest-exact")[:, 0] > 0
        )
        lead = [1] * (len(self.site.value.shape) - 3)
        return pixels[..., None] if self._channels_last else pixels.view(-1, *lead, *self._plane)

    def _filling(self, tensor: Tensor) -> Tensor:
        if self.stand_ins.kind == "baseline":
            return super()._filling(tensor)
        first = 1 if self._channels_last else tensor.ndim - 2
        return tensor.flatten(first, first + 1).median(first, keepdim=True).values.unsqueeze(first)


class _Tokens(_Cells):
    noun = "token"

    def __init__(
        self, part: ScoredBatch, site: Site, stand_ins: StandIns, paths: Sequence[SamplePath]
    ) -> None:
        super().__init__(part, site, stand_ins, part.patcher.layout.axes(site).positions[0])
        self.eligible &= part.patcher.layout.tokens(site).real.numpy()
        has_decoder = any("decoder" in name for name in part.patcher.inputs.kwargs)
        causal = part.request.task == "next-token" and not has_decoder
        for row, path in zip(self.eligible, paths):
            if path.tokens is not None and len(path.tokens) == len(row):
                row &= [bool(word) and not is_special(word) for word in words(path.tokens)]
            if path.position is not None and causal:
                row[path.position + 1 :] = False

    def deleted(self, chosen: Tensor) -> Pass:
        def edit(tensor: Tensor) -> Tensor:
            where = self.axes.spread(chosen.to(tensor.device), SAMPLE, POSITION)
            stand_in, own = self.axes.split(self._filling(tensor)), self.axes.split(tensor)
            return torch.where(where, stand_in, own).reshape(tensor.shape)

        return self.patcher.edited({self.site: edit})
