"""Samples that are in memory: texts, chats, pictures, arrays, tensors, data frames, data sets and loaders."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset, Subset

from effpath.capture.batches import ANNOTATIONS
from effpath.capture.inputs import is_frame, parameters_of
from effpath.core.messages import InputError
from effpath.core.structure import tensors
from effpath.sources.data.arrays import array_source, label_texts
from effpath.sources.data.images import SUFFIXES, read_pictures
from effpath.sources.data.rows import frame_table
from effpath.sources.data.source import Source
from effpath.sources.data.tables import Columns, table_source, text_of
from effpath.sources.models import LoadedModel
from effpath.sources.models.text import is_chat

#: A loader is read once and held, since its order may change from one pass to the next.
MAX_BYTES = 4 * 2**30
_LABELS = ("labels", "label")


def read_memory(data: Any, model: LoadedModel, columns: Columns, limit: int | None) -> Source:
    x, y = _without_labels(data, model)
    if _is_one_picture(x, model.preprocessing.channels):
        x, y = x[None], None if y is None else np.reshape(y, -1)
    if hasattr(x, "edge_index") or isinstance(x, PackedSequence):
        raise InputError(
            f"A {type(x).__name__} has no row for each sample. Give it to extract or circuits as it is."
        )
    if _is_table(x):
        source = table_source(frame_table(x), columns, find_labels=y is None)
    elif columns.inputs or columns.labels:
        raise InputError("inputs= and labels= name columns, and this data has none. Give labels as (x, y).")
    elif isinstance(x, np.ndarray) and x.dtype.kind in "buif" and model.tokenizer is None:
        source = array_source(x, "The array", pictures=not model.preprocessing.reads_sequences)
    elif _is_batch(x) or (isinstance(x, tuple) and x and all(map(_is_batch, x))):
        rows, shared = _rows(x, model)
        source = Source(_numbered(rows), rows.__getitem__, None, shared=shared)
    elif isinstance(x, str | Image.Image) or is_chat(x):
        source = _listed([x], model)
        y = None if y is None else [y] if np.ndim(y) == 0 else y
    elif _is_list_of_samples(x):
        source = _listed(list(x), model)
    elif isinstance(x, Iterable | Dataset) and y is None:
        return _streamed(x, model, limit)
    else:
        raise TypeError(
            "The data must be a path, texts, chats, pictures, a tensor, an array, a mapping of keywords, "
            f"a data frame, (x, y) or a loader, not {type(x).__name__}."
        )
    return _labelled(source, y, model.task)


def _without_labels(data: Any, model: LoadedModel) -> tuple[Any, Any]:
    if isinstance(data, Mapping) and not _is_table(data):
        key = next((key for key in _LABELS if key in data), None)
        return {name: value for name, value in data.items() if name != key}, data.get(key)
    if isinstance(data, list) and len(data) == 2 and _is_batch(data[0]) and isinstance(data[1], Tensor):
        data = (
            data if getattr(data[0], "ndim", None) == data[1].ndim else tuple(data)
        )  # one batch of a loader
    if not isinstance(data, tuple) or len(data) != 2 or is_chat(data):
        return data, None
    x, y = data
    if isinstance(y, Image.Image) or is_chat(y) or (isinstance(x, str | Path) and isinstance(y, str | Path)):
        return data, None
    if isinstance(x, Tensor | np.ndarray) and isinstance(y, Tensor | np.ndarray):
        second = _parameters(model)[1:2]
        if second and (second[0].default is second[0].empty or ("mask" in second[0].name and _is_mask(y, x))):
            return data, None
    return x, y


def _is_one_picture(x: Any, channels: int | None) -> bool:
    """A colour picture without a batch axis, as NumPy or as torch has it."""
    if channels is None or getattr(x, "ndim", 0) != 3:
        return False
    return len(x) == channels == 3 if isinstance(x, Tensor) else x.shape[2] in (3, 4)


def _is_mask(y: Any, x: Any) -> bool:
    return y.shape == x.shape and bool(((y == 0) | (y == 1)).all())


def _parameters(model: LoadedModel) -> list[inspect.Parameter]:
    return [each for each in parameters_of(model.module).values() if each.kind is each.POSITIONAL_OR_KEYWORD]


def _is_table(x: Any) -> bool:
    """A data frame, a Hugging Face data set, or columns of which one has text."""
    if isinstance(x, Mapping):
        return any(isinstance(each, list) and each and _is_text(each[0]) for each in x.values())
    return is_frame(x) or hasattr(x, "to_pandas")


def _is_text(item: Any) -> bool:
    pair = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(each, str) for each in item)
    return isinstance(item, str) or pair or is_chat(item)


def _is_batch(x: Any) -> bool:
    return isinstance(x, Tensor | Mapping) or (isinstance(x, np.ndarray) and x.dtype.kind in "buif")


def _is_list_of_samples(x: Any) -> bool:
    if not isinstance(x, Sequence | np.ndarray) and not hasattr(x, "iloc"):
        return False
    return len(x) == 0 or any(_is_text(each) or isinstance(each, Image.Image | os.PathLike) for each in x)


def _numbered(items: Sequence[Any]) -> list[str]:
    return list(map(str, range(len(items))))


def _listed(items: list[Any], model: LoadedModel) -> Source:
    """One text, chat, picture, array or tensor for each sample."""
    if not items:
        raise InputError("The data has no samples.")

    def is_picture(item: Any) -> bool:
        named = isinstance(item, str) and model.tokenizer is None and item.lower().endswith(SUFFIXES)
        return named or isinstance(item, Image.Image | os.PathLike)

    if all(map(is_picture, items)):
        return read_pictures(items)
    if not all(map(_is_batch, items)):
        return Source(_numbered(items), _Texts(items), None)
    if all(isinstance(each, np.ndarray) for each in items):
        return array_source(np.stack(items), "The data", pictures=not model.preprocessing.reads_sequences)
    return Source(_numbered(items), items.__getitem__, None)


class _Texts:
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __call__(self, index: int) -> Any:
        item = self._items[index]
        pair = _is_text(item) and not isinstance(item, str) and not is_chat(item)
        return text_of(list(item) if pair else [item], f"Sample {index}")


def _rows(x: Any, model: LoadedModel) -> tuple[list[Any], dict[str, Any]]:
    """Each sample's part of a batch of the model's arguments, and the keywords that belong to no sample."""

    def tensor(value: Any) -> Any:
        if isinstance(value, Tensor) or not isinstance(value, np.ndarray | list):
            return value
        try:
            found = torch.tensor(np.asarray(value))
        except (ValueError, TypeError) as error:
            raise InputError(
                "A list among the keywords is ragged or has no numbers. Pass padded tensors."
            ) from error
        return found.to(model.preprocessing.dtype) if found.is_floating_point() else found

    if isinstance(x, tuple | list):
        names = [each.name for each in _parameters(model)]
        if len(x) > max(len(names), 1):
            raise InputError(f"The data has {len(x)} inputs, and the model's forward takes {names}.")
        x = x[0] if len(x) == 1 else dict(zip(names, x))
    named = {key: tensor(value) for key, value in (x if isinstance(x, Mapping) else {"": x}).items()}
    sizes = [len(each) for each in named.values() if isinstance(each, Tensor) and each.ndim]
    if not sizes or not sizes[0]:
        raise InputError("The data has no samples. A batch has them along the first axis of its tensors.")
    own = {key: each.detach() for key, each in named.items() if getattr(each, "shape", ())[:1] == (sizes[0],)}
    rows = [dict(zip(own, parts)) for parts in zip(*own.values())]
    return [row.get("", row) for row in rows], {key: named[key] for key in named if key not in own}


def _labelled(source: Source, y: Any, task: str) -> Source:
    if y is None or task == "regression":
        return source
    if isinstance(y, Tensor):
        y = (y.double() if y.is_floating_point() else y).detach().cpu().numpy()
    labels = y.tolist() if hasattr(y, "tolist") else list(y)
    if len(labels) != len(source.ids):
        raise InputError(
            f"There are {len(source.ids):,} samples and {len(labels):,} labels. Give one for each."
        )
    if task == "next-token":
        return replace(source, labels=labels, indices=not any(isinstance(each, str) for each in labels))
    if task != "classification" and all(isinstance(each, list | tuple) for each in labels):
        numbers = not any(isinstance(label, str) for each in labels for label in each)
        return replace(source, labels=[tuple(map(str, each)) for each in labels], indices=numbers)
    y = np.array(labels)
    y = y.astype(int) if y.dtype == bool else y
    return replace(source, labels=label_texts(y, len(y), "the data", task), indices=y.dtype.kind in "uif")


def _is_indexed(data: Any) -> bool:
    return isinstance(data, Dataset) and hasattr(data, "__len__") and not hasattr(data, "__iter__")


def _streamed(loader: Any, model: LoadedModel, limit: int | None) -> Source:
    """All samples, or a seeded draw of ``limit`` of them that never holds more (reservoir sampling)."""
    kept: list[tuple[int, Any, Any, dict[str, Any]]] = []
    shared: dict[str, Any] = {}
    random, size = np.random.default_rng(0), 0
    drawn = np.sort(random.permutation(len(loader))[:limit]).tolist() if _is_indexed(loader) else None
    loader = loader if drawn is None else Subset(loader, drawn)
    for index, (x, y, about) in enumerate(_samples(loader, model, shared)):
        slot = index if limit is None or index < limit else int(random.integers(index + 1))
        if limit is not None and slot >= limit:
            continue
        if isinstance(x, Tensor | dict):  # a row would keep its whole batch alive
            x = (
                x.cpu().clone()
                if isinstance(x, Tensor)
                else {key: each.cpu().clone() for key, each in x.items()}
            )
        if slot == len(kept):
            size += sum(each.nbytes for each in tensors(x)) or np.asarray(x).nbytes
        if size > MAX_BYTES:
            raise InputError(
                f"The loader gives more than the {MAX_BYTES / 2**30:g} GiB that can be held. Give limit=, "
                "or pass the loader itself to profile, which streams it."
            )
        kept[slot : slot + 1] = [(index if drawn is None else drawn[index], x, y, about)]
    indices, rows, labels, abouts = zip(*sorted(kept, key=lambda each: each[0])) if kept else [()] * 4
    source = _listed(list(rows), model)
    shown = {
        key: [each[key] for each in abouts] for key in ANNOTATIONS if all(key in each for each in abouts)
    }
    source = replace(source, ids=list(map(str, shown.pop("ids", indices))), shown=shown, shared=shared)
    return _labelled(source, None if any(each is None for each in labels) else labels, model.task)


def _samples(
    loader: Any, model: LoadedModel, shared: dict[str, Any]
) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """A data set gives samples, and a loader batches. ``shared`` gets the keywords that belong to no sample."""
    for item in map(loader.__getitem__, range(len(loader))) if _is_indexed(loader) else loader:
        if item is None:
            continue
        about = {}
        if isinstance(item, tuple | list) and not is_chat(item):
            if len(item) == 3 and isinstance(item[2], Mapping):
                *item, given = item
                about = {key: each for key, each in given.items() if each is not None}
            item = item[0] if len(item) == 1 else tuple(item)
        x, y = _without_labels(item, model)
        y = y.tolist() if hasattr(y, "tolist") else y
        if (
            isinstance(loader, Dataset)
            or isinstance(x, str | Image.Image)
            or isinstance(y, int | float | str)
        ):
            if isinstance(x, tuple | Mapping) and not _is_text(x):
                pieces = x.items() if isinstance(x, Mapping) else zip((p.name for p in _parameters(model)), x)
                x = {key: torch.as_tensor(each) for key, each in pieces}
            yield x, y, about
            continue
        rows, constants = (list(x), {}) if _is_list_of_samples(x) else _rows(x, model)
        shared.update(constants)
        if y is not None and len(y) != len(rows):
            raise InputError(f"A batch has {len(rows)} samples and {len(y)} labels. Give one for each.")
        for index, row in enumerate(rows):
            yield row, None if y is None else y[index], {key: each[index] for key, each in about.items()}
