"""Streaming data through a model, to keep the samples on which each of some units fires most."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from effpath.capture.batches import InputBatch
from effpath.core.errors import NonFiniteError
from effpath.core.inputs import input_tensors
from effpath.effects.activation_sites import Site
from effpath.effects.axes import FEATURE, POSITION, SAMPLE, UNIT
from effpath.effects.passes import Layout, Pass
from effpath.paths.batch import checked_annotations
from effpath.paths.examples import Example, Examples, ExampleSample, Rows
from effpath.paths.layers import Layer, LayerOutput
from effpath.paths.pictures import packed, pictures_of
from effpath.paths.unit_layers import PathUnitLayer
from effpath.trace import Value
from effpath.trace.padding import Tokens
from effpath.walk.batch_splitting import check_part
from effpath.walk.sample_digests import input_keys

_DIP = 0.31
"""GELU, SiLU and Mish go this far below zero at most, and are then off rather than firing."""


@dataclass(frozen=True)
class Vocabulary:
    """What is known of a model's tokens."""

    names: Sequence[str] | None = None
    """One for each of its outputs."""
    special: Collection[int] = ()
    readable: Callable[[list[int]], list[str]] | None = None


class DescribedUnit(NamedTuple):
    """A unit to describe."""

    layer: str
    kind: str
    unit: int
    sign: int = 0
    """The side on which it was seen to fire, or 0."""
    at_start: bool = False
    """Whether it was found at a classifier's first token, from which the class is read."""
    activation: bool = False
    """Whether it is an activation's output, and not a gate's."""


