"""Builds a library's model as a checkpoint has it: with its classes, picture size and auxiliary heads."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from effpath.sources.models.checkpoint import State, find_state, load_state

_AUXILIARY_HEADS = ("AuxLogits", "aux1", "aux2")


def build_with_weights(
    build: Callable[..., nn.Module], file: Path, size_keyword: str
) -> tuple[Any, dict[str, int]]:
    """The model, and the keywords with which ``build`` had to depart from its defaults."""
    module = build()
    state = find_state(module, file)
    head, weight = [item for item in module.named_parameters() if item[1].ndim > 1][-1]
    changed = {}
    if len(state.get(head, weight)) != len(weight):
        changed["num_classes"] = len(state[head])
    if side := _other_side(module, state):
        changed[size_keyword] = side
    module = build(**changed) if changed else module
    load_state(module, _with_auxiliary_heads(module, state), file)
    return module, changed


def _other_side(module: Any, state: State) -> int | None:
    """The side of the pictures, if a vision transformer was saved with another number of patches."""
    for name, own in module.named_parameters():
        saved = state.get(name, own)
        if name.endswith(("pos_embed", "pos_embedding")) and own.ndim == 3 and saved.shape[1] != own.shape[1]:
            patches = next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)
            across = math.isqrt(saved.shape[1])  # rounding down drops the class tokens
            return None if patches is None else patches.stride[0] * across
    return None


def _with_auxiliary_heads(module: nn.Module, state: State) -> State:
    """They take no part in a prediction. Fine-tuning may have dropped them, or left them their old classes."""
    for name in _AUXILIARY_HEADS:
        head, saved = getattr(module, name, None), [key for key in state if key.startswith(f"{name}.")]
        if head is None:
            state = {key: value for key, value in state.items() if key not in saved}
        elif not saved:
            setattr(module, name, None)
        else:
            last, layer = [each for each in head.named_children() if isinstance(each[1], nn.Linear)][-1]
            classes = len(state.get(f"{name}.{last}.weight", layer.weight))
            setattr(head, last, nn.Linear(layer.in_features, classes))
    return state
