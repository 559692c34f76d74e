"""Running a model under the trace, and leaving it as it was."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from effpath.capture.call_log import CallLog
from effpath.capture.forward import Observer
from effpath.capture.hooks import observing
from effpath.capture.inputs import ModelInputs, Shared
from effpath.capture.names import unwrap
from effpath.capture.threads import exclusive
from effpath.capture.tracer import Tracer
from effpath.core.inputs import all_tensors
from effpath.core.interrupts import guarded
from effpath.core.models import Model
from effpath.core.structure import tensors

__all__ = ["ModelInputs", "evaluating", "traced"]


@guarded
def evaluating(model: Model) -> Iterator[nn.Module]:
    """Yield the unwrapped model in eval mode and without autograd. Each module gets its own mode back.

    Another thread that wants any of its modules waits until the block has ended.
    """
    inner = unwrap(model)
    with exclusive(inner):
        modes = {module: module.training for module in inner.modules()}
        try:
            if any(modes.values()):
                inner.eval()
            with torch.inference_mode(False), torch.no_grad():
                yield inner
        finally:
            if any(modes.values()):
                inner.train(modes[inner])  # a module may do more in train() than set its flag
                for module, training in modes.items():
                    module.training = training


class _OwnPass(Observer):
    takes_over = True

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def tracer(self) -> Tracer:
        return self._tracer


def traced(
    model: nn.Module,
    inputs: ModelInputs,
    window: int | None = None,
    budget: float = math.inf,
    shared: Shared = None,
    logged: bool = False,
) -> tuple[Tracer, Any]:
    """Run one forward pass inside ``evaluating``. Give its tracer and the model's output.

    The ``shared`` arguments count as constants. Of a pass that is ``logged``, a ``Tape`` can be made.
    """
    tracer = Tracer(window=window, budget=budget)
    args, kwargs = fresh = inputs.fresh_for(model)
    if shared:
        tracer.shared = all_tensors([fresh.named()[key] for key in shared])
    if logged:
        tracer.log = CallLog(tracer.memory, tensors(fresh))
    with observing(model, _OwnPass(tracer)):
        return tracer, model(*args, **kwargs)
