"""Hugging Face models, with their own task, tokenizer or image processor, and class names."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from effpath.core.messages import InputError, warn
from effpath.sources.models.checkpoint import load_weights
from effpath.sources.models.fetching import fetch, require
from effpath.sources.models.loaded import LoadedModel
from effpath.sources.models.names import in_order
from effpath.sources.models.preprocessing import Preprocessing
from effpath.sources.models.text import Tokenizer

#: For the end of an architecture's name: the class that loads it, and its task.
_HEADS = {
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "classification"),
    "ForImageClassification": ("AutoModelForImageClassification", "classification"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "tokens"),
    "ForCausalLM": ("AutoModelForCausalLM", "next-token"),
    "LMHeadModel": ("AutoModelForCausalLM", "next-token"),
}
_PROBLEM_TYPES = {"regression": "regression", "multi_label_classification": "multi-label"}


def from_hugging_face(name: str, weights: Path | None) -> LoadedModel:
    """A model on the Hub, or in a folder that ``save_pretrained`` wrote."""
    transformers = require("transformers")
    transformers.logging.disable_progress_bar()

    def load(kind: str) -> Any:
        return fetch(
            name, partial(getattr(transformers, kind).from_pretrained, name, trust_remote_code=False)
        )

    architecture = (load("AutoConfig").architectures or ["model of unknown kind"])[0]
    head = next((head for head in _HEADS if head in architecture), None)
    if head is None:
        raise InputError(
            f"{name} is a {architecture}, not a text or image classifier, a tagger or a causal language model. "
            "Choose a fine-tuned model, or use effpath.extract(..., scores=...) from Python."
        )
    loader, task = _HEADS[head]
    module = load(loader).float()
    config = module.config
    if weights:
        load_weights(module, weights)
    names = _class_names(config, fetch(name, partial(config.get_config_dict, name))[0])
    if head == "ForImageClassification":
        preprocessing = _for_pictures(load("AutoImageProcessor"), getattr(config, "num_channels", 3))
    else:
        tokenizer = Tokenizer.for_model(load("AutoTokenizer"), module)
        if task == "classification":
            tokenizer = tokenizer.on_the_harmless_side(module)
        elif task == "next-token":
            config.use_cache = False
            names = tokenizer.vocabulary(len(module.get_output_embeddings().weight))
        preprocessing = Preprocessing(tokenizer=tokenizer, description=str(tokenizer))
    if task == "classification":
        task = _PROBLEM_TYPES.get(config.problem_type, task)
    return LoadedModel(module, preprocessing, names, task=task)


def _class_names(config: Any, saved: dict[str, Any]) -> tuple[str, ...] | None:
    """Training scripts often set only one of the two mappings, which leaves LABEL_0 and so on in the other."""
    for mapping in (config.id2label, saved.get("label2id")):
        try:
            names = tuple(map(str, in_order(mapping or ())))
        except ValueError as error:
            warn(f"the model's class names are left out, since {error}.")
            continue
        if len(names) == config.num_labels and not all(re.fullmatch(r"LABEL_\d+", name) for name in names):
            return names
    return None


def _for_pictures(processor: Any, channels: int) -> Preprocessing:
    """Processors rescale, normalise and reorder under many settings, so what one does is measured."""
    transform = partial(_pixel_values, processor)
    black, white, red = (
        transform(Image.new("L" if channels == 1 else "RGB", (256, 256), colour))
        for colour in ("black", "white", "red")
    )
    middle = slice(None), black.shape[1] // 2, black.shape[2] // 2
    span = (white - black)[middle]
    return Preprocessing(
        transform=transform,
        size=(black.shape[1], black.shape[2]),
        mean=tuple(round(each, 6) for each in (-black[middle] / span).tolist()),
        std=tuple(round(each, 6) for each in (1 / span).tolist()),
        blue_first=bool((red - black)[middle].argmax() == 2),
        description=f"its {type(processor).__name__}",
    )


def _pixel_values(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]
