"""The batches of a recording, and the index that says which of them a layer's name stands for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from effpath.core.errors import NotRecordedError
from effpath.paths.batch import PathBatch
from effpath.paths.sample import SamplePaths
from effpath.paths.sample_files import decode_annotations, decode_batch
from effpath.recording.array_stores import ArrayStore
from effpath.recording.calls import RecordedCall
from effpath.store.reading import check_fits

if TYPE_CHECKING:
    from effpath.recording.run import Run


def paths_group(batch: int, rank: int, piece: int) -> str:
    """Where a batch's paths lie. There are several groups for several ranks, or samples of several shapes."""
    return f"batches/{batch}/paths:{rank}:{piece}" if rank or piece else f"batches/{batch}/paths"


def first_call(name: Any) -> Any:
    """``relu#1`` is another way to write ``relu``."""
    return name.removesuffix("#1") if isinstance(name, str) else name


class Batch:
    """One call of the model, or of a part of it on its own. ``batch[name]`` is one layer call."""

    def __init__(self, run: Run, number: int) -> None:
        self._run, self._store, self.number = run, run._store, number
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

    @property
    def names(self) -> list[str]:
        """The recorded calls, in the order in which they began."""
        return [name for name, call in self._manifest["calls"].items() if call["listed"]]

    def __contains__(self, name: str) -> bool:
        return first_call(name) in self._manifest["calls"]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> RecordedCall:
        if name not in self:
            raise self._run._unknown(name, self.names)
        return RecordedCall(self._run, first_call(name), self)

    @property
    def fingerprint(self) -> str | None:
        """A digest of the model's weights when this batch ran, if the recording holds a trace or paths."""
        return self._store.json(f"{self._group}/forward/fingerprint")

    @property
    def sample_keys(self) -> np.ndarray:
        return self._store.array(f"{self._group}/forward/sample_keys")

    @property
    def annotations(self) -> dict[str, Any]:
        """What ``annotate`` was given for this batch."""
        group = f"{self._group}/annotations"
        with self._store.checking():
            given = decode_annotations(self._store, group) if self._store.has(group) else {}
        return given | ({"class_names": names} if (names := self._run.class_names) else {})

    @property
    def paths(self) -> Any:
        """The batch's ``SamplePaths``, or with several ranks a tuple of them."""
        return self._run._by_rank(lambda rank: SamplePaths(self._paths(rank, 0)))

    def _paths(self, rank: int, first: int) -> list[PathBatch]:
        """The paths of the rank at this place among those asked for, with samples numbered from ``first``."""
        if self._run._recorder:
            self._run._recorder.finish_walk(self.number)
        if self.part is not None:
            raise NotRecordedError(
                f"Batch {self.number} has no paths, since it is a call of {self.part!r} alone. Call model(x), "
                "not model.forward(x), or pass the module that you call to effpath.record."
            )
        if not self._store.has(paths_group(self.number, 0, 0)):
            raise NotRecordedError(
                f"Batch {self.number} has no paths. Record with paths=True, or call effpath.extract on the run."
            )
        groups = takewhile(self._store.has, (paths_group(self.number, rank, piece) for piece in count()))
        with self._store.checking():
            found = [decode_batch(self._store, group) for group in groups]
        annotations = self.annotations
        return [each.numbered_from(first).annotated_by_sample(annotations, first) for each in found]

    def __repr__(self) -> str:
        of = "" if self.part is None else f" of {self.part}"
        return f"<Batch {self.number}{of}: {self.samples} samples, {len(self.names)} calls>"


def _manifest_of(store: ArrayStore, batch: int) -> dict[str, Any]:
    with store.checking():
        manifest = store.shared_json(f"batches/{batch}/forward/manifest")
        check_fits(8 * int(manifest["samples"]), f"Batch {batch}")
        return manifest


class Batches(Sequence[Batch]):
    """A run's batches, each made when it is asked for."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __len__(self) -> int:
        return self._run._index.count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return Batch(self._run, chosen) if isinstance(chosen, int) else [Batch(self._run, i) for i in chosen]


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
