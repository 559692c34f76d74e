"""What the caller asked for, as one value that is checked once and passed whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.inputs import is_frame
from effpath.capture.tracer import Tracer
from effpath.core.class_indices import by_name, whole_numbers
from effpath.core.errors import NotRecordedError
from effpath.core.selection import Relevance, Selection, chosen
from effpath.paths.batch import STANDING_ALONE
from effpath.walk.plan import Plan
from effpath.walk.scores import scores_value

Task = Literal["classification", "regression", "multi-label", "tokens", "next-token"]
NEEDS_MODEL = (
    "A relevance path takes a backward pass of its own, under rules that a recording does not hold. Give the model "
    "and its inputs to extract or profile."
)
_NAMED_CONTRASTS = ("rest", "runner-up")


@dataclass(frozen=True)
class Request:
    """Which paths are wanted. Make one with ``Request.of``, whose arguments are those of ``extract``.

    ``target``, ``against`` and ``positions`` are tensors of whole numbers or truth values here. A rank of
    ``None`` means that the task or ``target`` says which classes are explained.
    """

    select: Selection
    ranks: tuple[int | None, ...] = (1,)
    target: Any = None
    direction: int | None = None
    scores: Callable[[Any], Tensor] | None = None
    start: str | None = None
    against: Any = None
    task: str = "classification"
    positions: Tensor | None = None
    shared: tuple[int | str, ...] | None = None
    """The positions or keywords of the inputs that all samples share. ``None`` if the caller did not say."""
    old_contrast: bool = False
    """Whether a lost contrast keeps one term, to match stored paths: see ``Origin.old_contrast``."""
    to_labels: bool = False
    """Whether each sample's label is its target, which ``part`` then sets."""
    class_names: Sequence[str] | None = None

    @staticmethod
    def about(model: Any, data: Any, **options: Any) -> Request:
        """``Request.of``, with the task and the classes' names that the data or a loaded model knows."""
        knowing = [data] if isinstance(model, nn.Module) else [data, model]
        own_scores = options.get("scores") is not None or options.get("start") is not None
        for name in ("task", "class_names"):
            if options.get(name) is None and not own_scores:
                known = (getattr(each, name, None) for each in knowing if not is_frame(each))
                options[name] = next((each for each in known if each is not None), None)
        options["task"] = options.get("task") or "classification"
        return Request.of(**options)

    @staticmethod
    def of(
        *,
        theta: float | None = None,
        select: Selection | None = None,
        rank: int | Sequence[int] | None = None,
        target: Any = None,
        against: Any = None,
        direction: int | None = None,
        scores: Callable[[Any], Tensor] | None = None,
        start: str | None = None,
        task: str = "classification",
        positions: Any = None,
        shared: int | str | Iterable[int | str] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> Request:
        if task not in get_args(Task):
            raise ValueError(f"task must be one of {', '.join(map(repr, get_args(Task)))}, not {task!r}.")
        if direction not in (None, 1, -1):
            raise ValueError(f"direction must be +1, -1 or None (the logit's own sign), not {direction!r}.")
        if scores is not None and not callable(scores):
            raise TypeError("scores must be a function of the model's output, such as lambda out: out[0].")
        if start is not None and not isinstance(start, str):
            raise TypeError(f"start must be a layer's name, not {start!r}.")
        if start is not None and scores is not None:
            raise ValueError("Pass scores= or start=, not both: each says where the walk begins.")
        if start is not None and task != "classification":
            raise ValueError(
                f"Pass start= or task={task!r}, not both: a hidden layer's neurons have no task."
            )
        to_labels = isinstance(target, str) and target == "label"
        request = Request(
            chosen(theta, select),
            _checked_ranks(rank, target, task),
            None if target is None or to_labels else _classes(target, "target", class_names),
            None if direction is None else int(direction),
            scores,
            start,
            _checked_contrast(against, task, class_names),
            task,
            None if positions is None else whole_numbers(positions, "positions"),
            _checked_shared(shared),
            to_labels=to_labels,
            class_names=class_names,
        )
        if isinstance(select, Relevance) and (start is not None or direction == -1):
            raise ValueError(
                "A relevance path starts at the scores, and holds the neurons of both signs. Leave start= and "
                "direction= out."
            )
        if positions is not None and not request.per_token:
            raise ValueError('positions= needs task="tokens" or task="next-token".')
        return request

    @property
    def per_token(self) -> bool:
        return self.task in ("tokens", "next-token")

    @property
    def competing(self) -> bool:
        """Whether the outputs are classes of which one wins."""
        return self.task not in STANDING_ALONE

    @property
    def contrast(self) -> int | str | None:
        """The contrast as paths remember it."""
        if not isinstance(self.against, Tensor):
            return self.against
        return "chosen" if self.against.ndim else int(self.against)

    def _per_sample(self) -> dict[str, Tensor]:
        """The arguments that have a row for each sample. A flat list of positions serves all samples."""
        given = {"target": (self.target, 1), "against": (self.against, 1), "positions": (self.positions, 2)}
        return {name: rows for name, (rows, axes) in given.items() if getattr(rows, "ndim", 0) >= axes}

    def part(self, first: int, samples: int, labels: Any = None) -> Request:
        """The request for ``samples`` of the samples, counted from ``first``, which have these ``labels``."""
        rows: dict[str, Any] = {k: v[first : first + samples] for k, v in self._per_sample().items()}
        if any(len(each) < samples for each in rows.values()):
            self.check_samples(first + samples)
        if self.to_labels:
            if labels is None:
                raise ValueError(
                    'target="label" needs labels: pass a loader of (x, labels), or the labels as target=.'
                )
            rows |= {"target": whole_numbers(labels, "label"), "to_labels": False}
        return replace(self, **rows)

    def check_samples(self, samples: int) -> None:
        for name, rows in self._per_sample().items():
            if len(rows) != samples:
                what = "targets" if name == "target" else f"entries in {name}"
                raise ValueError(f"There are {len(rows)} {what} for {samples} samples: give one each.")

    def plan(self, tracer: Tracer, output: Any) -> Plan:
        if isinstance(self.select, Relevance):
            raise NotRecordedError(NEEDS_MODEL)
        scores = scores_value(tracer, output, self.scores, self.start)
        return Plan(tracer.trace, scores, self.select, self.start is not None, self.per_token)


def _checked_ranks(rank: Any, target: Any, task: str) -> tuple[int | None, ...]:
    ranked = task not in STANDING_ALONE
    if rank is None:
        return (1 if ranked and target is None else None,)
    if target is not None:
        raise ValueError("Pass rank= or target=, not both: each names the class to explain.")
    if not ranked:
        raise ValueError(f"The outputs of task={task!r} do not compete, so have no rank. Pass target=.")
    ranks = list(rank) if isinstance(rank, Sequence) else [rank]
    if not ranks or not all(isinstance(each, Integral) and int(each) >= 1 for each in ranks):
        raise ValueError(f"rank counts from 1, the predicted class; {ranks} will not do.")
    return tuple(map(int, ranks))


def _classes(given: Any, name: str, class_names: Sequence[str] | None) -> Tensor:
    return whole_numbers(by_name(given, name, class_names), name)


def _checked_contrast(against: Any, task: str, class_names: Sequence[str] | None) -> Any:
    if against is None:
        return None
    if not isinstance(against, str) or against not in _NAMED_CONTRASTS:
        if isinstance(against, str) and class_names is None:
            raise ValueError(
                f'against must be "rest", "runner-up", a class index or one for each sample, not {against!r}.'
            )
        classes = _classes(against, "against", class_names)
        if classes.dtype == torch.bool and not classes.ndim:
            raise ValueError(f'against must be a class, "rest" or "runner-up", not {against!r}.')
        return classes
    if task not in STANDING_ALONE:
        return against
    if against == "runner-up":
        raise ValueError(f"The outputs of task={task!r} do not compete, so there is no runner-up.")
    return None  # each output stands alone, and has no rest


def _checked_shared(shared: Any) -> tuple[int | str, ...] | None:
    if shared is None:
        return None
    names = tuple(shared) if np.iterable(shared) and not isinstance(shared, str) else (shared,)
    if not all(isinstance(each, int | str) and not isinstance(each, bool) for each in names):
        raise TypeError(f"shared must be positions or keywords of the model's arguments, not {shared!r}.")
    return names
