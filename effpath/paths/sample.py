"""The path of one sample, and sequences of them."""

from __future__ import annotations

import bisect
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from effpath.core.errors import NotRecordedError
from effpath.core.selection import Selection
from effpath.kernels.jit import Array
from effpath.paths import relevance
from effpath.paths.batch import LayerPaths, Origin, PathBatch, checked_annotations
from effpath.paths.class_path import ClassPath, Combinable
from effpath.paths.flow import Flow
from effpath.paths.layers import EDGE_UNIT, UNITS, Layers, Level
from effpath.paths.results import BySample, Result
from effpath.paths.sample_files import save_batches
from effpath.paths.tally import Tally, tally_batch
from effpath.paths.unit_layers import unit_layers
from effpath.store.files import IfExists
from effpath.trace.graph import ENDS

if TYPE_CHECKING:
    import pandas as pd

_NOUNS = {"regression": "output", "multi-label": "label", "next-token": "token"}


def _alike(first: Array, second: Array) -> bool:
    """Torch rounds differently in batches of another size, which makes no other path."""
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-5, atol=1e-6)


class SamplePath(Combinable, Result):
    """The neurons, synapses and weights that carry one score of one sample."""

    def __init__(self, batch: PathBatch, row: int) -> None:
        self.batch, self.row, self.layer_table = batch, row, batch.layers

    @property
    def target(self) -> int:
        """The class that the path explains."""
        return int(self.batch.samples.target[self.row])

    @property
    def predicted(self) -> int:
        return int(self.batch.samples.predicted[self.row])

    @property
    def logit(self) -> float:
        """The target's own output, before any closing softmax or sigmoid."""
        return float(self.batch.samples.logit[self.row])

    @property
    def score(self) -> float:
        """The number that the path explains: the logit, a difference of two, or the log odds."""
        return float(self.batch.samples.score[self.row])

    @property
    def against(self) -> int | str | None:
        """The class that the target is set against, ``"rest"``, or ``None`` for the logit alone."""
        other = int(self.batch.samples.against[self.row])
        return self.batch.origin.against if other < 0 else other

    @property
    def direction(self) -> int:
        """+1 if the path shows what raised its score, and -1 if it shows what lowered it."""
        return int(self.batch.directions[self.row])

    @property
    def position(self) -> int | None:
        """The token that the path explains, for a task on tokens."""
        position = int(self.batch.samples.position[self.row])
        return None if position < 0 else position

    @property
    def explains(self) -> str:
        """The question that the path answers, in words."""
        origin, against = self.batch.origin, self.against
        noun = "neuron" if origin.start is not None else _NOUNS.get(origin.task, "class")

        def named(index: int) -> str:
            return origin.class_name(index) if origin.class_names else f"{noun} {index}"

        what = named(self.target) + ("" if origin.start is None else f" of {origin.start}")
        if against is not None:
            what += f" rather than {named(against) if isinstance(against, int) else 'the rest'}"
        if self.position is not None:
            what += f" {'after' if origin.task == 'next-token' else 'at'} position {self.position}"
        if against is not None:
            return what if self.direction > 0 else f"what spoke against {what}"
        return f"what {'raised' if self.direction > 0 else 'lowered'} {what}"

    @property
    def label(self) -> int | None:
        label = int(self.batch.samples.label[self.row])
        return None if label < 0 else label

    @property
    def id(self) -> int | str:
        """The id that the sample was annotated with, or else its position in the input."""
        return self.batch.samples.id[self.row]

    @property
    def key(self) -> int:
        """A digest of the sample's input, the same as its circuit has."""
        return int(self.batch.samples.key[self.row])

    @property
    def origins(self) -> list[Origin]:
        return [self.batch.origin]

    @property
    def thumbnail(self) -> Array | None:
        return self.batch.samples.thumbnail[self.row]

    @property
    def tokens(self) -> list[str] | None:
        return self.batch.samples.tokens[self.row]

    @property
    def select(self) -> Selection:
        """The variant of the method that chose the path."""
        return self.batch.origin.select

    def activations(self, layer: str) -> Array:
        """The value of each of ``neurons(layer)``."""
        return self.found_in(self.layer_table.index(layer, alias=True)).activation.copy()

    def input_map(self, *, layer: str | None = None, signed: bool = False) -> Array:
        """The share of the path that ends at each pixel, token or feature.

        One unit flows back from the logit, and each neuron divides what it gets among its synapses by
        their absolute contributions. The map is what arrives, summed over channels where the input has
        positions. ``layer`` names the layer to read it at: by default the first input or embedding.

        With ``signed``, what speaks for the target is positive, and what speaks against it negative.

        A relevance path's map is made of effects: those of the tokens or features or, over a picture, those of
        the critical neurons at each place.
        """
        if self.layer_table.by_relevance:
            return relevance.relevance_map(self.layer_table, self._found(), layer, signed)
        if signed and any(each.kind == "head" for each in unit_layers(self.layer_table).values()):
            warnings.warn(
                "On a transformer, the signed map of the paper's walk often has the wrong sign. Use a "
                "relevance path: select=effpath.Relevance().",
                stacklevel=2,
            )
        return Flow(self.batch, self.row).input_map(layer, signed)

    def input_effects(self, layer: str | None = None) -> Array:
        """A relevance path's effect of each token, pixel or feature, not scaled.

        ``layer`` names another of ``input_layers``, such as the tokens that a decoder has so far.
        """
        number = self._relevance_layers().index(layer or self.layers[0])
        return relevance.effects_by_position(self.layer_table[number], self.found_in(number))

    @property
    def input_layers(self) -> list[str]:
        """The layers at which the path may end: inputs and embeddings."""
        return [layer.name for layer in self.layer_table if layer.kind in ENDS]

    def table(self) -> pd.DataFrame:
        """A relevance path's neurons, the largest absolute effect first.

        The columns are ``layer``, ``kind``, ``unit`` (which is the ``channel``), ``position``, ``value``,
        ``stand_in`` and ``effect``. ``patch``, ``steer`` and ``describe`` take any of its rows.
        """
        table, origin = relevance.neuron_table(self._relevance_layers(), self._found()), self.batch.origin
        table.attrs = {name: getattr(origin, name) for name in ("task", "stand_in", "fingerprint")}
        table.attrs |= {"position": self.position, "key": self.key, "layers": self.weighted_layers}
        if (padding := int(self.batch.samples.padding[self.row])) >= 0:
            table.attrs["padding"] = padding
        return table

    def top(self, count: int) -> pd.DataFrame:
        """The rows of ``table`` that raise the score most."""
        if not isinstance(count, Integral) or count < 0:
            raise ValueError(f"top takes a number of neurons, 0 or more, not {count!r}.")
        table = self.table()
        return table[table["effect"] > 0].head(count).reset_index(drop=True)

    def _relevance_layers(self) -> Layers:
        if not self.layer_table.by_relevance:
            raise NotRecordedError(
                "Only a relevance path has effects. Extract with select=effpath.Relevance()."
            )
        return self.layer_table

    def _found(self) -> list[LayerPaths]:
        return [self.found_in(number) for number in range(len(self.layer_table))]

    def save(self, file: str | os.PathLike[str], *, if_exists: IfExists = "error") -> None:
        """Write the path to HDF5. ``effpath.load`` gives a sequence of one."""
        SamplePaths.of([self]).save(file, if_exists=if_exists)

    def found_in(self, layer: int) -> LayerPaths:
        return self.batch.found[layer].row(self.row)

    def _keys(self, unit: str, layer: int) -> Array:
        return self.found_in(layer).units(self.layer_table[layer], unit)[1]

    def _edges(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]:
        found, info = self.found_in(layer), self.layer_table[layer]
        keys = found.term_keys(info, EDGE_UNIT[level]).astype(np.int64, copy=False)
        if level == "neuron" and not info.repeats:
            return keys, {"contribution": found.contribution}
        keys, inverse, terms = np.unique(keys, return_inverse=True, return_counts=True)
        contribution = np.bincount(inverse, found.contribution, len(keys)).astype(found.contribution.dtype)
        return keys, {"contribution": contribution} | ({} if level == "neuron" else {"synapses": terms})

    def _nodes(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]:
        found, summed = self.found_in(layer), {}
        if self.layer_table.by_relevance:
            summed = {"effect": found.effect}
            if self.layer_table[-1].sources and self.layer_table[layer].kind != "score":
                summed["left_out"] = relevance.left_out(self.layer_table, self._found(), layer)
        if level == "neuron":
            own = {"stand_in": found.stand_in} if summed else {}
            return found.neuron, {"activation": found.activation} | own | summed
        node = self.layer_table[layer].output.channel_of(found.neuron) * (level == "channel")
        nodes, inverse, neurons = np.unique(node, return_inverse=True, return_counts=True)
        return nodes, {
            "activation": np.bincount(inverse, found.activation, len(nodes)) / neurons,
            "neurons": neurons,
        } | {name: np.bincount(inverse, each, len(nodes)) for name, each in summed.items()}

    def _counted(self) -> ClassPath:
        alone = relevance.as_counted(self.batch.take(np.array([self.row])))

        def read(unit: str) -> Tally:
            return next(tally_batch(alone, unit, np.zeros(1, np.int64), 1))

        units = self.layer_table.countable(UNITS)
        return ClassPath(f"sample {self.id}", 1, self.layer_table, units, read, origins=self.origins)

    def _facts(self) -> tuple[Any, ...]:
        explained = self.target, self.against, self.position
        return *explained, self.predicted, self.label, self.id, self.select, self.layer_table

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SamplePath):
            return NotImplemented
        layers = ((self.found_in(i), other.found_in(i)) for i in range(len(self.layer_table)))
        return self._facts() == other._facts() and all(all(map(_alike, *pair)) for pair in layers)

    def __hash__(self) -> int:
        return hash((self.target, self.id))

    def __repr__(self) -> str:
        if self.layer_table.by_relevance:
            return f"<SamplePath {self.id!r}, {self.explains}: {self.size(unit='neuron'):,} neurons by relevance>"
        return (
            f"<SamplePath {self.id!r}, {self.explains}: "
            f"{self.size():,} synapses in {len(self.layer_table.weighted)} weighted layers>"
        )


