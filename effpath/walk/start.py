"""Where a walk begins: some elements of the scores, each with a seed."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from effpath.trace import Value
from effpath.walk.explained_score import ExplainedScore
from effpath.walk.plan import Logits
from effpath.walk.request import Request


@dataclass(frozen=True)
class Start:
    """A row for each sample that has a path. One element is the paper's start, and several are a contrast."""

    value: Value
    elements: Tensor
    """[row, entry]: flat indices into ``value``, the target's first."""
    seeds: Tensor
    """The weight of each element in the explained score."""
    direction: Tensor
    """For each row: +1 asks what raised that score, and -1 what lowered it."""
    one_term_if_lost: bool = True
    """Whether a first sum with no positive total keeps its largest term alone, as every other sum does."""

    @property
    def is_contrast(self) -> bool:
        return self.elements.shape[1] > 1

    @staticmethod
    def of(logits: Logits, explained: ExplainedScore, request: Request, wanted: Tensor) -> Start:
        """The start for the samples in the mask ``wanted``. A class against itself has none."""
        direction = torch.full_like(explained.target, request.direction or 1, dtype=torch.int8)
        two_classes_in_one = explained.outputs == 1 and request.start is None
        if (
            request.direction is None
            and request.against is None
            and request.competing
            and not two_classes_in_one
        ):
            direction[
                explained.score < 0
            ] = -1  # as in the paper, a logit is explained in the direction of its sign
        columns = (logits.places.gather(1, explained.columns), explained.weights, direction)
        rows = wanted & (explained.weights[:, 0] != 0)
        elements, seeds, direction = columns if rows.all() else (each[rows] for each in columns)
        return Start(
            logits.value, elements, seeds, direction, request.against is None or request.old_contrast
        )
