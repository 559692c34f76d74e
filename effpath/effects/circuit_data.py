"""What is measured for a circuit, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from effpath.effects.reference import Reference
from effpath.effects.units import Units
from effpath.kernels.jit import Array

PORTS = ("input", "query", "key", "value")


@dataclass(frozen=True)
class CircuitSettings:
    """The model and the settings that made some circuits."""

    model: str
    fingerprint: str
    classes: int
    against: int | str | None
    """The contrast: a class, ``"rest"``, ``"runner-up"``, or ``"chosen"`` for a class given for each sample."""
    stand_in: str
    """``"baseline"``, ``"mean"`` or ``"zero"``."""
    steps: int = 1
    task: str = "classification"
    own_layers: bool = False
    """Whether ``layers=`` chose the units."""
    class_names: tuple[str, ...] | None = None
    architecture: str | None = None
    """A digest of the model's modules. Older files have none."""
    reference: Reference | None = field(default=None, compare=False, repr=False)
    rule: str = "gradient"

    def class_name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)


class Edges(NamedTuple):
    ends: Array
    """[edge, 3]: the numbers of the source, the reader and the port. Samples share this array where they can."""
    effects: Array
    complete: bool
    """Whether these are all the edges, and not only those among some nodes."""


@dataclass(frozen=True, eq=False, repr=False)
class CircuitData:
    """The fields of a ``Circuit``, which are all that its file holds."""

    units: Units
    row: Array
    """The effects of all layers, side by side."""
    settings: CircuitSettings
    score: float
    target: int | None = None
    """The class explained. In a mean, this and the next fields are ``None`` unless all samples agree."""
    against: int | None = None
    """The other class of a contrast between two."""
    predicted: int | None = None
    label: int | None = None
    position: int | None = None
    """The token whose scores are explained, for a task on tokens."""
    id: int | str | None = None
    """The id that the sample was annotated with, or else its place in the input."""
    key: int = 0
    """A digest of the sample's input, the same as its path has."""
    samples: int = 1
    edges: Edges | None = None
    by_position: Mapping[str, Array] = field(default_factory=dict)
    chosen: Array | None = None
    """The numbers of the nodes that ``top`` kept, strongest first."""
    chosen_from: str | None = None
    """The one kind of node that ``top`` chose among, if it was given one."""
