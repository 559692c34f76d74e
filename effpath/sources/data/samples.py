"""A source and a model's preprocessing as a map-style data set, and its batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from effpath.core.class_indices import IGNORED
from effpath.core.messages import InputError, warn
from effpath.core.threads import in_threads
from effpath.sources.data.source import Source, Unreadable
from effpath.sources.data.targets import Targets
from effpath.sources.models.loaded import first_input, shape_of
from effpath.sources.models.preprocessing import Preprocessed, Preprocessing, Raw


@dataclass(frozen=True)
class Sample:
    id: str
    #: A class, or a row: of 0s and 1s, or with a class for each token.
    label: torch.Tensor | None
    x: Preprocessed | None
    #: Why there is no ``x``.
    problem: str = ""
    #: Its row of the source.
    row: int = 0


@dataclass(frozen=True)
class LoadedBatch:
    #: None if no sample of the batch could be read.
    x: Preprocessed | None
    labels: torch.Tensor | None
    ids: list[str]
    skipped: list[Sample]
    rows: Sequence[int] = ()


@dataclass(frozen=True)
class Samples(Dataset[Sample]):
    source: Source
    preprocessing: Preprocessing
    #: The rows of the source that are used.
    rows: Sequence[int]
    task: str = "classification"
    targets: Targets | None = None
    #: For a language model, each row's answer, and whether it is put after the prompt.
    answers: Sequence[Any] | None = None
    answered: bool = False
    #: The unreadable samples that have had their warning.
    named: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row = self.rows[index]
        try:
            raw = self.source.read(row)
        except Unreadable as problem:
            return Sample(self.source.ids[row], None, None, str(problem))
        x, label = self._answered(row, raw) if self.answered else (self.preprocessing(raw), None)
        return Sample(self.source.ids[row], self._label(row, raw, x) if label is None else label, x, row=row)

    @property
    def labelled(self) -> bool:
        """A text is its own label for a model that continues it. An encoder-decoder needs answers."""
        tokenizer = self.preprocessing.tokenizer
        continues = self.task == "next-token" and not (tokenizer and tokenizer.decoder_start)
        return self.targets is not None or self.answered or continues

    def with_answers(self, labels: Sequence[Any]) -> "Samples":
        """Rows of labels that come with token ids are Hugging Face's, and already say which tokens count."""
        if isinstance(labels[0], list) and isinstance(self.source.read(0), torch.Tensor | dict):
            return replace(self, answers=labels, answered=True)
        return replace(self, answers=[[each] if isinstance(each, int) else each for each in labels])

    def _answered(self, row: int, raw: Any) -> tuple[Preprocessed, torch.Tensor]:
        assert self.answers is not None and self.source.labels is not None
        tokenizer, answer = self.preprocessing.tokenizer, self.answers[row]
        if not isinstance(raw, torch.Tensor | dict) and tokenizer is not None:
            if not answer:
                raise InputError(
                    f"The prompt of {self.source.place(row)} has no answer. Fill it in, or remove it."
                )
            return tokenizer.answered(raw, tokenizer.continuation(raw, answer))
        x, rows = self.preprocessing(raw), isinstance(self.source.labels[row], list)
        if rows and len(answer) == len(_predicted(x)):
            return x, torch.tensor(answer)
        raise InputError(
            "Answers need prompts that are texts, and the model's tokenizer. With token ids, give labels of "
            "the same shape, with -100 where there is none."
        )

    def stack(self, xs: Sequence[Any], tokens: int = 0) -> Preprocessed:
        x = self.preprocessing.stack(xs, tokens)
        return {**x, **self.source.shared} if isinstance(x, dict) else x

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """Pillow releases the GIL, so files are decoded in threads. A user's function may not allow that."""
        threads = self.source.folders and self.preprocessing.function is None
        return in_threads(self.__getitem__, indices, threads)

    def _label(self, row: int, raw: Raw, x: Preprocessed) -> torch.Tensor | None:
        if self.task == "next-token":
            return _predicted(x) if self.labelled else None
        if self.targets is None:
            return None
        if self.task == "multi-label":
            return self.targets.row_of_labels(row)
        if self.task == "tokens":
            tokenizer, length = self.preprocessing.tokenizer, len(first_input(x))
            places = tokenizer.first_tokens(raw[0]) if tokenizer and isinstance(raw, tuple) else range(length)
            return self.targets.row_of_tags(row, places, length)
        return torch.tensor(self.targets.classes[row])

    def drawn(self, count: int) -> "Samples":
        """At most ``count`` samples, drawn with a fixed seed: the first ones may all be of one class."""
        chosen = np.sort(np.random.default_rng(0).permutation(len(self))[:count])
        return replace(self, rows=[self.rows[index] for index in chosen.tolist()])

    def whole(self) -> LoadedBatch:
        """All as one batch."""
        self.name_skipped(batch := self.collate(self.__getitems__(range(len(self)))))
        return batch

    def name_skipped(self, batch: LoadedBatch) -> None:
        for sample in batch.skipped:
            if sample.id not in self.named:
                self.named.add(sample.id)
                warn(f"leaving out {sample.id}: {sample.problem}.")

    def collate(self, samples: Sequence[Sample]) -> LoadedBatch:
        good = [sample for sample in samples if sample.x is not None]
        if good and not self.preprocessing.pads(good[0].x):
            for sample in good:
                _check_same_shape(good[0], sample)
        return LoadedBatch(
            x=self.stack([sample.x for sample in good]) if good else None,
            labels=_stacked([sample.label for sample in good if sample.label is not None]),
            ids=[sample.id for sample in good],
            skipped=[sample for sample in samples if sample.x is None],
            rows=[sample.row for sample in good],
        )


def _stacked(labels: list[torch.Tensor]) -> torch.Tensor | None:
    if not labels:
        return None
    return pad_sequence(labels, True, IGNORED) if labels[0].ndim else torch.stack(labels)


def _check_same_shape(first: Sample, other: Sample) -> None:
    if shape_of(first.x) != shape_of(other.x):
        raise InputError(
            f"{other.id} has shape {shape_of(other.x)}, but {first.id} has {shape_of(first.x)}. "
            "Make them alike with resize= or preprocess=."
        )


def _predicted(x: Preprocessed) -> torch.Tensor:
    """The tokens that a language model's scores are for, with -100 for padding."""
    if isinstance(x, torch.Tensor):
        return x
    side = "decoder_" if "decoder_input_ids" in x else ""
    ids, mask = x.get(f"{side}input_ids", first_input(x)), x.get(f"{side}attention_mask")
    return ids if mask is None else ids.masked_fill(mask == 0, IGNORED)
