"""Linear layers as plain matrices, for gradients that are mostly zero: those of one head, or of one token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from effpath.trace import Step


def matrix_of(step: Step) -> Tensor | None:
    """The weights [output, input] of a linear layer that works on the last axis."""
    if step.kind != "linear":
        return None
    weight, (of_input, of_weight, of_output) = step.args["weight"], step.args["labels"]
    if of_input[:-1] != of_output[:-1] or sorted(of_weight) != sorted(of_input[-1:] + of_output[-1:]):
        return None
    plain = weight.ndim == 2 and step.args["factor"] == 1 and not weight.is_quantized
    if not plain or {step.inputs[0].dtype, step.output.dtype} != {weight.dtype}:
        return None
    return weight if of_weight[0] == of_output[-1] else weight.T


def _peaks(flat: Tensor, axis: int) -> Tensor:
    """The largest magnitude in each row or column. ``aminmax`` takes six times as long."""
    return flat.amax(1 - axis).maximum(-flat.amin(1 - axis))


def _used(flat: Tensor, axis: int) -> Tensor | slice:
    """The rows or columns that are not all zero, if they are few."""
    used = _peaks(flat, axis).nonzero()[:, 0]
    if not len(used) or 2 * len(used) > flat.shape[axis]:
        return slice(None)
    return slice(int(used[0]), int(used[-1]) + 1) if used[-1] - used[0] < 2 * len(used) else used


def times_matrix(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix``, without the columns that are all zero."""
    flat = rows.reshape(-1, rows.shape[-1])
    used = _used(flat, 1)
    return (flat[:, used] @ matrix[used]).view(*rows.shape[:-1], -1)


def each_times_matrix(total: Tensor, coded: Tensor, count: int, matrix: Tensor) -> list[Tensor] | None:
    """``part @ matrix`` for ``count`` parts that share no column, or ``None`` if they do share one.

    ``total`` is the parts' sum, and ``coded`` their sum with part i scaled by 2 ** i, which rounds nothing.
    """
    flat, coded = (each.reshape(-1, total.shape[-1]) for each in (total, coded))
    peaks, coded_peaks = _peaks(flat, 1), _peaks(coded, 1)
    owners = (coded_peaks / peaks).log2().round().where(peaks > 0, -1)
    clear = _peaks(coded - flat * owners.exp2(), 1) <= 1e-6 * coded_peaks
    if not (clear & (owners < count) & ((owners >= 0) | (peaks == 0))).all():
        return None
    columns = (_as_slice((owners == part).nonzero()[:, 0]) for part in range(count))
    return [(flat[:, each] @ matrix[each]).view(*total.shape[:-1], -1) for each in columns]


def _as_slice(index: Tensor) -> Tensor | slice:
    unbroken = len(index) and index[-1] - index[0] < len(index)
    return slice(int(index[0]), int(index[-1]) + 1) if unbroken else index


class SparseRowsLinear(torch.autograd.Function):
    """Stands for a linear layer whose ``output`` is at hand, and takes back only the rows that have a gradient.

    A language model scores its vocabulary at every token, and a circuit asks about one.
    """

    @staticmethod
    def forward(context: Any, source: Tensor, output: Tensor, matrix: Tensor) -> Tensor:
        context.matrix = matrix
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        flat, matrix = gradient.reshape(-1, gradient.shape[-1]), context.matrix
        result, rows = flat.new_zeros(len(flat), matrix.shape[1]), _used(flat, 0)
        result[rows] = times_matrix(flat[rows], matrix)
        return result.view(*gradient.shape[:-1], -1), None, None
