"""A Hugging Face tokenizer, with the limit, padding and decoder start that its model needs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from effpath.core.class_indices import IGNORED
from effpath.core.messages import InputError, cause, some, warn
from effpath.sources.models.token_text import TokenText

#: Messages, each with a ``role`` and a ``content``.
Chat = list[Mapping[str, Any]]
#: A text, a pair of texts, or a chat.
Prompt = str | tuple[str, ...] | Chat
#: A text, or its token ids.
Answer = str | Sequence[int]

_ROLES = ("system", "user", "assistant", "tool")
_PLACEHOLDER = "\ue000"


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(each, Mapping) and "role" in each for each in value)
    )


def padded(
    samples: Sequence[Mapping[str, Tensor]], fill: Mapping[str, int], side: str = "right", length: int = 0
) -> dict[str, Tensor]:
    """One batch, with the source padded to its longest or to ``length``. A decoder is padded on the right."""

    def stacked(key: str) -> Tensor:
        rows = [each[key] for each in samples]
        if rows[0].ndim != 1:
            return torch.stack(rows)
        if key.startswith("decoder_"):
            return pad_sequence(rows, True, fill.get(key, 0))
        return pad_sequence([*rows, rows[0].new_zeros(length)], True, fill.get(key, 0), side)[:-1]

    return {key: stacked(key) for key in samples[0]}


@dataclass(frozen=True)
class Tokenizer:
    inner: Any
    longest: int | None
    pad_id: int
    side: str = "right"
    #: Whether the model continues or answers its input, and does not classify it.
    generates: bool = False
    #: The tokens with which an encoder-decoder's answer starts. Empty for other models.
    decoder_start: tuple[int, ...] = ()
    #: Whether ``pad_id`` is an ordinary token, lent to a classifier that finds a text's end by it.
    borrowed_pad: bool = False

    def __str__(self) -> str:
        return "its tokenizer" + (f", up to {self.longest} tokens" if self.longest else "")

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that the tokenizer gives, for messages through its chat template."""
        return list(self._encoded(prompt)["input_ids"])

    def continuation(self, prompt: Prompt, answer: Answer) -> list[int]:
        """The ids of ``answer`` where it follows ``prompt``. A space before it is part of it."""
        if not isinstance(answer, str):
            return list(answer)
        if self.decoder_start:
            ids = self.inner(text_target=answer, add_special_tokens=False)["input_ids"]
        else:
            text = self._texts(prompt)[-1]
            if re.search(r"\s[A-Za-z]+\Z", text) and re.match("[A-Za-z]", answer):
                warn(
                    f"The answer {answer!r} joins the prompt's last word. As a new word it is {' ' + answer!r}."
                )
            if text.endswith(" ") and re.match(r"[^\W\d]", answer):
                warn(
                    "The prompt ends in a space, which most tokenizers join to the next word. Put it in the answer."
                )
            ids = self._after(text, answer) or self._after("\n", answer) or self._after("", answer)
        unknown = self.inner.unk_token_id in ids and self.inner.unk_token not in answer
        if not ids or unknown:
            raise InputError(f"The model's vocabulary has no tokens for the answer {answer!r}.")
        return ids

    def __call__(self, prompt: Prompt | Sequence[int], answer: Sequence[int] = ()) -> dict[str, Tensor]:
        """The model's keywords for one prompt, or for its ids, followed by the ids of an answer."""
        given: Any = prompt
        if len(given) and isinstance(given[0], int):
            found = {"input_ids": list(given), "attention_mask": [1] * len(given)}
        else:
            found = dict(self._encoded(given, room=0 if self.decoder_start else len(answer)))
        if self.decoder_start:
            found["decoder_input_ids"] = [*self.decoder_start, *answer]
            found["decoder_attention_mask"] = [1] * len(found["decoder_input_ids"])
        elif answer:
            found = {
                key: [*row, *(answer if key == "input_ids" else row[-1:] * len(answer))]
                for key, row in found.items()
            }
        return {key: torch.tensor(row, dtype=torch.long) for key, row in found.items()}

    def answered(
        self, prompt: Prompt | Sequence[int], answer: Sequence[int]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The keywords for a prompt with its answer, and Hugging Face's labels: the answer's ids, else -100."""
        x = self(prompt, answer)
        labels = x.get("decoder_input_ids", x["input_ids"]).clone()
        labels[: len(labels) - len(answer)] = IGNORED
        return x, labels

    def stack(self, samples: Sequence[Mapping[str, Tensor]], length: int = 0) -> dict[str, Tensor]:
        """Padded to the longest, or to ``length``."""
        fill = dict.fromkeys(("input_ids", "decoder_input_ids"), self.pad_id)
        x = padded(samples, fill | {"token_type_ids": self.inner.pad_token_type_id}, self.side, length)
        if self.borrowed_pad:  # samples may have come padded with another token
            x["input_ids"] = x["input_ids"].masked_fill(x["attention_mask"] == 0, self.pad_id)
        return x

    def readable(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. A character that spans several goes to the last, and leaves the others empty."""
        return self._token_text.of_sequence(ids)

    def text(self, ids: Sequence[int]) -> str:
        """What some tokens say, with any space before them, and without special tokens."""
        return "".join(self.readable([each for each in ids if each not in self.special_ids]))

    def vocabulary(self, size: int) -> tuple[str, ...]:
        """The text of each of the model's tokens, with its leading space."""
        return self._token_text.of_vocabulary(size)

    def tokens(self, x: Mapping[str, Tensor], prefix: str = "") -> list[list[str]]:
        """The text at each position of a batch, or with ``"decoder_"`` of its answers. Padding has none."""
        ids = x[f"{prefix}input_ids"]
        mask = x.get(f"{prefix}attention_mask", torch.ones_like(ids))
        return [
            [text if real else "" for text, real in zip(self.readable(row), reals)]
            for row, reals in zip(ids.tolist(), mask.tolist())
        ]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = (index for index, token in self.inner.added_tokens_decoder.items() if token.special)
        return frozenset((*self.inner.all_special_ids, *added)) - {self._unknown_id}

    def markers(self, prompt: Prompt) -> list[bool]:
        """For each token of ``encode(prompt)``, whether it is special or was written by the chat template."""
        spanned = is_chat(prompt) and self.inner.is_fast
        found = self._encoded(prompt, offsets=spanned)
        special = [index in self.special_ids for index in found["input_ids"]]
        if not spanned or not (contents := self._content_spans(prompt)):
            return special
        return [
            marker or not any(start < high and low < max(end, start + 1) for low, high in contents)
            for marker, (start, end) in zip(special, found["offset_mapping"])
        ]

    def first_tokens(self, text: str) -> list[int | None]:
        """Where each word of the text begins among its tokens, or None for one that was cut or dropped."""
        if not self.inner.is_fast:
            raise InputError("Tags need a tokenizer that tells each token's word: one with a tokenizer.json.")
        encoded = self._encoded(text)
        places = [encoded.char_to_token(word.start()) for word in re.finditer(r"\S+", text)]
        tokens = encoded.tokens()  # a word may begin with a token that is only its space
        return [place - 1 if place and tokens[place - 1] in ("▁", "Ġ") else place for place in places]

    @cached_property
    def _token_text(self) -> TokenText:
        return TokenText(self.inner)

    @property
    def _unknown_id(self) -> int | None:
        """It stands for a word of the text. GPT-2 gives its end of text that title too."""
        unknown = self.inner.unk_token_id
        return None if unknown in (self.inner.bos_token_id, self.inner.eos_token_id) else unknown

    def _texts(self, prompt: Any) -> tuple[str, ...]:
        if not is_chat(prompt):
            return (prompt,) if isinstance(prompt, str) else tuple(prompt)
        if not self.inner.chat_template:
            raise InputError(
                "The model's tokenizer has no chat template, so it takes no messages. Give a text."
            )
        for message in prompt:
            if message.get("content") is None and not message.get("tool_calls"):
                raise InputError(f"The message {dict(message)} has no 'content'.")
            if message["role"] not in _ROLES and repr(message["role"]) not in str(self.inner.chat_template):
                warn(
                    f"The chat template may not know the role {message['role']!r}. The usual ones are {some(_ROLES)}."
                )
        begun = self.generates and prompt[-1]["role"] == "assistant"  # as in transformers' pipeline
        how = {"add_generation_prompt": self.generates and not begun, "continue_final_message": begun}
        try:
            text = self.inner.apply_chat_template(list(prompt), tokenize=False, **how)
        except Exception as error:  # a template is a program, and raises what it likes
            raise InputError(f"The model's chat template refuses the messages ({cause(error)}).") from error
        if getattr(self.inner, "sanitize_control_tokens", False):
            own = self.inner.apply_chat_template(list(prompt), return_dict=False, **how)
            if own != self.inner(text, add_special_tokens=False)["input_ids"]:
                raise InputError(
                    "A message spells a control token, which this tokenizer would read as plain text "
                    "(sanitize_control_tokens). effpath cannot do that. Take it out of the message."
                )
        return (text,)

    def _encoded(self, prompt: Prompt, room: int = 0, offsets: bool = False) -> Any:
        """The tokenizer's output, cut so that ``room`` more tokens fit."""
        texts = self._texts(prompt)
        options = {"add_special_tokens": not is_chat(prompt), "return_offsets_mapping": offsets}
        options |= {"return_attention_mask": True, "verbose": False}
        found = self.inner(*texts, **options)
        if not (ids := found["input_ids"]):
            raise InputError(f"The tokenizer makes no tokens of {texts[0]!r}.")
        if any(end == [end[0]] * 2 and end[0] in self.special_ids for end in (ids[:2], ids[-2:])):
            options["add_special_tokens"] = False  # the text has its own, as one from a chat template does
            ids = (found := self.inner(*texts, **options))["input_ids"]
        if self.longest is not None and len(ids) + room > self.longest:
            found = self._cut(found, texts, options, self.longest - room)
        if self.borrowed_pad and found["input_ids"][-1] == self.pad_id:
            raise InputError(
                f"The model has no pad token, so {self.readable([self.pad_id])[0]!r} serves as one, and a text "
                "ends in it. Set pad_token_id in the model's configuration."
            )
        return found

    def _cut(self, found: Any, texts: tuple[str, ...], options: dict[str, bool], length: int) -> Any:
        """What a language model predicts follows a prompt's end, so that is kept, with the start token."""
        if length < 2:
            raise InputError(
                f"The answer leaves no room for its prompt in the model's {self.longest} tokens."
            )
        continued = self.generates and not self.decoder_start
        lost = "start" if continued or self.inner.truncation_side == "left" else "end"
        warn(f"The model takes {self.longest} tokens, so the {lost} of a longer text is cut off.")
        if not continued:
            return self.inner(*texts, **options, truncation=True, max_length=length)
        first = int(found["input_ids"][0] in self.special_ids)
        return {key: row[:first] + row[first - length :] for key, row in found.items()}

    def _after(self, text: str, answer: str) -> list[int]:
        """The tokens that ``answer`` adds to those of ``text``. Empty if it changes them."""
        before, both = self.inner([text, text + answer], add_special_tokens=False, verbose=False)["input_ids"]
        return both[len(before) :] if both[: len(before)] == before else []

    def _content_spans(self, chat: Any) -> list[tuple[int, int]]:
        """Where the messages' own text lies: between the pieces that the template writes around placeholders."""
        (text,), (frame,) = (
            self._texts(chat),
            self._texts([{**each, "content": _PLACEHOLDER} for each in chat]),
        )
        found = re.fullmatch("(.*?)".join(map(re.escape, frame.split(_PLACEHOLDER))), text, re.DOTALL)
        return [] if found is None else [found.span(group + 1) for group in range(len(found.groups()))]
