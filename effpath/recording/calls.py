"""One layer call of a recording: its tensors and gradients, read when they are asked for."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from effpath.core import structure
from effpath.core.errors import NotRecordedError
from effpath.recording import quantised
from effpath.recording.contents import Contents, StoredBatch
from effpath.recording.manifest import tensor_name
from effpath.recording.reading import Index, StoredField, joined
from effpath.trace.codec import dtype_named


class RecordedCall:
    """What went into and came out of one layer call. Every read gives a detached copy.

    Over several batches, tensors are joined along their batch axis. ``call[i]`` and ``call[i:j]`` read only
    those samples.
    """

    def __init__(
        self,
        contents: Contents,
        name: str,
        batch: StoredBatch | None = None,
        arriving: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Without a ``batch`` it spans the run. ``arriving`` holds the gradients of a running ``backward()``."""
        self._contents, self.name, self._batch, self._arriving = contents, name, batch, arriving
        self._store = contents.store
        self._chosen: int | Sequence[int] | None = None

    def __getitem__(self, samples: int | slice | Sequence[int]) -> RecordedCall:
        """Some of the samples, by a number, a slice, a list of numbers or a mask of truth values."""
        every = range(sum(self._sizes())) if self._chosen is None else self._chosen
        if isinstance(every, int):
            raise TypeError("This is one sample already.")
        call = copy.copy(self)
        call._chosen = every[samples] if isinstance(samples, slice) else _picked(every, samples)
        if not isinstance(call._chosen, int) and not len(call._chosen):
            raise IndexError("No sample was chosen.")
        return call

    @property
    def type(self) -> str:
        """The module's class, or the function's name."""
        return self._first_batch()._entry(self.name)["type"]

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
        """Autograd's total for each of the module's own parameters, over the backward passes of these batches."""
        if self._chosen is not None:
            raise NotRecordedError("Autograd gives parameter gradients for whole batches, not for samples.")
        numbers = [self._batch.number] if self._batch else self._contents.index.having(self.name)
        batches = [batch for batch in map(self._batch_at, numbers) if self.name in batch]
        totals: dict[str, Tensor] = {}
        counted = set()
        for batch in batches:
            for name, gradient in self._parameter_gradients(batch).items():
                key = name, None if self._arriving is not None else batch._backward_number(self.name)
                if key not in counted:  # batches under one backward() each hold its totals
                    totals[name] = totals[name] + gradient if name in totals else gradient
                counted.add(key)
        parameters = batches[0]._entry(self.name)["parameters"]
        if parameters and not totals:
            frozen = not any(trained for _, trained in parameters.values())
            raise self._missing(
                batches[0], "grad_parameters", "its parameters are frozen" if frozen else None
            )
        return totals

    def _parameter_gradients(self, batch: StoredBatch) -> dict[str, Tensor]:
        found = {}
        for name, (dtype, trained) in batch._entry(self.name)["parameters"].items():
            if (gradient := self._gradient(batch, "grad_parameters", name, dtype, ())) is not None:
                found[name] = gradient
            elif trained and self._arriving is not None:
                reason = "they are not complete until their last use has been passed"
                raise self._missing(batch, "grad_parameters", reason)
        return found

    @property
    def live_output(self) -> Any:
        """The latest batch's output, still attached to the graph, so that a loss on it trains the model."""
        latest = self._batch_at(self._numbers()[-1])
        live = self._contents.live.get(latest.number, {}).get(self.name)
        if live is None or self._chosen is not None:
            raise NotRecordedError(
                f"The live output of {self.name!r} lasts while its batch is the latest, in the process that "
                "recorded it, and is whole. Use .output for a detached copy."
            )
        found = [each.get(partial(self._tensor, latest, "output", i, ())) for i, each in enumerate(live)]
        return self._assembled("output", latest._entry(self.name)["output"], found)

    def _numbers(self) -> Sequence[int]:
        return [self._batch.number] if self._batch else self._contents.index.spanned_by(self.name)

    def _batch_at(self, number: int) -> StoredBatch:
        return self._batch or StoredBatch(self._contents, int(number))

    def _first_batch(self) -> StoredBatch:
        """The first of these batches that has the call."""
        if self._chosen is not None:
            return self._pieces()[0][0]
        return self._batch or next(b for n in self._numbers() if self.name in (b := self._batch_at(n)))

    def _sizes(self) -> list[int]:
        return [self._batch.samples] if self._batch else self._contents.index.sizes(self._numbers())

    def _pieces(self) -> list[tuple[StoredBatch, range | None]]:
        """The batches to read, each with a run of its samples or ``None`` for all."""
        numbers = self._numbers()
        if self._chosen is None:
            return [(self._batch_at(number), None) for number in numbers]
        starts, chosen = np.cumsum([0, *self._sizes()]), np.atleast_1d(self._chosen)
        which = starts.searchsorted(chosen, side="right") - 1
        within = (chosen - starts[which]).tolist()
        breaks = np.flatnonzero((np.diff(chosen) != 1) | (np.diff(which) != 0)) + 1
        return [
            (self._batch_at(numbers[which[low]]), range(within[low], within[high - 1] + 1))
            for low, high in itertools.pairwise([0, *breaks, len(chosen)])
        ]

    def _read(self, field: str) -> Any:
        side, fields = field.removeprefix("grad_"), []
        for batch, wanted in self._pieces():
            entry = batch._entry(self.name)
            if field != side and not self._has_gradient(batch, field, range(len(entry[f"{side}s"]))):
                raise self._missing(batch, field, entry[f"no_{field}"])
            readers = partial(self._tensor, batch, field), partial(self._tensor, batch, side)
            owners = partial(self._row_samples, batch, side)
            fields.append(
                StoredField(entry[side], entry[f"{side}s"], batch.samples, wanted, *readers, owners)
            )
        return self._assembled(
            side, *joined(fields, f"{field} of {self.name!r}", isinstance(self._chosen, int))
        )

    def _tensor(self, batch: StoredBatch, field: str, i: int, index: Index) -> Any:
        described = batch._entry(self.name)[f"{field.removeprefix('grad_')}s"][i]
        dtype = described["dtype"]
        if field.startswith("grad_"):
            return self._gradient(batch, field, i, dtype, index)
        name = f"{batch._group}/forward/{tensor_name(self.name, field, i)}"
        if dtype in quantised.INTEGERS:
            return quantised.put_together(
                self._store.tensor(name, quantised.INTEGERS[dtype], index), described
            )
        with self._store.checking():
            return self._store.tensor(name, dtype_named(dtype), index)

    def _row_samples(self, batch: StoredBatch, side: str, i: int) -> np.ndarray | None:
        name = f"{batch._group}/forward/{tensor_name(self.name, f'{side}_samples', i)}"
        return self._store.array(name) if self._store.has(name) else None

    def _has_gradient(self, batch: StoredBatch, field: str, candidates: Any) -> bool:
        names = (tensor_name(self.name, field, which) for which in candidates)
        if self._arriving is not None:
            return any(name in self._arriving for name in names)
        return any(self._store.has(f"{batch._group}/gradients/{name}") for name in names)

    def _gradient(
        self, batch: StoredBatch, field: str, which: int | str, dtype: str, index: Index
    ) -> Tensor | None:
        name = tensor_name(self.name, field, which)
        if not self._has_gradient(batch, field, [which]):
            return None
        if self._arriving is not None:
            return (self._arriving[name][index] if index else self._arriving[name]).clone()
        with self._store.checking():
            return self._store.tensor(f"{batch._group}/gradients/{name}", dtype_named(dtype), index)

    def _missing(self, batch: StoredBatch, field: str, reason: str | None) -> NotRecordedError:
        if self._arriving is None and not self._contents.provenance["gradients"]:
            reason = "the run was recorded without gradients=True"
        reason = reason or batch._entry(self.name)["no_grad_output"]
        reason = reason or "no backward() inside the block passed through it"
        return NotRecordedError(f"Layer {self.name!r} has no {field} in batch {batch.number}: {reason}.")

    def _assembled(self, side: str, plain: Any, found: list[Any]) -> Any:
        """Put tensors into the call's structure: the very classes where this process has met them."""
        known, template = self._contents.templates.get((self.name, side), (None, None))
        if template is None or known != plain:
            return structure.from_json(plain, found.__getitem__)
        remaining = iter(found)
        return structure.map_tensors(lambda _: next(remaining), template)

    def summary(self) -> tuple[str, ...]:
        """A row of the run's table: name, type, inputs, outputs, and which gradients there are."""
        batch = self._first_batch()
        entry = batch._entry(self.name)
        sides = [
            ", ".join(f"{each['dtype']}{each['shape']}" for each in entry[k]) for k in ("inputs", "outputs")
        ]
        candidates = {
            "input": range(len(entry["inputs"])),
            "output": range(len(entry["outputs"])),
            "parameters": entry["parameters"],
        }
        present = (k for k, some in candidates.items() if self._has_gradient(batch, f"grad_{k}", some))
        return self.name or "(model)", entry["type"], *sides, ", ".join(present)

    def __repr__(self) -> str:
        name, kind, inputs, outputs, _ = self.summary()
        return f"<Call {name} ({kind}): {inputs} -> {outputs}>"


def _picked(every: Sequence[int], given: Any) -> int | list[int]:
    index = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)
    if not index.size:
        return []
    if index.ndim > 1 or index.dtype.kind not in ("iub" if index.ndim else "iu"):
        raise TypeError(
            f"Samples are chosen by a whole number, a slice, a list of whole numbers or a mask, not {given!r}."
        )
    if index.dtype == np.uint8 and index.shape == (len(every),) and index.max() <= 1:
        raise TypeError("These uint8 values could be a mask or numbers of samples. Pass bool or int64.")
    return np.asarray(every)[index].tolist() if index.ndim else every[int(index)]
