"""A request as it is settled for the samples of one batch: which score of each is explained, at which token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from effpath.core.class_indices import IGNORED, by_position
from effpath.walk.explained_score import ExplainedScore
from effpath.walk.request import Request
from effpath.walk.score_layout import ScoreLayout


class Question(NamedTuple):
    """What one walk or one backward pass explains: at most one class, at one position, for each sample."""

    request: Request
    wanted: Tensor
    """Which samples take part."""
    position: Tensor | None = None

    def pinned(self, explained: ExplainedScore) -> Question:
        """Pin the target, the rival and the position, so that later passes explain the same score."""
        request, two = self.request, bool((explained.against >= 0).all())
        against = explained.against if two else request.against
        positions = None if self.position is None else self.position[:, None]
        return self._replace(
            request=replace(
                request, ranks=(None,), target=explained.target, against=against, positions=positions
            )
        )

    @property
    def positions(self) -> list[int | None]:
        return [None] * len(self.wanted) if self.position is None else self.position.tolist()


def questions(layout: ScoreLayout, request: Request, logits: Callable[[], Tensor]) -> Iterator[Question]:
    """All that a task asks of a batch, for a request of one rank. A sample may have several labels or tokens."""
    layout.padding.warn_if_shifted()
    if request.per_token:
        yield from _by_token(layout, request)
    elif request.task != "classification" and (request.target is None or request.target.ndim == 2):
        for wanted, output in _in_turn(_chosen_outputs(logits(), request)):
            yield Question(_narrowed(request, wanted, output, request.against), wanted)
    else:
        yield Question(request, torch.ones(layout.samples, dtype=torch.bool))


def one_question(layout: ScoreLayout, request: Request) -> Question:
    """The question of work that explains one score of each sample, as a circuit does."""
    request.check_samples(layout.samples)
    layout.padding.warn_if_shifted()
    if not request.per_token:
        return Question(request, torch.ones(layout.samples, dtype=torch.bool))
    first, *more = _by_token(layout, request)
    if more or not first.wanted.all():
        raise ValueError(
            "A circuit explains one token of each sample. Name it with positions=, as in positions=-1."
        )
    return first


def _in_turn(chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For a mask [sample, column]: each sample's first chosen column, then its second, and so on."""
    order = (~chosen).to(torch.uint8).argsort(dim=1, stable=True)
    counts = chosen.sum(1)
    for turn in range(max(int(counts.max()), 1)):
        yield counts > turn, order[:, turn]


def _narrowed(request: Request, wanted: Tensor, target: Tensor | None, against: object) -> Request:
    """The request with one target for each sample. Samples that take no part get any valid pair of classes."""
    if isinstance(against, Tensor) and against.shape in ((), wanted.shape):
        against = against.where(wanted, 1)
    if target is not None and target.shape in ((), wanted.shape):
        target = target.where(wanted, 0)
    return replace(request, target=target, against=against)


def _chosen_outputs(logits: Tensor, request: Request) -> Tensor:
    rows = request.target
    if rows is None:
        chosen = (
            logits.cpu() > 0 if request.task == "multi-label" else torch.ones(logits.shape, dtype=torch.bool)
        )
        if isinstance(request.against, Tensor) and request.against.shape in ((), logits.shape[:1]):
            chosen &= torch.arange(logits.shape[1]) != request.against[..., None]
        return chosen
    if rows.shape != logits.shape or ((rows != 0) & (rows != 1)).any():
        raise ValueError(
            f"For task={request.task!r}, labels and targets are rows of 0s and 1s, of shape "
            f"{tuple(logits.shape)}. These have shape {tuple(rows.shape)}, and go from {int(rows.min())} to "
            f'{int(rows.max())}. For a label at each position, pass task="tokens".'
        )
    return rows != 0


def _by_token(layout: ScoreLayout, request: Request) -> Iterator[Question]:
    shape, first = (layout.samples, layout.positions), layout.first_position
    if first and request.positions is not None and request.positions.dtype != torch.bool:
        request = replace(request, positions=request.positions.where(request.positions != first, -1))
    target = _token_classes(request.target, "target", shape, request.task)
    against = _token_classes(request.against, "against", shape, request.task)
    tables = [each for each in (target, against) if getattr(each, "ndim", 0) == 2]
    chosen = _chosen_positions(request, layout.unpadded, bool(tables))
    for table in tables:
        chosen = chosen & (table != IGNORED)
    for wanted, position in _in_turn(chosen):
        here = (
            each.gather(1, position[:, None])[:, 0] if getattr(each, "ndim", 0) == 2 else each
            for each in (target, against)
        )
        yield Question(_narrowed(request, wanted, *here), wanted, position + first)


def _token_classes(given: Tensor, name: str, shape: tuple[int, int], task: str) -> Tensor:
    if getattr(given, "ndim", 0) < 2:
        return given
    if given.shape != shape:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, and the scores have {shape} positions.")
    return by_position(given, task)


def _chosen_positions(request: Request, unpadded: Tensor, labelled: bool) -> Tensor:
    """A negative position counts from the end of a sample's own tokens, whichever side is padded."""
    positions = request.positions
    if positions is None:
        if request.task == "tokens" or labelled:
            return unpadded
        positions = torch.tensor(-1)
    if positions.dtype == torch.bool:
        if positions.shape not in (unpadded.shape, unpadded.shape[1:]):
            raise ValueError(
                f"The mask in positions= has shape {tuple(positions.shape)}, and the scores have "
                f"{tuple(unpadded.shape)} positions."
            )
        return positions & unpadded
    if positions.ndim > 2 or (
        positions.shape == unpadded.shape
        and unpadded.shape[1] > 1
        and 0 <= positions.min() <= positions.max() <= 1
    ):
        raise ValueError("positions must be numbers of tokens, or a mask of truth values: pass mask.bool().")
    positions = torch.atleast_2d(positions).expand(len(unpadded), -1)
    length = unpadded.shape[1]
    ends = length - unpadded.flip(1).to(torch.uint8).argmax(1, keepdim=True)
    places = torch.where(positions < 0, positions + ends, positions)
    if len(outside := positions[(places < 0) | (places >= length)]):
        raise ValueError(
            f"Position {int(outside[0])} lies outside a sample's tokens, of which there are {length}."
        )
    return torch.zeros_like(unpadded).scatter_(1, places, True) & unpadded
