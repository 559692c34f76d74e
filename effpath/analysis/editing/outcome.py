"""What an edit of a model costs on some samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.core.class_indices import by_position
from effpath.core.messages import warn


class Outcome(NamedTuple):
    accuracy_before: float | None
    accuracy_after: float | None
    """Both are ``None`` without labels."""
    predictions_changed: float


def outcome(
    before: Callable[[Any], Tensor],
    after: Callable[[Any], Tensor],
    loader: Iterable[Sequence[Any]],
    task: str = "classification",
    among: Sequence[int] = (),
) -> Outcome:
    """Compare two functions from a batch to its scores, on ``(x, labels)``. ``among`` limits their choice."""
    if len(among) == 1:
        warn("a choice among one class cannot be wrong, so the accuracy is that of choosing among all.")

    def predicted(scores: Tensor) -> Tensor:
        choices = torch.tensor(among if len(among) > 1 else range(scores.shape[-1]))
        return choices[scores.cpu()[..., choices].argmax(-1)]

    parts = []
    with torch.no_grad():
        for x, labels, *_ in loader:
            said = [predicted(scores(x)) for scores in (before, after)]
            labels = torch.full_like(said[0], -1) if labels is None else by_position(labels, task)
            parts.append(torch.stack([*said, labels]).flatten(1))
    first, second, labels = torch.cat(parts, 1).numpy()
    if not (known := labels >= 0).any():
        return Outcome(None, None, (first != second).mean())
    return Outcome(*(each[known].mean() for each in (first == labels, second == labels, first != second)))
