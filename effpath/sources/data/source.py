"""What every reader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from effpath.sources.models.preprocessing import Raw

#: Names that a column or an array of labels goes by, in lower case.
LABEL_NAMES = ("label", "labels", "class", "classes", "target", "targets", "y", "category", "sentiment")


class Unreadable(Exception):
    """One sample cannot be used. It is named and left out, and the work goes on."""


@dataclass(frozen=True)
class Source:
    ids: Sequence[str]
    read: Callable[[int], Raw]
    #: Each sample's label as the data spells it: a string, or a tuple of them for several labels or for
    #: one on each word. None for data without labels.
    labels: Sequence[Any] | None
    #: Whether the labels are the names of folders, which training scripts number in plain string order.
    folders: bool = False
    #: The line on which each sample starts, in a text file.
    lines: Sequence[int] | None = None
    #: The names of the columns, where each label has a column of 0s and 1s.
    label_columns: tuple[str, ...] | None = None
    #: The names of the columns that a table's features come from, in order.
    feature_columns: tuple[str, ...] = ()
    #: Whether the labels are numbers from Python, which are indices whatever the classes are called.
    indices: bool = False
    #: The model's keywords that belong to no sample.
    shared: Mapping[str, Any] = field(default_factory=dict)
    #: The ``thumbnails`` or ``tokens`` of each sample, where a loader gave its own.
    shown: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def place(self, row: int) -> str:
        return f"line {self.lines[row]}" if self.lines else f"sample {self.ids[row]}"
