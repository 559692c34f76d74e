"""Selecting a batch's paths while autograd goes back through it, and what is asked of each batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from effpath.capture.forward import Call
from effpath.capture.gradients import GradientHooks
from effpath.core.fingerprints import ModelId
from effpath.core.structure import tensors
from effpath.paths.batch import PathBatch
from effpath.trace import Trace
from effpath.walk.batch_walks import BatchWalks
from effpath.walk.request import Request


class HookedWalk:
    """One batch's walks. When autograd reaches an op, the walk has passed all its consumers, and visits it."""

    def __init__(self, hooks: GradientHooks) -> None:
        self._hooks = hooks
        self._running: tuple[BatchWalks, Trace, tuple[ModelId, np.ndarray]] | None = None

    def follow(self, call: Call) -> None:
        """Go back to this function's first step when autograd reaches its output."""
        for output in tensors(call.output) if call.layers else ():
            if output.grad_fn is not None:
                self._hooks.before(
                    (output.grad_fn, output.output_nr), partial(self._back_to, call.first_step)
                )

    def begin(self, walks: BatchWalks, trace: Trace, model: ModelId, keys: np.ndarray) -> None:
        self._running = walks, trace, (model, keys)

    def _back_to(self, step: int, _: Tensor) -> None:
        if running := self._running:
            self._running = None  # a walk that fails must not be finished later, with a layer left out
            running[0].back_to(step)
            self._running = running

    def finish(self) -> list[list[PathBatch]]:
        """Each rank's paths, once. What autograd has not passed, such as frozen layers, is walked now."""
        if self._running is None:
            return []
        (walks, trace, origin), self._running = self._running, None
        found = walks.finish(*origin)
        trace.release()
        return [list(pieces) for pieces in zip(*found)]

    def cancel(self) -> None:
        self._running = None


@dataclass
class _Asked:
    request: Request
    names: tuple[str, ...]
    """The fields that it sets."""
    samples: int = 0


class Requests:
    """Hands each batch its rows of the recording's request, or of what ``Run.explaining`` put in their place."""

    def __init__(self, request: Request, ranked: bool) -> None:
        self.request, self._ranked = request, ranked
        self.samples = 0
        self._instead: _Asked | None = None

    @contextmanager
    def explaining(self, given: dict[str, Any]) -> Iterator[None]:
        if self._instead is not None:
            raise ValueError("One run.explaining block is inside another. Pass all the choices to one.")
        if self._ranked and "target" in given:
            raise ValueError("Pass rank= or target=, not both: each names the class to explain.")
        names = (*given, *["ranks"] * ("target" in given))
        asked = self._instead = _Asked(Request.of(task=self.request.task, **given), names)
        try:
            yield
        finally:
            self._instead = None
        if not asked.samples:
            raise ValueError(
                "The model was not called inside run.explaining, which applies to those calls only."
            )
        asked.request.check_samples(asked.samples)

    def for_next(self, samples: int) -> Request:
        first, self.samples = self.samples, self.samples + samples
        if (asked := self._instead) is None:
            return self.request.part(first, samples)
        asked.samples += samples
        instead = asked.request.part(asked.samples - samples, samples)
        rest = replace(self.request, **dict.fromkeys(asked.names)).part(first, samples)  # type: ignore[arg-type]
        return replace(rest, **{name: getattr(instead, name) for name in asked.names})
