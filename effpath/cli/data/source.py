"""What every reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from effpath.cli.models.preprocessing import Raw

#: Names that a column or an array of labels goes by, in lower case.
LABEL_NAMES = ("label", "labels", "class", "classes", "target", "targets", "y", "category", "sentiment")


class Unreadable(Exception):
    """One sample cannot be used. It is named and left out, and the work goes on."""


@dataclass(frozen=True)
class Source:
    ids: Sequence[str]
    read: Callable[[int], Raw]
    #: Each sample's label as the data spells it, or None for data without labels.
    labels: Sequence[str] | None
    #: Whether the labels are the names of folders, which training scripts number in plain string order.
    folders: bool = False
