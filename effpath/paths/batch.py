"""The paths of one batch, as arrays. ``SamplePath`` is a view of one row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from effpath.core import selection
from effpath.core.class_indices import by_position, class_indices, whole_numbers
from effpath.core.selection import Selection
from effpath.kernels.jit import Array
from effpath.paths import keys
from effpath.paths.layers import Layer, LayerOutput, Layers

STANDING_ALONE = ("regression", "multi-label")
"""The tasks whose outputs do not compete."""
_NO_NUMBERS = np.empty(0, np.float32)


class LayerPaths(NamedTuple):
    """One layer's critical neurons and terms. Each sample has a row of both, in per-sample flat indices."""

    neuron_offsets: Array
    neuron: Array
    activation: Array
    synapse_offsets: Array
    source: Array
    target: Array
    contribution: Array
    weight: Array
    """Empty unless the layer is weighted."""
    effect: Array = _NO_NUMBERS
    """Only a relevance path has this and the next, for each neuron."""
    stand_in: Array = _NO_NUMBERS

    @staticmethod
    def empty(samples: int) -> LayerPaths:
        offsets, index, real = np.zeros(samples + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32)
        return LayerPaths(offsets, index, real, offsets, index, index, real, index)

    def part(self, offsets: Array, spans: Array, neurons: Array | slice, terms: Array | slice) -> LayerPaths:
        """Some of the neurons and terms, under new offsets."""
        neuron, activation, effect, stand_in = (
            each[neurons] if len(each) else each
            for each in (self.neuron, self.activation, self.effect, self.stand_in)
        )
        source, target, contribution, weight = (each[terms] if len(each) else each for each in self[4:8])
        return LayerPaths(
            offsets, neuron, activation, spans, source, target, contribution, weight, effect, stand_in
        )

    def take(self, rows: Array) -> LayerPaths:
        offsets, neurons = keys.ranges(self.neuron_offsets, rows)
        spans, terms = keys.ranges(self.synapse_offsets, rows)
        return self.part(offsets, spans, neurons, terms)

    @staticmethod
    def joined(parts: Sequence[LayerPaths]) -> LayerPaths:
        """The samples of all parts in turn."""
        columns = []
        for name, pieces in zip(LayerPaths._fields, zip(*parts)):
            if name.endswith("offsets"):
                columns.append(np.concatenate([[0], *map(np.diff, pieces)]).cumsum())
            else:
                columns.append(np.concatenate(pieces))
        return LayerPaths(*columns)

    def row(self, row: int) -> LayerPaths:
        """One sample, without copying."""
        offsets, spans = self.neuron_offsets[row : row + 2], self.synapse_offsets[row : row + 2]
        return self.part(offsets - offsets[0], spans - spans[0], slice(*offsets), slice(*spans))

    def term_keys(self, layer: Layer, unit: str) -> Array:
        """The synapse, weight or graph edge that each term belongs to."""
        if unit == "weight":
            return self.weight
        if unit == "synapse":
            return keys.paired(self.target, self.source, layer.source_size)
        if unit == "channel_edge":
            channels = _channels(self.target, [layer.output]), _channels(self.source, layer.sources)
            return keys.paired(*channels, layer.source_channels)
        return _channels(self.source, [port._replace(channels=1) for port in layer.sources])

    def units(self, layer: Layer, unit: str) -> tuple[Array, Array]:
        """Offsets, and each sample's rising, distinct keys. A synapse is ``target * source_size + source``."""
        if unit == "neuron":
            return self.neuron_offsets, self.neuron
        if unit == "channel":
            return keys.distinct_rows(
                self.neuron_offsets, _channels(self.neuron, [layer.output]), layer.space(unit)
            )
        if not len(self.source) or (unit == "weight" and not layer.weighted):
            return np.zeros_like(self.synapse_offsets), self.neuron[:0]
        if unit == "layer_edge" and len(layer.sources) == 1:
            offsets = np.concatenate([[0], (np.diff(self.synapse_offsets) > 0).cumsum()])
            return offsets, np.zeros(offsets[-1], np.int32)
        found = self.term_keys(layer, unit)
        if unit == "synapse" and not layer.repeats:
            return self.synapse_offsets, found
        return keys.distinct_rows(self.synapse_offsets, found, layer.space(unit))


def _channels(index: Array, ports: Sequence[LayerOutput]) -> Array:
    table = np.array([(port.size, port.channels, port.channel_stride) for port in ports], np.int64)
    return keys.channels_of(index, table.reshape(-1, 3))


def objects(items: Any) -> Array:
    """A one-dimensional array of Python objects."""
    return np.fromiter(items, object, len(items))


