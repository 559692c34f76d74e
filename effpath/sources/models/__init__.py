"""From the command line's model options to a :class:`LoadedModel`."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from effpath.core.messages import InputError, cause, note, warn
from effpath.sources.models.checkpoint import load_weights
from effpath.sources.models.code import NamedFunction, find_function
from effpath.sources.models.hugging_face import from_hugging_face
from effpath.sources.models.libraries import from_timm, from_torchvision
from effpath.sources.models.loaded import LoadedModel
from effpath.sources.models.names import read_names
from effpath.sources.models.preprocessing import Preprocessing

__all__ = ["LoadedModel", "checked_device", "load_model"]

_LIBRARIES = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hugging_face}


def load_model(
    model: str,
    *,
    weights: Path | None = None,
    class_names: Path | None = None,
    preprocess: str | None = None,
    resize: tuple[int, int] | None = None,
    mean: tuple[float, ...] | None = None,
    std: tuple[float, ...] | None = None,
    task: str | None = None,
    device: str = "cpu",
) -> LoadedModel:
    """Build the model that ``model`` names, in eval mode on ``device``. The keywords are the options."""
    target = checked_device(device)
    plain = {key: value for key, value in {"size": resize, "mean": mean, "std": std}.items() if value}
    if preprocess and plain:
        raise InputError("preprocess= replaces resize=, mean= and std=. Give one or the others.")
    library, _, name = model.partition(":")
    if not name:
        raise InputError(
            f"{model!r} does not say where the model comes from. Write FILE.py:FACTORY, "
            "PACKAGE.MODULE:FACTORY, torchvision:NAME, timm:NAME or hf:NAME."
        )
    found = _LIBRARIES[library](name, weights) if library in _LIBRARIES else _from_factory(model, weights)
    found.module.eval().to(target)

    preprocessing = found.preprocessing
    if preprocess:
        preprocessing = Preprocessing(function=NamedFunction(preprocess), description=preprocess)
    elif plain:
        if preprocessing.tokenizer is not None:
            raise InputError(f"{model} reads text, so resize=, mean= and std= do not apply. Leave them out.")
        preprocessing = replace(preprocessing, transform=None, description=None, **plain)  # type: ignore[arg-type]
    if class_names:
        names, ids = read_names(class_names)
        found = replace(found, class_names=names, class_ids=ids or found.class_ids)
    if task is None and found.task != "classification":
        note(f"Following the model's own configuration, whose task is {found.task}.")
    return replace(
        found,
        name=model,
        device=target,
        preprocessing=preprocessing.fitted_to(found.module),
        task=task or found.task,
    )


def _from_factory(spec: str, weights: Path | None) -> LoadedModel:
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
        warn(f"no weights=: unless {spec} loads them itself, the model's weights are random.")
    return LoadedModel(module)


def checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f'The device {name!r} cannot be used ({cause(error)}). Try device="cpu".') from error
    return device
