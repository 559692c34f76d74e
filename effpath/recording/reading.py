"""Reading one field of a call: choosing samples within each batch, and joining the batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from effpath.core import structure
from effpath.core.errors import NotRecordedError
from effpath.recording import quantised

Index = tuple[slice, ...]


@dataclass
class StoredField:
    """One batch's input, output or gradient of a call, and which of its samples are wanted."""

    plain: Any
    described: list[dict[str, Any]]
    samples: int
    wanted: range | None
    """``None`` for the whole batch."""
    read: Callable[[int, Index], Tensor | None]
    """A tensor by its number, or some rows of it."""
    read_forward: Callable[[int, Index], Tensor | None]
    """The same for the input or output itself, where this is its gradient."""
    row_samples: Callable[[int], np.ndarray | None]

    def split(self) -> tuple[Any, list[Any]]:
        """The structure around the things that hold samples, and those: tensors, and sequences of samples."""
        holders: list[Any] = []

        def visit(node: Any) -> Any:
            if not isinstance(node, list | dict):
                return node
            if _is_tensor(node) or self._is_packed(node) or self._items(node):
                holders.append(node)
                return {"tensor": len(holders) - 1}
            if isinstance(node, list):
                return list(map(visit, node))
            ((kind, content),) = node.items()
            return {kind: [visit(each) if kind == "tuple" else [each[0], visit(each[1])] for each in content]}

        return visit(self.plain), holders

    def _is_packed(self, node: Any) -> bool:
        data = node["fields"][0][1] if isinstance(node, dict) and node.get("fields") else None
        return _is_tensor(data) and self.described[data["tensor"]].get("packed", False)  # type: ignore[index]

    def _items(self, node: Any) -> list[Any] | None:
        """The items of a list or tuple that has one for each sample."""
        items = node if isinstance(node, list) else node.get("tuple", ())
        if len(items) != self.samples:
            return None
        for sample, item in enumerate(items):
            owners: list[int | None] = []
            structure.from_json(item, lambda i: owners.append(self.described[i].get("item_of")))  # noqa: B023
            if set(owners) != {sample}:
                return None
        return items

    def each_sample(self, node: Any) -> list[Any]:
        """The wanted samples of a packed sequence, or of a list of them."""
        wanted = self.wanted or range(self.samples)
        if items := self._items(node):
            return [structure.from_json(items[sample], lambda i: self.read(i, ())) for sample in wanted]
        (_, data), *order = node["fields"]
        if (tensor := self.read(data["tensor"], ())) is None:
            return [None] * len(wanted)
        indices = (structure.from_json(each, lambda i: self.read_forward(i, ())) for _, each in order)
        return unpack_sequence(PackedSequence(tensor, *indices))[wanted.start : wanted.stop]

    def rows(self, i: int, what: str) -> Tensor | None:
        """The wanted samples' rows of tensor number ``i``. One that has no batch axis comes whole."""
        described, wanted = self.described[i], self.wanted
        if wanted is not None and len(wanted) < self.samples and described.get("mixed"):
            warnings.warn(
                f"The {what} has a tensor of shape {tuple(described['shape'])} whose rows cannot be told apart "
                "by sample, so that of the whole batch is given. Record batches of one to get a sample's own.",
                stacklevel=2,
            )
        if wanted is None or (axis := described["batch_axis"]) is None:
            return self.read(i, ())
        before = (slice(None),) * axis
        if not described["interleaved"]:
            each = described["shape"][axis] // self.samples
            return self.read(i, (*before, slice(wanted.start * each, wanted.stop * each)))
        if (owners := self.row_samples(i)) is None:
            raise NotRecordedError(f"The {what} interleaves its samples. Read whole batches.")
        rows = np.flatnonzero((owners >= wanted.start) & (owners < wanted.stop))
        low, high = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
        span = self.read(i, (*before, slice(low, high)))
        return None if span is None else span.index_select(axis, torch.from_numpy(rows - low).to(span.device))


def joined(fields: Sequence[StoredField], what: str, single: bool) -> tuple[Any, list[Any]]:
    """The structure of the result, and what fills its places. A ``single`` sample loses its batch axis."""
    first = fields[0]
    if len(fields) == 1 and first.wanted is None:
        return first.plain, [first.read(i, ()) for i in range(len(first.described))]
    skeletons, holders = zip(*(each.split() for each in fields))
    if len({tuple(map(_is_tensor, each)) for each in holders}) > 1:
        raise ValueError(f"The {what} differs in structure between batches. Use run.batches[i].")
    largest = max(range(len(fields)), key=lambda i: fields[i].samples)  # one sample does not show its axis
    filling = []
    for nodes in zip(*holders):
        if _is_tensor(nodes[0]):
            parts = [each.rows(node["tensor"], what) for each, node in zip(fields, nodes)]
            described = fields[largest].described[nodes[largest]["tensor"]]
            filling.append(_joined_tensor(parts, described, what, single))
        else:
            samples = [sample for each, node in zip(fields, nodes) for sample in each.each_sample(node)]
            filling.append(samples[0] if single else _as_they_came(samples, nodes[0]))
    return skeletons[0], filling


def _is_tensor(node: Any) -> bool:
    return isinstance(node, dict) and "tensor" in node


def _as_they_came(samples: list[Any], node: Any) -> Any:
    if isinstance(node, list):
        return samples
    if "tuple" in node:
        return tuple(samples)
    return None if samples[0] is None else pack_sequence(samples, enforce_sorted=False)


def _joined_tensor(parts: list[Any], described: dict[str, Any], what: str, single: bool) -> Tensor | None:
    first, axis = parts[0], described["batch_axis"]
    if all(each is None for each in parts):
        return None
    if len(parts) == 1:  # the rows of a graph with one node stay rows, like those of the other graphs
        return first.squeeze(axis) if single and axis is not None and not described["interleaved"] else first
    shapes = {None if p is None else tuple(n for a, n in enumerate(p.shape) if a != axis) for p in parts}
    if len(shapes) > 1:
        raise ValueError(
            f"The {what} differs in shape between batches, as with sentences of several lengths. Read it by "
            "batch, run.batches[i][name], or by sample, run[name][i]."
        )
    parts = quantised.on_one_grid(parts)
    if axis is not None:
        return torch.cat(parts, axis)
    return parts[0] if all(parts[0].equal(each) for each in parts) else torch.stack(parts)
