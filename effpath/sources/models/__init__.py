"""``load_model``: from a name or a module to a :class:`LoadedModel`."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from effpath.capture.names import unwrap
from effpath.core.messages import InputError, cause, note, some, warn
from effpath.sources.models.checkpoint import load_weights
from effpath.sources.models.code import NamedFunction, find_function
from effpath.sources.models.hugging_face import described, find_tokenizer, from_hugging_face, is_hugging_face
from effpath.sources.models.libraries import described_by_timm, from_timm, from_torchvision
from effpath.sources.models.loaded import LoadedModel
from effpath.sources.models.names import read_names
from effpath.sources.models.preprocessing import Preprocessing
from effpath.sources.models.tokenizer_settings import (
    lacks_pad_id,
    on_the_harmless_side,
    text_config,
    tokenizer_for,
)
from effpath.walk.request import Task

__all__ = ["LoadedModel", "checked_device", "load_model"]

_DTYPES = ("float32", "bfloat16", "float16", "float64")


def load_model(
    model: str | nn.Module | LoadedModel,
    *,
    weights: str | os.PathLike[str] | None = None,
    class_names: str | os.PathLike[str] | Sequence[str] | Mapping[Any, Any] | None = None,
    preprocess: Any = None,
    resize: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    task: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
) -> LoadedModel:
    """A model with its preprocessing, class names and task. Every function takes the result as its model.

    Args:
        model: ``"hf:NAME"``, ``"timm:NAME"``, ``"torchvision:NAME"``, ``"FILE.py:FACTORY"`` or
            ``"PACKAGE.MODULE:FACTORY"``; a module; or a loaded model. A module is never changed: ``weights``,
            or another ``device`` or ``dtype``, go to a copy.
        weights: A state dict's file, a checkpoint with one, or safetensors, as a file or a folder of shards.
        class_names: The classes in order, a mapping between names and indices, or a file of either.
        preprocess: A function, or ``"FILE.py:FUNCTION"``, from one picture, text or array to the model's input.
        resize: The side, or height and width, to which pictures are scaled and cropped.
        mean, std: To subtract from each channel, and then to divide it by.
        task: What the outputs mean, as for ``extract``. By default the model's own, or classification.
        device, dtype: Where and in what type the model runs. A Hugging Face model is loaded as float32 by
            default, and with ``"auto"`` as it was saved.
        tokenizer: A Hugging Face tokenizer, or its name. By default the one that goes by the model's name.
    """
    options = (weights, class_names, preprocess, resize, mean, std, task, device, dtype, tokenizer)
    if isinstance(model, LoadedModel) and all(each is None for each in options):
        return model
    if task not in (None, *get_args(Task)):
        raise InputError(f"There is no task {task!r}. The tasks are {some(get_args(Task))}.")
    plain = _plain_preprocessing(resize, mean, std)
    if preprocess and plain:
        raise InputError("preprocess= replaces resize=, mean= and std=. Give one or the others.")
    target, file = None if device is None else checked_device(device), Path(weights) if weights else None
    build = _built if isinstance(model, str) else _taken
    found = build(model, file, target, _checked_dtype(dtype))

    if task is None and found.task != "classification" and isinstance(model, str):
        note(f"Following the model's own configuration, whose task is {found.task}.")
    changed, found = task not in (None, found.task), replace(found, task=task or found.task)
    if preprocess:
        function = NamedFunction(preprocess) if isinstance(preprocess, str) else preprocess
        name = preprocess if isinstance(preprocess, str) else getattr(preprocess, "__name__", "preprocess=")
        found = replace(found, preprocessing=Preprocessing(function=function, description=name))
    if tokenizer is not None or changed or not isinstance(model, LoadedModel):
        found = _with_tokenizer(found, tokenizer)
    if plain and found.tokenizer is not None:
        raise InputError(f"{found.name} reads text, so resize=, mean= and std= do not apply. Leave them out.")
    preprocessing = found.preprocessing
    pixels = isinstance(model, str) and getattr(found.module, "main_input_name", None) == "pixel_values"
    if pixels and not plain and preprocessing.description is None:
        warn(f"{model} has no image processor, so pictures are not normalised. Give resize=, mean= and std=.")
    if plain:
        preprocessing = replace(preprocessing, transform=None, function=None, description=None, **plain)
    if class_names is not None:
        names, ids = read_names(class_names)
        found = replace(found, class_names=names, class_ids=ids or found.class_ids)
    return replace(found, preprocessing=preprocessing.fitted_to(found.module))


def _built(spec: Any, weights: Path | None, device: torch.device | None, dtype: Any) -> LoadedModel:
    library, _, name = spec.partition(":")
    if not name:
        raise InputError(
            f"{spec!r} does not say where the model comes from. Write FILE.py:FACTORY, "
            "PACKAGE.MODULE:FACTORY, torchvision:NAME, timm:NAME or hf:NAME."
        )
    if library == "hf":  # a cast after loading would also round what transformers keeps in float32
        found, dtype = from_hugging_face(name, weights, dtype), None
    elif library in ("torchvision", "timm"):
        found = (from_timm if library == "timm" else from_torchvision)(name, weights)
    else:
        found = LoadedModel(_from_factory(spec, weights))
    found.module.eval().to(device=device or "cpu", dtype=None if dtype == "auto" else dtype)
    return replace(found, name=spec)


def _taken(model: Any, weights: Path | None, device: torch.device | None, dtype: Any) -> LoadedModel:
    """A module or a loaded model of the caller's, copied if it has to change."""
    found, module = model, unwrap(model)
    if not isinstance(model, LoadedModel):
        describe = described_by_timm if hasattr(module, "pretrained_cfg") else LoadedModel
        found = described(module) if is_hugging_face(module) else describe(module)
        found = replace(found, name=getattr(module, "name_or_path", "") or type(module).__name__)
    dtype = None if dtype == "auto" else dtype
    cast = dtype and any(each.dtype != dtype for each in module.parameters() if each.is_floating_point())
    if weights or cast or device not in (None, found.device):
        found = replace(found, module=copy.deepcopy(module).to(device=device, dtype=dtype))
        if weights:
            load_weights(found.module, weights)
    return found


