"""What a detector with a reference reads from a forward pass: the scores, and each layer's pooled output."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from effpath.capture.batches import InputBatch
from effpath.capture.inputs import ModelInputs
from effpath.core.errors import NonFiniteError
from effpath.core.inputs import input_tensors
from effpath.effects.axes import POSITION, SAMPLE, UNIT, Axes
from effpath.effects.passes import Pass, parameter_names
from effpath.effects.stand_ins import ValueKeeper, first_non_finite
from effpath.walk.batch_splitting import split
from effpath.walk.request import Request

_GRID, _GRID_VALUES = 4, 512
_PART_SAMPLES, _PART_ELEMENTS = 64, 1 << 20


@dataclass(frozen=True, eq=False)
class PooledPass:
    """One batch's forward pass."""

    classes: np.ndarray
    """[sample, 2]: the predicted class and the runner-up."""
    margin: np.ndarray
    layers: dict[str, np.ndarray]
    """Each weighted layer's output, pooled to [sample, width]."""

    @staticmethod
    def of(model: nn.Module, inputs: ModelInputs, request: Request) -> PooledPass:
        """Use it inside ``evaluating``."""
        run = Pass(model, inputs, ValueKeeper(parameter_names(model)), request)
        layout = run.layout
        logits = run.logits(layout.score_index(None)).cpu().double()
        if logits.shape[1] == 1:  # a single logit is the log odds of class 1
            logits = nn.functional.pad(logits, (1, 0))
        best, classes = (each[:, :2] for each in logits.sort(descending=True, stable=True))
        if not best.isfinite().all():
            raise NonFiniteError(f"NaN or infinity appears first in {first_non_finite(run)}.")
        layers = {
            site.name: _pooled(site.data.float(), layout.axes(site), layout.tokens(site).real).cpu().numpy()
            for site in run.sites
            if site.kind == "channel" and site.data is not None and layout.sample_of(site.value)
        }
        return PooledPass(classes.numpy(), (best[:, 0] - best[:, 1]).numpy(), layers)


def _pooled(data: Tensor, axes: Axes, real: Tensor) -> Tensor:
    """Maps are averaged over a grid, which is coarser where they are many. Tokens are averaged without padding."""
    values = axes.total(data, SAMPLE, UNIT, POSITION)
    samples, channels, _ = values.shape
    if len(axes.positions) == 2:
        side = min(_GRID, max(1, math.isqrt(_GRID_VALUES // channels)))
        maps = values.reshape(samples, channels, *axes.positions)
        return nn.functional.adaptive_avg_pool2d(maps, side).flatten(1)
    seen = real.to(values)[:, None]
    return values.mean(2) if real.all() else (values * seen).sum(2) / seen.sum(2).clamp(min=1)


def small_parts(
    model: nn.Module, batch: InputBatch, samples: int, request: Request, batch_size: int | None
) -> Iterator[InputBatch]:
    """A batch of so many ``samples``, in parts that are small enough for a backward pass.

    Without ``batch_size``, only a batch whose tensors all have one shape is cut. So a graph stays whole.
    """
    own = input_tensors(batch.inputs.own(request.shared))
    shape, fitting = own[0].shape, None
    plain = all(each.shape == shape for each in own) and not batch.inputs.uncuttable(request.shared)
    if plain and samples in shape and not batch_size:
        fitting = min(_PART_SAMPLES, max(1, _PART_ELEMENTS * samples // shape.numel()))
    return split(model, batch, request, batch_size, shape.index(samples) if samples in shape else 0, fitting)
