"""Gives a baseline the length of its prompt, so that every token has a partner."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from effpath.core.messages import InputError, warn
from effpath.sources.models.text import Tokenizer

_MOST_TRIED = 12
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\w")  # in Chinese and Japanese, each character
#: The total variation distance between two distributions above which a filling has changed the baseline's meaning.
_FAR = 0.5


def aligned(
    prompt: list[int], baseline: list[int], tokenizer: Tokenizer, scores: Callable[[list[list[int]]], Tensor]
) -> list[int]:
    """The baseline with its one differing span stretched or shortened. ``scores`` runs texts of one length.

    No one way of doing so suits every text, so the model chooses: the one that changes its prediction least.
    """
    if len(prompt) == len(baseline):
        return baseline
    start = _shared(prompt, baseline)
    end = _shared(prompt[start:][::-1], baseline[start:][::-1])
    core = prompt[start : len(prompt) - end], baseline[start : len(baseline) - end]
    if start + end == len(prompt):  # the baseline only adds tokens, so a neighbour has to make room
        start, end = (start - 1, end) if start > 1 or not end else (start, end - 1)
    own, other = prompt[start : len(prompt) - end], baseline[start : len(baseline) - end]
    if set.intersection(*(set(_WORD.findall("".join(tokenizer.readable(span)))) for span in core)):
        raise _refusal("differ in length, and in more than one place", prompt, baseline, tokenizer)
    if len(other) > len(own):
        spans = _shortened(other, len(own))
    else:
        blanks = [
            each[-1]
            for text in (" ", "\n")
            if (each := tokenizer.inner.encode(text, add_special_tokens=False))
        ]
        spans = _stretched(other, len(own), [*other[:1], *other[-1:], *baseline[:start][-1:], *blanks])
    tried = [[*baseline[:start], *span, *baseline[len(baseline) - end :]] for span in dict.fromkeys(spans)]
    tried = [each for each in tried if each != prompt][:_MOST_TRIED]
    if not tried:
        raise _refusal("differ by tokens that nothing can stand in for", prompt, baseline, tokenizer)
    wanted, found = scores([baseline]).softmax(-1), scores(tried).softmax(-1)
    distances = (found - wanted).abs().sum(-1) / 2
    best = int(torch.argmin(distances))
    if distances[best] > _FAR or len(other) > len(own):
        changed = distances[best] > _FAR or found[best].argmax() != wanted.argmax()
        warn(
            f"At the prompt's length the baseline reads {''.join(tokenizer.readable(tried[best]))!r}"
            f"{', which changes what the model predicts' if changed else ''}. "
            "A baseline with as many tokens as the prompt is safer."
        )
    return tried[best]


def _shared(first: list[int], second: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))


def _shortened(span: list[int], length: int) -> list[tuple[int, ...]]:
    """With a run of tokens left out, or with only a run kept."""
    extra = len(span) - length
    gaps = [(*span[:i], *span[i + extra :]) for i in range(length + 1)]
    return gaps + [tuple(span[i : i + length]) for i in range(extra + 1)]


def _stretched(span: list[int], length: int, fillers: list[int]) -> list[tuple[int, ...]]:
    """The filler goes first, so that the span's last token, where a model sums it up, meets the prompt's."""
    return [(*[filler] * (length - len(span)), *span) for filler in fillers]


def _refusal(problem: str, prompt: list[int], baseline: list[int], tokenizer: Tokenizer) -> InputError:
    return InputError(
        f"The prompt and the baseline {problem}, so their tokens cannot be paired. "
        f"The prompt's {len(prompt)} are {tokenizer.readable(prompt)}, and the baseline's {len(baseline)} are "
        f"{tokenizer.readable(baseline)}. Put other words in the place of one word or phrase."
    )
