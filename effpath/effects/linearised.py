"""The backward passes of activations and fused norms under the rules, where each is a constant linear map."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from effpath.trace.indexing import working

Backward = Callable[[Tensor, Tensor], Tensor]
"""From the gradient of a call's output, and what autograd would send to its input, to what is sent instead."""


def activation(x: Tensor, y: Tensor) -> Backward:
    """The slope f(x) / x. At 0, which contributes nothing, autograd's own slope stays."""
    return lambda gradient, sent: torch.where(x == 0, sent, gradient * (y / x))


def _norm(
    x: Tensor, kept: Sequence[int], weight: Tensor | None, eps: float, centred: bool = True
) -> Backward:
    """A norm over all that follows the leading shape ``kept``, whose divisor is a constant."""
    x, weight = x.detach(), None if weight is None else weight.detach()

    @cache
    def scale() -> Tensor:
        rows = x.reshape(*kept, -1).to(working(x.dtype))
        rows = rows - rows.mean(-1, keepdim=True) if centred else rows
        return (rows.square().mean(-1, keepdim=True) + eps).rsqrt()

    def backward(gradient: Tensor, _: Tensor) -> Tensor:
        rows = (gradient if weight is None else gradient * weight).reshape(*kept, -1) * scale()
        return (rows - rows.mean(-1, keepdim=True) if centred else rows).reshape(x.shape)

    return backward


def _leading(x: Tensor, normalized_shape: Sequence[int] | int) -> Sequence[int]:
    return x.shape[: -1 if isinstance(normalized_shape, int) else -len(normalized_shape)]


def _by_channel(x: Tensor, weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.view(-1, *[1] * (x.ndim - 2))


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Backward:
    return _norm(input, _leading(input, normalized_shape), weight, eps)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Backward:
    eps = torch.finfo(working(input.dtype)).eps if eps is None else eps
    return _norm(input, _leading(input, normalized_shape), weight, eps, centred=False)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Backward:
    return _norm(input, (len(input), num_groups), _by_channel(input, weight), eps)


def _instance_norm(
    input: Tensor, *_: Any, weight: Any = None, use_input_stats: bool = True, eps: float = 1e-5, **__: Any
) -> Backward:
    if not use_input_stats:
        return lambda _, sent: sent
    return _norm(input, input.shape[:2], _by_channel(input, weight), eps)


def _normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, **_: Any) -> Backward:
    length = input.detach().norm(p, dim, keepdim=True).clamp_min(eps)
    return lambda gradient, _: gradient / length


NORMS: dict[str, Callable[..., Backward]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "normalize": _normalize,
}
"""By the torch function's name. Each takes that function's arguments."""
