"""A source and a model's preprocessing as a map-style data set, and its batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from effpath.cli.data.source import Source, Unreadable
from effpath.cli.messages import InputError, warn
from effpath.cli.models.preprocessing import Preprocessed, Preprocessing


@dataclass(frozen=True)
class Sample:
    id: str
    label: int | None
    x: Preprocessed | None
    #: Why there is no ``x``.
    problem: str = ""


@dataclass(frozen=True)
class Batch:
    #: None if no sample of the batch could be read.
    x: Preprocessed | None
    labels: torch.Tensor | None
    ids: list[str]
    skipped: list[Sample]


@dataclass(frozen=True)
class Samples(Dataset[Sample]):
    source: Source
    preprocessing: Preprocessing
    #: The rows of the source that are used.
    rows: Sequence[int]
    #: The model's class for each of the source's labels.
    classes: dict[str, int] | None = None
    #: The unreadable samples that have had their warning.
    named: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row, labels = self.rows[index], self.source.labels
        label = self.classes[labels[row]] if self.classes and labels else None
        try:
            return Sample(self.source.ids[row], label, self.preprocessing(self.source.read(row)))
        except Unreadable as problem:
            return Sample(self.source.ids[row], label, None, str(problem))

    def drawn(self, count: int) -> "Samples":
        """At most ``count`` samples, drawn with a fixed seed: the first ones may all be of one class."""
        chosen = np.sort(np.random.default_rng(0).permutation(len(self))[:count])
        return replace(self, rows=[self.rows[index] for index in chosen.tolist()])

    def name_skipped(self, batch: Batch) -> None:
        for sample in batch.skipped:
            if sample.id not in self.named:
                self.named.add(sample.id)
                warn(f"leaving out {sample.id}: {sample.problem}.")

    def collate(self, samples: Sequence[Sample]) -> Batch:
        good = [sample for sample in samples if sample.x is not None]
        if self.preprocessing.tokenizer is None:
            for sample in good:
                _check_same_shape(good[0], sample)
        return Batch(
            x=self.preprocessing.stack([sample.x for sample in good]) if good else None,
            labels=torch.tensor([sample.label for sample in good]) if self.classes else None,
            ids=[sample.id for sample in good],
            skipped=[sample for sample in samples if sample.x is None],
        )


def _check_same_shape(first: Sample, other: Sample) -> None:
    if _shape(first.x) != _shape(other.x):
        raise InputError(
            f"{other.id} has shape {_shape(other.x)}, but {first.id} has {_shape(first.x)}. "
            "Make them alike with --resize or --preprocess."
        )


def _shape(x: Any) -> object:
    return list(x.shape) if isinstance(x, torch.Tensor) else {key: _shape(value) for key, value in x.items()}
