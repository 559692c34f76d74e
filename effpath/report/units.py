"""What a report knows of each channel and head: its name, its examples, and the classes that use it."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from effpath.analysis.describing.descriptions import Descriptions
from effpath.effects.circuit import Circuit
from effpath.kernels.jit import Array
from effpath.paths.counts import Group
from effpath.paths.examples import Examples, ExampleSample, Rows
from effpath.paths.layers import Layers
from effpath.paths.pictures import SIDE, SMALL, packed
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.tally import local
from effpath.paths.tokens import words
from effpath.paths.unit_layers import UnitId, unit_layers
from effpath.report.content import Content
from effpath.report.figures.style import short_layers
from effpath.report.pictures import Picture, PictureStore, phrase

_CONTEXT = 4
"""How many tokens are shown on either side of the one that a unit fired on."""
_SMALLEST_SIDE = 128


class Excerpt(NamedTuple):
    """An example as the page shows it: a part of a picture, or a word between others."""

    picture: Picture | None
    box: tuple[int, int, int]
    """Left, top and side, in hundredths of the picture."""
    phrase: tuple[str, str, str] | None


@dataclass(frozen=True)
class UnitName:
    id: UnitId
    layer: str
    """Shortened."""
    unit: str
    """As "channel 7", or "head 5.3" for head 3 of attention step 5."""


class ShownUnits:
    """The units of some paths' layers, and of some circuits. Their examples' pictures may take ``room`` bytes."""

    def __init__(
        self,
        tables: Sequence[Layers],
        circuits: Sequence[Circuit],
        content: Content,
        class_name: Callable[[int], str | None] = lambda _: None,
        room: float = math.inf,
    ) -> None:
        kinds: dict[str, str] = {
            name: "neuron" if table.by_relevance else layer.kind
            for table in tables
            for name, layer in unit_layers(table).items()
        }
        kinds |= {layer.name: layer.kind for each in circuits for layer in each.units}
        self.layers = list(kinds)
        self.heads, self.neurons = (
            [name for name in kinds if kinds[name] == kind] for kind in ("head", "neuron")
        )
        self.picture_store, self.class_name = PictureStore(), class_name
        self.mentioned: set[UnitId] = set()
        """The units that have been named, and so may be linked to."""
        self._classes, self._paths, self.room = content.classes, content.paths, room
        self._short = dict(
            zip(channels := [name for name in kinds if name not in self.heads], short_layers(channels, 22))
        )
        self._descriptions = content.descriptions
        self.examples = _examples(content) if content.examples else Examples()
        self.has_examples = bool(self.examples.sources)
        needed = 4 / 3 * sum(len(each.picture) for each in self.examples.sources.values())
        self._side = SIDE if needed <= room else max(_SMALLEST_SIDE, int(200 * math.sqrt(room / needed)))
        self._pictures: dict[int, Picture | None] = {}
        self.use = cache(self._use)
        self.words = cache(self._words)

    def name(self, unit: UnitId) -> UnitName:
        self.mentioned.add(unit)
        if unit.layer in self.heads:
            return UnitName(unit, "", f"head {self.heads.index(unit.layer)}.{unit.number}")
        return UnitName(
            unit,
            self.layer_name(unit.layer),
            f"{'neuron' if unit.layer in self.neurons else 'channel'} {unit.number}",
        )

    def layer_name(self, layer: str) -> str:
        return (
            f"attention {self.heads.index(layer)}" if layer in self.heads else self._short.get(layer, layer)
        )

    def head(self, step: int, number: int) -> UnitId:
        return self.name(UnitId(self.heads[step], number)).id

    def picture(self, key: int) -> Picture | None:
        """That of an example's sample, while there is room."""
        if key not in self._pictures:
            content, before = self.examples.sources[key].picture, self.picture_store.nbytes
            fits = content and self.room > 0
            self._pictures[key] = self.picture_store.add(self._shrunk(content)) if fits else None
            self.room -= self.picture_store.nbytes - before
        return self._pictures[key]

    @property
    def pictures_left_out(self) -> int:
        return sum(
            found is None and bool(self.examples.sources[key].picture)
            for key, found in self._pictures.items()
        )

    def _shrunk(self, content: bytes) -> bytes:
        with Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as image:
            if max(image.size) <= max(self._side, SMALL):
                return content
            image.thumbnail((self._side, self._side), Image.Resampling.HAMMING)
            return packed(np.asarray(image), quality=70)

    def _words(self, key: int) -> list[str] | None:
        tokens = self.examples.sources[key].tokens
        return None if tokens is None else words(tokens)

    def rows(self, unit: UnitId) -> list[tuple[int, float, int, tuple[int, int, int]]]:
        """The sample's key, the strength, the place and the box of each of a unit's examples."""
        if unit.layer not in self.examples.rows:
            return []
        rows = self.examples.rows[unit.layer].of_unit(unit.number)
        left, top, right, _ = np.rint(100 * rows.box).astype(int).T.tolist()
        boxes = [(x, y, end - x) for x, y, end in zip(left, top, right)]
        return list(zip(rows.key.tolist(), rows.strength.tolist(), rows.place.tolist(), boxes))

    def excerpts(self, unit: UnitId, most: int, without: int | None = None) -> list[Excerpt]:
        """Its strongest examples that can be shown, leaving out the sample with the key ``without``."""
        found: list[Excerpt] = []
        for key, _, place, box in self.rows(unit):
            if key != without and len(found) < most:
                picture, text = self.picture(key), self.words(key)
                if picture or text:
                    found.append(Excerpt(picture, box, phrase(text, place, _CONTEXT) if text else None))
        return found

    def lens(self, unit: UnitId, change: float) -> tuple[list[str], list[str]]:
        """The tokens that a unit promotes and suppresses, when it is ``change`` above its stand-in."""
        if not self._descriptions or (found := self._descriptions.get(*unit)) is None:
            return [], []
        up, down = ([token.text for token in side] for side in (found.promotes, found.suppresses))
        return (up, down) if change * found.sign >= 0 else (down, up)

    def counted(self, group: Group) -> int:
        return 0 if self._classes is None else self._classes.header.samples.get(group, 0)

    def _use(self, layer: str) -> Mapping[Group, Array]:
        """For each class, [unit]: the share of its paths that pass through it.

        Class paths count no heads, and need not count channels. The sample paths then stand in.
        """
        classes, found = self._classes, {}
        if classes and "channel" in classes.units and layer in classes.weighted_layers:
            number, size = (
                classes.header.layers.index(layer),
                classes.header.layers.named(layer).output.channels,
            )
            for group, samples in classes.header.samples.items():
                if samples:
                    tally = classes.counts.read_layer(group, "channel", number)
                    found[group] = np.bincount(local(tally), tally.counts, size) / samples
            return found
        return _use_by_samples(self._paths, layer) if self._paths and len(self._paths) > 1 else {}


