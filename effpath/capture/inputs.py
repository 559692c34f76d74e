"""A model's arguments: reading them from what the caller gave, copying them, and cutting them into parts."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from effpath.capture.names import unwrap
from effpath.core.inputs import all_tensors, copied, input_tensors, is_numbers, leaves
from effpath.core.structure import map_once, named_tensors, tensors

Shared = Sequence[int | str] | None
"""The positions or keywords of the arguments that all samples share."""


class ModelInputs(NamedTuple):
    """A model's arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(x: Any, model: nn.Module | None = None) -> ModelInputs:
        """From one argument, a tuple of arguments or a mapping of keywords.

        A list counts as a tuple, unless ``model`` takes one list. Data frames and lists of numbers become
        arrays, and arrays become tensors unless a tensor comes before them.
        """
        if isinstance(x, ModelInputs):
            return x
        x = _with_arrays(np.array(x) if type(x) is list and is_rows(x) else x, model)
        if isinstance(x, Mapping):
            inputs = ModelInputs((), dict(x))
        elif isinstance(x, tuple | list) and not isinstance(x, PackedSequence) and not _takes_whole(model, x):
            inputs = ModelInputs(tuple(x), {})
        else:
            inputs = ModelInputs((x,), {})
        if is_numbers(
            next((each for each in leaves(inputs) if isinstance(each, Tensor) or is_numbers(each)), None)
        ):
            inputs = ModelInputs(*_with_tensors((inputs.args, inputs.kwargs), _float_type(model)))
        if not (found := input_tensors(inputs)):
            raise TypeError(
                f"The input must be a tensor, a tuple of arguments or a mapping of keywords, with at least "
                f"one tensor in it. This {type(x).__name__} has none."
            )
        if not found[0].numel():
            raise ValueError(f"The batch is empty: the input has shape {tuple(found[0].shape)}.")
        return inputs

    def named(self) -> dict[int | str, Any]:
        """Each argument by its position or keyword."""
        return dict((*enumerate(self.args), *self.kwargs.items()))

    def replacing(self, some: Mapping[int | str, Any]) -> ModelInputs:
        args = tuple(some.get(i, each) for i, each in enumerate(self.args))
        return ModelInputs(args, {name: some.get(name, each) for name, each in self.kwargs.items()})

    def own(self, shared: Shared) -> ModelInputs:
        """With ``None`` in place of the shared arguments."""
        if not shared:
            return self
        named = self.named()
        if unknown := [each for each in shared if each not in named]:
            raise ValueError(f"shared= names {unknown[0]!r}, and the arguments are {list(named)}.")
        own = self.replacing(dict.fromkeys(shared))
        if not input_tensors(own):
            raise ValueError("shared= names every input. At least one must hold the samples.")
        return own

    def uncuttable(self, shared: Shared = None) -> str | None:
        """Words for an argument whose samples are no rows of its tensors, if there is one."""
        for key, each in self.own(shared).named().items():
            hidden = len({id(tensor) for tensor in tensors(each)}) < len(all_tensors(each))
            sparse = any(tensor.layout != torch.strided for tensor in tensors(each))
            if hidden or sparse or isinstance(each, PackedSequence):
                return f"argument {key!r}, a {'sparse tensor' if sparse else type(each).__name__}"
        return None

    def part(self, low: int, high: int, samples: int, axis: int, shared: Shared = None) -> ModelInputs:
        """Some of the samples. Shared arguments, and tensors with no axis of the batch's size, are passed whole."""

        def cut(tensor: Tensor) -> Tensor:
            along = cut_axis(tensor, samples, axis)
            return tensor if along is None else tensor.narrow(along, low, min(high, samples) - low)

        if (what := self.uncuttable(shared)) is not None:
            if low == 0 and high >= samples:
                return self
            raise ValueError(
                f"batch_size= cannot split {what}, into samples. Leave it out, and split the batch yourself. "
                "If all samples share that argument, name it in shared=."
            )
        named = self.named()
        return map_once(cut, self.own(shared)).replacing({key: named[key] for key in shared or ()})

    def items(self, low: int, high: int, samples: int, shared: Shared = None) -> ModelInputs:
        """Some of the samples, where those are the items of lists."""
        rows = self.own(shared).named().items()
        return self.replacing({key: each[low:high] for key, each in rows if _length(each) == samples})

    def fresh_for(self, model: nn.Module) -> ModelInputs:
        """A copy on the model's device, which the model is free to change, its caches included.

        For a model that is split over devices, a tensor that is on none of them goes to the first.
        """
        held = itertools.chain(model.parameters(), model.buffers())
        devices = [*dict.fromkeys(each.device for each in held if not each.is_meta)]
        staying = self._kept_on_cpu(model) if any(each.type != "cpu" for each in devices) else set()

        def fresh(tensor: Tensor) -> Tensor:
            stays = not devices or tensor.device in devices or id(tensor) in staying
            return tensor.detach().to(tensor.device if stays else devices[0], copy=True)

        return ModelInputs(*copied((self.args, self.kwargs), fresh))

    def _kept_on_cpu(self, model: nn.Module) -> set[int]:
        """Torch packs sequences only with lengths that are on the CPU. A caller who moved the rest meant that."""
        named, found = self.named().values(), tensors(self)
        staying = {id(each.batch_sizes) for each in named if isinstance(each, PackedSequence)}
        if found and not found[0].is_cpu and any(isinstance(each, nn.RNNBase) for each in model.modules()):
            staying |= {id(each) for each in found if each.ndim == 1 and each.dtype == torch.int64}
        return staying


