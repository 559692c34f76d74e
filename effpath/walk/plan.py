"""What the walks over one trace have in common: the samples, the logits, and the layers."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor

from effpath.capture.memory import is_strided
from effpath.core.errors import NonFiniteError, UnsupportedError, unknown_layer
from effpath.core.selection import Selection, patterns
from effpath.trace import Step, Trace, Value
from effpath.trace.graph import ancestors
from effpath.trace.indexing import working
from effpath.trace.layout import channel_coordinates
from effpath.walk.layer_table import LayerTable
from effpath.walk.repeated_calls import tie_repeats
from effpath.walk.samples import find_samples
from effpath.walk.score_layout import ScoreLayout
from effpath.walk.scores import before_closing, refuse_differences


class DataReleasedError(Exception):
    """The trace let go of data that turns out to be needed. Trace again, keeping everything."""


class Logits(NamedTuple):
    """A row of logits for each sample."""

    value: Value
    places: Tensor
    """[sample, class]: where each lies in ``value``."""
    values: Tensor
    scores: Tensor | None
    """What a closing softmax or sigmoid made of them, if there is one."""


class Plan(ScoreLayout):
    """A trace, made ready for walks that start in ``scores``: a row for each sample or, ``per_token``, position."""

    def __init__(
        self, trace: Trace, scores: Value, select: Selection, hidden: bool, per_token: bool = False
    ) -> None:
        super().__init__(trace, scores, find_samples(trace, scores, hidden, per_token), per_token)
        self.select, self.hidden = select, hidden
        if scores.holders() is None:
            raise DataReleasedError
        self.device = scores.device
        first = self.score_index().flatten().to(self.device)
        self.start, index = (scores, first) if hidden else before_closing(scores, first)
        refuse_differences(self.start)

        channels = channel_coordinates(
            trace.steps, set(filter(self.placements.is_listed_image, trace.inputs))
        )
        tie_repeats(trace.steps, self.placements, channels)
        weighted = [step for step in trace.steps[: self.start.base.step.index + 1] if step.weighted]
        firsts = sorted({step.name: step.index for step in reversed(weighted)}.values())
        self.stop = firsts[-select.depth] if select.depth and select.depth <= len(firsts) else 0
        if self.stop < trace.complete_from:
            raise DataReleasedError
        leading = ancestors(trace.steps, (self.start, *(step.output for step in weighted)))
        self.ends = [scores, *(step.output for step in trace.steps if step.weighted)]
        """Nothing is read of a step that leads to none of these."""
        active = [step for step in leading if step.index >= self.stop]
        edge = {each.base.step for step in active for each in step.followed}
        self.steps = [s for s in leading if s.kind != "reshape" and (s.index >= self.stop or s in edge)]

        self._leading, self._first_places = leading, (first, index)
        self.read_data()
        self.table = LayerTable(trace, self.steps, self.stop, self.placements, channels)
        self.layers = self.table.pieces[0].layers
        """The first sample's layers. Samples of unequal size differ from them in their shapes."""
        for pattern in patterns(select):
            if not any(step.name == pattern or fnmatchcase(step.name, pattern) for step in leading):
                raise unknown_layer(pattern, (step.name for step in leading if step.name))

    def read_data(self) -> None:
        """All else in a plan follows from the steps, so it serves any pass whose tensors a tape puts in the trace."""
        self._first_logits = self._read_logits(*self._first_places)
        self._check_finite(self.trace, self._leading)

    def logits(self, position: Tensor | None = None) -> Logits:
        """The logits of each sample: for a task on tokens, those at its entry of ``position``."""
        if position is None:
            return self._first_logits
        index = self.score_index(position).flatten().to(self.device)
        start, behind = before_closing(self.scores, index)
        if start is not self.start:
            raise UnsupportedError("The scores of different positions come from different closing layers.")
        return self._read_logits(index, behind)

    def _read_logits(self, index: Tensor, behind: Tensor) -> Logits:
        scores = None if self.start is self.scores else self.scores.at(index).view(self.samples, -1)
        return Logits(
            self.start, behind.view(self.samples, -1), self.start.at(behind).view(self.samples, -1), scores
        )

    def _check_finite(self, trace: Trace, leading: list[Step]) -> None:
        """One cheap sum over the inputs, weighted layers and logits. Only a failure looks at the rest."""
        logits = self._first_logits.values
        watched = [s.output.data for s in self.steps if s.weighted or s.kind == "input"]
        floats = [
            each for each in watched if each is not None and each.is_floating_point() and is_strided(each)
        ]
        sums = [each.sum(dtype=working(each.dtype)).to(logits) for each in floats]
        if torch.stack([logits.sum(), *sums]).isfinite().all():
            return
        if trace.complete_from:
            raise DataReleasedError
        for step in leading:
            if step.name and step.output.holders() and not step.output.dense().isfinite().all():
                raise NonFiniteError(
                    f"Layer {step.name!r} is the first whose output holds NaN or infinity, so no path is "
                    "defined. Check the input and that layer's parameters."
                )
