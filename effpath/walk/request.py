"""What the caller asked for, as one value that is checked once and passed whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from effpath.capture.tracer import Tracer
from effpath.core.selection import Selection
from effpath.paths.batch import PathBatch
from effpath.walk.collect import Collector
from effpath.walk.plan import Plan
from effpath.walk.scores import scores_value


@dataclass(frozen=True)
class Request:
    """Which paths are wanted. A rank of ``None`` stands for ``target``."""

    select: Selection
    ranks: tuple[int | None, ...] = (1,)
    target: Any = None
    direction: int | None = None
    scores: Callable[[Any], Tensor] | None = None
    start: str | None = None

    def __post_init__(self) -> None:
        given = [rank for rank in self.ranks if rank is not None]
        if not self.ranks or not all(isinstance(rank, Integral) and rank >= 1 for rank in given):
            raise ValueError(f"rank counts from 1, the predicted class; {given} will not do.")
        if self.direction not in (None, 1, -1):
            raise ValueError(
                f"direction must be +1, -1 or None (the logit's own sign), not {self.direction!r}."
            )
        if self.scores is not None and not callable(self.scores):
            raise TypeError("scores must be a function of the model's output, such as lambda out: out[0].")
        if self.scores is not None and self.start is not None:
            raise ValueError("Pass scores= or start=, not both: each says where the walk begins.")

    def plan(self, tracer: Tracer, output: Any) -> Plan:
        value = scores_value(tracer, output, self.scores, self.start)
        return Plan(tracer.trace, value, self.select, self.start is not None)

    def walk(
        self, plan: Plan, model: str, fingerprint: str, keys: np.ndarray, first: int = 0
    ) -> list[PathBatch]:
        """The paths of each rank, for a plan whose samples are numbered from ``first``."""
        target = self.target
        if target is not None and np.ndim(target):
            target = target[first : first + plan.samples]
        collectors = (Collector(plan, rank, target, self.direction) for rank in self.ranks)
        return [each.finish(model, fingerprint, keys, self.start).numbered_from(first) for each in collectors]
