"""Padding: for any value of a trace, which of its positions are real tokens, and which token each is.

A mask is known by the name of its argument, which also says whose tokens it covers.
"""

from __future__ import annotations

import re
import warnings
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from effpath.trace.graph import Trace, Value, ancestors
from effpath.trace.indexing import strides_of
from effpath.trace.layout import axis_holding
from effpath.trace.samples import SampleLayout
from effpath.trace.token_axes import ADDED, TokenAxis, token_axes

_MASK = re.compile(r"(?!global_|cross_|memory_)(\w+_)?(attention_mask|key_padding_mask)")
DECODER = ("decoder_", "tgt", "trg", "target", "labels")


def unmasked(name: str, mask: Tensor) -> Tensor | None:
    """True at the real tokens, if ``name`` is that of a padding mask. Torch's own masks mark the padding."""
    if not _MASK.fullmatch(name):
        return None
    return mask == 0 if name.endswith("padding_mask") or (mask.float() < 0).any() else mask != 0


class Tokens(NamedTuple):
    """What is known of the token at each of some places."""

    real: Tensor
    """False for padding."""
    position: Tensor
    """Its index in the input as given, and -1 for one that the model added."""
    order: Tensor
    """How many real tokens come before it."""
    id: Tensor
    """Its index in the vocabulary, and -1 where the input has none."""


class _Sequence(NamedTuple):
    """The tokens of the inputs that one mask covers."""

    first: int
    """The number of its first token, through all sequences."""
    cached: int
    """How many earlier tokens its mask covers too."""
    tokens: Tokens
    """[sample, token]."""


