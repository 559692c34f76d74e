"""Text that a language model writes: its likeliest continuation, or seeded draws."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from effpath.capture.running import evaluating
from effpath.sources.models.text import Tokenizer

#: A checkpoint's own settings would make ``generate`` say other tokens than those of the highest logit.
_PLAIN = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "guidance_scale": None,
    "exponential_decay_length_penalty": None,
    "min_length": 0,
    "min_new_tokens": None,
    "max_length": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "return_dict_in_generate": False,
}


class Writer(Protocol):
    """What is needed of a loaded model."""

    @property
    def module(self) -> nn.Module: ...
    @property
    def tokenizer(self) -> Tokenizer | None: ...
    def place(self, x: Any) -> Any: ...
    def scores(self, x: Any) -> Tensor: ...


def likeliest(
    model: Writer,
    x: Mapping[str, Tensor],
    count: int,
    watch: Callable[[Tensor], Tensor] = lambda scores: scores,
) -> list[list[int]]:
    """For rows of one length, up to ``count`` tokens by greedy decoding: to an end token, or the model's limit.

    Each step's logits [row, token] pass through ``watch``.
    """
    assert model.tokenizer is not None
    if count < 1:
        raise ValueError(f"The number of tokens to generate must be 1 or more, not {count!r}.")
    ends, length = end_tokens(model), x.get("decoder_input_ids", x["input_ids"]).shape[1]
    if model.tokenizer.longest is not None:
        count = min(count, model.tokenizer.longest - length + 1)
    rows = _written(model, x, count, watch)
    return [row[: next((place + 1 for place, each in enumerate(row) if each in ends), None)] for row in rows]


def drawn(model: Writer, x: Mapping[str, Tensor], count: int, seed: int = 0) -> list[list[int]]:
    """``count`` ordinary tokens for each row, sampled without touching torch's own random numbers."""
    assert model.tokenizer is not None
    generator, known = torch.Generator().manual_seed(seed), len(model.tokenizer.inner)
    banned = sorted(model.tokenizer.special_ids | end_tokens(model))

    def noisy(scores: Tensor) -> Tensor:
        """The largest logit under Gumbel noise is a draw from the softmax."""
        noise = -torch.empty(scores.shape).exponential_(generator=generator).log()
        noise[:, [each for each in banned if each < scores.shape[1]]] = noise[:, known:] = -torch.inf
        return scores.float() + noise.to(scores.device)

    return _written(model, x, count, noisy)


def end_tokens(model: Writer) -> frozenset[int]:
    assert model.tokenizer is not None
    own = getattr(getattr(model.module, "generation_config", None), "eos_token_id", None)
    listed = own if isinstance(own, list | tuple) else [own]
    return frozenset(each for each in (*listed, model.tokenizer.inner.eos_token_id) if each is not None)


def _written(
    model: Writer, x: Mapping[str, Tensor], count: int, adjusted: Callable[[Tensor], Tensor]
) -> list[list[int]]:
    assert model.tokenizer is not None
    side = "decoder_" if model.tokenizer.decoder_start else ""
    given: Any = model.place(dict(x))
    start, module = given[f"{side}input_ids"].shape[1], model.module
    with evaluating(module):
        if hasattr(module, "generation_config") and callable(generate := getattr(module, "generate", None)):
            ids = generate(
                **given,
                **_PLAIN,
                max_new_tokens=count,
                logits_processor=[lambda _, scores: adjusted(scores)],
                pad_token_id=model.tokenizer.pad_id,
            )
            return ids[:, start:].tolist()
        for _ in range(count):
            ids = torch.cat(
                [given[f"{side}input_ids"], adjusted(model.scores(given)[:, -1]).argmax(1, True)], 1
            )
            given |= {f"{side}input_ids": ids, f"{side}attention_mask": torch.ones_like(ids)}
    return ids[:, start:].tolist()