def _with_tokenizer(found: LoadedModel, given: Any) -> LoadedModel:
    module: Any = found.module
    inner = find_tokenizer((os.fspath(given),)) if isinstance(given, str | os.PathLike) else given
    if given is not None and not hasattr(inner, "convert_ids_to_tokens"):
        raise InputError(f"{given!r} is no Hugging Face tokenizer, nor the name or folder of one.")
    if inner is None and found.tokenizer is not None:
        inner = found.tokenizer.inner
    if inner is None and getattr(module, "main_input_name", None) == "input_ids":
        inner = find_tokenizer(found.places)
    if inner is None:
        return found
    tokenizer = tokenizer_for(inner, module, found.task, pads=found.preprocessing.function is None)
    names = found.class_names
    if lacks_pad_id(module, found.task):  # it is set on a twin that shares the weights
        module = copy.copy(module)
        module.__dict__["config"] = copy.deepcopy(module.config)
        text_config(module).pad_token_id = tokenizer.pad_id
    if tokenizer.generates or (is_hugging_face(module) and module.can_generate()):
        head = module.get_output_embeddings() if is_hugging_face(module) else None
        names = tokenizer.vocabulary(len(inner) if head is None else len(head.weight))
    elif is_hugging_face(module) and "Classification" in type(module).__name__:
        tokenizer = on_the_harmless_side(tokenizer, module, found.per_token)
    preprocessing = found.preprocessing
    if preprocessing.function is None:
        preprocessing = Preprocessing(tokenizer=tokenizer, description=str(tokenizer))
    return replace(found, module=module, preprocessing=preprocessing, class_names=names)


def _plain_preprocessing(resize: Any, mean: Any, std: Any) -> dict[str, Any]:
    given = {"size": resize, "mean": mean, "std": std}
    found = {
        key: tuple(torch.as_tensor(value, dtype=None if key == "size" else torch.float64).flatten().tolist())
        for key, value in given.items()
        if value is not None
    }
    if size := found.get("size"):
        if len(size) > 2 or not all(isinstance(side, int) and side > 0 for side in size):
            raise InputError(f"resize= takes a side, or a height and a width, in pixels. It is {resize!r}.")
        found["size"] = size[0], size[-1]
    if not all(map(math.isfinite, found.get("mean", ()))) or not all(
        each > 0 for each in found.get("std", ())
    ):
        raise InputError("mean= takes finite numbers, and std= numbers above 0.")
    return found


def _checked_dtype(dtype: str | torch.dtype | None) -> torch.dtype | str | None:
    if dtype in (None, "auto"):
        return dtype
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise InputError(f"dtype= takes {some([*_DTYPES, 'auto'])}, not {dtype!r}.")
    return getattr(torch, name)


def _from_factory(spec: str, weights: Path | None) -> nn.Module:
    factory = find_function(spec)
    random_state = torch.get_rng_state()
    try:
        module = factory()
    except Exception as error:
        raise InputError(
            f"Calling {spec} failed ({cause(error)}). A factory takes no arguments and returns the model."
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{spec} returned a {type(module).__name__}. It has to return a torch.nn.Module.")
    if weights:
        load_weights(module, weights)
    elif not torch.equal(random_state, torch.get_rng_state()):
        warn(f"Without weights=, and unless {spec} loads them itself, the model's weights are random.")
    return module


def checked_device(name: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f'The device {name!r} cannot be used ({cause(error)}). Try device="cpu".') from error
    return probe.device
