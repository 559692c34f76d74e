"""Any form of input as batches: a tensor, array, tuple, list, mapping, data frame or loader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from inspect import Signature
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from effpath.capture.inputs import ModelInputs, argument_names, is_frame, is_rows, parameters_of
from effpath.core.errors import MismatchError
from effpath.core.inputs import all_tensors
from effpath.core.structure import tensors
from effpath.trace.padding import unmasked

ANNOTATIONS = ("ids", "thumbnails", "tokens")
_LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True)
class InputBatch:
    """A model's arguments for some samples, and what else is known of each sample."""

    inputs: ModelInputs
    labels: Any = None
    about: Mapping[str, Any] = field(default_factory=dict)
    """Those of ``ANNOTATIONS`` that were given."""
    baseline: ModelInputs | None = None
    rows: int | None = None
    """How many rows were cut from a larger batch along an axis, which has yet to prove to be the samples'."""
    whole: int = 0
    """The size of the batch that it was cut from, if it was."""

    def part(
        self, span: slice, cut: Callable[[ModelInputs], ModelInputs], rows: int | None, whole: int
    ) -> InputBatch:
        """The samples in ``span``, which ``cut`` takes from the inputs and the baseline."""
        return InputBatch(
            cut(self.inputs),
            None if self.labels is None else self.labels[span],
            {name: each[span] for name, each in self.about.items()},
            self.baseline and cut(self.baseline),
            rows,
            self.whole or whole,
        )


def is_loader(data: Any) -> bool:
    """A list of tensors is a model's arguments. A list of pairs, mappings or batches is a loader."""
    if isinstance(data, list):
        items = tuple | list | Mapping | InputBatch | None
        return not is_rows(data) and all(isinstance(each, items) or is_frame(each) for each in data)
    if isinstance(data, tuple | Mapping | np.ndarray | str) or is_frame(data):
        return False
    return isinstance(data, Iterable) and (hasattr(data, "class_names") or not _holds_tensors(data))


def arguments_first(data: Any, model: nn.Module) -> Any:
    """``data``, but as the model's arguments if it is a list that looks like a loader and the model runs on it.

    A trial pass decides where both readings fit ``forward``'s signature. Use it inside ``evaluating``.
    """
    if not (isinstance(data, list) and data and is_loader(data)) or isinstance(data[0], InputBatch):
        return data
    if (inputs := _fitting(model, lambda: ModelInputs.of(data, model))) is None:
        return data
    if _fitting(model, lambda: batch_of(data[0], model).inputs) is not None:
        args, kwargs = inputs.fresh_for(model)
        try:
            with torch.random.fork_rng([]):
                model(*args, **kwargs)
        except Exception:  # whatever a model raises when it gets a batch in place of a tensor
            return data
    return inputs


def _fitting(model: nn.Module, read: Callable[[], ModelInputs]) -> ModelInputs | None:
    """The inputs, if they can be read and ``forward`` has parameters for them."""
    try:
        args, kwargs = inputs = read()
        Signature(list(parameters_of(model).values())).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return None
    return inputs


def _holds_tensors(item: Any) -> bool:
    """A graph object can be iterated too. Unlike a loader, it holds its own ``edge_index`` or ``x``."""
    graph = any(isinstance(getattr(item, name, None), Tensor) for name in ("x", "edge_index"))
    return graph or bool(tensors(item))


def shown(data: Any, job: str, progress: bool) -> Any:
    """``data`` with a progress bar, if it is a loader and one is wanted."""
    return tqdm(data, job, unit="batch") if progress and is_loader(data) else data