class SampleFacts(NamedTuple):
    """What is known of each sample beside its path."""

    target: Array
    predicted: Array
    logit: Array
    key: Array
    """A digest of the sample's input, by which a class path recognises its own members."""
    label: Array
    """-1 where there is none."""
    id: Array
    thumbnail: Array
    tokens: Array
    against: Array
    """The other class of a contrast between two, and else -1."""
    position: Array
    """The token that the path explains, and -1 where the sample as a whole is explained."""
    score: Array
    """The number explained: a contrast's value, and else the logit."""
    number: Array
    """The sample's place in the input. A sample has several paths if it has several labels or positions."""
    padding: Array
    """For a relevance path, how many pad tokens come before the sample's first. -1 if its inputs differ in that."""
    near_tie: Array
    """Whether a contrast's terms all but cancel, so that it kept only a few. It serves a warning, and is not stored."""

    @staticmethod
    def new(target: Array, predicted: Array, logit: Array, key: Array, **known: Array) -> SampleFacts:
        """Samples with the ``known`` columns, and the others at their defaults."""
        number = known.get("number", np.arange(len(target)))
        nothing, none = np.full(len(target), None), np.full(len(target), -1)
        defaults = SampleFacts(
            target,
            predicted,
            logit,
            key,
            none,
            number.astype(object),
            nothing,
            nothing,
            none,
            none,
            logit,
            number,
            np.zeros(len(target), np.int64),
            np.zeros(len(target), bool),
        )
        return defaults._replace(**known)


def checked_annotations(samples: int, classes: int | None, **given: Any) -> dict[str, Any]:
    """What ``annotate`` was given, as plain lists with one entry for each sample."""
    result: dict[str, Any] = {}
    for name, items in given.items():
        if items is None:
            continue
        if isinstance(items, Set | Mapping):
            raise ValueError(
                f"{name} must be listed in order, and a {type(items).__name__} has none to go by."
            )
        if name == "labels":
            items = _checked_labels(items, samples, classes)
        elif name == "class_names":
            if isinstance(items, str) or len(items) != (classes or len(items)):
                raise ValueError(f"class_names must list one name for each of the {classes} classes.")
        elif isinstance(items, str) or len(items) != samples:
            raise ValueError(f"There are {len(items)} {name} for {samples} samples: give one each.")
        if name == "thumbnails":
            result[name] = [_thumbnail(each) for each in items]
            continue
        items = items.tolist() if isinstance(items, Tensor | np.ndarray) else items
        if name == "tokens":
            result[name] = [[each] if isinstance(each, str) else list(map(str, each)) for each in items]
        elif name == "labels":
            result[name] = items
        elif name == "class_names":
            result[name] = list(map(str, items))
        else:
            ids = (each.tolist() if isinstance(each, Tensor | np.generic) else each for each in items)
            result[name] = [int(each) if isinstance(each, int) else str(each) for each in ids]
    return result


def _checked_labels(given: Any, samples: int, classes: int | None) -> Tensor:
    """A class for each sample, or a row: of 0s and 1s for several labels, or of a class for each token."""
    labels = whole_numbers(given, "label")
    if labels.ndim == 2 and len(labels) == samples and labels.shape[1] > 1:
        return labels.long()
    return class_indices(labels, "label", samples, max(classes, 2) if classes else 1 << 62)


def _thumbnail(image: Any) -> Array:
    array = np.array(image.detach().cpu().numpy() if isinstance(image, Tensor) else image)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise ValueError(
            f"A thumbnail is uint8, [height, width] or [height, width, 3], not {array.dtype} {array.shape}."
        )
    return array


@dataclass(frozen=True)
class Origin:
    """The model and the settings that made some paths."""

    model: str
    fingerprint: str
    select: Selection
    classes: int
    rank: int | None = 1
    direction: int | None = None
    start: str | None = None
    class_names: tuple[str, ...] | None = None
    against: int | str | None = None
    """The contrast: a class, ``"rest"``, ``"runner-up"``, or ``"chosen"`` for a class given for each sample."""
    task: str = "classification"
    stand_in: str | None = None
    """For relevance paths: ``"baseline"``, ``"mean"`` or ``"zero"``."""
    architecture: str | None = field(default=None, compare=False)
    """A digest of the model's modules. Older files have none."""
    old_contrast: bool = field(default=False, compare=False)
    """Whether a contrast with no positive total kept its largest term alone, as up to format version 2."""

    def class_name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)

    @property
    def question(self) -> str:
        """For a ``repr``: how the paths' start differs from the paper's, as in ``", against the rest"``."""
        words = {"rest": "the rest", "runner-up": "the runner-up", "chosen": "a class chosen for each"}
        parts = [] if self.task == "classification" else [self.task]
        if isinstance(self.against, str):
            parts.append(f"against {words[self.against]}")
        elif self.against is not None:
            parts.append(f"against class {self.class_name(self.against)}")
        return "".join(f", {part}" for part in parts)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"select": self.select.to_json(), "rank": self.rank and int(self.rank)}

    @staticmethod
    def from_json(plain: Mapping[str, Any]) -> Origin:
        names = plain["class_names"] and tuple(plain["class_names"])
        plain = {"old_contrast": plain.get("against") is not None, **plain}
        return Origin(**{**plain, "select": selection.from_json(plain["select"]), "class_names": names})


