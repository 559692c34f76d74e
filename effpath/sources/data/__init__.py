"""``load_data``: from a path, or samples in memory, to batches that a model can take."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Generator, Tensor, nn
from torch.utils.data import DataLoader

from effpath.core.messages import InputError
from effpath.paths.batch import STANDING_ALONE
from effpath.sources.data.arrays import is_array_file, read_arrays
from effpath.sources.data.images import SUFFIXES, read_folder, read_pictures
from effpath.sources.data.memory import read_memory
from effpath.sources.data.samples import LoadedBatch, Sample, Samples
from effpath.sources.data.source import Source
from effpath.sources.data.tables import CSV_SUFFIXES, JSON_SUFFIXES, Columns, read_table
from effpath.sources.data.targets import read_targets
from effpath.sources.models import LoadedModel, load_model
from effpath.sources.models.preprocessing import Preprocessed

__all__ = ["Data", "load_data"]

_TRIES_FOR_A_FIRST_SAMPLE = 100
_FILE_SUFFIXES = (
    *SUFFIXES,
    *CSV_SUFFIXES,
    *JSON_SUFFIXES,
    ".npy",
    ".npz",
    ".json",
    ".conll",
    ".parquet",
    ".h5",
)
_PATH = re.compile(r"(\.{1,2}|~|[A-Za-z]:)?[/\\]\w.*|[\w.~-]+([/\\][\w.-]*)+|[\w-]+\.[a-z]\w{1,4}")


@dataclass(frozen=True, repr=False)
class Data:
    """What ``load_data`` gives: a loader of ``(x, labels or None, {"ids", "thumbnails", "tokens"})``.

    As for any loader, its length counts batches. ``len(data.samples)`` counts samples.
    """

    #: None for samples that were in memory.
    path: Path | None
    samples: Samples
    #: One for each of the model's classes.
    class_names: tuple[str, ...]
    batch_size: int = 16
    workers: int = 0

    def __repr__(self) -> str:
        count, labels = len(self.samples), "with labels" if self.labelled else "without labels"
        labels = "with answers" if self.samples.answers else labels
        return (
            f"<Data: {count:,} sample{'s' * (count != 1)} from {self.name}, {labels}; "
            f"{self.task}, {len(self.class_names):,} classes, batches of {self.batch_size}>"
        )

    def __len__(self) -> int:
        return -(-len(self.samples) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Preprocessed | None, Tensor | None, dict[str, Any]]]:
        return ((batch.x, batch.labels, self.shown(batch)) for batch in self.batches())

    def batches(self) -> Iterator[LoadedBatch]:
        """Samples that cannot be read are left out with a warning, and so is a batch that has no others."""
        samples = self.samples
        # A generator of its own keeps the loader from drawing on the caller's random numbers.
        options: dict[str, Any] = {"num_workers": self.workers, "generator": Generator()}
        for batch in DataLoader(samples, self.batch_size, collate_fn=samples.collate, **options):
            samples.name_skipped(batch)
            if batch.x is not None:
                yield batch

    @property
    def name(self) -> str:
        return "memory" if self.path is None else str(self.path)

    @property
    def task(self) -> str:
        return self.samples.task

    @property
    def labelled(self) -> bool:
        return self.samples.labelled

    @property
    def prompts(self) -> list[Any]:
        """Each sample's text, pair of texts or messages, for data that is text."""
        return [self.samples.source.read(row) for row in self.samples.rows]

    @property
    def answers(self) -> list[Any] | None:
        """For a language model, each prompt's own answer: a text, or token ids."""
        samples = self.samples
        return None if samples.answers is None else [samples.answers[row] for row in samples.rows]

    def answered(self) -> "Data":
        """With each answer after its prompt, and labels on the answer's tokens alone. Without answers, itself."""
        return replace(self, samples=replace(self.samples, answered=self.samples.answers is not None))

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
        given = {key: [each[row] for row in batch.rows] for key, each in self.samples.source.shown.items()}
        return {"ids": batch.ids, "thumbnails": thumbnails, "tokens": tokens} | given

    def annotations(self, batch: LoadedBatch, *, shown: bool = True) -> dict[str, Any]:
        about = self.shown(batch) if shown else {"ids": batch.ids}
        return about | {"labels": batch.labels, "class_names": self.class_names}