def batches_of(
    data: Any, model: nn.Module | None = None, *, labelled: bool = False, baseline: Any = None
) -> Iterator[InputBatch]:
    """The batches of a loader, or ``data`` as the one batch. Each is paired with its batch of ``baseline``.

    A loader yields ``x``, ``(x, labels)``, those with a mapping of ``ANNOTATIONS``, or a mapping of keywords
    that may hold ``"labels"``. Outside a loader a pair is two arguments, unless the caller needs ``labelled``
    data or the model takes one tensor.
    """
    batches = _read(data, model, labelled)
    if (first := next(batches, None)) is None:
        raise ValueError("There are no samples: the loader is empty, and gave no batch.")
    batches = chain([first], batches)
    del first
    if baseline is None:
        yield from batches
        return
    if model is not None and not is_loader(data):
        baseline = arguments_first(baseline, model)
    if is_loader(baseline) != is_loader(data):
        raise TypeError("x and baseline= must both be batches, or both be loaders that run in step.")
    others, alike = _read(baseline, model, False), False
    for batch in batches:
        if (other := next(others, None)) is None:
            raise MismatchError("The baseline's loader ended before the input's.")
        alike = _check_ids(batch, other, alike)
        yield replace(batch, baseline=_paired(batch.inputs, other.inputs, model))
    if next(others, None) is not None:
        raise MismatchError("The baseline's loader goes on after the input's has ended.")


def first_batch(data: Any, model: nn.Module) -> ModelInputs:
    """For work that needs one pass, over any samples."""
    return next(batches_of(arguments_first(data, model), model)).inputs


def _read(data: Any, model: nn.Module | None, labelled: bool) -> Iterator[InputBatch]:
    if isinstance(data, str | os.PathLike):
        raise TypeError(
            f"This takes samples, not a file's name or a text. Read {str(data)!r} with effpath.load_data or, "
            "if effpath wrote it, with effpath.load."
        )
    listed = type(data) in (tuple, list)
    if _is_labelled(data) and (labelled or (_takes_one_tensor(model) and np.ndim(data[1]) == 1)):
        yield batch_of(data, model)
    elif is_loader(data) or (labelled and listed and not is_rows(data)):
        # A collate function gives None for a batch of which no sample could be read.
        yield from (batch_of(item, model) for item in data if item is not None)
    elif isinstance(data, Dataset):
        raise TypeError(f"A {type(data).__name__} gives samples, not batches. Wrap it in a DataLoader.")
    elif isinstance(data, InputBatch) or is_frame(data):
        yield batch_of(data, model)
    elif isinstance(data, Mapping):
        yield batch_of(data, model) if labelled or not _takes_labels(model) else _keywords(data, model, True)
    else:
        yield InputBatch(ModelInputs.of(data, model))


def batch_of(item: Any, model: nn.Module | None = None) -> InputBatch:
    """One item of a loader."""
    if isinstance(item, InputBatch):
        return item
    if is_frame(item):
        return _of_frame(item, model)
    if isinstance(item, Mapping):  # an encoder-decoder makes its decoder's input from the labels
        derived = "decoder_input_ids" in parameters_of(model) and "decoder_input_ids" not in item
        return _keywords(item, model, derived)
    if not isinstance(item, tuple | list | str) or isinstance(item, ModelInputs | PackedSequence):
        return InputBatch(ModelInputs.of(item, model))
    if isinstance(item, str) or not (
        len(item) in (1, 2) or (len(item) == 3 and isinstance(item[2], Mapping))
    ):
        found = "a text" if isinstance(item, str) else f"{len(item)} items"
        raise ValueError(
            f"The loader must yield (x, labels) or x, and yielded {found}. Put several inputs in a tuple."
        )
    x, labels, about = item[0], item[1] if len(item) > 1 else None, item[2] if len(item) > 2 else {}
    batch = _of_frame(x, model) if is_frame(x) else InputBatch(ModelInputs.of(x, model))
    given = {name: _by_place(about[name]) for name in ANNOTATIONS if about.get(name) is not None}
    return replace(batch, labels=_by_place(labels), about={**batch.about, **given})


def _keywords(item: Mapping[str, Any], model: nn.Module | None, pass_labels: bool) -> InputBatch:
    key = next((each for each in _LABEL_KEYS if each in item), None)
    keywords = {name: each for name, each in item.items() if name != key or pass_labels}
    return InputBatch(ModelInputs.of(keywords, model), None if key is None else _by_place(item[key]))