class StrongestExamples:
    """The strongest examples on both sides of zero. Memory follows the number of units, and not of samples."""

    def __init__(self, units: Sequence[DescribedUnit], most: int, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.samples = vocabulary, 0
        self._sides = {1: Examples(most), -1: Examples(most)}
        self._units: dict[str, list[DescribedUnit]] = defaultdict(list)
        for each in units:
            self._units[each.layer].append(each)
        self._outputs: dict[tuple[str, int], Tensor] = {}
        """Each head's output at its strongest example."""

    def add(self, run: Pass, sites: Sequence[Site], batch: InputBatch) -> None:
        """Take in a pass's sites, which have their values and are named after the units' layers."""
        layout = run.layout
        check_part(batch, layout.placements)
        keys = input_keys(run.own_inputs, layout.placements)
        about = checked_annotations(layout.samples, None, **batch.about)
        pictures = about.get("thumbnails")
        if pictures is None:
            found = map(pictures_of, input_tensors(run.own_inputs))
            pictures = next((each for each in found if each is not None and len(each) == len(keys)), None)
        aspect = 1.0 if pictures is None else pictures[0].shape[1] / pictures[0].shape[0]
        known: dict[int, tuple[int, Tokens | None]] = {}
        for site in sites:
            if site.name in self._units and site.data is not None:
                known |= self._offer(site, layout, keys, aspect)
                site.data = None

        def source(key: int) -> ExampleSample:
            row, own = known[key]
            tokens = self._texts(own, about["tokens"][row] if "tokens" in about else None)
            name = about["ids"][row] if "ids" in about else self.samples + row
            return ExampleSample(
                name, _label(batch.labels, row), b"" if pictures is None else packed(pictures[row]), tokens
            )

        for side in self._sides.values():
            side.settle(source)
        self.samples += layout.samples

    def _texts(self, own: Tokens | None, given: list[str] | None) -> list[str] | None:
        """The text of a sample's real tokens: by the tokenizer, as the loader has it, or else their ids."""
        if own is None:
            return given
        ids, places = own.id.tolist(), own.position.tolist()
        if self._vocabulary.readable and min(ids) >= 0:
            return self._vocabulary.readable(ids)
        if given and max(places) < len(given):
            return [given[each] if each >= 0 else "" for each in places]
        return [str(each) if each >= 0 else "" for each in ids]

    def _offer(
        self, site: Site, layout: Layout, keys: np.ndarray, aspect: float
    ) -> dict[int, tuple[int, Tokens | None]]:
        """Offer each sample's peak of each unit. Give the sample and the real tokens behind each key."""
        assert site.data is not None
        wanted, axes, tokens = self._units[site.name], layout.axes(site), layout.tokens(site)
        index = torch.tensor([each.unit for each in wanted])
        outputs = axes.total(site.data, SAMPLE, UNIT, POSITION, FEATURE)[:, index].float().cpu()
        values = outputs.norm(dim=3) if site.kind == "head" else outputs[..., 0]
        counted = self._counted(tokens, wanted)
        if not values[counted].isfinite().all():
            raise NonFiniteError(f"The data gives NaN or infinity in layer {site.name!r}.")
        sample = np.arange(len(values)) if axes.owners is None else axes.owners.numpy()
        places = torch.arange(values.shape[2]).expand(len(values), -1)
        texts: list[Any] = [None] * len(keys)
        if axes.owners is not None or not axes.positions:
            places = torch.full_like(places, -1)
        elif (tokens.id >= 0).any():  # an encoder and a decoder have other tokens, and so other keys
            texts = [Tokens(*(each[row][real] for each in tokens)) for row, real in enumerate(tokens.real)]
            digests = (xxhash.xxh3_64_intdigest(each.id.numpy(), int(key)) for each, key in zip(texts, keys))
            places, keys = tokens.real.cumsum(1) - 1, np.fromiter(digests, np.uint64)
        grid = _grid(site, layout)
        for sign, side in self._sides.items():
            strength, place = (sign * values).masked_fill(~counted, 0).max(2)
            row, column = (strength > 0).nonzero().numpy().T
            peak = place.numpy()[row, column]
            rows = index.numpy()[column], strength.numpy()[row, column], keys[sample[row]]
            boxes = grid.boxes(peak, aspect)
            side.offer(site.name, axes.unit.size, Rows(*rows, places.numpy()[row, peak], boxes))
        if site.kind == "head":
            for column, each in enumerate(wanted):
                vectors = outputs[:, column][counted[:, column]]
                best = self._outputs.get((site.name, each.unit), torch.zeros(axes.feature.size))
                vectors = torch.cat([best[None], vectors])
                self._outputs[site.name, each.unit] = vectors[vectors.norm(dim=1).argmax()].clone()
        return {key: (row, texts[row]) for row, key in enumerate(keys.tolist())}

    def _counted(self, tokens: Tokens, wanted: list[DescribedUnit]) -> Tensor:
        """[row, unit, position]: all but padding and sinks, which are a text's first token and special tokens."""
        real, ids = tokens.real.cpu(), tokens.id.cpu()
        first = (tokens.order.cpu() == 0) & (ids >= 0)
        sink = first | torch.isin(ids, torch.tensor(list(self._vocabulary.special), dtype=ids.dtype))
        at_start = torch.tensor([each.at_start for each in wanted])[:, None]
        return real[:, None] & (~sink[:, None] | (first[:, None] & at_start))

    def result(self, unit: DescribedUnit) -> tuple[int, list[Example], Tensor]:
        """The side to describe, its examples, and the unit's output on that side."""
        found = {
            sign: side[unit.layer, unit.unit] if unit.layer in side.units else []
            for sign, side in self._sides.items()
        }
        peak = {sign: each[0].strength if each else 0 for sign, each in found.items()}
        sign = unit.sign or (1 if peak[1] >= peak[-1] else -1)
        if unit.activation and peak[-1] <= _DIP:
            sign = 1
        return sign, found[sign], self._outputs.get((unit.layer, unit.unit), torch.tensor([float(sign)]))


def _label(labels: Any, row: int) -> int | None:
    label = None if labels is None else torch.as_tensor(labels[row])
    return None if label is None or label.ndim or label.is_floating_point() or label < 0 else int(label)


def _grid(site: Site, layout: Layout) -> PathUnitLayer:
    """Where in a picture each of a site's positions looks."""
    variance: dict[Value, float] = {}
    for step in layout.trace.steps[: site.value.step.index + 1]:
        spread = 0.0
        if step.kind == "convolution" and step.inputs[0].size:
            spread = (step.args["weight"].shape[-1] ** 2 - 1) / 12 / step.inputs[0].shape[-1] ** 2
        variance[step.output] = spread + max((variance[each] for each in step.inputs), default=0)
    axes = layout.axes(site)
    layer = Layer(LayerOutput(site.name, axes.shape, axes.unit.size, 1), "convolution", ())
    return PathUnitLayer(layer, "channel", axes.unit.size, axes.positions, 0, math.sqrt(variance[site.value]))