def load_data(
    data: Any,
    model: str | nn.Module | LoadedModel,
    *,
    inputs: str | Sequence[str] = (),
    labels: str | os.PathLike[str] | None = None,
    label_map: Mapping[Any, str | int] | None = None,
    limit: int | None = None,
    batch_size: int = 16,
    workers: int = 0,
    labelled: bool = True,
    order: Sequence[str] = (),
) -> Data:
    """Samples as the model takes them, with their labels as its classes. Every function takes the result as a loader.

    Args:
        data: A folder of pictures, or a file of a picture, arrays or a table. A text, a chat or a PIL image, or a
            list of them. An array or a data frame, which is read as its file would be. A tensor or a mapping of
            keywords, which goes to the model as it is. ``(x, y)`` of any that are in memory. A data set or a
            loader, which is read once and held. A ``Data`` is returned as it is.
        model: As for ``load_model``. It is tried on one sample, so that data which does not fit fails here.
        inputs, labels: The columns or arrays that hold them, where their names do not tell.
        label_map: The model's class, by name or index, for labels that do not say it themselves.
        limit: Use this many samples, drawn with a fixed seed.
        batch_size, workers: As for a ``DataLoader``.
        labelled: Whether to read the labels.
        order: Feature columns in the order of an earlier table, which holds for this one if it has the same.
    """
    for name, count in {"limit": limit, "batch_size": batch_size}.items():
        if count is not None and count < 1:
            raise InputError(f"{name}= must be at least 1, not {count}.")
    if isinstance(data, Data):
        return data if limit is None else data.drawn(limit)
    model = load_model(model)
    columns = Columns(
        inputs=[inputs] if isinstance(inputs, str) else inputs,
        labels=None if labels is None else os.fspath(labels),
        text=model.tokenizer is not None,
        task=model.task,
        class_names=(model.class_names or ()) if model.task in STANDING_ALONE else (),
        order=order,
    )
    path = _as_path(data, model)
    source = read_memory(data, model, columns, limit) if path is None else _open(path, model, columns)
    samples = Samples(source, model.preprocessing, range(len(source.ids)), model.task)
    samples = samples if limit is None else samples.drawn(limit)
    model, count = model.tried_on(samples.stack([_first(path or "the data", samples).x]))
    names = model.class_names or tuple(map(str, range(count)))
    if source.labels is not None and labelled and model.task == "next-token":
        samples = samples.with_answers(source.labels)
    elif source.labels is not None and labelled and model.task != "regression":
        targets = read_targets(path or "The data", source, model, count, label_map, samples.rows)
        samples, names = replace(samples, targets=targets), targets.names
    return Data(path, samples, names, batch_size, workers)


def _as_path(data: Any, model: LoadedModel) -> Path | None:
    """A string is a text only if the model may read text, and it does not look like a path."""
    if not isinstance(data, str | os.PathLike):
        return None
    name, reads_text = os.path.expanduser(data), model.tokenizer is not None
    may_be_text = isinstance(data, str) and (reads_text or model.preprocessing.function is not None)
    like_path = _PATH.fullmatch(name) or ("\n" not in name and name.lower().endswith(_FILE_SUFFIXES))
    if os.path.isfile(name) or (os.path.exists(name) and (like_path or not (may_be_text and reads_text))):
        return Path(name)
    if may_be_text and not like_path:
        return None
    if may_be_text:
        raise InputError(f"There is no file or folder {name}. If that is a text, put it in a list.")
    hint = " As a text it would need a tokenizer, and none was found for the model." * (not like_path)
    raise InputError(f"There is no file or folder {name!r}.{hint}")


def _open(path: Path, model: LoadedModel, columns: Columns) -> Source:
    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        if columns.inputs or columns.labels:
            raise InputError(
                "The labels of pictures are their folders' names. Leave out inputs= and labels=."
            )
        return read_folder(path) if path.is_dir() else read_pictures([path])
    if is_array_file(path):
        pictures = not model.preprocessing.reads_sequences
        return read_arrays(
            path, inputs=columns.inputs, labels=columns.labels, pictures=pictures, task=model.task
        )
    if path.suffix.lower() in CSV_SUFFIXES + JSON_SUFFIXES or model.task == "tokens":
        return read_table(path, columns)
    raise InputError(
        f"The kind of data in {path} cannot be told from its name. "
        "Give a folder of pictures, or an .npz, .npy, IDX, .csv, .tsv or .jsonl file."
    )


def _first(name: object, samples: Samples) -> Sample:
    tries = min(len(samples), _TRIES_FOR_A_FIRST_SAMPLE)
    for index in range(tries):
        if (sample := samples[index]).x is not None:
            return sample
    which = "No sample" if tries == len(samples) else f"None of the first {tries} samples"
    raise InputError(f"{which} of {name} can be read. For {sample.id}: {sample.problem}.")
