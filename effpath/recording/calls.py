"""One layer call of a recording: its tensors and gradients, read when they are asked for."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from effpath.core import structure
from effpath.core.errors import NotRecordedError
from effpath.trace.codec import dtype_named

if TYPE_CHECKING:
    from effpath.recording.run import Batch, Run


def tensor_name(call: str, field: str, which: int | str = 0) -> str:
    """A dataset's name: ``conv1:output``, ``add:input:1`` for a second tensor, ``fc:grad_parameters:bias``."""
    return quote(f"{call}:{field}:{which}" if which else f"{call}:{field}", safe=":#[] ")


class RecordedCall:
    """What went into and came out of one layer call. Every read gives a detached copy.

    Over several batches, tensors are joined along their batch axis. ``call[i]`` and ``call[i:j]`` read only
    those samples.
    """

    def __init__(
        self, run: Run, name: str, batches: list[Batch] | None, arriving: Mapping[str, Tensor] | None = None
    ) -> None:
        self._run, self.name, self._batches, self._arriving = run, name, batches, arriving
        self._rows: Any = None

    def __getitem__(self, samples: int | slice | Sequence[int]) -> RecordedCall:
        chosen = copy.copy(self)
        every = range(sum(self._sizes())) if self._rows is None else self._rows
        if isinstance(every, int):
            raise TypeError("This is one sample already.")
        if isinstance(samples, slice) or not np.ndim(samples):
            chosen._rows = every[samples if isinstance(samples, slice) else int(samples)]  # type: ignore[arg-type]
        else:
            chosen._rows = np.asarray(every)[np.asarray(samples)].tolist()
        if not isinstance(chosen._rows, int) and not len(chosen._rows):
            raise IndexError("No sample was chosen.")
        return chosen

    @property
    def type(self) -> str:
        """The module's class, or the function's name."""
        return self._entry(self._pieces()[0][0])["type"]

    @property
    def input(self) -> Any:
        """The argument, if only one holds tensors. Else a tuple or, with keywords, a dictionary."""
        return self._read("input")

    @property
    def output(self) -> Any:
        return self._read("output")

    @property
    def grad_input(self) -> Any:
        """The share of the input's gradient that flows through this call."""
        return self._read("grad_input")

    @property
    def grad_output(self) -> Any:
        """The gradient of the loss with respect to the output."""
        return self._read("grad_output")

    @property
    def grad_parameters(self) -> dict[str, Tensor]:
        """The gradient of each of the module's own parameters, summed over all its calls and these batches."""
        if self._rows is not None:
            raise NotRecordedError("Autograd gives parameter gradients for whole batches, not for samples.")
        totals: dict[str, Tensor] = {}
        store, passes = self._run._store, set()
        for batch, _ in self._pieces():
            parameters, found = self._entry(batch)["parameters"], {}
            for name, (dtype, trained) in parameters.items():
                if (gradient := self._gradient(batch, "grad_parameters", name, dtype, ())) is not None:
                    found[name] = gradient
                elif trained and self._arriving is not None:
                    raise self._missing(
                        batch, "grad_parameters", "they are not complete until their last use has been passed"
                    )
            if parameters and not found:
                frozen = not any(trained for _, trained in parameters.values())
                raise self._missing(batch, "grad_parameters", "its parameters are frozen" if frozen else None)
            number = (
                0
                if self._arriving is not None or not found
                else int(store.array(f"{batch._group}/gradients/backward"))
            )
            if number not in passes:  # batches under one backward() share its totals
                totals |= {
                    name: totals[name] + each if name in totals else each for name, each in found.items()
                }
            passes.add(number)
        return totals

    @property
    def live_output(self) -> Any:
        """The latest batch's output, still attached to the graph, so that a loss on it trains the model."""
        latest = self._run.batches[-1]
        if (
            self.name not in self._run._live
            or self._rows is not None
            or (self._batches and self._batches[0].number != latest.number)
        ):
            raise NotRecordedError(
                f"The live output of {self.name!r} lasts while its batch is the latest, in the process that "
                "recorded it, and is whole. Use .output for a detached copy."
            )
        recorded = latest[self.name]
        live = [
            each.get(lambda i=i: structure.tensors(recorded.output)[i])  # type: ignore[misc]
            for i, each in enumerate(self._run._live[self.name])
        ]
        return self._assemble(latest, "output", live)

    def _sizes(self) -> list[int]:
        return [batch.samples for batch in self._batches] if self._batches else self._run._survey()["samples"]

    def _pieces(self) -> list[tuple[Batch, range | None]]:
        """The batches to read, each with a run of its samples or ``None`` for all."""
        batches = self._batches or self._run.batches
        if self._rows is None:
            return [(batch, None) for batch in batches]
        starts = np.cumsum([0, *self._sizes()])
        rows = np.atleast_1d(self._rows)
        number = starts.searchsorted(rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(number) != 0)) + 1
        return [
            (
                batches[int(number[low])],
                range(rows[low] - starts[number[low]], rows[high - 1] - starts[number[low]] + 1),
            )
            for low, high in itertools.pairwise([0, *breaks, len(rows)])
        ]

    def _entry(self, batch: Batch) -> dict[str, Any]:
        if self.name not in batch:
            raise NotRecordedError(
                f"Batch {batch.number} has no call {self.name!r}. Use run.batches[i][name]."
            )
        return batch._manifest["calls"][self.name]

    def _read(self, field: str) -> Any:
        side, pieces = field.removeprefix("grad_"), self._pieces()
        with self._run._store.checking():
            described = [self._entry(batch)[f"{side}s"] for batch, _ in pieces]
            parts = [
                [self._tensor(batch, field, i, each, rows) for i, each in enumerate(mine)]
                for (batch, rows), mine in zip(pieces, described)
            ]
        for (batch, _), found in zip(pieces, parts):
            if field != side and all(each is None for each in found):
                raise self._missing(batch, field, self._entry(batch)[f"no_{field}"])
        if len(set(map(len, parts))) > 1:
            raise ValueError(
                f"The {field} of {self.name!r} differs in structure between batches. Use run.batches[i]."
            )
        joined = [self._join(field, column, each) for column, each in zip(zip(*parts), described[0])]
        return self._assemble(pieces[0][0], side, joined)

    def _tensor(
        self, batch: Batch, field: str, i: int, described: dict[str, Any], rows: range | None
    ) -> Tensor | None:
        index: tuple[slice, ...] = ()
        if rows is not None and (axis := described["batch_axis"]) is not None:
            if described["interleaved"]:
                raise NotRecordedError(
                    f"The {field} of {self.name!r} interleaves its samples. Read whole batches."
                )
            fold = described["shape"][axis] // batch.samples
            index = (*[slice(None)] * axis, slice(rows.start * fold, rows.stop * fold))
        if field.startswith("grad_"):
            return self._gradient(batch, field, i, described["dtype"], index)
        name = f"{batch._group}/forward/{tensor_name(self.name, field, i)}"
        return self._run._store.tensor(name, dtype_named(described["dtype"]), index)

    def _gradient(
        self, batch: Batch, field: str, which: int | str, dtype: str, index: tuple[slice, ...]
    ) -> Tensor | None:
        name = tensor_name(self.name, field, which)
        if self._arriving is not None:
            return self._arriving[name][index].clone() if name in self._arriving else None
        store, path = self._run._store, f"{batch._group}/gradients/{name}"
        return store.tensor(path, dtype_named(dtype), index) if store.has(path) else None

    def _missing(self, batch: Batch, field: str, reason: str | None) -> NotRecordedError:
        if self._arriving is None and not self._run.provenance["gradients"]:
            reason = "the run was recorded without gradients=True"
        reason = (
            reason
            or self._entry(batch)["no_grad_output"]
            or "no backward() inside the block passed through it"
        )
        return NotRecordedError(f"Layer {self.name!r} has no {field} in batch {batch.number}: {reason}.")

    def _join(self, field: str, parts: Sequence[Any], described: dict[str, Any]) -> Tensor | None:
        axis, first = described["batch_axis"], parts[0]
        if len(parts) == 1 or all(each is None for each in parts):
            return first.squeeze(axis) if isinstance(self._rows, int) and None not in (first, axis) else first
        shapes = {None if p is None else tuple(n for a, n in enumerate(p.shape) if a != axis) for p in parts}
        if len(shapes) > 1:
            raise ValueError(
                f"The {field} of {self.name!r} differs in shape between batches, as with sentences of several "
                "lengths. Read it by batch, run.batches[i][name], or by sample, run[name][i]."
            )
        if axis is not None:
            return torch.cat(list(parts), axis)
        return first if all(first.equal(each) for each in parts) else torch.stack(list(parts))

    def _assemble(self, batch: Batch, side: str, found: list[Any]) -> Any:
        """Put tensors into the call's structure: the very classes where this process has met them."""
        plain = self._entry(batch)[side]
        known, template = self._run._templates.get((self.name, side), (None, None))
        if template is None or known != plain:
            return structure.from_json(plain, found.__getitem__)
        remaining = iter(found)
        return structure.map_tensors(lambda _: next(remaining), template)

    def summary(self) -> tuple[str, ...]:
        batch = self._pieces()[0][0]
        entry, group = self._entry(batch), f"{batch._group}/gradients"
        sides = (
            ", ".join(f"{each['dtype']}{each['shape']}" for each in entry[side])
            for side in ("inputs", "outputs")
        )
        names = {
            "input": range(len(entry["inputs"])),
            "output": range(len(entry["outputs"])),
            "parameters": entry["parameters"],
        }
        store = self._run._store
        present = (
            k
            for k, some in names.items()
            if any(store.has(f"{group}/{tensor_name(self.name, f'grad_{k}', i)}") for i in some)
        )
        return self.name or "(model)", entry["type"], *sides, ", ".join(present)

    def __repr__(self) -> str:
        name, kind, inputs, outputs, _ = self.summary()
        return f"<Call {name} ({kind}): {inputs} -> {outputs}>"
