"""Classes as users give them: a number, or one for each sample."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor


def class_indices(given: Any, name: str, samples: int, classes: int, what: str = "classes") -> Tensor:
    """One valid class for each sample, from a number or a sequence of them."""
    try:
        index = torch.as_tensor(int(given) if isinstance(given, Integral) else given).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be class indices, not {type(given).__name__}: {error}") from error
    if index.is_floating_point() and not index.equal(index.round()):
        raise ValueError(f"{name} must be whole class indices, not {index.flatten()[:3].tolist()}.")
    if index.ndim and index.shape not in ((samples,), (samples, 1)):
        raise ValueError(
            f"{name} has shape {tuple(index.shape)}, and there are {samples} samples: give one each."
        )
    index = index.long().reshape(-1).expand(samples).clone()
    if len(outside := index[(index < 0) | (index >= classes)]):
        raise ValueError(f"{name} {int(outside[0])} is outside the {classes} {what}, 0 to {classes - 1}.")
    return index
