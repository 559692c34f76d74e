"""The batches of a recording, as their user sees them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from effpath.core.errors import NotRecordedError
from effpath.paths.batch import PathBatch
from effpath.paths.sample import SamplePaths
from effpath.paths.sample_files import decode_annotations, decode_batch
from effpath.recording.calls import RecordedCall
from effpath.recording.contents import Contents, StoredBatch, first_call


def paths_group(batch: int, rank: int, piece: int) -> str:
    """Where a batch's paths lie. There are several groups for several ranks, or samples of several shapes."""
    return f"batches/{batch}/paths:{rank}:{piece}" if rank or piece else f"batches/{batch}/paths"


class Batch(StoredBatch):
    """One call of the model, or of a part of it on its own. ``batch[name]`` is one layer call."""

    @property
    def names(self) -> list[str]:
        """The recorded calls, in the order in which they began."""
        return [name for name, call in self._manifest["calls"].items() if call["listed"]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> RecordedCall:
        if name not in self:
            raise self._contents.unknown(name, self.names)
        return RecordedCall(self._contents, first_call(name), self)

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
        return given | ({"class_names": names} if (names := self._contents.class_names) else {})

    @property
    def paths(self) -> Any:
        """The batch's ``SamplePaths``, or with several ranks a tuple of them."""
        return self._contents.by_rank(lambda rank: SamplePaths(self._paths(rank, 0)))

    def _paths(self, rank: int, first: int) -> list[PathBatch]:
        """The paths of the rank at this place among those asked for, with samples numbered from ``first``."""
        if self._contents.recorder:
            self._contents.recorder.finish_walk(self.number)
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


class Batches(Sequence[Batch]):
    """A run's batches, each made when it is asked for."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def __len__(self) -> int:
        return self._contents.index.count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return Batch(self._contents, chosen)
        return [Batch(self._contents, i) for i in chosen]