class SamplePaths(BySample[SamplePath]):
    """Sample paths in order. Index it with a number, a slice, a list of numbers or a mask; join with ``+``."""

    noun = "path"

    def __init__(self, batches: Iterable[PathBatch] = ()) -> None:
        self.batches = [batch for batch in batches if len(batch)]
        self.starts = [0, *itertools.accumulate(map(len, self.batches))]

    @classmethod
    def of(cls, paths: SamplePath | Iterable[SamplePath]) -> Self:
        """From any iterable of sample paths."""
        if isinstance(paths, cls):
            return paths
        listed = [paths] if isinstance(paths, SamplePath) else list(paths)
        if wrong := [each for each in listed if not isinstance(each, SamplePath)]:
            raise TypeError(f"Expected sample paths, not {type(wrong[0]).__name__}.")
        runs = itertools.groupby(listed, lambda path: path.batch)
        return cls(batch.take(np.array([path.row for path in run])) for batch, run in runs)

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[SamplePath]:
        return (SamplePath(batch, row) for batch in self.batches for row in range(len(batch)))

    def _member(self, number: int) -> SamplePath:
        batch = bisect.bisect(self.starts, number) - 1
        return SamplePath(self.batches[batch], number - self.starts[batch])

    def __add__(self, other: Iterable[SamplePath]) -> Self:
        return type(self)(self.batches + self.of(other).batches)

    def column(self, name: str) -> Array:
        return np.concatenate(
            [getattr(batch.samples, name) for batch in self.batches] or [np.empty(0, np.int64)]
        )

    def spans(self) -> Iterator[tuple[PathBatch, slice]]:
        """Each batch, with its samples' place in the sequence."""
        return zip(self.batches, map(slice, self.starts, self.starts[1:]))

    @property
    def origins(self) -> list[Origin]:
        return list(
            {
                (b.origin, b.origin.architecture, b.origin.old_contrast): b.origin for b in self.batches
            }.values()
        )

    @property
    def logits(self) -> Array:
        return self.column("logit")

    def annotate(
        self,
        *,
        labels: Any = None,
        ids: Any = None,
        thumbnails: Any = None,
        tokens: Any = None,
        class_names: Sequence[str] | None = None,
    ) -> SamplePaths:
        """The same paths with a label, an id, a uint8 image or a list of tokens for each path."""
        given = checked_annotations(
            len(self), None, labels=labels, ids=ids, thumbnails=thumbnails, tokens=tokens
        )
        return SamplePaths(
            batch.annotated(
                {name: items[span] for name, items in given.items()} | {"class_names": class_names}
            )
            for batch, span in self.spans()
        )

    def save(self, file: str | os.PathLike[str], *, if_exists: IfExists = "error") -> None:
        """Write the paths to HDF5. An existing file is refused, or with ``"replace"`` swapped for a whole one."""
        save_batches(self.batches, file, if_exists)

    def __repr__(self) -> str:
        how = f", {self.batches[0].origin.select}{self.batches[0].origin.question}" if self.batches else ""
        return f"<SamplePaths: {len(self):,} samples{how}>"