@dataclass(frozen=True, eq=False)
class PathBatch:
    """The paths of samples that share their layers."""

    layers: Layers
    found: tuple[LayerPaths, ...]
    samples: SampleFacts
    origin: Origin

    def __len__(self) -> int:
        return len(self.samples.target)

    @property
    def single_logit(self) -> bool:
        """Whether one logit stands for two classes."""
        origin, last = self.origin, self.layers[-1].output
        per_position = last.shape[-1:] == (1,) and origin.task != "classification"
        binary = origin.classes == 2 and origin.start is None and origin.task not in STANDING_ALONE
        flipped = (self.samples.score != self.samples.logit).any() and origin.against is None
        return binary and bool(last.size == 1 or per_position or flipped)

    @property
    def directions(self) -> Array:
        """For each path: +1 if it shows what raised its score, and -1 if it shows what lowered it."""
        origin = self.origin
        if (
            origin.direction
            or self.layers.by_relevance
            or origin.against is not None
            or origin.task in STANDING_ALONE
            or self.single_logit
        ):
            return np.full(len(self), origin.direction or 1)
        return np.where(self.samples.logit < 0, -1, 1)

    def units(self, layer: str, unit: str) -> tuple[Array, Array]:
        index = self.layers.index(layer)
        return self.found[index].units(self.layers[index], unit)

    @staticmethod
    def joined(parts: Sequence[PathBatch]) -> PathBatch:
        """One batch from several that share their layers and origin."""
        if len(parts) == 1:
            return parts[0]
        found = tuple(map(LayerPaths.joined, zip(*(part.found for part in parts))))
        samples = SampleFacts(*map(np.concatenate, zip(*(part.samples for part in parts))))
        return replace(parts[0], found=found, samples=samples)

    def take(self, rows: Array) -> PathBatch:
        if np.array_equal(rows, np.arange(len(self))):
            return self
        samples = SampleFacts(*(column[rows] for column in self.samples))
        return replace(self, found=tuple(each.take(rows) for each in self.found), samples=samples)

    def numbered_from(self, first: int) -> PathBatch:
        """For a batch whose samples count from 0, and which ``first`` samples came before."""
        number = self.samples.number + first
        return replace(self, samples=self.samples._replace(number=number, id=number.astype(object)))

    def annotated(self, annotations: Mapping[str, Any]) -> PathBatch:
        """With ``class_names``, or ``labels``, ``ids``, ``thumbnails`` or ``tokens`` for each path."""
        given = checked_annotations(len(self), self.origin.classes, **annotations)
        fields = {"ids": "id", "thumbnails": "thumbnail", "tokens": "tokens"}
        samples = self.samples._replace(**{fields[k]: objects(v) for k, v in given.items() if k in fields})
        if "labels" in given:
            samples = samples._replace(label=self._own_labels(np.array(given["labels"], np.int64)))
        names = tuple(given["class_names"]) if "class_names" in given else self.origin.class_names
        return replace(self, samples=samples, origin=replace(self.origin, class_names=names))

    def annotated_by_sample(self, annotations: Mapping[str, Any], first: int = 0) -> PathBatch:
        """The same from plain lists with an entry for each sample, of which the first has number ``first``."""
        rows = (self.samples.number - first).tolist()
        return self.annotated(
            {
                name: items if items is None or name == "class_names" else [items[row] for row in rows]
                for name, items in annotations.items()
            }
        )

    def _own_labels(self, labels: Array) -> Array:
        """Where a sample's label is a row, each path takes the entry of its own token or label."""
        task, samples = self.origin.task, self.samples
        if not len(self) or (labels.ndim == 1 and task != "multi-label"):
            return labels.reshape(-1)
        every = np.arange(len(self))
        if task == "multi-label":
            if labels.ndim == 1 and self.origin.classes > 1:
                return labels
            return np.where(labels.reshape(len(self), -1)[every, samples.target] != 0, samples.target, -1)
        if (samples.position < 0).any() or samples.position.max() >= labels.shape[1]:
            raise ValueError(
                f"The labels have shape {labels.shape}, and there are {len(self)} paths: give one each. Rows of "
                'labels need task="multi-label", "tokens" or "next-token".'
            )
        own = by_position(torch.from_numpy(labels), task).numpy()[every, samples.position]
        own[own >= 0] = class_indices(own[own >= 0], "label", int((own >= 0).sum()), self.origin.classes)
        return own.clip(min=-1)
