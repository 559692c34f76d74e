"""From the command line's model options to a :class:`Classifier`."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from effpath.cli.messages import InputError, cause, warn
from effpath.cli.models.checkpoint import load_weights
from effpath.cli.models.classifier import Classifier
from effpath.cli.models.code import find_function
from effpath.cli.models.libraries import LIBRARIES
from effpath.cli.models.preprocessing import Preprocessing

__all__ = ["Classifier", "checked_device", "load_classifier"]


def load_classifier(
    model: str,
    *,
    weights: Path | None = None,
    class_names: Path | None = None,
    preprocess: str | None = None,
    resize: tuple[int, int] | None = None,
    mean: tuple[float, ...] | None = None,
    std: tuple[float, ...] | None = None,
    device: str = "cpu",
) -> Classifier:
    """Build the model that ``model`` names, in eval mode on ``device``. The keywords are the options."""
    target = checked_device(device)
    plain = {key: value for key, value in {"size": resize, "mean": mean, "std": std}.items() if value}
    if preprocess and plain:
        raise InputError("--preprocess replaces --resize, --mean and --std. Give one or the others.")
    library, _, name = model.partition(":")
    if not name:
        raise InputError(
            f"{model!r} does not say where the model comes from. Write FILE.py:FACTORY, "
            "PACKAGE.MODULE:FACTORY, torchvision:NAME, timm:NAME or hf:NAME."
        )
    found = LIBRARIES[library](name, weights) if library in LIBRARIES else _from_factory(model, weights)
    found.module.eval().to(target)

    preprocessing = found.preprocessing
    if preprocess:
        preprocessing = Preprocessing(function=find_function(preprocess), description=preprocess)
    elif plain:
        if preprocessing.tokenizer is not None:
            raise InputError(
                f"{model} reads text, so --resize, --mean and --std do not apply. Leave them out."
            )
        preprocessing = replace(preprocessing, transform=None, description=None, **plain)  # type: ignore[arg-type]
    return replace(
        found,
        name=model,
        device=target,
        preprocessing=preprocessing.fitted_to(found.module),
        class_names=_read_names(class_names) if class_names else found.class_names,
    )


def _from_factory(spec: str, weights: Path | None) -> Classifier:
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
        warn(f"no --weights: unless {spec} loads them itself, the model's weights are random.")
    return Classifier(module)


def checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name!r} cannot be used ({cause(error)}). Try --device cpu.") from error
    return device


def _read_names(file: Path) -> tuple[str, ...]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file} is not UTF-8 text. Save it as UTF-8, with one class name a line."
        ) from error
    return tuple(line.strip() for line in lines if line.strip())