def _of_frame(frame: Any, model: nn.Module | None) -> InputBatch:
    """A column named "label" holds the labels, and an index other than the rows' numbers holds the ids."""
    key = next((each for each in _LABEL_KEYS if each in frame.columns), None)
    inputs = ModelInputs.of(frame[[each for each in frame.columns if each != key]], model)
    ids = list(getattr(frame, "index", ()))
    about = {"ids": ids} if ids and ids != list(range(len(ids))) else {}
    return InputBatch(inputs, None if key is None else _by_place(frame[key]), about)


def _by_place(column: Any) -> Any:
    """A series is indexed by its own keys, and so becomes an array."""
    return column.to_numpy() if hasattr(column, "to_numpy") else column


def _is_labelled(data: Any) -> bool:
    """Whether it has the form of ``(x, labels)``, with or without annotations."""
    if type(data) not in (tuple, list) or len(data) not in (2, 3):
        return False
    if len(data) == 3 and not (isinstance(data[2], Mapping) and set(data[2]) <= set(ANNOTATIONS)):
        return False
    labels = data[1]
    plain = isinstance(labels, list | tuple) and bool(labels) and all(isinstance(e, str) for e in labels)
    return (plain or (is_rows(labels) and not is_rows(data))) or (
        hasattr(labels, "__array__") and not is_frame(labels)
    )


def _takes_labels(model: nn.Module | None) -> bool:
    taken = parameters_of(model).values()
    return not taken or any(each.name in _LABEL_KEYS or each.kind is each.VAR_KEYWORD for each in taken)


def _takes_one_tensor(model: nn.Module | None) -> bool:
    while type(model) is nn.Sequential and len(model):
        model = model[0]
    kinds = [each.annotation for each in parameters_of(model).values()]
    return len(kinds) == 1 and kinds[0] in (Tensor, "Tensor", "torch.Tensor")


def _check_ids(batch: InputBatch, other: InputBatch, alike: bool) -> bool:
    """Whether partners have had equal ids so far. If they stop, one of two files lacks a row."""
    mine, theirs = (list(each.about.get("ids", ())) for each in (batch, other))
    for own, partner in zip(mine, theirs):
        if alike and own != partner and (own in theirs or partner in mine):
            raise MismatchError(
                f"Sample {own} would get {partner} as its baseline, although those before it have their "
                "namesakes. Leave the same samples out of both."
            )
        alike = bool(own == partner)
    return alike


def _paired(inputs: ModelInputs, baseline: ModelInputs, model: nn.Module | None) -> ModelInputs:
    """The baseline, checked against the input, with its arguments in the same order."""
    mine, theirs, names = inputs.named(), baseline.named(), argument_names(model, *inputs)
    if mine.keys() != theirs.keys():
        raise MismatchError(f"The baseline has the arguments {list(theirs)}, and the input has {list(mine)}.")
    for key, argument in mine.items():
        whose = f"baseline's {key}" if isinstance(key, str) else "baseline"
        for tensor, partner in zip(all_tensors(argument), all_tensors(theirs[key])):
            if partner.shape != tensor.shape:
                tokens = not tensor.is_floating_point() and partner.shape[:-1] == tensor.shape[:-1]
                raise MismatchError(
                    f"The {whose} has shape {tuple(partner.shape)}, and the input has {tuple(tensor.shape)}. Each "
                    f"baseline needs {'as many tokens as' if tokens else 'the shape of'} its sample. For unpaired "
                    "inputs, use reference=."
                )
            own, other = (unmasked(names.get(id(tensor), [""])[0], each.cpu()) for each in (tensor, partner))
            if own is not None and other is not None and len(odd := (own != other).nonzero()):
                row = int(odd[0, 0])
                raise MismatchError(
                    f"The baseline of sample {row} has {int(other[row].sum())} tokens and the sample has "
                    f"{int(own[row].sum())}, or they are padded differently. Each token needs a partner."
                )
    return inputs.replacing(theirs)
