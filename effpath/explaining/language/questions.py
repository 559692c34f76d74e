"""What is asked about each prompt, as token ids: its answer, the rival token and the baseline."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.core.messages import InputError, warn
from effpath.sources.data import Data
from effpath.sources.models import LoadedModel
from effpath.sources.models.generation import likeliest
from effpath.sources.models.text import Prompt, Tokenizer, is_chat

#: The most tokens of an answer that a chat model or an encoder-decoder writes, unless the caller says.
USUAL_ANSWER = 16
#: Each token takes a backward pass of its own.
LONGEST_ANSWER = 256
CONTRASTS = ("rest", "runner-up")


class PromptOptions(NamedTuple):
    """The arguments of ``explain`` that say what is explained, as the caller gave them."""

    target: Any = None
    against: Any = "rest"
    generate: int | None = None
    positions: Any = None
    baseline: Data | None = None


@dataclass(frozen=True)
class Question:
    """About one prompt."""

    id: str
    tokenizer: Tokenizer
    prompt: list[int]
    markers: list[bool]
    """Which of the prompt's tokens are special, or written by the chat template."""
    answer: list[int]
    contrast: str | None = "rest"
    """What each token of the answer is set against, but for the ``rival``'s."""
    rival: tuple[int, int] | None = None
    """The first place at which another answer differs, and its token there."""
    baseline: list[int] | None = None

    def inputs(self, tokens: int | None = None, prompt: list[int] | None = None) -> dict[str, Tensor]:
        """A batch of one: the prompt and so many tokens of the answer, by default all, if it has several."""
        answer = self.answer[:tokens] if tokens is not None or len(self.answer) > 1 else []
        return self.tokenizer.stack([self.tokenizer(prompt or self.prompt, answer)])

    @property
    def paired(self) -> dict[str, Tensor] | None:
        """The baseline, followed by the same answer."""
        return None if self.baseline is None else self.inputs(prompt=self.baseline)

    @property
    def positions(self) -> list[int]:
        """Where each token of the answer is predicted."""
        first = len(self.tokenizer.decoder_start or self.prompt) - 1
        return list(range(first, first + len(self.answer)))

    @property
    def decisive(self) -> int:
        """The place of the answer's token to test and steer: the rival's, or the rarest word that the prompt lacks.

        A vocabulary has its common tokens first.
        """
        if self.rival is not None:
            return self.rival[0]
        known, texts = self.tokenizer.text(self.prompt).casefold(), self.tokenizer.readable(self.answer)
        new = [
            place
            for place, (before, text) in enumerate(zip(["", *texts], texts))
            if text.strip().isalnum()
            and text.strip().casefold() not in known
            and not (before[-1:].isalnum() and text[0].isalnum())
        ]
        return max(new, key=self.answer.__getitem__, default=0)


def questions(model: LoadedModel, data: Data, asked: PromptOptions, most: int) -> list[Question]:
    """For the first prompts, up to ``most``."""
    count = len(data.samples)
    target = asked.target
    if data.answers is not None and asked.generate is None and (target is None or _is(target, "label")):
        target = data.answers
    if asked.generate is not None:
        if isinstance(asked.generate, bool) or not isinstance(asked.generate, Integral) or asked.generate < 1:
            raise ValueError(f"generate is a number of tokens, 1 or more, not {asked.generate!r}.")
        if target is not None:
            raise ValueError("Pass target= or generate=, not both: each says which answer is explained.")
    baselines = None
    if asked.baseline is not None:
        if not is_prompts(asked.baseline):
            raise InputError("The prompts are texts, so give baseline= as texts too.")
        baselines = asked.baseline.prompts
        baselines = baselines * count if len(baselines) == 1 else baselines
        if len(baselines) != count:
            raise InputError(f"baseline= has {len(baselines):,} texts for {count:,} prompts. Give one each.")
    ids = [str(data.samples.source.ids[row]) for row in data.samples.rows[:most]]
    own = zip(_one_each(target, count, "target"), _one_each(asked.against, count, "against"))
    return [
        _question(model, name, prompt, asked._replace(target=target, against=against), baseline)
        for name, prompt, (target, against), baseline in zip(
            ids, data.prompts, own, baselines or [None] * count
        )
    ]


def is_prompts(data: Any) -> bool:
    """Whether it is a language model's data, and still text."""
    return _is_text(data) and data.task == "next-token"


def paired(model: LoadedModel | None, data: Any, baseline: Any) -> Any:
    """For a report on texts, each baseline at its own text's length. Padding alone would pair unlike tokens."""
    if model is None or model.tokenizer is None or not (_is_text(data) and _is_text(baseline)):
        return baseline
    tokenizer, pairs = model.tokenizer, list(zip(data.prompts, baseline.prompts))
    alike = all(len(tokenizer.encode(one)) == len(tokenizer.encode(other)) for one, other in pairs)
    if alike or len(data.samples) != len(baseline.samples):
        return baseline
    rows = [tokenizer(one) | {"input_ids": torch.tensor(model.aligned(one, other))} for one, other in pairs]
    samples = baseline.samples
    source = replace(samples.source, read=dict(zip(samples.rows, rows)).__getitem__)
    return replace(baseline, samples=replace(samples, source=source))


