"""What every result offers, whether it holds paths or circuits, and whether it is by sample or by class."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

import numpy as np

from effpath.kernels.jit import Array
from effpath.store.files import FilePath, IfExists

Member = TypeVar("Member")


class Result:
    """Something that can be saved, and that knows which model and settings made it."""

    @property
    @abstractmethod
    def origins(self) -> Sequence[Any]:
        """The model and the settings behind each of its parts, which ``check_together`` compares."""

    @abstractmethod
    def save(self, file: FilePath, *, if_exists: IfExists = "error") -> None:
        """Write it to HDF5. An existing file is refused, or with ``"replace"`` swapped for a whole one."""

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return next(filter(None, (each.class_names for each in self.origins)), None)

    @property
    def task(self) -> str:
        return self.origins[0].task if self.origins else "classification"

    def close(self) -> None:
        """Close the file that it is read from, if one is open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BySample(Result, Sequence[Member]):
    """A result for each sample. Index it with a number, a slice, a list of numbers or a mask; join with ``+``."""

    noun: str
    """What one member is called."""

    @classmethod
    @abstractmethod
    def of(cls, members: Any) -> Self:
        """From any iterable of members."""

    @abstractmethod
    def _member(self, number: int) -> Member: ...

    @abstractmethod
    def column(self, name: str) -> Array:
        """One fact about each sample. A class or a position that it lacks is -1."""

    @overload
    def __getitem__(self, index: int) -> Member: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Self: ...
    def __getitem__(self, index: Any) -> Member | Self:
        if isinstance(index, slice) or np.ndim(index):
            chosen = np.arange(len(self))[index if isinstance(index, slice | list) else np.asarray(index)]
            return self.of(map(self._member, chosen.tolist()))
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no {self.noun} {index} among {len(self)}.")
        return self._member(int(index) % len(self))

    def __add__(self, other: Iterable[Member]) -> Self:
        return self.of([*self, *self.of(other)])

    def __radd__(self, other: Iterable[Member]) -> Self:
        return self.of(other) + self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self) | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other))  # type: ignore[arg-type, call-overload]

    @property
    def targets(self) -> Array:
        return self.column("target")

    @property
    def predicted(self) -> Array:
        return self.column("predicted")

    @property
    def labels(self) -> Array:
        """-1 where a sample has none."""
        return self.column("label")

    @property
    def scores(self) -> Array:
        return self.column("score")

    @property
    def positions(self) -> Array:
        """-1 where no one token is explained."""
        return self.column("position")

    @property
    def ids(self) -> list[int | str]:
        return self.column("id").tolist()


class ByClass(Result, Mapping[Any, Member]):
    """A result for each class or group. A class is found by its number or its name."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Each class's name, in the order of the rows of every measure."""

    @property
    @abstractmethod
    def samples(self) -> Array:
        """How many samples each class counted."""

    @property
    def against(self) -> int | str | None:
        """The contrast that is explained, or ``None`` for plain logits."""
        return self.origins[0].against if self.origins else None
