"""Models by name from torchvision and timm, with their own preprocessing and class names."""

import difflib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from effpath.core.messages import InputError, some
from effpath.sources.models.fetching import fetch, require
from effpath.sources.models.fine_tuned import build_with_weights
from effpath.sources.models.loaded import LoadedModel
from effpath.sources.models.names import in_order
from effpath.sources.models.preprocessing import Preprocessing


def from_torchvision(name: str, weights: Path | None) -> LoadedModel:
    """``resnet50`` with its default weights, or ``resnet50.IMAGENET1K_V1``."""
    models = require("torchvision").models
    architecture, _, tag = name.lower().partition(".")
    _check_name("torchvision", architecture, models.list_models(models))
    choices = models.get_model_weights(architecture).__members__
    _check_name(f"torchvision's {architecture}", tag.upper() or "DEFAULT", choices)
    published = choices[tag.upper() or "DEFAULT"]
    names, own = tuple(published.meta["categories"]), published.transforms()
    changed: dict[str, int] = {}
    if weights:
        # These two rescale their input inside the model when torchvision loads its own weights.
        inception = {"transform_input": True, "init_weights": False}
        options = inception if architecture in ("googlenet", "inception_v3") else {}
        module, changed = build_with_weights(
            partial(models.get_model, architecture, **options), weights, "image_size"
        )
    else:
        module = fetch(name, lambda: models.get_model(architecture, weights=published))
    if (side := getattr(module, "image_size", own.crop_size[0])) != own.crop_size[0]:
        own = published.transforms(crop_size=side, resize_size=side * own.resize_size[0] // own.crop_size[0])
    preprocessing = Preprocessing(
        transform=own,
        size=(own.crop_size[0], own.crop_size[-1]),
        mean=tuple(own.mean),
        std=tuple(own.std),
        description=f"torchvision's for {published}",
    )
    return LoadedModel(module, preprocessing, None if "num_classes" in changed else names)


def from_timm(name: str, weights: Path | None) -> LoadedModel:
    """``resnet18``, ``resnet18.a1_in1k`` or ``hf-hub:OWNER/NAME``."""
    timm = require("timm")
    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        _check_name("timm", name.partition(".")[0], timm.list_models())

    def build(**options: Any) -> Any:
        return fetch(name, partial(timm.create_model, name, **options))

    model, changed = (
        build_with_weights(build, weights, "img_size") if weights else (build(pretrained=True), {})
    )
    if not model.num_classes:
        raise InputError(f"timm's {name} has no classification head. Choose weights that were fine-tuned.")
    return described_by_timm(model, changed.get("img_size"))


def described_by_timm(model: Any, side: int | None = None) -> LoadedModel:
    timm = require("timm")
    config = timm.data.resolve_model_data_config(model)
    if side:
        config["input_size"] = config["input_size"][0], side, side
    preprocessing = Preprocessing(
        transform=timm.data.create_transform(**config),
        size=tuple(config["input_size"][1:]),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        description=f"timm's for {model.pretrained_cfg.get('architecture', 'it')}",
    )
    return LoadedModel(model, preprocessing, *_timm_names(timm, model))


def _timm_names(timm: Any, model: Any) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """The classes' names and ids. Where timm has descriptions, its "names" are ids such as WordNet's."""
    names, described = model.pretrained_cfg.get("label_names"), model.pretrained_cfg.get("label_descriptions")
    if names is None and (subset := timm.data.infer_imagenet_subset(model)):
        info = timm.data.ImageNetInfo(subset)
        names, described = info.label_names(), info.label_descriptions(as_dict=True)
    if names is None or len(names) != model.num_classes:
        return None, None
    names = tuple(map(str, in_order(names)))
    return (tuple(described.get(name, name) for name in names), names) if described else (names, None)


def _check_name(owner: str, name: str, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        nearest = difflib.get_close_matches(name, known) or known
        raise InputError(f"{owner} has no {name!r}. It has {some(nearest)}.")
