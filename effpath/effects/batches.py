"""Telling a loader from a batch, and a loader's inputs from its labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from effpath.capture.running import ModelInputs
from effpath.core.inputs import input_tensors
from effpath.core.structure import tensors
from effpath.effects.passes import Layout
from effpath.walk.batch_splitting import check_cut
from effpath.walk.request import Request


def is_loader(x: Any) -> bool:
    """A list of tensors is a model's arguments, as for ``extract``. A list of pairs or mappings is a loader."""
    if isinstance(x, list):
        return all(isinstance(each, tuple | list | Mapping) for each in x)
    return (
        isinstance(x, Iterable) and not isinstance(x, tuple | Mapping | np.ndarray | str) and not _is_graph(x)
    )


def _is_graph(x: Any) -> bool:
    """A graph object can be iterated too. Unlike a loader, it holds its own ``edge_index`` or ``x``."""
    return any(isinstance(getattr(x, name, None), Tensor) for name in ("x", "edge_index")) or bool(tensors(x))


def one_batch(x: Any, model: nn.Module, taker: str) -> ModelInputs:
    if isinstance(x, DataLoader | Dataset | Iterator):
        raise TypeError(f"{taker} takes one batch, not a {type(x).__name__}. Call it for each batch.")
    return ModelInputs.of(x, model)


class Labelled(NamedTuple):
    inputs: ModelInputs
    labels: Any = None
    ids: Any = None


def batches_of(x: Any, model: nn.Module | None = None) -> Iterator[Labelled]:
    """A loader yields ``x``, ``(x, labels)``, those with a mapping that has ``"ids"``, or a mapping of keywords."""
    if not is_loader(x):
        if isinstance(x, Dataset):
            raise TypeError(f"A {type(x).__name__} gives samples, not batches. Wrap it in a DataLoader.")
        yield Labelled(x if isinstance(x, ModelInputs) else ModelInputs.of(x, model))
        return
    for item in (each for each in x if each is not None):  # a collate function may give None for no samples
        if isinstance(item, Mapping):
            key = next((each for each in ("labels", "label") if each in item), None)
            yield Labelled(
                ModelInputs.of({k: each for k, each in item.items() if k != key}, model), item.get(key)
            )
        elif not isinstance(item, tuple | list):
            yield Labelled(ModelInputs.of(item, model))
        elif len(item) in (1, 2) or (len(item) == 3 and isinstance(item[2], Mapping)):
            yield Labelled(
                ModelInputs.of(item[0], model), *item[1:2], *(each.get("ids") for each in item[2:])
            )
        else:
            raise ValueError(
                f"The loader must yield x or (x, labels), and yielded {len(item)} items. Put several inputs in "
                "a tuple."
            )


class BatchPart(NamedTuple):
    inputs: ModelInputs
    baseline: ModelInputs | None
    rows: int | None = None
    """How many rows were cut from the batch, if it was cut."""

    def check(self, layout: Layout) -> None:
        moved = layout.placements.listed or (layout.samples > 1 and layout.batch_axis != 0)
        if self.rows is not None and (layout.samples != self.rows or moved):
            raise ValueError(
                "batch_size= splits the inputs' first axis, which is not this model's batch axis. Split the "
                "batch yourself."
            )


def parts_of(
    model: nn.Module, inputs: ModelInputs, baseline: ModelInputs | None, size: int | None, request: Request
) -> Iterator[BatchPart]:
    """A batch and its baseline, in parts of at most ``size`` samples."""
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise ValueError(f"batch_size must be a whole number, 1 or more, not {size!r}.")
    samples = (*input_tensors(inputs.own(request.shared))[0].shape, 1)[0]
    if size is None or size >= samples:
        yield BatchPart(inputs, baseline)
        return
    check_cut(model, inputs, request, samples, 0)
    for low in range(0, samples, size):
        cut = low, low + size, samples, 0, request.shared
        yield BatchPart(inputs.part(*cut), baseline and baseline.part(*cut), min(size, samples - low))
