"""Classes as users give them: a number, one for each sample, or a row for each."""

from collections.abc import Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORED = -100
"""The label of a token that has none, as in torch's losses."""


def whole_numbers(given: Any, name: str) -> Tensor:
    """A number, or any nesting of them, as int64 on the CPU. Truth values stay as they are."""
    try:
        plain = int(given) if isinstance(given, Integral) and not isinstance(given, bool) else given
        listed = np.array(plain) if hasattr(plain, "__array__") and not isinstance(plain, Tensor) else plain
        numbers = torch.as_tensor(listed).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be class indices, not {type(given).__name__}: {error}") from error
    if numbers.is_floating_point() and not (numbers.isfinite().all() and numbers.equal(numbers.round())):
        raise ValueError(f"{name} must be whole class indices, not {numbers.flatten()[:3].tolist()}.")
    return numbers if numbers.dtype == torch.bool else numbers.long()


def by_name(given: Any, name: str, class_names: Sequence[str] | None) -> Any:
    """``given`` with each class's name turned into its index. Numbers stay as they are."""
    if isinstance(given, Tensor) or not any(isinstance(e, str) for e in np.asarray(given, object).flat):
        return given
    words = np.asarray(given, object)
    if class_names is None:
        raise ValueError(
            f"{name} must be class indices, not {words.flat[0]!r}: the classes' names are not known. "
            "Pass class_names=."
        )
    indices: dict[str, list[int]] = {}
    for index, each in enumerate(map(str, class_names)):
        indices.setdefault(each, []).append(index)

    def index_of(word: Any) -> Any:
        if not isinstance(word, str):
            return word
        if word not in indices:
            nearest = ", ".join(map(repr, get_close_matches(word, indices, cutoff=0)))
            raise ValueError(f"{name} {str(word)!r} is no class's name. The nearest are {nearest}.")
        if len(indices[word]) > 1:
            raise ValueError(f"The classes {indices[word]} are all named {word!r}. Give {name} as an index.")
        return indices[word][0]

    return np.array([index_of(each) for each in words.flat]).reshape(words.shape)


def class_indices(given: Any, name: str, samples: int, classes: int, what: str = "classes") -> Tensor:
    """One valid class for each sample, from a number or a sequence of them."""
    index = whole_numbers(given, name)
    if index.ndim and index.shape not in ((samples,), (samples, 1)):
        raise ValueError(
            f"{name} has shape {tuple(index.shape)}, and there are {samples} samples: give one each."
        )
    index = index.long().reshape(-1).expand(samples).clone()
    if len(outside := index[(index < 0) | (index >= classes)]):
        raise ValueError(f"{name} {int(outside[0])} is outside the {classes} {what}, 0 to {classes - 1}.")
    return index


def by_position(tokens: Tensor, task: str) -> Tensor:
    """Labels [sample, position] by the position whose scores predict them: for next tokens, the one before."""
    tokens = tokens.long()
    return torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED) if task == "next-token" else tokens
