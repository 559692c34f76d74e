"""Models by name from torchvision, timm and Hugging Face, with their own preprocessing and class names."""

import difflib
import importlib
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image

from effpath.cli.messages import InputError, cause, some
from effpath.cli.models.checkpoint import build_with_weights, load_weights
from effpath.cli.models.classifier import Classifier
from effpath.cli.models.preprocessing import Preprocessing


def from_torchvision(name: str, weights: Path | None) -> Classifier:
    """``resnet50`` with its default weights, or ``resnet50.IMAGENET1K_V1``."""
    models = _require("torchvision").models
    architecture, _, tag = name.lower().partition(".")
    _check_name("torchvision", architecture, models.list_models(models))
    choices = models.get_model_weights(architecture).__members__
    _check_name(f"torchvision's {architecture}", tag.upper() or "DEFAULT", choices)
    published = choices[tag.upper() or "DEFAULT"]
    names = tuple(published.meta["categories"])
    if weights:
        # These two rescale their input inside the model when torchvision loads its own weights.
        inception = {"transform_input": True, "init_weights": False}
        options = inception if architecture in ("googlenet", "inception_v3") else {}
        module, same_classes = build_with_weights(partial(models.get_model, architecture, **options), weights)
    else:
        module, same_classes = _fetch(name, lambda: models.get_model(architecture, weights=published)), True
    own = published.transforms()
    preprocessing = Preprocessing(
        transform=own,
        size=(own.crop_size[0], own.crop_size[-1]),
        mean=tuple(own.mean),
        std=tuple(own.std),
        description=f"torchvision's for {published}",
    )
    return Classifier(module, preprocessing, names if same_classes else None)


def from_timm(name: str, weights: Path | None) -> Classifier:
    """``resnet18``, ``resnet18.a1_in1k`` or ``hf-hub:OWNER/NAME``."""
    timm = _require("timm")
    name = name.removeprefix("timm/")
    if ":" not in name:
        _check_name("timm", name.partition(".")[0], timm.list_models())
    if weights:
        module, _ = build_with_weights(
            lambda **head: _fetch(name, partial(timm.create_model, name, **head)), weights
        )
    else:
        module = _fetch(name, lambda: timm.create_model(name, pretrained=True))
    model: Any = module
    if not model.num_classes:
        raise InputError(f"timm's {name} has no classification head. Choose weights that were fine-tuned.")
    config = timm.data.resolve_model_data_config(model)
    preprocessing = Preprocessing(
        transform=timm.data.create_transform(**config),
        size=tuple(config["input_size"][1:]),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        description=f"timm's for {name}",
    )
    names, ids = model.pretrained_cfg.get("label_names"), None
    if names is None and (subset := timm.data.infer_imagenet_subset(model)):
        info = timm.data.ImageNetInfo(subset)
        names, ids = info.label_descriptions(), tuple(info.label_names())
    known = names is not None and len(names) == model.num_classes
    return Classifier(module, preprocessing, tuple(names) if known else None, ids)


def from_hugging_face(name: str, weights: Path | None) -> Classifier:
    """A text or image classifier on the Hub, or in a folder that ``save_pretrained`` wrote."""
    transformers = _require("transformers")
    transformers.logging.disable_progress_bar()
    config = _fetch(name, lambda: transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
    architecture = (config.architectures or ["model of unknown kind"])[0]

    def load(kind: str) -> Any:
        return _fetch(
            name, lambda: getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
        )

    if "ForSequenceClassification" in architecture:
        module, tokenizer = load("AutoModelForSequenceClassification"), load("AutoTokenizer")
        longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 512)
        tokenizer.model_max_length = longest
        if tokenizer.pad_token is None:  # GPT-2 and its kin have none, and find the last token by it
            tokenizer.pad_token = tokenizer.eos_token
            module.config.pad_token_id = tokenizer.pad_token_id
        preprocessing = Preprocessing(
            tokenizer=tokenizer, description=f"its tokenizer, up to {longest} tokens"
        )
    elif "ForImageClassification" in architecture:
        module, processor = load("AutoModelForImageClassification"), load("AutoImageProcessor")
        transform = partial(_pixel_values, processor)
        preprocessing = Preprocessing(
            transform=transform,
            size=tuple(transform(Image.new("RGB", (256, 256))).shape[1:]),
            mean=tuple(getattr(processor, "image_mean", None) or [0.0]),
            std=tuple(getattr(processor, "image_std", None) or [1.0]),
            description=f"its {type(processor).__name__}",
        )
    else:
        raise InputError(
            f"{name} is a {architecture}, not a text or image classifier. Choose a fine-tuned classifier, "
            "or use effpath.extract(..., scores=...) from Python."
        )
    if weights:
        load_weights(module, weights)
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    unnamed = all(re.fullmatch(r"LABEL_\d+", label) for label in names)
    return Classifier(module.float(), preprocessing, None if unnamed else names)


LIBRARIES: dict[str, Callable[[str, Path | None], Classifier]] = {
    "torchvision": from_torchvision,
    "timm": from_timm,
    "hf": from_hugging_face,
}


def _pixel_values(processor: Any, image: Image.Image) -> Any:
    return processor(image, return_tensors="pt")["pixel_values"][0]


def _require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(
            f"This model needs {package} ({cause(error)}). Install it with: pip install {package}"
        ) from error


def _check_name(owner: str, name: str, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        nearest = difflib.get_close_matches(name, known) or known
        raise InputError(f"{owner} has no {name!r}. It has {some(nearest)}.")


def _fetch(name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # each library, and each HTTP client under it, has exceptions of its own
        raise InputError(
            f"Could not load {name} ({cause(error)}). Check the name and the network connection."
        ) from error