def cut_axis(tensor: Tensor, samples: int, axis: int) -> int | None:
    """The axis along which a tensor would be cut: ``axis``, or else its first of the batch's size."""
    return next((a for a in (axis, *range(tensor.ndim)) if tensor.shape[a : a + 1] == (samples,)), None)


def _length(item: Any) -> int | None:
    return len(item) if type(item) in (list, tuple) or (isinstance(item, Tensor) and item.ndim) else None


def _takes_whole(model: nn.Module | None, items: Sequence[Any]) -> bool:
    """Whether ``forward`` takes these tensors or arrays as one list, by its annotation or its number of arguments."""
    if model is None or not items or not all(isinstance(each, Tensor) or is_numbers(each) for each in items):
        return False
    parameters = list(parameters_of(model).values())
    if not parameters or any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return False
    annotated = re.match(r"(<class ')?([\w.]+\.)?(list|List|Sequence)\b", str(parameters[0].annotation))
    return bool(annotated) or (len(items) > 1 and len(parameters) == 1)


def parameters_of(model: nn.Module | None) -> Mapping[str, inspect.Parameter]:
    """The parameters of ``forward``. A scripted model may not tell."""
    try:
        return {} if model is None else inspect.signature(unwrap(model).forward).parameters
    except ValueError:
        return {}


def argument_names(
    model: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[int, list[str]]:
    """By each tensor's ``id``: its keyword, its parameter of ``forward``, or its key in a mapping."""
    parameters = parameters_of(model).values() if args else ()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names: dict[int, list[str]] = {}
    for path, tensor in named_tensors({**dict(zip(positional, args)), **kwargs}):
        names.setdefault(id(tensor), []).append([key for key in path if isinstance(key, str)][-1])
    return names


def is_frame(item: Any) -> bool:
    """Whether it is a data frame, of pandas or another library."""
    return hasattr(type(item), "columns") and hasattr(item, "to_numpy")


def is_rows(item: Any) -> bool:
    """Whether it is a list of plain numbers, or of such lists."""
    if not isinstance(item, list | tuple) or not item:
        return False
    return all(isinstance(each, Real) for each in item) or all(map(is_rows, item))


def _with_arrays(item: Any, model: nn.Module | None) -> Any:
    """Data frames as arrays. Whole numbers stay whole only for a model that can look them up."""
    if type(item) in (tuple, list) and any(map(is_frame, item)):
        return type(item)(_with_arrays(each, model) for each in item)
    if type(item) is dict:
        return {key: _with_arrays(each, model) for key, each in item.items()}
    if not is_frame(item):
        return item
    columns = []
    for name in item.columns:
        column = item[name].to_numpy()
        if not is_numbers(column):
            raise ValueError(
                f"Column {name!r} of the data frame holds more than numbers. Encode it, or leave it out."
            )
        columns.append(column)
    array = np.stack(columns, 1)
    codes = array.dtype.kind in "iu" and model and any(isinstance(m, nn.Embedding) for m in model.modules())
    return array.astype(np.int64 if codes else np.float64)


def _float_type(model: nn.Module | None) -> torch.dtype:
    types = (
        each.dtype for each in (model.parameters() if model is not None else ()) if each.is_floating_point()
    )
    return next(types, torch.get_default_dtype())


def _with_tensors(item: Any, dtype: torch.dtype) -> Any:
    """NumPy's floats are doubles unless someone said otherwise, so they take the model's type."""
    if is_numbers(item):
        tensor = torch.from_numpy(np.array(item, item.dtype.newbyteorder("="), order="C"))
        return tensor.to(dtype) if tensor.is_floating_point() else tensor
    if type(item) in (tuple, list):
        return type(item)(_with_tensors(each, dtype) for each in item)
    return {key: _with_tensors(each, dtype) for key, each in item.items()} if type(item) is dict else item
