"""From the command line's data options to samples that a model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from effpath.core.messages import InputError
from effpath.paths.batch import STANDING_ALONE
from effpath.sources.data.arrays import is_array_file, read_arrays
from effpath.sources.data.images import read_folder
from effpath.sources.data.samples import LoadedBatch, Sample, Samples
from effpath.sources.data.source import Source
from effpath.sources.data.tables import CSV_SUFFIXES, JSON_SUFFIXES, read_table
from effpath.sources.data.targets import read_targets
from effpath.sources.models import LoadedModel

__all__ = ["Data", "load_data"]

_TRIES_FOR_A_FIRST_SAMPLE = 100


@dataclass(frozen=True)
class Data:
    path: Path
    samples: Samples
    #: One for each of the model's classes.
    class_names: tuple[str, ...]

    @property
    def labelled(self) -> bool:
        return self.samples.targets is not None or self.samples.task == "next-token"

    def drawn(self, count: int) -> "Data":
        return replace(self, samples=self.samples.drawn(count))

    def without(self, other: "Data") -> "Data":
        taken = set(other.samples.rows)
        return self._with_rows([row for row in self.samples.rows if row not in taken])

    def of_class(self, *classes: int) -> "Data":
        targets = self.samples.targets
        assert targets is not None
        return self._with_rows([row for row in self.samples.rows if targets.classes[row] in classes])

    def _with_rows(self, rows: list[int]) -> "Data":
        return replace(self, samples=replace(self.samples, rows=rows))

    def shown(self, batch: LoadedBatch) -> dict[str, Any]:
        """What a report shows of each sample."""
        assert batch.x is not None
        preprocessing = self.samples.preprocessing
        thumbnails, tokens = preprocessing.thumbnails(batch.x), preprocessing.tokens(batch.x)
        return {"ids": batch.ids, "thumbnails": thumbnails, "tokens": tokens}

    def annotations(self, batch: LoadedBatch, *, shown: bool = True) -> dict[str, Any]:
        about = self.shown(batch) if shown else {"ids": batch.ids}
        return about | {"labels": batch.labels, "class_names": self.class_names}


def load_data(
    path: Path,
    model: LoadedModel,
    *,
    inputs: Sequence[str] = (),
    labels: str | None = None,
    label_map: Mapping[str, str] | None = None,
    limit: int | None = None,
    labelled: bool = True,
    order: Sequence[str] = (),
) -> Data:
    """Open the data, try the model on it, and map and show its labels. The keywords are the options."""
    preprocessing = model.preprocessing
    source = _open(path, model, inputs, labels, order)
    samples = Samples(source, preprocessing, range(len(source.ids)), model.task)
    samples = samples if limit is None else samples.drawn(limit)
    model, count = model.tried_on(preprocessing.stack([_first(path, samples).x]))
    if source.labels is None or not labelled or model.task in ("regression", "next-token"):
        return Data(path, samples, model.class_names or tuple(map(str, range(count))))
    targets = read_targets(path, source, model, count, label_map, samples.rows)
    return Data(path, replace(samples, targets=targets), targets.names)


def _open(
    path: Path, model: LoadedModel, inputs: Sequence[str], labels: str | None, order: Sequence[str]
) -> Source:
    preprocessing, task = model.preprocessing, model.task
    if path.is_dir():
        if inputs or labels:
            raise InputError(
                f"{path} is a folder, whose labels are its folders' names. Leave out inputs= and labels=."
            )
        return read_folder(path)
    if is_array_file(path):
        pictures = not preprocessing.reads_sequences
        return read_arrays(path, inputs=inputs, labels=labels, pictures=pictures, task=task)
    if path.suffix.lower() in CSV_SUFFIXES + JSON_SUFFIXES or task == "tokens":
        names = model.class_names if task in STANDING_ALONE else None
        text = preprocessing.tokenizer is not None
        return read_table(
            path, inputs=inputs, labels=labels, text=text, task=task, class_names=names or (), order=order
        )
    raise InputError(
        f"The kind of data in {path} cannot be told from its name. "
        "Give a folder of pictures, or an .npz, .npy, IDX, .csv, .tsv or .jsonl file."
    )


def _first(path: Path, samples: Samples) -> Sample:
    tries = min(len(samples), _TRIES_FOR_A_FIRST_SAMPLE)
    for index in range(tries):
        if (sample := samples[index]).x is not None:
            return sample
    raise InputError(
        f"None of the first {tries} samples of {path} can be read. For {sample.id}: {sample.problem}."
    )
