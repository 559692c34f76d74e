"""Values, the steps between them, and the trace that lists the steps.

Step kinds are effpath's own vocabulary. Capture lowers torch's ops to it, files store it, and rules read it.
``docs/format.md`` lists each kind's arguments.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from effpath.trace.indexing import cast, constants_at, scaled, take, unbroadcast, working

MOVES = frozenset({"reshape", "view", "concatenate", "gather", "where"})
WEIGHTED = frozenset({"linear", "convolution", "experts"})
ENDS = frozenset({"input", "embedding", "spectrogram"})


@dataclass(eq=False, repr=False)
class Value:
    """One state of a tensor that depends on the input. An in-place op makes a new value.

    ``data`` is kept only where a rule needs it. A scale, shift or add is recomputed from its operands at
    the few elements that are asked for.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    data: Tensor | None = None
    step: Step = field(init=False)
    _read_ahead: tuple[Tensor, Tensor] | None = field(init=False, default=None)
    """An index and its elements, read to recompute a consumer. The walk asks for them next, and they are scattered."""

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)

    @property
    def base(self) -> Value:
        """The value that holds these same neurons before any reshape, copy or cast."""
        value = self
        while value.step.kind == "reshape":
            value = value.step.inputs[0]
        return value

    def holders(self, depth: int = 2) -> list[Value] | None:
        """The values whose data give this one within ``depth`` recomputed steps, or ``None``."""
        if self.data is not None:
            return [self]
        step = self.step
        if step.kind != "reshape":
            if depth == 0 or not step.recomputable:
                return None
            depth -= 1
        found = []
        for operand in step.inputs:
            if (some := operand.holders(depth)) is None:
                return None
            found += some
        return found

    def at(self, index: Tensor) -> Tensor:
        """The elements at flat ``index``, as float32 or float64."""
        if (known := self._read_ahead) and known[0] is index:
            return known[1]
        if self.data is not None:
            return cast(take(self.data, index), working(self.dtype))
        step = self.step
        if step.kind == "reshape":
            return self._rounded(step.inputs[0].at(index))
        operands = [each.at(unbroadcast(index, self.shape, each.shape)) for each in step.inputs]
        for each, elements in zip(step.inputs, operands):
            if index.numel() < each.size == self.size:
                each._read_ahead = index, elements
        if step.kind == "add":
            left, right = map(scaled, operands, step.args["factors"])
            result = left + right
        else:
            scale, shift = constants_at((step.args["scale"], step.args["shift"]), index, self.shape)
            result = operands[0] * scale + shift
        return self._rounded(result)

    def _rounded(self, elements: Tensor) -> Tensor:
        return cast(cast(elements, self.dtype), working(self.dtype))

    def forget_read(self) -> None:
        self._read_ahead = None

    def dense(self) -> Tensor:
        """The whole tensor."""
        if self.data is not None:
            return self.data
        if self.step.kind == "reshape":
            return cast(self.step.inputs[0].dense().reshape(self.shape), self.dtype)
        return self.at(torch.arange(self.size, device=self.device)).view(self.shape).to(self.dtype)

    @property
    def device(self) -> torch.device:
        return self.step.inputs[0].device if self.data is None else self.data.device


@dataclass(eq=False, repr=False)
class Step:
    """One op. ``inputs`` are the operands that hold neurons; constants are among the ``args``."""

    kind: str
    op: str
    """What torch calls it, for messages only."""
    inputs: tuple[Value, ...]
    output: Value
    args: dict[str, Any]
    axes: list[list[int | None]] | None = None
    """For each input, the output axis that each of its axes becomes. ``None`` means broadcasting."""
    name: str = ""
    """Steps that share a name are one layer, as the time steps of a recurrent network are."""
    index: int = -1

    def __post_init__(self) -> None:
        self.output.step = self

    @property
    def weighted(self) -> bool:
        return self.kind in WEIGHTED

    @property
    def followed(self) -> tuple[Value, ...]:
        """The operands that a path can enter."""
        return () if self.kind in ENDS or self.kind == "initial" else self.inputs

    @property
    def recomputable(self) -> bool:
        exact = self.kind == "add" or (self.kind == "affine" and self.args["exact"])
        return exact and self.output.dtype.is_floating_point


@dataclass(eq=False, repr=False)
class Trace:
    """The steps of one forward pass, in the order in which they ran."""

    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    """The first tensor that each named call returned."""
    complete_from: int = 0
    """Steps before this one have given up their data."""

    @property
    def inputs(self) -> list[Value]:
        return [step.output for step in self.steps if step.kind == "input"]

    def release(self) -> None:
        """Free the tensors now. Steps and values refer to each other, and would wait for the collector."""
        for step in self.steps:
            step.output.data, step.args = None, {}
            step.output.forget_read()


def ancestors(steps: list[Step], values: Iterable[Value], followed_only: bool = True) -> list[Step]:
    """The steps that lead to ``values``, in forward order."""
    needed, found = set(values), []
    for step in reversed(steps):
        if step.output in needed:
            needed.update(step.followed if followed_only else step.inputs)
            found.append(step)
    return found[::-1]
