"""Works out from a model how its tokenizer has to cut and pad."""

from dataclasses import replace
from typing import Any

import torch

from effpath.capture.running import evaluating
from effpath.core.messages import warn
from effpath.sources.models.text import Tokenizer

_NO_LIMIT = 10**9  # a tokenizer without a limit states 10**30
_NO_UTF_8 = ("<0xFF>", "ÿ")  # a byte that no text has, as SentencePiece and byte-level vocabularies spell it


def text_config(model: Any) -> Any:
    """The configuration of a Hugging Face model's text side. None for other modules."""
    config = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        return None
    return config if config.is_encoder_decoder else config.get_text_config()  # type: ignore[union-attr]


def tokenizer_for(inner: Any, model: Any, task: str, *, pads: bool = True) -> Tokenizer:
    """The model's own pad id comes first: GPT-2 finds a text's end by it, and RoBERTa its positions.

    A classifier that has none borrows a rare token, if it is this tokenizer that ``pads``.
    """
    config, generates = text_config(model), task == "next-token"
    size = getattr(config, "vocab_size", None) or len(inner)
    choices = [getattr(config, "pad_token_id", None), inner.pad_token_id, inner.eos_token_id, 0]
    borrowed = pads and lacks_pad_id(model, task) and inner.pad_token_id in (None, inner.eos_token_id)
    if borrowed:
        vocabulary = inner.get_vocab()
        ordinary = set(range(min(size, len(inner)))) - set(inner.all_special_ids)
        choices = [len(inner), *map(vocabulary.get, _NO_UTF_8), max(ordinary)]
    pad_id = next(n for n in choices if isinstance(n, int) and 0 <= n < size)
    limits = (inner.model_max_length, _positions(model, config))
    longest = min((n for n in limits if 0 < n < _NO_LIMIT), default=None)
    start = _decoder_start(model) if generates and getattr(config, "is_encoder_decoder", False) else ()
    return Tokenizer(inner, longest, pad_id, generates=generates, decoder_start=start, borrowed_pad=borrowed)


def lacks_pad_id(model: Any, task: str) -> bool:
    """Whether it is a Hugging Face text classifier that would refuse a batch of several texts."""
    config = text_config(model)
    lacks = config is not None and getattr(config, "pad_token_id", None) is None
    return lacks and task not in ("tokens", "next-token")


def on_the_harmless_side(tokenizer: Tokenizer, model: Any, per_token: bool) -> Tokenizer:
    """Padded where that leaves a text's scores as they are. The tokenizer's own side is tried first."""
    short = tokenizer("a")
    length = len(short["input_ids"]) + 5
    sides = (
        ["right"] if per_token else sorted(("right", "left"), key=lambda s: s != tokenizer.inner.padding_side)
    )

    def scores(x: dict[str, torch.Tensor]) -> torch.Tensor:
        return model(**{key: value.to(model.device) for key, value in x.items()}).logits[0]

    with evaluating(model):
        alone = scores(tokenizer.stack([short]))
        rounding = max(1e-4, 8 * torch.finfo(alone.dtype).eps) * max(0.1, float(alone.abs().max()))
        for each in (replace(tokenizer, side=side) for side in sides):
            if (scores(each.stack([short], length))[: len(alone)] - alone).abs().max() <= rounding:
                return each
    warn("padding changes this model's scores. For those of each text alone, give batch_size=1.")
    return replace(tokenizer, side=sides[0])


def _positions(model: Any, config: Any) -> int:
    """How many tokens fit. RoBERTa's positions start after its pad id, and XLNet states -1 for no limit."""
    count = getattr(config, "max_position_embeddings", None) or -1
    table = next((each for name, each in model.named_modules() if name.endswith("position_embeddings")), None)
    skipped = getattr(table, "padding_idx", None)
    return count if skipped is None else count - skipped - 1


def _decoder_start(model: Any) -> tuple[int, ...]:
    """As ``generate`` begins. BART and its kin force a second token, such as the language's."""

    def setting(name: str) -> int | None:
        found = (getattr(each, name, None) for each in (model.generation_config, model.config))
        return next((index for index in found if index is not None), None)

    starts = (setting(f"{name}_token_id") for name in ("decoder_start", "bos", "pad"))
    start, forced = next((index for index in starts if index is not None), 0), setting("forced_bos_token_id")
    return (start,) if forced is None else (start, forced)
