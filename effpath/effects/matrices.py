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


def _used(flat: Tensor, axis: int) -> Tensor | slice:
    """The rows or columns that are not all zero, if they are few."""
    low, high = flat.aminmax(dim=1 - axis)
    used = ((low != 0) | (high != 0)).nonzero()[:, 0]
    if not len(used) or 2 * len(used) > flat.shape[axis]:
        return slice(None)
    return slice(int(used[0]), int(used[-1]) + 1) if used[-1] - used[0] < 2 * len(used) else used


def times_matrix(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix``, without the columns that are all zero."""
    flat = rows.reshape(-1, rows.shape[-1])
    used = _used(flat, 1)
    return (flat[:, used] @ matrix[used]).view(*rows.shape[:-1], -1)


class FewRows(torch.autograd.Function):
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
