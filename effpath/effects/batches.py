"""Telling a loader from a batch, and a loader's inputs from its labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from effpath.capture.running import ModelInputs
from effpath.core.structure import tensors
from effpath.walk.request import Request


def is_loader(x: Any) -> bool:
    """A list of tensors is a model's arguments, as for ``extract``. A list of pairs or mappings is a loader."""
    if isinstance(x, list):
        return all(isinstance(each, tuple | list | Mapping) for each in x)
    return (
        isinstance(x, Iterable) and not isinstance(x, tuple | Mapping | np.ndarray | str) and not tensors(x)
    )


def batches_of(x: Any) -> Iterator[tuple[ModelInputs, Any]]:
    """Each batch with its labels, or ``None``. A loader yields ``x``, ``(x, labels)`` or a mapping."""
    if not is_loader(x):
        yield x if isinstance(x, ModelInputs) else ModelInputs.of(x), None
        return
    for item in (each for each in x if each is not None):  # a collate function may give None for no samples
        if isinstance(item, Mapping):
            key = next((each for each in ("labels", "label") if each in item), None)
            yield ModelInputs.of({name: each for name, each in item.items() if name != key}), item.get(key)
        elif isinstance(item, Tensor) or not isinstance(item, tuple | list):
            yield ModelInputs.of(item), None
        elif len(item) in (1, 2):
            yield ModelInputs.of(item[0]), item[1] if len(item) == 2 else None
        else:
            raise ValueError(
                f"The loader must yield x or (x, labels), and yielded {len(item)} items. Put several inputs in "
                "a tuple."
            )


def parts_of(
    inputs: ModelInputs, baseline: ModelInputs | None, batch_size: int | None, request: Request
) -> Iterator[tuple[ModelInputs, ModelInputs | None]]:
    """A batch and its baseline, in parts of at most ``batch_size`` samples."""
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise ValueError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")
    samples = len(tensors(inputs)[0])
    if batch_size is None or batch_size >= samples:
        yield inputs, baseline
        return
    for low in range(0, samples, batch_size):
        yield (
            inputs.part(low, low + batch_size, samples, 0),
            baseline and baseline.part(low, low + batch_size, samples, 0),
        )
