"""A Hugging Face tokenizer, cut and padded as its model needs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from effpath.core.messages import InputError, warn

_NO_LIMIT = 10**9  # a tokenizer without a limit states 10**30


@dataclass(frozen=True)
class Tokenizer:
    inner: Any
    longest: int | None
    pad_id: int
    side: str = "right"

    @staticmethod
    def for_model(inner: Any, model: Any) -> "Tokenizer":
        """The model's own pad id comes first: GPT-2 finds a text's end by it, and RoBERTa its positions."""
        choices = (getattr(model.config, "pad_token_id", None), inner.pad_token_id, inner.eos_token_id, 0)
        size = model.get_input_embeddings().num_embeddings
        pad_id = model.config.pad_token_id = next(n for n in choices if isinstance(n, int) and 0 <= n < size)
        limits = (inner.model_max_length, _positions(model))
        return Tokenizer(inner, min((n for n in limits if 0 < n < _NO_LIMIT), default=None), pad_id)

    def on_the_harmless_side(self, model: Any) -> "Tokenizer":
        """Padded where that leaves a text's scores as they are. The tokenizer's own side is tried first."""
        texts = [self("a"), self("a b c d e f")]
        sides = sorted(("right", "left"), key=lambda side: side != self.inner.padding_side)
        with torch.no_grad():
            alone = model(**self.stack(texts[:1])).logits[0]
            for tokenizer in (replace(self, side=side) for side in sides):
                if torch.allclose(model(**tokenizer.stack(texts)).logits[0], alone, rtol=1e-4, atol=1e-5):
                    return tokenizer
        warn("padding changes this model's scores. For those of each text alone, give batch_size=1.")
        return replace(self, side=sides[0])

    def __str__(self) -> str:
        return "its tokenizer" + (f", up to {self.longest} tokens" if self.longest else "")

    def __call__(self, *texts: str) -> dict[str, Tensor]:
        return {key: torch.tensor(ids, dtype=torch.long) for key, ids in self._encoded(*texts).items()}

    def stack(self, samples: Sequence[Mapping[str, Tensor]], length: int = 0) -> dict[str, Tensor]:
        """Padded to the longest, or to ``length``."""
        padding = {"input_ids": self.pad_id, "token_type_ids": self.inner.pad_token_type_id}
        ruler = torch.zeros(length, dtype=torch.long)
        return {
            key: pad_sequence(
                [*(each[key] for each in samples), ruler], True, padding.get(key, 0), self.side
            )[:-1]
            for key in samples[0]
        }

    def tokens(self, x: Mapping[str, Tensor]) -> list[list[str]]:
        """The text of each position of each sample in a batch. Padding has none."""
        return [
            [token if real else "" for token, real in zip(self.inner.convert_ids_to_tokens(ids), mask)]
            for ids, mask in zip(x["input_ids"].tolist(), x["attention_mask"].tolist())
        ]

    def first_tokens(self, text: str) -> list[int | None]:
        """Where each word of the text begins among its tokens, or None for one that was cut or dropped."""
        if not self.inner.is_fast:
            raise InputError("Tags need a tokenizer that tells each token's word: one with a tokenizer.json.")
        encoded = self._encoded(text)
        return [encoded.char_to_token(word.start()) for word in re.finditer(r"\S+", text)]

    def vocabulary(self, size: int) -> tuple[str, ...]:
        return tuple(self.inner.batch_decode([[index] for index in range(size)]))

    def _encoded(self, *texts: str) -> Any:
        cut = self.longest is not None
        return self.inner(*texts, truncation=cut, max_length=self.longest, return_attention_mask=True)


def _positions(model: Any) -> int:
    """How many tokens fit. RoBERTa's positions start after its pad id, and XLNet states -1 for no limit."""
    count = getattr(model.config, "max_position_embeddings", None) or -1
    table = next((each for name, each in model.named_modules() if name.endswith("position_embeddings")), None)
    skipped = getattr(table, "padding_idx", None)
    return count if skipped is None else count - skipped - 1
