"""Hugging Face models, with their own task, tokenizer or image processor, and class names."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from effpath.core.messages import InputError, cause, note, some, warn
from effpath.sources.models.checkpoint import load_weights
from effpath.sources.models.fetching import fetch, require
from effpath.sources.models.loaded import LoadedModel
from effpath.sources.models.names import in_order
from effpath.sources.models.preprocessing import Preprocessing
from effpath.sources.models.tokenizer_settings import text_config

#: For a part of an architecture's name: the class that loads it, and its task.
_HEADS = {
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "classification"),
    "ForImageClassification": ("AutoModelForImageClassification", "classification"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "tokens"),
    "ForCausalLM": ("AutoModelForCausalLM", "next-token"),
    "LMHeadModel": ("AutoModelForCausalLM", "next-token"),
    "ForConditionalGeneration": ("AutoModelForImageTextToText", "next-token"),
    "MTModel": ("AutoModelForSeq2SeqLM", "next-token"),
    "EncoderDecoderModel": ("AutoModelForSeq2SeqLM", "next-token"),
}
_ADAPTER_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_PROBLEM_TYPES = {"regression": "regression", "multi_label_classification": "multi-label"}


def from_hugging_face(name: str, weights: Path | None, dtype: torch.dtype | str | None) -> LoadedModel:
    """A model or an adapter on the Hub, or in a folder that ``save_pretrained`` wrote."""
    transformers = require("transformers")
    transformers.logging.disable_progress_bar()
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if fetch(name, partial(transformers.utils.find_adapter_config_file, name)):
        module, base = _with_adapter(name, dtype)
    else:
        module, base = _module(name, _load("AutoConfig", name), dtype), name
    if weights:
        load_weights(module, weights)
    text_config(module).use_cache = False
    saved = fetch(base, partial(module.config.get_config_dict, base))[0]
    return described(module, list(dict.fromkeys([name, base])), saved.get("label2id"))


def is_hugging_face(module: Any) -> bool:
    return text_config(module) is not None and hasattr(module, "main_input_name")


def described(module: Any, places: list[str] | None = None, label2id: Any = None) -> LoadedModel:
    """With its task and class names. An image processor is looked for in ``places``, or by its name."""
    config, places = module.config, places or [module.name_or_path][: bool(module.name_or_path)]
    base = (
        module.get_base_model()
        if hasattr(module, "peft_config") and hasattr(module, "get_base_model")
        else module
    )
    head = _head(" ".join(kind.__name__ for kind in type(base).__mro__))
    task = _HEADS[head][1] if head else "classification"
    names = None if task == "next-token" or not head else _class_names(config, label2id or config.label2id)
    if head and task == "classification":
        task = _PROBLEM_TYPES.get(config.problem_type, task)
        if config.num_labels == 1 and config.problem_type is None:
            if names is None:
                task = "regression"  # as transformers trains it
            else:
                note(
                    f"The one output is read as the logit of {names[0]!r}, unless the task is set to regression."
                )
    preprocessing = Preprocessing()
    if module.main_input_name == "pixel_values" and (
        processor := next(_found("AutoImageProcessor", places), None)
    ):
        preprocessing = _for_pictures(processor, getattr(config, "num_channels", 3))
    return LoadedModel(module, preprocessing, names, task=task, places=tuple(places))


def find_tokenizer(places: Sequence[str]) -> Any:
    """From a folder with no tokenizer's files, transformers builds one that knows only its special tokens."""
    return next(
        (each for each in _found("AutoTokenizer", places) if len(each) > len(each.all_special_ids) + 2), None
    )


def _found(kind: str, places: Sequence[str]) -> Iterator[Any]:
    """A model works on tensors without these, so a failure in the last place is only told."""
    for place in places:
        try:
            yield _load(kind, place)
        except InputError as error:
            if place == places[-1]:
                note(f"No {kind} for {place} ({cause(error.__cause__ or error)}).")


def _load(kind: str, name: str, **options: Any) -> Any:
    load = getattr(require("transformers"), kind).from_pretrained
    return fetch(name, partial(load, name, trust_remote_code=False, **options))


def _head(architecture: str) -> str | None:
    return next((head for head in _HEADS if head in architecture), None)


def _module(name: str, config: Any, dtype: torch.dtype | str | None, new_head: str | None = None) -> Any:
    architecture = (config.architectures or ["model of unknown kind"])[0]
    if (head := new_head or _head(architecture)) is None:
        raise InputError(
            f"{name} is a {architecture}, not a text or image classifier, a tagger or a language model that "
            "generates. Choose a fine-tuned model, or use effpath.extract(..., scores=...) from Python."
        )
    loader, task = _HEADS[head]
    if task == "next-token" and config.is_encoder_decoder:
        loader = "AutoModelForSeq2SeqLM"
    elif head == "ForConditionalGeneration" and hasattr(require("transformers"), architecture):
        loader = architecture
    module, report = _load(
        loader, name, config=config, dtype=dtype or torch.float32, output_loading_info=True
    )
    if report["missing_keys"] and not new_head:
        warn(f"{name} lacks the weights {some(sorted(report['missing_keys']), 3)}, so they are random.")
    return module


def _with_adapter(name: str, dtype: torch.dtype | str | None) -> tuple[Any, str]:
    """The base model with the adapter merged in, so that its layers keep their names; and the base's name."""
    peft = require("peft")
    adapter = fetch(name, partial(peft.PeftConfig.from_pretrained, name))
    base, head = adapter.base_model_name_or_path, _ADAPTER_HEADS.get(adapter.task_type)
    if not base:
        raise InputError(
            f"The adapter {name} names no base model. Set base_model_name_or_path in its configuration."
        )
    config = _load("AutoConfig", name if Path(name, "config.json").is_file() else base)
    state = fetch(name, partial(peft.load_peft_weights, name, device="cpu"))

    def rows(pattern: str) -> int | None:
        return next((len(value) for key, value in state.items() if re.search(pattern, key)), None)

    if (labels := rows(r"\.(classifier(\.out_proj)?|score)\.weight$")) and labels != config.num_labels:
        config.num_labels = labels
    module = _module(base, config, dtype, head)
    if words := rows(r"\.(embed_tokens|wte|word_embeddings|shared)(\.base_layer)?\.weight$"):
        module.resize_token_embeddings(words, mean_resizing=False)
    module = fetch(name, partial(peft.PeftModel.from_pretrained, module, name))
    return (module if adapter.is_prompt_learning else module.merge_and_unload()), base


def _class_names(config: Any, label2id: Any) -> tuple[str, ...] | None:
    """Training scripts often set only one of the two mappings, which leaves LABEL_0 and so on in the other."""
    for mapping in (config.id2label, label2id):
        try:
            names = tuple(map(str, in_order(mapping or ())))
        except ValueError as error:
            warn(f"The model's class names are left out, since {error}.")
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