def _use_by_samples(paths: SamplePaths, name: str) -> dict[Group, Array]:
    tables = []
    for batch in paths.batches:
        if (layer := unit_layers(batch.layers).get(name)) is None:
            return {}
        found, table = batch.found[batch.layers.index(name)], np.zeros((len(batch), layer.units), bool)
        table[np.arange(len(batch)).repeat(np.diff(found.neuron_offsets)), layer.unit_of(found.neuron)] = True
        tables.append(table)
    used, targets = np.concatenate(tables), paths.targets
    return {group: used[targets == group].mean(0) for group in np.unique(targets).tolist()}


def _examples(content: Content) -> Examples:
    """Those of ``describe``, or else the profile's, unless only the paths have samples to show."""
    classes, paths = content.classes, content.paths
    stored = None if classes is None else classes.counts.examples()
    illustrated = paths and (paths[0].thumbnail is not None or paths[0].tokens)
    if stored and (not illustrated or any(each.nbytes for each in stored.sources.values())):
        uncounted = paths[paths.labels != paths.predicted] if paths else []
        found = Examples.joined([stored, Examples.from_paths(uncounted, most=stored.most)]) or Examples()
    else:
        found = Examples.from_paths(paths if paths and len(paths) > 1 and not content.answers else [])
    if content.descriptions:
        _add_described(found, content.descriptions, paths or ())
    return found


def _add_described(found: Examples, descriptions: Descriptions, paths: Iterable[SamplePath]) -> None:
    """A sample that has a path keeps that path's key, so that no story shows it as its own example."""

    def name(sample: Any) -> tuple[str, str]:
        return str(sample.id), "".join(sample.tokens or ())

    keys, added = {name(path): path.key for path in paths}, defaultdict(list)
    for unit in descriptions:
        for each in unit.examples:
            key = keys.setdefault(name(each), len(keys))
            if key not in found.sources or not found.sources[key].nbytes:
                picture = b"" if each.picture is None else packed(each.picture)
                found.sources[key] = ExampleSample(each.id, each.label, picture, each.tokens)
            place = -1 if each.place is None else each.place
            added[unit.layer].append((unit.unit, each.strength, np.uint64(key), place, each.box))
    for layer, listed in added.items():
        rows = Rows(*map(np.array, zip(*listed)))
        if (old := found.rows.get(layer)) is not None:
            rows = Rows(*map(np.concatenate, zip(old.where(~np.isin(old.unit, rows.unit)), rows)))
        found.rows[layer] = rows.where(np.argsort(rows.unit, kind="stable"))
