"""Lowering of a spectrogram that the model computes from its input. The path ends there, as at an embedding."""

from typing import Any

from torch import Tensor

from effpath.capture.lowering.registry import NoRule, Op, lowers
from effpath.trace.graph import ancestors


@lowers("_fft_r2c")
def fourier_transform(op: Op, x: Tensor, *_: Any) -> None:
    before = ancestors(op.tracer.trace.steps, op.operands.values())
    if any(step.weighted or step.kind == "embedding" for step in before):
        raise NoRule("after a weighted layer")
    op.emit_spectrogram()
