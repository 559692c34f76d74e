"""Stand-ins for a prompt that has no baseline: each neuron's mean over short texts that the model writes itself.

The texts are framed as the prompt is, so a chat template's tokens are set against themselves in other chats. A
causal model's first token is an attention sink, whose huge neurons would lead every path, so they keep their values.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import cycle, takewhile
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from effpath.capture.names import module_names, unwrap
from effpath.effects.reference import GroupMeans, Reference
from effpath.effects.stand_ins import means
from effpath.explaining.language.questions import Question
from effpath.sources.models import LoadedModel
from effpath.sources.models.generation import drawn

TEXTS, LENGTH = 12, 10
#: A long template leaves room for fewer texts.
_MOST_TOKENS, _FEWEST_TEXTS = 256, 4
#: Texts open with words from the start of the vocabulary, where tokenizers keep the common ones.
_COMMON = 12_000
#: One of these goes before the word. After a bare word, a model that has read code writes code.
_LEADS = ("The", "A", "My", "This", "Our", "That")


class Frame(NamedTuple):
    """The markers before a prompt's first word, and after its last."""

    head: tuple[int, ...]
    tail: tuple[int, ...]

    @staticmethod
    def of(question: Question) -> Frame:
        prompt, markers = question.prompt, question.markers
        head = len(list(takewhile(bool, markers)))
        tail = len(list(takewhile(bool, reversed(markers[head:]))))
        return Frame(tuple(prompt[:head]), tuple(prompt[len(prompt) - tail :]))


_NO_FRAME = Frame((), ())


class OwnTexts:
    """The same for every prompt, and in every run."""

    def __init__(self, model: LoadedModel) -> None:
        assert model.tokenizer is not None
        self._model, self._tokenizer = model, model.tokenizer
        self._means: dict[Frame, Reference] = {}

    @cached_property
    def _openers(self) -> list[int]:
        """A word for each text to begin with, drawn by chance."""
        tokenizer = self._tokenizer
        names = (self._model.class_names or tokenizer.vocabulary(len(tokenizer.inner)))[:_COMMON]
        ordinary = [n for n in range(min(len(names), len(tokenizer.inner))) if n not in tokenizer.special_ids]
        words = [n for n in ordinary if names[n][:1] == " " and names[n][1:].isalpha() and len(names[n]) > 3]
        pool = words if len(words) >= TEXTS else [n for n in ordinary if names[n].isalnum()] or ordinary
        return np.random.default_rng(0).choice(pool, TEXTS, replace=len(pool) < TEXTS).tolist()

    @cached_property
    def _start(self) -> tuple[int, ...]:
        """What fills the first position of a causal model, so that no word of a text is a sink."""
        inner = self._tokenizer.inner
        own = list(takewhile(self._tokenizer.special_ids.__contains__, inner.encode("a")))
        return tuple(own[:1] or inner.encode("\n", add_special_tokens=False)[-1:] or self._openers[-1:])

    @cached_property
    def texts(self) -> list[list[int]]:
        tokenizer = self._tokenizer
        leads = [tokenizer.inner.encode(each, add_special_tokens=False) for each in _LEADS]
        leads = [each for each in leads if len(each) == 1 and each[0] != tokenizer.inner.unk_token_id] or [[]]
        begun = [[*lead, word] for lead, word in zip(cycle(leads), self._openers)]
        if tokenizer.decoder_start:
            rows = [tokenizer(each, each) for each in begun]
        else:
            rows = [tokenizer([*self._start, *each]) for each in begun]
        length = min(LENGTH, (tokenizer.longest or 2 * LENGTH) // 2)
        written = drawn(self._model, tokenizer.stack(rows), max(length - len(begun[0]), 1))
        return [[*first, *rest] for first, rest in zip(begun, written)]

    def batch(self, frame: Frame = _NO_FRAME) -> dict[str, Tensor]:
        """The texts in a frame. A decoder gets another text than its source, and one of another length."""
        tokenizer, (head, tail) = self._tokenizer, frame
        if tokenizer.decoder_start:
            rows = [[*head, *text, *tail] for text in self.texts]
            short = int(len(rows[0]) == len(tokenizer.decoder_start) + len(self.texts[0]))
            answers = [text[short:] for text in self.texts[1:] + self.texts[:1]]
            return tokenizer.stack(list(map(tokenizer, rows, answers)))
        head = head or self._start
        room = (tokenizer.longest or _MOST_TOKENS + len(head) + len(tail)) - len(head) - len(tail)
        rows = [[*head, *text[:room], *tail] for text in self.texts]
        return tokenizer.stack(list(map(tokenizer, rows[: max(_MOST_TOKENS // len(rows[0]), _FEWEST_TEXTS)])))

    def reference(self, question: Question) -> Reference:
        """The mean over the texts' words, and at each of the prompt's markers the mean of that marker."""
        frame, decoder = Frame.of(question), len(self._tokenizer.decoder_start)
        x = self.batch(frame)
        if frame not in self._means:
            self._means[frame] = means(self._model, x, by_position=True, task="next-token")
        ids, (head, tail) = x["input_ids"][0].tolist(), map(len, frame)
        head = head if decoder else head or 1
        words = range(head, len(ids) - tail)
        latest = {ids[place]: place for place in range(1, len(ids)) if place not in words}
        marked = enumerate(zip(question.prompt, question.markers))
        own = {place: latest[each] for place, (each, marker) in marked if marker and each in latest}
        own |= {place: place for place in range(head)}
        own |= {len(question.prompt) - back: len(ids) - back for back in range(1, tail + 1)}
        plans = {len(ids): (words, own)}
        if decoder:
            length = x["decoder_input_ids"].shape[1]
            plans[length] = range(decoder, length), {place: place for place in range(decoder)}
        return _pooled(self._means[frame], plans)


def sink_values(model: LoadedModel, question: Question) -> dict[str, GroupMeans]:
    """Those at the prompt's first position, which one token's pass gives. Its embedding is left to have an effect."""
    own = means(model, question.inputs(0, question.prompt[:1]), by_position=True, task="next-token")
    embeddings = {
        name for each, name in module_names(unwrap(model)).items() if isinstance(each, nn.Embedding)
    }
    return {name: each for name, each in own.groups.items() if name.partition("#")[0] not in embeddings}


def with_sink(reference: Reference, values: Mapping[str, GroupMeans]) -> Reference:
    groups = dict(reference.groups)
    for name, first in values.items():
        if name in reference.means:
            keys, table = groups.get(name) or GroupMeans(first.keys[:0], first.means[:0])
            others = keys != first.keys[0]
            groups[name] = _sorted(
                np.append(keys[others], first.keys), np.concatenate([table[others], first.means])
            )
    return replace(reference, groups=groups)


def _pooled(by_position: Reference, plans: Mapping[int, tuple[range, dict[int, int]]]) -> Reference:
    """``plans`` has, for each length of text: the positions to pool, and which serves each of the prompt's markers."""
    pooled, groups = dict(by_position.means), {}
    for name, (keys, table) in by_position.groups.items():
        if len(keys) in plans:
            (words, own), rows = plans[len(keys)], table[::-1]
            pooled[name] = rows[words].mean(0, dtype=np.float64)
            if own:
                groups[name] = _sorted(-1 - np.array(list(own)), rows[list(own.values())])
    return replace(by_position, means=pooled, groups=groups, by_position=False)


def _sorted(keys: np.ndarray, table: np.ndarray) -> GroupMeans:
    order = keys.argsort()
    return GroupMeans(keys[order], table[order])
