"""A recording, as its user sees it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from effpath.capture.gradients import LiveTensor
from effpath.capture.tracer import Tracer
from effpath.core.class_indices import IGNORED
from effpath.core.errors import NotRecordedError, UnknownLayerError, unknown_layer
from effpath.paths.sample import SamplePaths
from effpath.recording.array_stores import ArrayStore, FileStore
from effpath.recording.batch import Batch, Batches, BatchIndex, first_call
from effpath.recording.calls import RecordedCall
from effpath.recording.replay import replay
from effpath.store.files import IfExists
from effpath.store.journal import rebuild
from effpath.store.reading import Reader

if TYPE_CHECKING:
    from effpath.recording.recorder import Recorder


class Run:
    """What ``record`` yields and ``load`` gives back. ``run[name]`` is one layer call, over all batches."""

    def __init__(self, store: ArrayStore, batches: int = 0) -> None:
        self._store, self._index = store, BatchIndex(store, batches)
        self._recorder: Recorder | None = None
        self._live: dict[int, dict[str, list[LiveTensor]]] = {}
        self._templates: dict[tuple[str, str], tuple[Any, Any]] = {}
        self.provenance: dict[str, Any] = store.json("meta/provenance")
        """Versions, the model's name and fingerprint, and the recording's settings."""
        self.model: str = self.provenance["model"]

    @property
    def batches(self) -> Sequence[Batch]:
        return Batches(self)

    def _main_batches(self) -> Iterator[Batch]:
        return (Batch(self, number) for number in self._index.main())

    @property
    def names(self) -> list[str]:
        """The recorded calls, in the order in which they began."""
        return list(self._index.names())

    @property
    def samples(self) -> int:
        return sum(self._index.sizes(self._index.main()))

    def __contains__(self, name: str) -> bool:
        return first_call(name) in self._index.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> RecordedCall:
        if not self.batches:
            raise NotRecordedError(
                "The recording has no batches: the model has not been called in the block."
            )
        if name not in self.batches[-1] and not self._index.spanned_by(first_call(name)):
            raise self._unknown(name, self.names)
        return RecordedCall(self, first_call(name))

    def _unknown(self, name: Any, known: Iterable[str]) -> UnknownLayerError:
        error = unknown_layer(name, known)
        if self.provenance["layers"] is not None:
            error.args = (f"{error} Only layers={self.provenance['layers']} were recorded.",)
        return error

    @property
    def paths(self) -> Any:
        """The ``SamplePaths`` that the backward hooks selected, or with several ranks a tuple of them."""

        def of_rank(rank: int) -> SamplePaths:
            firsts = accumulate(self._index.sizes(self._index.main()), initial=0)
            batches = zip(self._main_batches(), firsts)
            return SamplePaths([each for batch, first in batches for each in batch._paths(rank, first)])

        return self._by_rank(of_rank)

    def _by_rank(self, of_rank: Callable[[int], SamplePaths]) -> SamplePaths | tuple[SamplePaths, ...]:
        ranks = self.provenance.get("rank")
        return tuple(map(of_rank, range(len(ranks)))) if isinstance(ranks, list) else of_rank(0)

    @property
    def class_names(self) -> list[str] | None:
        return self._store.json("meta/class_names") if self._store.has("meta/class_names") else None

    def _annotated(self, name: str) -> list[Any]:
        return [
            x for batch in self._main_batches() for x in batch.annotations.get(name, [None] * batch.samples)
        ]

    @property
    def labels(self) -> np.ndarray:
        """Each sample's label, or -1. Where labels are rows, those that fall short are filled up with -100."""
        given = self._annotated("labels")
        if not any(isinstance(each, list) for each in given):
            return np.array([-1 if each is None else each for each in given], np.int64)
        rows: list[Any] = [[] if each is None else np.ravel(each).tolist() for each in given]
        width = max(map(len, rows))
        return np.array([row + [IGNORED] * (width - len(row)) for row in rows], np.int64)

    @property
    def ids(self) -> list[int | str]:
        """Each sample's id, or else its position."""
        return [position if each is None else each for position, each in enumerate(self._annotated("ids"))]

    def annotate(
        self,
        *,
        labels: Any = None,
        ids: Any = None,
        thumbnails: Any = None,
        tokens: Any = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        """Give each sample of the latest batch a label, an id, a uint8 image or a list of tokens."""
        if not self._recorder:
            raise NotRecordedError("A run can only be annotated inside its effpath.record block.")
        given = {"labels": labels, "ids": ids, "thumbnails": thumbnails, "tokens": tokens}
        self._recorder.annotate({k: v for k, v in given.items() if v is not None}, class_names)

    def explaining(
        self, *, target: Any = None, against: Any = None, positions: Any = None
    ) -> AbstractContextManager[None]:
        """Ask for other paths from the calls of the model inside this block, such as those to a batch's labels.

        The arguments are those of ``extract``, and take the place of what ``record`` was given.
        """
        if not self._recorder:
            raise NotRecordedError("run.explaining only works inside the run's effpath.record block.")
        given = {"target": target, "against": against, "positions": positions}
        return self._recorder.explaining({k: v for k, v in given.items() if v is not None})

    def traced_batches(self) -> Iterator[tuple[Batch, Tracer, Any]]:
        """Each call of the model with its trace and its output, as if it had just run."""
        for batch in self._main_batches():
            if batch.part is not None:
                raise NotRecordedError(
                    f"This recording holds only calls of parts of the model, such as {batch.part!r}. Call "
                    "model(x), not model.forward(x), or pass the module that you call to effpath.record."
                )
            if batch._manifest["trace"] is None:
                raise NotRecordedError(
                    f"This recording holds only layers={self.provenance['layers']}. It lacks the op graph, the "
                    "weights and the other layers' tensors, which paths need: record again without layers=."
                )
            with self._store.checking():
                tracer, output = replay(self._store, f"{batch._group}/forward", batch._manifest["trace"])
            yield batch, tracer, output

    def close(self) -> None:
        """Close the file, and let go of the latest batch's autograd graph."""
        self._store.close()
        self._live.clear()

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recorder": None, "_live": {}, "_templates": {}}

    def __repr__(self) -> str:
        count = len(self.batches)
        head = f"Run of {self.model}: {self.samples:,} samples in {count:,} batch{'es' * (count != 1)}"
        if not count:
            return head
        rows = [("call", "type", "input", "output", "gradients"), *(self[name].summary() for name in self)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([head + " (shapes of the first)" * (count > 1), *lines])


def load_run(reader: Reader) -> Run:
    return Run(FileStore(reader), reader.count("batches"))


def recover(
    file: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, if_exists: IfExists = "error"
) -> Run:
    """Save the finished batches of a recording to ``file`` that was killed, interrupted or ran out of disk.

    They are written to ``out``, by default to ``file`` itself. The folder ``FILE.*.partial`` that they come
    from is left for you to delete.
    """
    return load_run(Reader(rebuild(file, out, if_exists)))
