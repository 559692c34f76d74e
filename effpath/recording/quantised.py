"""Quantised tensors, which HDF5 can hold only as their integers, with the scale and zero point beside them."""

import warnings
from typing import Any

import torch
from torch import Tensor

from effpath.trace.codec import dtype_name

INTEGERS = {"quint8": torch.uint8, "qint8": torch.int8, "qint32": torch.int32}


def taken_apart(tensor: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """What to store, and its grid. A tensor with a grid for each channel is stored as its values."""
    if not tensor.is_quantized:
        return tensor, {}
    if tensor.qscheme() != torch.per_tensor_affine or dtype_name(tensor.dtype) not in INTEGERS:
        return tensor.dequantize(), {}
    return tensor.int_repr(), {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}


def put_together(integers: Tensor, described: dict[str, Any]) -> Tensor:
    if "scale" not in described:
        warnings.warn(
            "This recording lacks a quantised tensor's scale, so it gives the integers.", stacklevel=2
        )
        return integers
    return torch._make_per_tensor_quantized_tensor(integers, described["scale"], described["zero_point"])


def on_one_grid(tensors: list[Tensor]) -> list[Tensor]:
    """``torch.cat`` would round all to the first one's grid, so tensors on several become floats."""
    if not tensors[0].is_quantized or len({(each.q_scale(), each.q_zero_point()) for each in tensors}) == 1:
        return tensors
    return [each.dequantize() for each in tensors]