def _is_text(data: Any) -> bool:
    if not isinstance(data, Data) or data.samples.preprocessing.tokenizer is None:
        return False
    first = data.samples.source.read(data.samples.rows[0])
    return data.samples.preprocessing.function is None and (isinstance(first, str | tuple) or is_chat(first))


def has_whole_answers(model: LoadedModel, data: Data, asked: PromptOptions) -> bool:
    """Whether answers are generated, or a target is a text of several tokens."""
    if asked.generate is not None:
        return True
    if asked.target is None or _is(asked.target, "label"):
        return False
    targets = zip(data.prompts, _one_each(asked.target, len(data.samples), "target"))
    return any(
        isinstance(each, str) and len(_tokens(model, prompt, each, "target")) > 1 for prompt, each in targets
    )


def _question(
    model: LoadedModel, name: str, prompt: Prompt, asked: PromptOptions, baseline: Prompt | None
) -> Question:
    tokenizer = model.tokenizer
    assert tokenizer is not None
    named = asked.against is None or _is(asked.against, *CONTRASTS)
    other = [] if named else _tokens(model, prompt, asked.against, "against")
    answer = [] if asked.target is None else _tokens(model, prompt, asked.target, "target")
    replies = is_chat(prompt) or bool(tokenizer.decoder_start)
    most = len(answer) or asked.generate or len(other) or (USUAL_ANSWER if replies else 1)
    if most > LONGEST_ANSWER:
        raise InputError(f"An answer may have {LONGEST_ANSWER} tokens, not {most:,}. Explain it in parts.")
    ids, markers = tokenizer.encode(prompt), tokenizer.markers(prompt)
    kept = _fitting(tokenizer, ids, most if most > 1 else 0)
    question = Question(name, tokenizer, [ids[n] for n in kept], [markers[n] for n in kept], answer)
    if baseline is not None:
        if (pair := model.aligned(prompt, baseline)) == ids:
            raise InputError(
                "The baseline is the prompt itself, so nothing has an effect. Change a word of it."
            )
        question = replace(question, baseline=[pair[n] for n in kept])
    if not answer:
        (written,) = likeliest(model, question.inputs(0), most)
        ended = len(written) > 1 and written[-1] in tokenizer.special_ids and len(written) > len(other)
        question = replace(question, answer=written[:-1] if ended else written)
    if named:
        return replace(question, contrast=asked.against)
    place = next((n for n, pair in enumerate(zip(question.answer, other)) if pair[0] != pair[1]), None)
    if place is None:
        own, rival = ("".join(tokenizer.readable(each)) for each in (question.answer, other))
        raise InputError(
            f"The {'answer' if answer else 'answer that the model gives'}, {own!r}, has no token that differs "
            f"from against={rival!r}. Name two different answers with target= and against=."
        )
    whole = answer or asked.generate
    return replace(
        question, answer=question.answer[: None if whole else place + 1], rival=(place, other[place])
    )


def _fitting(tokenizer: Tokenizer, ids: list[int], room: int) -> list[int]:
    """The places of the prompt's tokens that stay, so that ``room`` more fit."""
    places = list(range(len(ids)))
    if (
        tokenizer.longest is None
        or tokenizer.decoder_start
        or (extra := len(ids) + room - tokenizer.longest) <= 0
    ):
        return places
    if len(ids) - extra < 2:
        raise InputError(
            f"The answer leaves no room for its prompt in the model's {tokenizer.longest} tokens."
        )
    warn(f"The model takes {tokenizer.longest} tokens, so the start of a longer text is cut off.")
    first = int(ids[0] in tokenizer.special_ids)
    return places[:first] + places[first + extra :]


def _tokens(model: LoadedModel, prompt: Prompt, given: Any, name: str) -> list[int]:
    """The ids of an answer that is a text, an id as in 7 or "#7", or several ids."""
    assert model.tokenizer is not None
    if isinstance(given, str) and not re.fullmatch("#[0-9]+", given):
        return model.tokenizer.continuation(prompt, given)
    ids = (
        [int(given[1:])]
        if isinstance(given, str)
        else list(given)
        if isinstance(given, Sequence)
        else [given]
    )
    size = len(model.class_names or model.tokenizer.inner)
    if not ids or not all(type(each) is int and 0 <= each < size for each in ids):
        raise InputError(f"{name}= takes a text, or ids of the model's {size:,} tokens, not {given!r}.")
    return ids


def _one_each(given: Any, count: int, name: str) -> list[Any]:
    """One text or id serves all prompts. For a single prompt, several ids are one answer."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count
    if count == 1 and all(isinstance(each, Integral) for each in given):
        return [[int(each) for each in given]]
    if len(given) != count:
        raise InputError(f"{name}= has {len(given):,} answers for {count:,} prompts. Give one, or one each.")
    return [each.tolist() if hasattr(each, "tolist") else each for each in given]


def _is(given: Any, *words: str) -> bool:
    return isinstance(given, str) and given in words
