"""Arithmetic on flat, row-major indices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from effpath import kernels

QUANTISED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})


def strides_of(shape: Sequence[int]) -> list[int]:
    """Row-major strides."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return strides[::-1]


def restride(index: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """Read ``index`` as coordinates in ``shape``, and give their offsets under ``strides``."""
    return kernels.backend(index).restride(index, shape, strides, offset)


def unbroadcast(index: Tensor, shape: Sequence[int], source: Sequence[int]) -> Tensor:
    """Where elements of a tensor of ``shape`` lie in one of shape ``source`` that was broadcast to it."""
    if math.prod(shape) == math.prod(source):
        return index
    source = (1,) * (len(shape) - len(source)) + tuple(source)
    return restride(index, shape, [s if n > 1 else 0 for n, s in zip(source, strides_of(source))])


def unpermute(index: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """Turn indices into ``tensor.permute(order)`` into indices into ``tensor``, which has ``shape``."""
    if list(order) == sorted(order):
        return index
    strides = strides_of(shape)
    return restride(index, [shape[axis] for axis in order], [strides[axis] for axis in order])


def numbered(tensor: Tensor) -> Tensor:
    """Each element's flat index, in the shape of ``tensor``."""
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)


def take(tensor: Tensor, index: Tensor) -> Tensor:
    """Elements by flat index, whatever the memory format."""
    if tensor.device != index.device:
        tensor = tensor.to(index.device)
    if (index.numel() > 1024 and tensor.is_contiguous()) or tensor.is_mps:  # MPS has no kernel for take
        return tensor.reshape(-1).index_select(0, index)
    return tensor.take(cast(index, torch.int64))


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``Tensor.to``, without the cost of a call where there is nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def constants_at(
    constants: Sequence[Tensor | float], index: Tensor, shape: Sequence[int]
) -> list[Tensor | float]:
    """Constants that were broadcast to ``shape``, at the elements ``index``."""
    shapes = {each.shape for each in constants if isinstance(each, Tensor)}
    places = {own: unbroadcast(index, shape, own) for own in shapes}
    return [take(each, places[each.shape]) if isinstance(each, Tensor) else each for each in constants]


def constant_at(constant: Tensor | float, index: Tensor, shape: Sequence[int]) -> Tensor | float:
    return constants_at([constant], index, shape)[0]


def working(dtype: torch.dtype) -> torch.dtype:
    """The type in which terms are computed for tensors of ``dtype``."""
    return torch.float64 if dtype == torch.float64 else torch.float32
