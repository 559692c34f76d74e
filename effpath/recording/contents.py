"""What a run, its batches and its calls all read: the stored arrays, and which batches a layer's name stands for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

from effpath.capture.gradients import LiveTensor
from effpath.core.errors import NotRecordedError, UnknownLayerError, unknown_layer
from effpath.paths.sample import SamplePaths
from effpath.recording.array_stores import ArrayStore
from effpath.store.reading import check_fits


def first_call(name: Any) -> Any:
    """``relu#1`` is another way to write ``relu``."""
    return name.removesuffix("#1") if isinstance(name, str) else name


class OpenRecorder(Protocol):
    """What a run asks of its recorder, inside the ``record`` block."""

    def annotate(self, given: dict[str, Any], class_names: Sequence[str] | None) -> None: ...
    def explaining(self, given: dict[str, Any]) -> AbstractContextManager[None]: ...
    def finish_walk(self, batch: int | None = None) -> None: ...


class Contents:
    """A recording's arrays, and what only the process that makes it has."""

    def __init__(self, store: ArrayStore, batches: int = 0) -> None:
        self.store, self.index = store, BatchIndex(store, batches)
        self.provenance: dict[str, Any] = store.json("meta/provenance")
        self.recorder: OpenRecorder | None = None
        self.live: dict[int, dict[str, list[LiveTensor]]] = {}
        """The outputs that are still attached to the graph, by batch and call."""
        self.templates: dict[tuple[str, str], tuple[Any, Any]] = {}
        """The structure of each call's input and output, as JSON and in its own classes."""

    @property
    def class_names(self) -> list[str] | None:
        return self.store.json("meta/class_names") if self.store.has("meta/class_names") else None

    def unknown(self, name: Any, known: Iterable[str]) -> UnknownLayerError:
        error = unknown_layer(name, known)
        if self.provenance["layers"] is not None:
            error.args = (f"{error} Only layers={self.provenance['layers']} were recorded.",)
        return error

    def by_rank(self, of_rank: Callable[[int], SamplePaths]) -> SamplePaths | tuple[SamplePaths, ...]:
        ranks = self.provenance.get("rank")
        return tuple(map(of_rank, range(len(ranks)))) if isinstance(ranks, list) else of_rank(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recorder": None, "live": {}, "templates": {}}


class StoredBatch:
    """What a batch's manifest says."""

    def __init__(self, contents: Contents, number: int) -> None:
        self._contents, self._store, self.number = contents, contents.store, number
        self._group = f"batches/{number}"

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        return _manifest_of(self._store, self.number)

    def _entry(self, name: str) -> dict[str, Any]:
        if name not in self:
            raise NotRecordedError(f"Batch {self.number} has no call {name!r}. Use run.batches[i][name].")
        return self._manifest["calls"][name]

    def _backward_number(self, call: str) -> int:
        """The backward pass whose totals a call's parameter gradients are."""
        group = f"{self._group}/gradients"
        earlier = self._store.json(f"{group}/earlier") if self._store.has(f"{group}/earlier") else {}
        return earlier.get(call, int(self._store.array(f"{group}/backward")))

    @property
    def samples(self) -> int:
        return self._manifest["samples"]

    @property
    def part(self) -> str | None:
        """The submodule that was called on its own, or ``None`` for a call of the model."""
        return self._manifest.get("part")

    def __contains__(self, name: str) -> bool:
        return first_call(name) in self._manifest["calls"]


def _manifest_of(store: ArrayStore, batch: int) -> dict[str, Any]:
    with store.checking():
        manifest = store.shared_json(f"batches/{batch}/forward/manifest")
        check_fits(8 * int(manifest["samples"]), f"Batch {batch}")
        return manifest


class BatchIndex:
    """The size of each batch, and the batches and calls of each module that was called from outside.

    Each manifest is read once, and only when the index is asked something.
    """

    def __init__(self, store: ArrayStore, count: int) -> None:
        self._store, self.count = store, count
        self._sizes: list[int] = []
        self._numbers: dict[str | None, list[int]] = {}
        self._calls: dict[str | None, set[str]] = {}
        self._names: dict[str, None] = {}
        self._latest: str | None = None

    def _update(self) -> None:
        for number in range(len(self._sizes), self.count):
            manifest = _manifest_of(self._store, number)
            part = self._latest = manifest.get("part")
            self._names |= dict.fromkeys(name for name, call in manifest["calls"].items() if call["listed"])
            self._calls.setdefault(part, set()).update(manifest["calls"])
            self._numbers.setdefault(part, []).append(number)
            self._sizes.append(manifest["samples"])

    def names(self) -> dict[str, None]:
        self._update()
        return self._names

    def sizes(self, numbers: Sequence[int]) -> list[int]:
        self._update()
        return [self._sizes[number] for number in numbers]

    def main(self) -> list[int]:
        """The batches that hold the run's samples: the model's or, if it has none, the latest part's."""
        self._update()
        return self._numbers.get(self._main_part(), [])

    def _main_part(self) -> str | None:
        return None if None in self._numbers else self._latest

    def having(self, name: str) -> list[int]:
        """The batches of every module that has ever made this call."""
        self._update()
        return sorted(n for part, calls in self._calls.items() if name in calls for n in self._numbers[part])

    def spanned_by(self, name: str) -> list[int]:
        """The main batches if they make this call, so that it lines up with the run's labels and paths."""
        main = self.main()
        return main if name in self._calls.get(self._main_part(), ()) else self.having(name)
