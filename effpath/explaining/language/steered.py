"""What a model says when the neurons that raise a token most are reversed."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from effpath.effects.steering import steer
from effpath.paths.sample import SamplePath
from effpath.report.content import Steering
from effpath.sources.models import LoadedModel
from effpath.sources.models.generation import likeliest

#: The second is tried with a baseline: past it, its own answer may win.
_SCALES = (-1.0, -3.0)
_COUNTS = (0, 5, 10, 20, 40, 80)
_TOKENS_LISTED, _TOKENS_WRITTEN = 5, 6


class _Try(NamedTuple):
    scale: float
    neurons: Any
    chances: Tensor
    written: list[int]

    @property
    def first(self) -> int:
        return int(self.chances.argmax())


def steered(model: LoadedModel, x: dict[str, Tensor], path: SamplePath) -> Steering | None:
    """With the fewest neurons after which the rival wins or, failing that, the token is no longer first.

    ``x`` is a batch of one that ends where the path's token is predicted. With no neuron to steer, ``None``.
    """
    assert model.tokenizer is not None
    raising = path.top(_COUNTS[-1])
    sets = [raising.head(count) for count in sorted({min(count, len(raising)) for count in _COUNTS})]
    if len(sets) == 1:
        return None
    tries = []
    for scale in _SCALES[: 1 + (path.batch.origin.stand_in == "baseline" and isinstance(path.against, int))]:
        before, *afters = _tries(model, x, sets, scale)
        tries += afters
        if any(each.first == path.against for each in tries):
            break
    won = [each for each in tries if each.first == path.against]
    changed = [each for each in tries if each.first not in (path.target, before.first)]
    after = (won or changed or [tries[len(sets) - 2]])[0]
    one, other = (model.tokenizer.text(each.written) for each in (before, after))

    def listed(chances: Tensor) -> list[tuple[str, float]]:
        best = chances.topk(min(_TOKENS_LISTED, len(chances)))
        return [(path.batch.origin.class_name(each), p) for p, each in zip(*(part.tolist() for part in best))]

    return Steering(
        len(after.neurons), after.scale, listed(before.chances), listed(after.chances), (one, other)
    )


def _tries(model: LoadedModel, x: dict[str, Tensor], sets: list[Any], scale: float) -> list[_Try]:
    """The model writes on once for each set of neurons, all in one batch."""
    chances: list[Tensor] = []

    def watch(logits: Tensor) -> Tensor:
        chances.append(logits.softmax(1).cpu())
        return logits

    copies = {key: each.repeat(len(sets), 1) for key, each in x.items()}
    with steer(model, sets, scale=scale):
        written = likeliest(model, copies, _TOKENS_WRITTEN, watch)
    return [_Try(scale, *each) for each in zip(sets, chances[0], written)]
