"""``describe``: what neurons, channels or heads respond to."""

from __future__ import annotations

import os
from collections.abc import Callable
from numbers import Integral
from typing import Any

from PIL import Image
from torch import Tensor, nn

from effpath.analysis.describing.describe import DescribeOptions, described
from effpath.analysis.describing.descriptions import Descriptions
from effpath.analysis.describing.strongest_examples import Vocabulary
from effpath.capture.batches import shown
from effpath.capture.running import evaluating
from effpath.sources.data import Data, load_data
from effpath.sources.models import load_model
from effpath.sources.models.loaded import LoadedModel
from effpath.sources.models.text import is_chat
from effpath.walk.request import Request


def describe(
    model: nn.Module | LoadedModel | str,
    units: Any,
    data: Any,
    *,
    examples: int = 8,
    tokens: int = 10,
    scores: Callable[[Any], Tensor] | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Descriptions:
    """Each unit's strongest examples in ``data`` and, for a language model, the tokens that it moves (logit lens).

    Padding and sinks are left aside: a text's first token, and special tokens. The data is streamed, so memory
    does not grow with it.

    Args:
        units: As for ``patch``, such as ``path.top(10)``. They need not lie on any path.
        data: Any batch or loader. Texts, pictures, a file or a folder go through ``load_data``.
        examples: How many samples to keep for each unit.
        tokens: How many tokens to list as promoted, and as suppressed.
        scores, batch_size, progress: As for ``extract``.
    """
    for name, count, least in (("examples", examples, 1), ("tokens", tokens, 0)):
        if isinstance(count, bool) or not isinstance(count, Integral) or count < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}.")
    if isinstance(model, str) or _is_raw(data):
        model = load_model(model)
    if _is_raw(data):
        data = load_data(data, model, labelled=False, batch_size=batch_size or 16)
    request = Request.about(model, data, scores=scores)
    tokenizer = data.samples.preprocessing.tokenizer if isinstance(data, Data) else None
    tokenizer = tokenizer or (model.tokenizer if isinstance(model, LoadedModel) else None)
    known = (tokenizer.special_ids, tokenizer.readable) if tokenizer else ()
    with evaluating(model) as inner:
        vocabulary, asked = (
            Vocabulary(request.class_names, *known),
            DescribeOptions(examples, tokens, batch_size),
        )
        return described(inner, units, shown(data, "describe", progress), request, vocabulary, asked)


def _is_raw(data: Any) -> bool:
    """Whether it is not yet what a model takes."""
    first = data[0] if isinstance(data, list | tuple) and data and not is_chat(data) else data
    return isinstance(first, str | os.PathLike | Image.Image) or is_chat(first)
