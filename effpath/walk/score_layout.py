"""The samples of a trace, their padding, and where each one's scores lie. Paths and circuits both start here."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from effpath.trace import Trace, Value
from effpath.trace.padding import Padding
from effpath.trace.samples import SampleLayout


class ScoreLayout:
    """``scores`` has a row for each sample or, ``per_token``, for each of its ``positions``."""

    def __init__(self, trace: Trace, scores: Value, placements: SampleLayout, per_token: bool) -> None:
        self.trace, self.scores, self.placements = trace, scores, placements
        self.samples, self.batch_axis = placements.count, placements.axis
        self.outputs = scores.shape[-1] if per_token else scores.size // self.samples
        self.positions = scores.size // self.samples // self.outputs
        self._per_token = per_token
        self.remembered: dict[Hashable, Any] = {}
        """What follows from the trace's steps alone, and so serves every pass that repeats it."""

    @cached_property
    def padding(self) -> Padding:
        return Padding(self.trace, self.placements, self.remembered)

    @property
    def regular(self) -> bool:
        """Whether the shapes alone say where the samples lie, so that it holds for other inputs too."""
        return not self.placements.listed and not self.placements.indexed

    def forget_inputs(self) -> None:
        """Drop what depends on the inputs' content, for a trace that now holds other tensors."""
        for name in ("padding", "unpadded", "first_position"):
            vars(self).pop(name, None)

    def score_index(self, position: Tensor | None = None) -> Tensor:
        """[sample, class]: where each sample's scores, at its ``position``, lie in the tensor of scores."""
        first = 0 if position is None else (position.cpu()[:, None] - self.first_position) * self.outputs
        return self._flat(first + torch.arange(self.outputs)[None])

    def _flat(self, within: Tensor) -> Tensor:
        stride, sample = self.placements.strided[self.scores].stride, torch.arange(self.samples)[:, None]
        return within // stride * stride * self.samples + within % stride + sample * stride

    @cached_property
    def unpadded(self) -> Tensor:
        """[sample, position]: which rows of scores belong to real tokens."""
        index = self._flat(torch.arange(self.positions)[None] * self.outputs)
        found = self.padding.at(self.scores, index) if self.padding.any else None
        if self.positions > 1:
            self.padding.warn_if_unknown(self.scores)
        return torch.ones(index.shape, dtype=torch.bool) if found is None else found.real

    @cached_property
    def first_position(self) -> int:
        """Where a model gives only one token's scores, as in ``generate``, that token's place in the whole text."""
        if self.positions > 1 or not self._per_token:
            return 0
        found = self.padding.at(self.scores, self._flat(torch.zeros(1, 1, dtype=torch.int64)))
        places = [] if found is None else found.position.unique().tolist()
        return places[0] + self.padding.cached(self.scores) if len(places) == 1 and places[0] >= 0 else 0
