"""What a source's labels ask of the model: a class, a row of 0s and 1s, or a class at each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from effpath.core.class_indices import IGNORED
from effpath.core.messages import InputError, note, some
from effpath.sources.data.labels import UnknownLabels, is_ignored, map_labels
from effpath.sources.data.source import Source
from effpath.sources.models import LoadedModel

_TRUTHS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


@dataclass(frozen=True)
class Targets:
    #: For each row of the source, its class; or a tuple of the classes that it has, or that its words have.
    classes: Sequence[Any]
    #: One for each of the model's classes.
    names: tuple[str, ...]

    def row_of_labels(self, row: int) -> Tensor:
        return torch.zeros(len(self.names), dtype=torch.long).index_fill(
            0, torch.tensor(self.classes[row], dtype=torch.long), 1
        )

    def row_of_tags(self, row: int, places: Sequence[int | None], length: int) -> Tensor:
        """Each word's class at its place among the tokens, and none on the others."""
        tags = torch.full((length,), IGNORED)
        for place, tag in zip(places, self.classes[row]):
            if place is not None:
                tags[place] = tag
        return tags


def read_targets(
    path: object,
    source: Source,
    model: LoadedModel,
    count: int,
    given: Mapping[Any, str | int] | None,
    rows: Sequence[int],
) -> Targets:
    """Map the labels to the model's ``count`` classes, and show the mapping for the ``rows`` that are used."""
    assert source.labels is not None
    task = model.task
    lists = [label if isinstance(label, tuple) else (label,) for label in source.labels]
    if task == "multi-label" and (marked := _marked(path, source, lists, count)) is not None:
        note(f"Labels are rows of 0s and 1s, with the model's {count} classes in order.")
        return Targets(marked, model.class_names or source.label_columns or tuple(map(str, range(count))))
    spellings = {label for labels in lists for label in labels}
    untagged = {label: IGNORED for label in spellings if task == "tokens" and is_ignored(label)}
    try:
        mapping = map_labels(
            list(spellings - untagged.keys()),
            count=count,
            names=model.class_names,
            ids=model.class_ids,
            given=given,
            folders=source.folders,
            indices=source.indices,
        )
    except UnknownLabels as error:
        place = source.place(next(row for row, labels in enumerate(lists) if error.label in labels))
        raise UnknownLabels(f"{path}, {place}: {error}", error.label) from None
    used = [label for row in rows for label in lists[row] if label not in untagged]
    if not (source.indices and mapping.how == "by index"):
        note(mapping.describe(used, "words" if task == "tokens" else "samples"))
    classes = mapping.classes | untagged
    found = [tuple(classes[label] for label in labels) for labels in lists]
    return Targets([each[0] for each in found] if task == "classification" else found, mapping.names)


def _marked(
    path: object, source: Source, lists: list[tuple[str, ...]], count: int
) -> list[tuple[int, ...]] | None:
    """The classes that rows of 0s and 1s mark, or None if the labels are lists of classes."""
    wrong = [row for row, labels in enumerate(lists) if len(labels) != count or not _all_truths(labels)]
    if not wrong:
        return [tuple(i for i, label in enumerate(labels) if _TRUTHS[label.lower()]) for labels in lists]
    if source.label_columns or any(len(set(each)) < len(each) and _all_truths(each) for each in lists):
        raise InputError(
            f"{path}, {source.place(wrong[0])} has the labels {some(lists[wrong[0]], 10)}. "
            f"Give a 0 or a 1 for each of the model's {count} classes."
        )
    return None


def _all_truths(labels: tuple[str, ...]) -> bool:
    return all(label.lower() in _TRUTHS for label in labels)
