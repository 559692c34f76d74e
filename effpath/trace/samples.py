"""Which sample each element of each value belongs to.

Models fold the batch axis into others, move it and drop it. However that is done, the sample of flat index ``i``
stays ``i // stride % samples`` for some stride: a ``Coordinate``. Where samples have unequal shares, as with the
nodes of graphs, packed sequences, bags and routed tokens, a ``SampleIndex`` lists them. A value that has neither
mixes samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from effpath.trace.graph import Step, Value
from effpath.trace.indexing import strides_of
from effpath.trace.layout import Coordinate, axis_coordinate, axis_holding, carried

_NOBODY = -1
"""The owner of a constant, such as padding."""


@dataclass(frozen=True)
class SampleIndex:
    """The sample of flat index ``i`` is ``owners[i // stride % len(owners)]``. Make one with ``placement``."""

    stride: int
    owners: np.ndarray

    @property
    def coordinate(self) -> Coordinate:
        return Coordinate(self.stride, len(self.owners))

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, SampleIndex) and self.stride == other.stride
        return same and np.array_equal(self.owners, other.owners)  # type: ignore[attr-defined]

    @cached_property
    def ranks(self) -> np.ndarray:
        """Each entry's place among those of its own sample."""
        order = self.owners.argsort(kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - self.owners[order].searchsorted(self.owners[order])
        return ranks


Placement = Coordinate | SampleIndex


def placement(owners: np.ndarray, stride: int, samples: int, size: int) -> Placement:
    """The simplest form of a list of owners in a value of ``size`` elements, so that equal lists compare equal."""
    changes = np.flatnonzero(np.diff(owners)) + 1
    if not len(changes):
        return SampleIndex(size, owners[:1])
    run = int(np.gcd.reduce(changes, initial=len(owners)))
    owners = owners[::run]
    regular = not len(owners) % samples and (owners.reshape(-1, samples) == np.arange(samples)).all()
    return Coordinate(stride * run, samples) if regular else SampleIndex(stride * run, owners)


def by_rows(shape: tuple[int, ...], owners: np.ndarray, samples: int, axis: int = 0) -> Placement:
    whole = axis_coordinate((1, *shape), 0).stride
    return placement(owners, strides_of(shape)[axis] if shape else 1, samples, whole)


def on_axis(shape: tuple[int, ...], samples: int, axis: int) -> Coordinate | None:
    """An input's batch axis: ``axis``, or else the first of the batch's size."""
    fitting = [a for a in (axis, *range(len(shape))) if a < len(shape) and shape[a] == samples]
    return axis_coordinate(shape, fitting[0]) if fitting else None


@dataclass
class SampleLayout:
    """The samples of a trace. Make one with ``follow``."""

    count: int
    axis: int = 0
    """The inputs' batch axis."""
    listed: bool = False
    """Whether the inputs' samples are listed, as those of graphs are, and do not lie along ``axis``."""
    strided: dict[Value, Coordinate] = field(default_factory=dict)
    indexed: dict[Value, SampleIndex] = field(default_factory=dict)
    _lists: dict[int, list[np.ndarray]] = field(default_factory=dict)
    """The lists of owners that have been met, by their length."""

    @staticmethod
    def follow(
        steps: Iterable[Step],
        count: int,
        axis: int = 0,
        of_input: Callable[[Step], Placement | None] | None = None,
    ) -> SampleLayout:
        """Follow samples through ``steps``, from the inputs' ``axis`` or from what ``of_input`` says."""
        layout = SampleLayout(count, axis, of_input is not None)
        for step in steps:
            shape, size = step.output.shape, step.output.size
            found: Placement | None
            if count == 1:
                found = Coordinate(size, 1)
            elif not size:
                found = SampleIndex(0, np.zeros(1, np.int64))
            elif step.kind == "input":
                found = of_input(step) if of_input else on_axis(shape, count, axis)
            else:
                found = layout._through(step)
            if isinstance(found, SampleIndex):
                layout.indexed[step.output] = found
                if step.kind == "input" and (rows := layout.rows(step.output)):
                    layout._lists.setdefault(len(rows[1]), []).append(rows[1])
            elif found:
                layout.strided[step.output] = found
        return layout

    def __contains__(self, value: Value) -> bool:
        return value in self.strided or value in self.indexed

    def index_of(self, value: Value) -> SampleIndex:
        """Any value's samples as a list, those with a stride too."""
        return self.indexed.get(value) or SampleIndex(self.strided[value].stride, np.arange(self.count))

    def alike(self, first: Value, second: Value) -> bool:
        """Whether equal flat indices of the two have equal samples."""
        return all(each.get(first) == each.get(second) for each in (self.strided, self.indexed))

    def sole_owner(self, value: Value) -> int | None:
        """The sample that has all of ``value``, as it has one image of a list."""
        index = self.indexed.get(value)
        return int(index.owners[0]) if index and len(index.owners) == 1 and value.size else None

    def is_listed_image(self, value: Value) -> bool:
        """Whether an input is one image of a list that has one for each sample."""
        alone = self.count == 1 == value.step.args.get("samples") and value.shape[:1] == (3,)
        return (alone or self.sole_owner(value) is not None) and len(value.shape) == 3 and value.shape[0] <= 4

    def rows(self, value: Value) -> tuple[int, np.ndarray] | None:
        """For a value whose samples are listed: an axis, and the sample of each index along it."""
        index, shape = self.indexed.get(value), value.shape
        if index is None or not shape:
            return None
        if len(index.owners) == 1:
            axis = shape.index(0) if 0 in shape else 0
            return axis, index.owners.repeat(shape[axis])
        if (held := axis_holding(shape, index.coordinate)) is None:
            return None
        row = np.arange(shape[held]) * strides_of(shape)[held]
        return held, index.owners[row // index.stride % len(index.owners)]

    def owners(self, value: Value, device: torch.device | str = "cpu") -> Tensor:
        """The sample of each element, flat."""
        index = self.index_of(value)
        if not value.size:
            return torch.empty(0, dtype=torch.int32, device=device)
        blocks = torch.from_numpy(index.owners.astype(np.int32)).to(device)[:, None]
        return blocks.expand(value.size // len(blocks) // index.stride, -1, index.stride).reshape(-1)

    def _through(self, step: Step) -> Placement | None:
        kind, shape = step.kind, step.output.shape
        if kind in ("gather", "indexed_sum", "initial"):
            return self._by_elements(step)
        if "bag" in step.args and (self.listed or step.inputs[0] in self.indexed):
            return self._by_elements(step)
        last = len(step.inputs) - 1
        operands = (
            [(last, step.inputs[last])] if kind in ("candidate", "memory") else [*enumerate(step.inputs)]
        )
        # Operands with a stride decide. The walk checks every synapse, should it enter one of the others.
        found: list[Placement | None] = [
            carried(step, i, self.strided[v]) for i, v in operands if v in self.strided
        ]
        if not found or (kind == "concatenate" and self.indexed):
            found += [self._carried(step, i, self.indexed[v]) for i, v in operands if v in self.indexed]
        if kind in ("unsupported", "custom", "spectrogram") and not any(found) and self.count in shape:
            return axis_coordinate(shape, shape.index(self.count))  # a guess, which later steps must bear out
        if found and found[0] and all(each == found[0] for each in found):
            return found[0]
        return self._by_elements(step) if kind in ("view", "concatenate") else None

    def _carried(self, step: Step, operand: int, index: SampleIndex) -> SampleIndex | None:
        if len(index.owners) == 1:
            return SampleIndex(step.output.size, index.owners)
        moved = carried(step, operand, index.coordinate)
        return moved and SampleIndex(moved.stride, index.owners)

    def _by_elements(self, step: Step) -> Placement | None:
        """Move each element's owner as the step moves the element, and describe the result."""
        inputs = step.inputs[:1] if "bag" in step.args else step.inputs
        if not any(each in self for each in inputs) or any(
            each not in self and not _is_blank(each) for each in inputs
        ):
            return None
        device = next(
            (step.args[key].device for key in ("index", "target", "bag") if key in step.args), "cpu"
        )
        blank = torch.tensor(_NOBODY, dtype=torch.int32, device=device)
        owners = moved_owners(
            step, [self.owners(v, device) if v in self else blank.repeat(v.size) for v in inputs]
        )
        if owners is None:
            return None
        shape = step.output.shape
        ragged = self.listed and any(each in self.indexed for each in inputs)
        if not ragged and (stride := _stride(owners, shape, self.count)):
            return Coordinate(stride, self.count)
        for axis in (*range(len(shape)), None):
            along = Coordinate(1, len(owners)) if axis is None else axis_coordinate(shape, axis)
            blocks = owners.view(-1, along.size, along.stride)
            rows = blocks.amax((0, 2))
            if ((blocks == rows[:, None]) | (blocks == _NOBODY)).all():
                return placement(self._filled(rows.cpu().numpy()), along.stride, self.count, len(owners))
        return None

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        """Give constant rows, such as the sums of nodes with no edges, the owner that they have elsewhere."""
        rows, known = rows.astype(np.int64), rows != _NOBODY
        like = self._lists.setdefault(len(rows), [])
        if known.all():
            like.append(rows)
            return rows
        even = [np.arange(self.count).repeat(len(rows) // self.count)] * (not len(rows) % self.count)
        if (fitting := next((each for each in like + even if (each == rows)[known].all()), None)) is not None:
            return fitting
        return rows[np.maximum.accumulate(np.where(known, np.arange(len(rows)), known.argmax()))].clip(0)


def _is_blank(value: Value) -> bool:
    """Whether it is from ``torch.empty``, to be overwritten. A path that reaches what is left of it is refused."""
    return value.base.step.kind == "unsupported" and not value.base.step.inputs


def moved_owners(step: Step, owners: list[Tensor]) -> Tensor | None:
    """The owners of a step's output from those of its operands, or ``None`` if a sum mixes them."""
    args, shape, size = step.args, step.output.shape, step.output.size
    if step.kind == "view":
        return owners[0].contiguous().as_strided(shape, args["strides"], args["offset"]).reshape(-1)
    if step.kind == "gather":
        return torch.cat([*owners, owners[0].new_full((1,), _NOBODY)])[args["index"].reshape(-1)]
    if step.kind == "concatenate":
        rows = owners[0].new_full((size // args["block"], args["block"]), _NOBODY)
        for each, start, length in zip(owners, args["starts"], args["lengths"]):
            rows[:, start : start + length] = each.view(-1, length)
        return rows.view(-1)
    if step.kind == "initial":
        first = owners[0].view(-1, step.inputs[0].shape[-1])[:, 0]
        return (first if args["rows"] is None else first[args["rows"].cpu()]).repeat_interleave(shape[-1])
    if "bag" in args:
        target, terms, count = args["bag"], owners[0].view(1, -1, 1), shape[0]
    else:
        *sizes, count = args["rows"]
        outer = size // count // args["inner"]
        joined = torch.cat([each.view(outer, rows, args["inner"]) for each, rows in zip(owners, sizes)], 1)
        whole_rows = (joined == joined[..., :1]).all()
        target, terms = args["target"], (joined[..., :1] if whole_rows else joined)[:, args["source"]]
    sums = terms.new_full((len(terms), count, terms.shape[2]), _NOBODY)
    sums[:, target] = terms
    return (
        sums.expand(-1, -1, size // len(sums) // count).reshape(-1) if sums[:, target].equal(terms) else None
    )


def _stride(owners: Tensor, shape: tuple[int, ...], samples: int) -> int | None:
    """The stride that gives these owners, if there is one."""
    if len(owners) % samples:
        return None
    each_sample = torch.arange(samples, dtype=owners.dtype, device=owners.device)[:, None]
    firsts = [int((owners == sample).to(torch.uint8).argmax()) for sample in (0, 1)]
    for stride in (len(owners) // samples, firsts[1] - firsts[0], *strides_of(shape)):
        if stride > 0 and len(owners) % (stride * samples) == 0:
            blocks = owners.view(-1, samples, stride)
            if ((blocks == each_sample) | (blocks == _NOBODY)).all():
                return stride
    return None