class Padding:
    """The padding of one batch. It reads the inputs at once, and follows their tokens only when asked."""

    def __init__(self, trace: Trace, samples: SampleLayout, remembered: dict[Any, Any] | None = None) -> None:
        self._remembered = {} if remembered is None else remembered
        self._steps, self._samples, self._warned = trace.steps, samples, False
        self._sequences: list[_Sequence] = []
        self._inputs: dict[Value, TokenAxis] = {}
        self._doubtful: list[str] = []
        self._by_token: dict[bytes, Tokens] = {}
        masks: dict[str, Tensor] = {}
        inputs = []
        for value in () if samples.listed else trace.inputs:
            names = value.step.args.get("arguments") or [""]
            if all("mask" not in name for name in names):
                inputs.append((names[0], value))
            elif value.data is not None and len(value.data.unique()) <= 3:
                masks |= self._masks(names, value.data.cpu())
        self._pair(inputs, masks)
        self.any = any(not each.tokens.real.all() for each in self._sequences)
        """Whether any sample is known to have padding."""

    def _masks(self, names: list[str], data: Tensor) -> dict[str, Tensor]:
        found = {name: real for name in names if (real := unmasked(name, data)) is not None}
        plain = data.ndim == 2 and len(data) == self._samples.count
        likely = re.fullmatch(r"(\w*pad\w*|(src_|input_|attn_|token_)?)masks?", names[0])
        if plain and not found and likely and "memory" not in names[0] and len(data.unique()) == 2:
            self._doubtful.append(names[0])
        if not plain:
            self._doubtful += [name for name, real in found.items() if not real.flatten(1).all()]
        return found if plain else {}

    def _pair(self, inputs: list[tuple[str, Value]], masks: dict[str, Tensor]) -> None:
        """Masks with a prefix choose first. Inputs that none covers are sequences without padding."""
        sequences = bool(masks)
        for name, real in sorted(masks.items(), key=lambda each: -len(_prefix(each[0]))):
            prefix, length = _prefix(name), real.shape[1]
            free = [each for each in inputs if each[1] not in self._inputs and each[0] != "labels"]
            side = [each for each in free if each[0].startswith(DECODER) == name.startswith(DECODER)]
            named = [each for each in free if prefix and each[0].startswith(prefix)] or side
            fitting = [(value, a) for _, value in named if (a := self._axis(value, length)) is not None]
            cached = [(v, a) for n, v in named if _has_tokens(n, v) and (a := self._axis(v)) is not None]
            if covered := fitting or [each for each in cached[:1] if each[0].shape[each[1]] < length]:
                self._add(covered, real)
            elif not real.all():
                self._doubtful.append(name)
        for name, value in inputs:
            likely = _has_tokens(name, value) or (sequences and len(value.shape) == 3)
            if likely and value not in self._inputs and (axis := self._axis(value)) is not None:
                length = max(value.shape[axis], _decoded(inputs) if value.shape[axis] == 1 else 0)
                self._add([(value, axis)], torch.ones(self._samples.count, length, dtype=torch.bool))

    def _axis(self, value: Value, length: int | None = None) -> int | None:
        """An input's first axis beside the samples', of this ``length`` if one is given."""
        shape, samples = value.shape, self._samples
        if value not in samples.strided or len(shape) < 2:
            return None
        own = axis_holding(shape, samples.strided[value]) if samples.count > 1 else (*shape, 1).index(1)
        others = (a for a in range(len(shape)) if a != own and length in (None, shape[a]))
        return next(others, None) if own != len(shape) else None

    def _add(self, inputs: list[tuple[Value, int]], real: Tensor) -> None:
        first = sum(each.tokens.real.shape[1] for each in self._sequences)
        length = inputs[0][0].shape[inputs[0][1]]
        cached, ids = real.shape[1] - length, torch.full((len(real), length), -1)
        numbers = np.arange(first, first + length)
        for value, axis in reversed(inputs):
            self._inputs[value] = TokenAxis(strides_of(value.shape)[axis], numbers)
            name = (value.step.args.get("arguments") or [""])[0]
            if _is_ids(value) and value.data is not None and not re.search("type|position|label", name):
                ids = value.data.cpu().long().movedim(axis, 1)
        order = (real.cumsum(1) - 1)[:, cached:]
        tokens = Tokens(real[:, cached:], torch.arange(length).expand_as(order), order, ids)
        self._sequences.append(_Sequence(first, cached, tokens))

    @cached_property
    def _axes(self) -> dict[Value, TokenAxis]:
        key = tuple((value, axis.stride, axis.tokens.tobytes()) for value, axis in self._inputs.items())
        if key not in self._remembered:
            self._remembered[key] = token_axes(self._steps, self._inputs, self._samples) if key else {}
        return self._remembered[key]

    @cached_property
    def _table(self) -> Tokens:
        """[sample, token]. The last two columns serve a filler and an added token, whose numbers are negative."""
        extra = Tokens(torch.tensor([False, True]), *[torch.tensor([-1, -1])] * 3)
        columns = zip(
            *(each.tokens for each in self._sequences), (e.expand(self._samples.count, 2) for e in extra)
        )
        return Tokens(*(torch.cat(each, 1) for each in columns))

    def at(self, value: Value, index: Tensor) -> Tokens | None:
        """The tokens of a value's elements at flat ``index``, in its shape. ``None`` if it has no token axis."""
        if value not in self._samples or (axis := self._axes.get(value)) is None:
            return None
        index, owners = index.cpu(), self._samples.index_of(value)
        sample = torch.from_numpy(owners.owners).long()[index // max(owners.stride, 1) % len(owners.owners)]
        place, numbers = index // axis.stride % len(axis.tokens), torch.from_numpy(axis.tokens)
        found = Tokens(*(each[sample, numbers[place]] for each in self._table))
        if value in self._samples.strided and (added := numbers == ADDED).any():
            before = (added.cumsum(0) - added.long())[place]
            earlier = self._table.real[:, numbers].logical_and(~added).cumsum(1)[sample, place]
            found = found._replace(order=torch.where(added[place], earlier, found.order) + before)
        return found

    def has_tokens(self, value: Value) -> bool:
        return value in self._axes

    def by_token(self, value: Value, count: int) -> Tokens | None:
        """[sample, token], if a value has ``count`` of the inputs' own tokens. Most layers share these."""
        axis = self._axes.get(value)
        if axis is None or len(axis.tokens) != count or ADDED in axis.tokens:
            return None
        if (key := axis.tokens.tobytes()) not in self._by_token:
            self._by_token[key] = Tokens(*(each[:, axis.tokens] for each in self._table))
        return self._by_token[key]

    def cached(self, value: Value) -> int:
        """How many tokens of a key-value cache come before those of a value."""
        token = int(self._axes[value].tokens.max()) if value in self._axes else -1
        return next((each.cached for each in reversed(self._sequences) if each.first <= token), 0)

    def warn_if_unknown(self, value: Value) -> None:
        """For a value with several positions, which are all about to count as real."""
        if self._warned or not (self._doubtful or (self.any and value not in self._axes)):
            return
        if self._doubtful:
            cause = (
                f"effpath cannot tell which tokens {self._doubtful[0]!r} marks as padding, so all count as real. "
                "It knows masks [sample, token] named attention_mask (0 for padding) and key_padding_mask (True "
                "for padding), with a prefix such as decoder_ or src_."
            )
        elif any(self._is_padded(step.output) for step in ancestors(self._steps, [value], False)):
            cause = (
                f"effpath cannot tell which positions of layer {value.base.step.name!r} are padding, so all "
                "count as real. Pass samples of one length."
            )
        else:
            return
        self._warned = True
        warnings.warn(cause, stacklevel=3)

    def _is_padded(self, value: Value) -> bool:
        return value in self._inputs and not self._table.real[:, self._inputs[value].tokens].all()

    def warn_if_shifted(self) -> None:
        """A model that adds the same position embeddings to all samples counts padding on the left as tokens."""
        if all(each.tokens.real[:, 0].all() for each in self._sequences):
            return
        for step in self._steps:
            if step.weighted:
                return
            shift, axis = step.args.get("shift"), self._axes.get(step.output)
            if (
                step.kind == "affine"
                and "add" in step.op
                and isinstance(shift, Tensor)
                and _varies(shift, axis)
            ):
                warnings.warn(
                    "Padding on the left shifts this model's position embeddings, so a padded sample gets other "
                    "scores than it has alone. Pad on the right, or pass position_ids.",
                    stacklevel=3,
                )
                return


def _varies(shift: Tensor, axis: TokenAxis | None) -> bool:
    """Whether a constant is one row for each token, and the same for all samples."""
    return axis is not None and shift.ndim > 1 and shift.numel() == shift.shape[-1] * len(axis.tokens) > 0


def _decoded(inputs: list[tuple[str, Value]]) -> int:
    """With a cache and no mask, only its position tells how many tokens the latest one makes."""
    given = (value.data for name, value in inputs if name.endswith(("position_ids", "cache_position")))
    return max((int(each.max()) + 1 for each in given if each is not None), default=0)


def _prefix(mask: str) -> str:
    return re.sub("_?(attention_mask|key_padding_mask)", "", mask)


def _is_ids(value: Value) -> bool:
    return len(value.shape) == 2 and value.dtype in (torch.int32, torch.int64)


def _has_tokens(name: str, value: Value) -> bool:
    return _is_ids(value) or name.endswith("embeds")
