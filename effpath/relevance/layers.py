"""The layers of a relevance path during its passes: inputs, by token or pixel, and layers of neurons."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from effpath.core.errors import UnsupportedError
from effpath.effects.activation_sites import Site
from effpath.effects.axes import POSITION, SAMPLE
from effpath.effects.neurons import routing
from effpath.effects.passes import Layout
from effpath.effects.stand_ins import StandIns
from effpath.paths.layers import LayerOutput
from effpath.trace.indexing import working
from effpath.trace.layout import sample_channels, sample_shape

_BLOCK = 64


class Watched:
    """A site with its values and stand-ins."""

    def __init__(self, site: Site, layout: Layout, stand_ins: StandIns) -> None:
        assert site.data is not None
        self.site, self.axes, self.samples = site, layout.axes(site), layout.samples
        self.values = self.axes.split(site.data)
        self.stand_ins = stand_ins.at(site, self.axes, site.data).to(working(site.data.dtype))
        self._zero, self._padding = stand_ins.kind == "zero", None
        if layout.padding.any and not (real := layout.tokens(site).real).all():
            self._padding = self.axes.spread(~real.to(site.data.device), SAMPLE, POSITION)
        self.own_rows = self._own_rows()
        """Where samples have unequal shares: [sample, place], the rows of each. -1 fills it up."""

    def _own_rows(self) -> Tensor | None:
        if (owners := self.axes.owners) is None:
            return None
        rows = owners.argsort(stable=True).split(owners.bincount(minlength=self.samples).tolist())
        return torch.nn.utils.rnn.pad_sequence(list(rows), True, -1).to(self.values.device)

    def effects(self, gradient: Tensor) -> Tensor:
        """Gradient × (value − stand-in), in the shape of ``values``. Padding has none."""
        change = self.values.to(self.stand_ins.dtype) if self._zero else self.values - self.stand_ins
        effects = self.axes.split(gradient) * change
        return effects if self._padding is None else effects.masked_fill(self._padding, 0)

    def by_sample(self, rows: Tensor) -> Tensor:
        """[sample, element], from a tensor that has a row for each sample or, with unequal shares, for each row."""
        if self.own_rows is None:
            return rows
        return F.pad(rows, (0, 0, 0, 1))[self.own_rows].flatten(1)

    def rows_of(self, sample: int) -> tuple[int, ...]:
        return () if self.own_rows is None else (int((self.own_rows[sample] >= 0).sum()),)


class NeuronLayer(Watched):
    """A sample's neurons are counted as the paper's walk counts them: flat, within the sample's share."""

    def strongest(self, gradient: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """[sample, count]: the elements with the largest absolute effects, flat in the whole tensor, and those."""
        effects = self.by_sample(self.axes.rows(self.effects(gradient)))
        index, (stride, rows) = _largest(effects, count), self.axes.sample
        sample, found = torch.arange(self.samples, device=index.device)[:, None], effects.gather(1, index)
        if self.own_rows is not None:
            sample, index = self.own_rows[sample, index // self._width].clamp(min=0), index % self._width
        return index // stride * stride * rows + sample * stride + index % stride, found

    @property
    def _width(self) -> int:
        return self.values.numel() // self.axes.sample.size

    def index_of(self, elements: Tensor) -> Tensor:
        """The numbers that those elements have within their samples."""
        stride, rows = self.axes.sample
        index = elements // (stride * rows) * stride + elements % stride
        if self.own_rows is None:
            return index
        places = self.own_rows.new_empty(rows + 1)
        places[self.own_rows] = torch.arange(self.own_rows.shape[1], device=places.device)
        return places[elements // stride % rows] * self._width + index

    def at(self, elements: Tensor) -> tuple[Tensor, Tensor]:
        """Their values and their stand-ins."""
        stand_ins = self.stand_ins.expand(self.values.shape).take(elements)
        return self.values.take(elements).to(stand_ins.dtype), stand_ins

    def output(self, sample: int) -> LayerOutput:
        axes = self.axes
        shape, channel = sample_shape(axes.shape, axes.sample), sample_channels(axes.unit, axes.sample)
        return LayerOutput(self.site.name, (*self.rows_of(sample), *shape), channel.size, channel.stride)


class ExpertLayer(NeuronLayer):
    """Neurons whose rows a router has picked. They are counted by token, and each expert has channels of its own."""

    def __init__(self, site: Site, layout: Layout, stand_ins: StandIns) -> None:
        super().__init__(site, layout, stand_ins)
        (rows, self._units), device = site.value.shape, self.values.device
        gathered = routing(site.value, layout.trace)
        tokens = gathered and layout.padding.at(gathered.inputs[0], gathered.args["index"][:, 0].long())
        if not tokens or (tokens.position < 0).any():
            raise UnsupportedError(
                f"It cannot be told which tokens the experts of layer {site.name!r} were given."
            )
        readers = (
            s for s in layout.trace.steps if s.kind == "experts" and s.inputs[0].base is site.value.base
        )
        ends = torch.tensor(next((step.args["ends"] for step in readers), [rows]))
        expert = torch.bucketize(torch.arange(rows), ends, right=True)
        self._slots = (tokens.position * len(ends) + expert).to(device)
        self._shape = int(tokens.position.max()) + 1, len(ends) * self._units

    def index_of(self, elements: Tensor) -> Tensor:
        return self._slots[elements // self._units] * self._units + elements % self._units

    def output(self, sample: int) -> LayerOutput:
        return LayerOutput(self.site.name, self._shape, self._shape[1], 1)


def _largest(effects: Tensor, count: int) -> Tensor:
    """Where each row's largest absolute values are. They lie in the blocks with the largest peaks."""
    size = effects.shape[1]
    if size % _BLOCK or size <= 4 * _BLOCK * count:
        return effects.abs().topk(min(count, size), sorted=False).indices
    blocks = effects.view(len(effects), -1, _BLOCK)
    best = blocks.amax(2).maximum(-blocks.amin(2)).topk(count, sorted=False).indices
    index = (best[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=best.device)).flatten(1)
    return index.gather(1, effects.gather(1, index).abs().topk(count, sorted=False).indices)


class InputLayer(NamedTuple):
    """An input, or the embeddings that are added up at each token. Its effects are summed over its channels."""

    name: str
    kind: str
    parts: tuple[Watched, ...]
    patch: tuple[int, ...] = ()
    """For a picture that the model cuts into patches, their size. The effects are then those of whole patches."""

    @property
    def _features(self) -> bool:
        """Whether it is a row of features, which have no positions."""
        return self.kind == "input" and not self.parts[0].axes.positions

    def effects(self, part: Watched, gradient: Tensor) -> Tensor:
        """[sample, place]."""
        axes = part.axes
        effects = axes.rows(part.effects(gradient)) if self._features else None
        if effects is None:
            effects = axes.total(part.effects(gradient), SAMPLE, POSITION)
        if self.patch:
            effects = F.avg_pool2d(effects.view(-1, 1, *axes.positions), self.patch, divisor_override=1)
        return part.by_sample(effects.flatten(1))

    def output(self, sample: int) -> LayerOutput:
        first = self.parts[0]
        rows, positions = first.rows_of(sample), first.axes.positions
        if self._features:
            return LayerOutput(self.name, (*rows, first.axes.feature.size), first.axes.feature.size, 1)
        if self.patch:
            positions = tuple(size // side for size, side in zip(positions, self.patch))
        return LayerOutput(self.name, (*((*rows, *positions) or (1,)), 1), 1, 1)


def input_layers(sites: Sequence[Site], layout: Layout, stand_ins: StandIns) -> list[InputLayer]:
    """In forward order. A token's word, position and type embeddings are one layer."""
    steps = layout.trace.steps
    found: list[InputLayer] = []
    for site in sites:
        part, made = Watched(site, layout, stand_ins), site.value.step.index
        if found and site.kind == found[-1].kind == "embedding":
            first = found[-1].parts[0]
            between = steps[first.site.value.step.index : made]
            if first.axes.positions == part.axes.positions and not any(step.weighted for step in between):
                found[-1] = found[-1]._replace(parts=(*found[-1].parts, part))
                continue
        found.append(InputLayer(site.name, site.kind, (part,)))
    found.sort(key=lambda each: not math.prod(each.parts[0].axes.positions) > 1)  # a map needs positions
    cutter = next(step for step in steps if step.weighted)
    if found and cutter.kind == "convolution" and cutter.inputs[0].shape == found[0].parts[0].axes.shape:
        patch = tuple(cutter.args["weight"].shape[2:])
        if len(patch) == 2 and min(patch) > 1 and patch == tuple(cutter.args["stride"]):
            found.insert(1, InputLayer(cutter.name, "patches", found[0].parts, patch))
    return found
