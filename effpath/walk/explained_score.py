"""Which score of each sample is explained: a logit, or a contrast between logits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from effpath.core.class_indices import class_indices
from effpath.walk.request import Request


@dataclass(frozen=True)
class ExplainedScore:
    """One entry for each sample. The explained score is, but for a constant, ``(weights * logits[columns]).sum()``."""

    target: Tensor
    predicted: Tensor
    against: Tensor
    """The other class of a contrast between two, and else -1."""
    columns: Tensor
    """[sample, entry]: the logits that take part, the target's first."""
    weights: Tensor
    score: Tensor
    outputs: int

    @property
    def seeds(self) -> Tensor:
        """[sample, logit]: the gradient of the explained score."""
        return self.weights.new_zeros(len(self.target), self.outputs).scatter_add_(
            1, self.columns, self.weights
        )


def explained_score(logits: Tensor, request: Request, scores: Tensor | None = None) -> ExplainedScore:
    """The aim of a request's first rank, for logits [sample, class]. ``scores`` are their probabilities, if given.

    A classifier's single logit stands for two classes: 1 where it is positive, and else 0.
    """
    logits = logits.detach().to(torch.float64 if logits.dtype == torch.float64 else torch.float32)
    samples, outputs = logits.shape
    competing = request.competing
    single = outputs == 1 and competing and request.start is None
    classes = 2 if single else outputs
    what = "neurons" if request.start is not None else "classes" if competing else "outputs"
    rank = request.ranks[0]
    if rank is not None and rank > classes:
        raise ValueError(f"rank={rank} is beyond the {classes} {what} that there are.")
    if rank is None and request.target is None and outputs > 1:
        raise ValueError(f"The model has {outputs} outputs. Say which to explain, with target=.")

    order = _best_first(logits, scores, single, min(max(rank or 1, 2), classes))
    if rank is None:
        given = 0 if request.target is None else request.target
        target = class_indices(given, "target", samples, classes, what).to(logits.device)
    else:
        target = order[:, rank - 1]
    if request.against is not None and classes == 1:
        raise ValueError(f"A contrast needs two {what}, and there is one. Leave against= out.")
    against = torch.full_like(target, -1)
    if isinstance(request.against, Tensor):
        against = class_indices(request.against, "against", samples, classes, what).to(logits.device)
        if request.target is not None and len(same := (against == target).nonzero()):
            raise ValueError(
                f"Sample {int(same[0])} has {int(target[same[0]])} as its target and as against=. "
                "A contrast needs two different classes."
            )
    elif request.against == "runner-up":
        against = torch.where(order[:, 0] == target, order[:, 1], order[:, 0])

    if single:  # the logit is the log odds of class 1 against class 0 already
        columns, weights = torch.zeros_like(target)[:, None], (2 * target - 1).to(logits)[:, None]
        score = (weights * logits)[:, 0]
    else:
        columns, weights, score = _explained(logits, target, against, request.against)
    predicted = order[:, 0] if competing else target
    if request.task == "multi-label":
        predicted = torch.where(logits.gather(1, target[:, None])[:, 0] > 0, target, -1)
    void = against == target
    return ExplainedScore(
        target, predicted, against, columns, weights * ~void[:, None], score * ~void, outputs
    )


def _best_first(logits: Tensor, scores: Tensor | None, single: bool, count: int) -> Tensor:
    """At least the ``count`` best classes of each sample. Of tied ones, the lowest comes first."""
    if single:
        predicted = (logits > 0).long()
        return torch.cat([predicted, 1 - predicted], 1)
    if scores is None and count <= 2:  # sorting a vocabulary costs more than its head's walk
        best = logits.argmax(1, keepdim=True)
        return torch.cat([best, logits.scatter(1, best, -math.inf).argmax(1, keepdim=True)], 1)
    order = logits.argsort(dim=1, descending=True, stable=True)
    if scores is None:
        return order
    # Probabilities tie once they underflow, and logits still tell them apart.
    return order.gather(1, scores.gather(1, order).argsort(dim=1, descending=True, stable=True))


def _explained(
    logits: Tensor, target: Tensor, other: Tensor, against: object
) -> tuple[Tensor, Tensor, Tensor]:
    """The columns that take part, their weights, and the score."""
    first = target[:, None]
    logit = logits.gather(1, first)
    one = torch.ones_like(logit)
    if against is None:
        return first, one, logit[:, 0]
    if isinstance(against, str) and against == "rest":
        rest = torch.arange(logits.shape[1] - 1, device=logits.device)
        others = rest + (rest >= first)
    else:
        others = other[:, None]
    rivals = logits.gather(1, others)
    weights = torch.cat([one, -rivals.softmax(1)], 1)
    return torch.cat([first, others], 1), weights, logit[:, 0] - rivals.logsumexp(1)
