"""A recording, as its user sees it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from effpath.capture.tracer import Tracer
from effpath.core.class_indices import IGNORED
from effpath.core.errors import NotRecordedError
from effpath.core.fingerprints import ModelId
from effpath.paths.sample import SamplePaths
from effpath.recording.array_stores import FileStore
from effpath.recording.batch import Batch, Batches
from effpath.recording.calls import RecordedCall
from effpath.recording.contents import Contents, first_call
from effpath.recording.stored_trace import read_trace
from effpath.store.files import IfExists
from effpath.store.reading import Reader
from effpath.store.recovery import rebuild


class Run:
    """What ``record`` yields and ``load`` gives back. ``run[name]`` is one layer call, over all batches."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.provenance: dict[str, Any] = contents.provenance
        """Versions, the model's name and fingerprint, and the recording's settings."""
        self.model: str = self.provenance["model"]

    @property
    def batches(self) -> Sequence[Batch]:
        return Batches(self._contents)

    def model_id(self, batch: Batch) -> ModelId:
        """The model, with the weights that it had for one batch."""
        return ModelId(self.model, str(batch.fingerprint), self.provenance.get("architecture"))

    def _main_batches(self) -> Iterator[Batch]:
        return (Batch(self._contents, number) for number in self._contents.index.main())

    @property
    def names(self) -> list[str]:
        """The recorded calls, in the order in which they began."""
        return list(self._contents.index.names())

    @property
    def samples(self) -> int:
        return sum(self._contents.index.sizes(self._contents.index.main()))

    def __contains__(self, name: str) -> bool:
        return first_call(name) in self._contents.index.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> RecordedCall:
        if not self.batches:
            raise NotRecordedError(
                "The recording has no batches: the model has not been called in the block."
            )
        if name not in self.batches[-1] and not self._contents.index.spanned_by(first_call(name)):
            raise self._contents.unknown(name, self.names)
        return RecordedCall(self._contents, first_call(name))

    @property
    def paths(self) -> Any:
        """The ``SamplePaths`` that the backward hooks selected, or with several ranks a tuple of them."""

        def of_rank(rank: int) -> SamplePaths:
            firsts = accumulate(self._contents.index.sizes(self._contents.index.main()), initial=0)
            batches = zip(self._main_batches(), firsts)
            return SamplePaths([each for batch, first in batches for each in batch._paths(rank, first)])

        return self._contents.by_rank(of_rank)

    @property
    def class_names(self) -> list[str] | None:
        return self._contents.class_names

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
        if not self._contents.recorder:
            raise NotRecordedError("A run can only be annotated inside its effpath.record block.")
        given = {"labels": labels, "ids": ids, "thumbnails": thumbnails, "tokens": tokens}
        self._contents.recorder.annotate({k: v for k, v in given.items() if v is not None}, class_names)

    def explaining(
        self, *, target: Any = None, against: Any = None, positions: Any = None
    ) -> AbstractContextManager[None]:
        """Ask for other paths from the calls of the model inside this block, such as those to a batch's labels.

        The arguments are those of ``extract``, and take the place of what ``record`` was given.
        """
        if not self._contents.recorder:
            raise NotRecordedError("run.explaining only works inside the run's effpath.record block.")
        given = {"target": target, "against": against, "positions": positions}
        return self._contents.recorder.explaining({k: v for k, v in given.items() if v is not None})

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
            with self._contents.store.checking():
                tracer, output = read_trace(
                    self._contents.store, f"{batch._group}/forward", batch._manifest["trace"]
                )
            inputs = tracer.trace.inputs
            if len(inputs) > 1 and "arguments" not in inputs[0].step.args and "" in batch:  # an older file
                given = batch[""].input
                keys = (
                    [key for key, each in given.items() if isinstance(each, Tensor)]
                    if isinstance(given, dict)
                    else []
                )
                for key, value in zip(keys, inputs) if len(keys) == len(inputs) else ():
                    value.step.args["arguments"] = [str(key)]
            yield batch, tracer, output

    def close(self) -> None:
        """Close the file, and let go of the latest batch's autograd graph."""
        self._contents.store.close()
        self._contents.live.clear()

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
    return Run(Contents(FileStore(reader), reader.count("batches")))


def recover(
    file: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, if_exists: IfExists = "error"
) -> Run:
    """Save the finished batches of a recording to ``file`` that was killed, interrupted or ran out of disk.

    They are written to ``out``, by default to ``file`` itself. The folder ``FILE.*.partial`` that they come
    from is left for you to delete.
    """
    return load_run(Reader(rebuild(file, out, if_exists)))
