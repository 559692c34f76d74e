"""What a detector learns from clean, labelled inputs: class circuits and neighbours.

Effects are those of an input's circuit against the rest, with the reference's means as stand-ins. Each layer gives:

- The log of the effects' Euclidean length, their sum, and the sum over the length.
- Their cosine to the mean effects of the predicted class, and of the runner-up.
- Summed over the units at each position: the log of their length, and their absolute sum over that length.

Neighbours are sought in each weighted layer's output, averaged over a grid of at most 4 by 4 or over the tokens,
reduced to at most 128 principal components, and whitened by the covariance within classes. Each layer gives:

- The mean cosine to the 5 nearest samples of the predicted class, of the runner-up, and of all but the predicted.
- The log of the squared distance to the predicted class's mean, and how much larger that is for the runner-up.
- The log of the length of what the components leave out.

A sample of the reference is not its own neighbour, but keeps its share in the means and the whitening. Paths give
most features and each says little, so beside these the logistic regression penalises their weights more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from effpath.analysis.detection.neighbours import MEASURES, Neighbours
from effpath.analysis.detection.pooled_pass import PooledPass, small_parts
from effpath.capture.batches import InputBatch, batches_of
from effpath.capture.inputs import ModelInputs
from effpath.core.class_indices import by_name, class_indices, whole_numbers
from effpath.core.errors import MismatchError
from effpath.effects.circuit_sets import Circuits
from effpath.effects.circuits import circuits
from effpath.effects.reference import Reference
from effpath.effects.stand_ins import reference_of
from effpath.paths.batch import Origin
from effpath.walk.request import Request

MARGINS = ("margin", "margin's logarithm")
EFFECTS = (
    "effects' size",
    "effects' sum",
    "effects' agreement",
    "effects' cosine, predicted class",
    "effects' cosine, runner-up class",
    "effects' size by position",
    "effects' spread over positions",
)
_LEAST_MARGIN = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class CleanReference:
    """The correctly predicted samples of ``reference``, as a detector keeps them."""

    classes: np.ndarray
    """The classes that have samples, in rising order."""
    groups: np.ndarray
    """For each sample, the place of its class in ``classes``."""
    keys: np.ndarray
    """A digest of each sample's input, so that none is its own neighbour."""
    stand_ins: Reference
    circuits: dict[str, np.ndarray]
    """For each layer, [class, unit]: the sum of the samples' effects."""
    neighbours: dict[str, Neighbours]

    @classmethod
    def of(
        cls, model: nn.Module, loader: Any, request: Request, origin: Origin, batch_size: int | None
    ) -> CleanReference:
        """Two passes over ``loader``: one for the units' means, and one for the rest. Use it inside ``evaluating``."""
        loader = list(loader) if isinstance(loader, Iterator) else loader

        def labelled_parts() -> Iterator[InputBatch]:
            for batch in batches_of(loader, model, labelled=True):
                if batch.labels is None:
                    raise ValueError(
                        "The loader in reference= must yield (x, labels), and yielded no labels."
                    )
                given = whole_numbers(by_name(batch.labels, "label", origin.class_names), "label")
                truth = class_indices(given, "label", len(torch.atleast_1d(given)), origin.classes).numpy()
                yield from small_parts(model, replace(batch, labels=truth), len(truth), request, batch_size)

        parts = (InputBatch(part.inputs) for part in labelled_parts())
        stand_ins = reference_of(model, parts, None, request)
        assert stand_ins is not None
        labels, keys, values = [], [], defaultdict(list)
        sums: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for part in labelled_parts():
            seen, truth = PooledPass.of(model, part.inputs, request), part.labels
            if len(truth) != len(seen.margin):
                raise ValueError(
                    f"A batch of reference has {len(truth)} labels for {len(seen.margin)} samples."
                )
            right = seen.classes[:, 0] == truth
            labels += truth[right].tolist()
            for layer, each in seen.layers.items():
                values[layer].append(each[right])
            found = _circuits(model, part.inputs, request, stand_ins, by_position=False)
            keys.append(_keys(found)[right])
            for layer in found.layers:
                for label, row in zip(truth[right].tolist(), found.effects(layer)[right].astype(np.float64)):
                    sums[layer][label] = sums[layer].get(label, 0) + row
        classes, groups = np.unique(np.array(labels, np.int64), return_inverse=True)
        if len(classes) < 2 or len(groups) <= len(classes):
            raise ValueError(
                f"The model predicts {len(groups)} of the {stand_ins.samples} samples of reference correctly, in "
                f"{len(classes)} classes. A detector needs several of each class. Check the labels."
            )
        summed = {layer: _by_class(rows, classes) for layer, rows in sums.items()}
        # A layer that some samples skip, or whose width varies, has no one space to find neighbours in.
        steady = [
            layer
            for layer, parts in values.items()
            if len(parts) == len(keys) and len({each.shape[1] for each in parts}) == 1
        ]
        neighbours = {layer: Neighbours.fit(np.concatenate(values.pop(layer)), groups) for layer in steady}
        return cls(classes, groups, np.concatenate(keys), stand_ins, summed, neighbours)

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"<CleanReference: {len(self):,} samples of {len(self.classes)} classes>"

    def columns(self, last: str) -> list[tuple[str, str]]:
        """The layer and the measure of each feature. The margin belongs to the ``last`` layer."""
        return [
            *((last, measure) for measure in MARGINS),
            *((layer, measure) for layer in self.circuits for measure in EFFECTS),
            *((layer, measure) for layer in self.neighbours for measure in MEASURES),
        ]

    def features(self, model: nn.Module, inputs: ModelInputs, request: Request) -> np.ndarray:
        """[sample, feature] for one small batch. What cannot be measured is 0."""
        seen = PooledPass.of(model, inputs, request)
        places = np.searchsorted(self.classes, seen.classes).clip(max=len(self.classes) - 1)
        groups = np.where(self.classes[places] == seen.classes, places, -1)
        found = _circuits(model, inputs, request, self.stand_ins, by_position=True)
        itself = _keys(found)[:, None] == self.keys
        features = np.column_stack(
            [
                seen.margin,
                np.log(seen.margin + _LEAST_MARGIN),
                *(self._effects(found, layer, groups, itself.sum(1)) for layer in self.circuits),
                *self._neighbours(seen, groups, itself),
            ]
        )
        return np.where(np.isfinite(features), features, 0)

    @staticmethod
    def evidence(features: np.ndarray) -> np.ndarray:
        """The features for a classifier, with NaN for what it is to leave out. A margin of 0 is a real one."""
        missing = (features == 0) & (np.arange(features.shape[1]) >= len(MARGINS))
        return np.where(missing, np.nan, features)

    def _effects(self, found: Circuits, layer: str, groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
        if layer not in found.units.numbers:
            return np.zeros((len(found), len(EFFECTS)))
        effects = found.effects(layer).astype(np.float64)
        places = np.stack([each.effects(layer, by_position=True).sum(0).ravel() for each in found])
        wanted = self.circuits[layer][groups] * (groups >= 0)[..., None].astype(np.float64)
        wanted[:, 0] -= copies[:, None] * effects  # a sample of the reference is scored without itself
        size, total, size_by_place = _length(effects), effects.sum(1), _length(places)
        with np.errstate(divide="ignore", invalid="ignore"):
            cosines = (wanted * effects[:, None]).sum(2) / (_length(wanted) * size[:, None])
            spread = np.abs(places).sum(1) / size_by_place
            return np.column_stack(
                [np.log(size), total, total / size, cosines, np.log(size_by_place), spread]
            )

    def _neighbours(self, seen: PooledPass, groups: np.ndarray, itself: np.ndarray) -> Iterator[np.ndarray]:
        of_class = groups[..., None] == self.groups
        candidates = torch.from_numpy(np.concatenate([of_class, ~of_class[:, :1]], 1) & ~itself[:, None])
        for layer, known in self.neighbours.items():
            if (values := seen.layers.get(layer)) is None:
                yield np.zeros((len(groups), len(MEASURES)))
            elif values.shape[1] != len(known.centre):
                raise MismatchError(
                    f"Layer {layer!r} pools to {values.shape[1]} values for these inputs, and to "
                    f"{len(known.centre)} for the reference. Give inputs of the reference's size."
                )
            else:
                yield known.measures(torch.from_numpy(values), torch.from_numpy(groups), candidates).numpy()


def _circuits(
    model: nn.Module, inputs: ModelInputs, request: Request, stand_ins: Reference, *, by_position: bool
) -> Circuits:
    options: dict[str, Any] = {"scores": request.scores, "shared": request.shared, "by_position": by_position}
    return circuits(model, inputs, against="rest", reference=stand_ins, edges=False, **options)


def _length(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=-1)


def _by_class(rows: Mapping[int, np.ndarray], classes: np.ndarray) -> np.ndarray:
    nothing = np.zeros_like(next(iter(rows.values())))
    return np.stack([rows.get(each, nothing) for each in classes.tolist()]).astype(np.float32)


def _keys(found: Circuits) -> np.ndarray:
    return np.array([each.key for each in found], np.uint64)
