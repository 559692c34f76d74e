"""What a model says when the neurons that raise a token most are reversed."""

from __future__ import annotations

import torch
from torch import Tensor

from effpath.effects.steering import steer
from effpath.paths.sample import SamplePath
from effpath.report.content import Steering
from effpath.sources.models import LoadedModel
from effpath.sources.models.generation import likeliest

SCALE = -1.0
_COUNTS = (0, 5, 10, 20, 40, 80)
_TOKENS_LISTED, _TOKENS_WRITTEN = 5, 6


def steered(model: LoadedModel, x: dict[str, Tensor], path: SamplePath) -> Steering | None:
    """With the fewest neurons after which the rival wins or, failing that, the token is no longer first.

    ``x`` is a batch of one that ends where the path's token is predicted. With no neuron to steer, ``None``.
    """
    assert model.tokenizer is not None
    raising = path.top(_COUNTS[-1])
    sets = [raising.head(count) for count in sorted({min(count, len(raising)) for count in _COUNTS})]
    if len(sets) == 1:
        return None
    with torch.no_grad(), steer(model, sets, scale=SCALE):
        chances = model.scores(_repeated(x, len(sets)))[:, -1].softmax(1).cpu()
    first = chances.argmax(1).tolist()
    goals = (lambda token: token == path.against, lambda token: token not in (path.target, first[0]))
    row = next((row for goal in goals for row in range(1, len(sets)) if goal(first[row])), len(sets) - 1)
    with steer(model, [sets[0], sets[row]], scale=SCALE):
        before, after = likeliest(model, _repeated(x, 2), _TOKENS_WRITTEN)

    def listed(row: int) -> list[tuple[str, float]]:
        best = chances[row].topk(min(_TOKENS_LISTED, chances.shape[1]))
        return [(path.batch.origin.class_name(each), p) for p, each in zip(*(part.tolist() for part in best))]

    texts = model.tokenizer.text(before), model.tokenizer.text(after)
    return Steering(len(sets[row]), SCALE, listed(0), listed(row), texts)


def _repeated(x: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    return {key: each.repeat(count, 1) for key, each in x.items()}
