"""A recording, as its user sees it: batches, and the calls in them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from effpath.capture.gradients import Live
from effpath.capture.tracer import Tracer
from effpath.core import structure
from effpath.core.errors import NotRecordedError, unknown_layer
from effpath.paths.batch import checked_annotations
from effpath.paths.sample import SamplePaths
from effpath.paths.sample_files import decode_annotations, decode_batch, encode_annotations
from effpath.recording.array_stores import ArrayStore, FileStore
from effpath.recording.calls import RecordedCall, tensor_name
from effpath.store.files import IfExists, json_array
from effpath.store.journal import rebuild
from effpath.store.reading import Reader, check_fits, require
from effpath.trace import codec
from effpath.walk.rules import RULES

if TYPE_CHECKING:
    from effpath.recording.recorder import Recorder


class Batch:
    """One call of the model. ``batch[name]`` is one layer call."""

    def __init__(self, run: Run, number: int) -> None:
        self._run, self._store, self.number = run, run._store, number
        self._group = f"batches/{number}"

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        return self._store.described(f"{self._group}/forward/manifest")

    @property
    def samples(self) -> int:
        with self._store.checking():
            check_fits(8 * (samples := int(self._manifest["samples"])), f"Batch {self.number}")
            return samples

    @property
    def names(self) -> list[str]:
        """The recorded calls, in the order in which they began."""
        with self._store.checking():
            return [name for name, call in self._manifest["calls"].items() if call["listed"]]

    def __contains__(self, name: str) -> bool:
        with self._store.checking():
            return name in self._manifest["calls"]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> RecordedCall:
        return self._run._call(name, [self])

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
    def paths(self) -> SamplePaths:
        if self._run._recorder:
            self._run._recorder.finish_walk(self.number)
        if not self._store.has(f"{self._group}/paths"):
            raise NotRecordedError(
                f"Batch {self.number} has no paths. Record with paths=True, or call effpath.extract on the run."
            )
        with self._store.checking():
            found = decode_batch(self._store, f"{self._group}/paths")
        return SamplePaths([found.annotated(self.annotations)])

    def __repr__(self) -> str:
        return f"<Batch {self.number}: {self.samples} samples, {len(self.names)} calls>"


class _Batches(Sequence[Batch]):
    def __init__(self, run: Run) -> None:
        self._run = run

    def __len__(self) -> int:
        return self._run._count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return Batch(self._run, chosen) if isinstance(chosen, int) else [Batch(self._run, i) for i in chosen]


class Run:
    """What ``record`` yields and ``load`` gives back. ``run[name]`` is one layer call, over all batches."""

    def __init__(self, store: ArrayStore, batches: int = 0) -> None:
        self._store, self._count = store, batches
        self._recorder: Recorder | None = None
        self._live: dict[str, list[Live]] = {}
        self._templates: dict[tuple[str, str], tuple[Any, Any]] = {}
        self._index: dict[str, Any] = {"names": {}, "samples": []}
        self.provenance: dict[str, Any] = store.json("meta/provenance")
        """Versions, the model's name and fingerprint, and the recording's settings."""
        self.model: str = self.provenance["model"]

    @property
    def batches(self) -> Sequence[Batch]:
        return _Batches(self)

    def _survey(self) -> dict[str, Any]:
        """The names of the calls and the size of each batch, read once."""
        for batch in self.batches[len(self._index["samples"]) :]:
            self._index["names"] |= dict.fromkeys(batch.names)
            self._index["samples"].append(batch.samples)
        return self._index

    @property
    def names(self) -> list[str]:
        """The recorded calls, in the order in which they began."""
        return list(self._survey()["names"])

    @property
    def samples(self) -> int:
        return sum(self._survey()["samples"])

    def __contains__(self, name: str) -> bool:
        return name in self._survey()["names"]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> RecordedCall:
        return self._call(name, None)

    def _call(self, name: str, batches: list[Batch] | None) -> RecordedCall:
        if not self._count:
            raise NotRecordedError(
                "The recording has no batches: the model has not been called in the block."
            )
        name = name.removesuffix("#1") if isinstance(name, str) else name
        if not any(name in batch for batch in batches or reversed(self.batches)):
            error = unknown_layer(name, batches[0].names if batches else self.names)
            if self.provenance["layers"] is not None:
                error.args = (f"{error} Only layers={self.provenance['layers']} were recorded.",)
            raise error
        return RecordedCall(self, name, batches)

    @property
    def paths(self) -> SamplePaths:
        """The paths that the backward hooks selected, over all batches."""
        found, first = [], 0
        for batch in self.batches:
            (paths,) = batch.paths.batches
            found.append(paths if "ids" in batch.annotations else paths.numbered_from(first))
            first += len(paths)
        return SamplePaths(found)

    @property
    def class_names(self) -> list[str] | None:
        return self._store.json("meta/class_names") if self._store.has("meta/class_names") else None

    @property
    def labels(self) -> np.ndarray:
        """Each sample's label, or -1."""
        return np.array(
            [x for b in self.batches for x in b.annotations.get("labels", [-1] * b.samples)], np.int64
        )

    @property
    def ids(self) -> list[int | str]:
        """Each sample's id, or else its position."""
        given = (
            each for batch in self.batches for each in batch.annotations.get("ids", [None] * batch.samples)
        )
        return [position if each is None else each for position, each in enumerate(given)]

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
        classes = self._recorder.classes
        if names := checked_annotations(0, classes, class_names=class_names).get("class_names"):  # noqa: SIM102
            if names != self.class_names:
                self._store.put("meta", {"class_names": json_array(names)})
        given = {"labels": labels, "ids": ids, "thumbnails": thumbnails, "tokens": tokens}
        if any(each is not None for each in given.values()):
            if not self._count:
                raise NotRecordedError("There is no batch to annotate yet: call the model first.")
            batch = self.batches[-1]
            merged = batch.annotations | checked_annotations(batch.samples, classes, **given)
            merged.pop("class_names", None)
            self._store.put(f"{batch._group}/annotations", encode_annotations(merged))

    def traced_batches(self) -> Iterator[tuple[Batch, Tracer, Any]]:
        """Each batch with its trace and the model's output, as if it had just run."""
        for batch in self.batches:
            with self._store.checking():
                if batch._manifest["trace"] is None:
                    raise NotRecordedError(
                        f"This recording holds only layers={self.provenance['layers']}. It lacks the op graph, the "
                        "weights and the other layers' tensors, which paths need: record again without layers=."
                    )
                tracer, output = self._replay(batch, batch._manifest["trace"])
            yield batch, tracer, output

    def _replay(self, batch: Batch, plain: dict[str, Any]) -> tuple[Tracer, Any]:
        def read(number: int) -> Tensor:
            name = f"{batch._group}/forward/{tensor_name('', 'trace', number)}"
            return self._store.tensor(name, codec.dtype_named(plain["dtypes"][number]))

        for step in plain["steps"]:
            require(step["kind"] in (*RULES, "reshape"), f"a step has the unknown kind {step['kind']!r}")
            check_fits(4 * math.prod(step["shape"]), f"Layer {step['name']!r}")
        tensor: Callable[[int], Tensor] = cache(read)
        tracer = Tracer(codec.from_json(plain, tensor))
        output = structure.from_json(plain["output"], read)
        for each, step in zip(structure.tensors(output), plain["output_steps"], strict=True):
            if step is not None:
                tracer.bind(each, tracer.trace.steps[step].output, written=True)
        return tracer, output

    def close(self) -> None:
        """Close the file, and let go of the latest batch's autograd graph."""
        self._store.close()
        self._live = {}

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recorder": None, "_live": {}, "_templates": {}}

    def __repr__(self) -> str:
        head = f"Run of {self.model}: {self.samples:,} samples in {self._count:,} batch{'es' * (self._count != 1)}"
        if not self._count:
            return head
        first = self.batches[0]
        rows = [
            ("call", "type", "input", "output", "gradients"),
            *(first[name].summary() for name in first.names),
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([head + " (shapes of the first)" * (self._count > 1), *lines])


def load_run(reader: Reader) -> Run:
    return Run(FileStore(reader), len(reader.file["batches"]) if reader.has("batches") else 0)


def recover(
    file: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, if_exists: IfExists = "error"
) -> Run:
    """Save the finished batches of a recording to ``file`` that was killed, interrupted or ran out of disk.

    They are written to ``out``, by default to ``file`` itself. The folder ``FILE.*.partial`` that they come
    from is left for you to delete.
    """
    return load_run(Reader(rebuild(file, out, if_exists)))
