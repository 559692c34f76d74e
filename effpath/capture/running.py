"""Running a model under the trace, and leaving it as it was."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from effpath.capture.forward import Observer
from effpath.capture.hooks import observing
from effpath.capture.names import unwrap
from effpath.capture.tracer import Tracer
from effpath.core.structure import map_once, tensors


class ModelInputs(NamedTuple):
    """A model's arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(x: Any) -> ModelInputs:
        """From a tensor, a tuple of arguments or a mapping of keywords."""
        if isinstance(x, Mapping):
            inputs = ModelInputs((), dict(x))
        else:
            inputs = ModelInputs(tuple(x) if isinstance(x, tuple | list) else (x,), {})
        if not (found := tensors(inputs)):
            raise TypeError(
                f"The input must be a tensor, a tuple of arguments or a mapping of keywords, with at least "
                f"one tensor in it. This {type(x).__name__} has none."
            )
        if not found[0].numel():
            raise ValueError(f"The batch is empty: the input has shape {tuple(found[0].shape)}.")
        return inputs

    def part(self, low: int, high: int, samples: int, axis: int) -> ModelInputs:
        """Some of the samples. A tensor with no axis of the batch's size is passed whole."""

        def cut(tensor: Tensor) -> Tensor:
            fitting = [
                a for a in (axis, *range(tensor.ndim)) if a < tensor.ndim and tensor.shape[a] == samples
            ]
            return tensor.narrow(fitting[0], low, min(high, samples) - low) if fitting else tensor

        return map_once(cut, self)

    def fresh_for(self, model: nn.Module) -> ModelInputs:
        """A copy on the model's device, which the model is free to overwrite."""
        devices = {each.device for each in itertools.chain(model.parameters(), model.buffers())}
        device = devices.pop() if len(devices) == 1 else None
        return map_once(lambda tensor: tensor.detach().to(device, copy=True), self)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the unwrapped model in eval mode and without autograd. Each module gets its own mode back."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    inner = unwrap(model)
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
    model: nn.Module, inputs: ModelInputs, window: int | None = None, budget: float = math.inf
) -> tuple[Tracer, Any]:
    """Run one forward pass inside ``evaluating``. Give its tracer and the model's output."""
    tracer = Tracer(window=window, budget=budget)
    args, kwargs = inputs.fresh_for(model)
    with observing(model, _OwnPass(tracer)):
        return tracer, model(*args, **kwargs)
