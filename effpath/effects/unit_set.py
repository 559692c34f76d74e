"""Chosen channels, heads or neurons, read from a mapping, a unit table, a circuit or a path."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from effpath.capture.names import module_names, unwrap
from effpath.core.errors import MismatchError, UnsupportedError
from effpath.core.fingerprints import model_fingerprint
from effpath.core.models import Model
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import ClassCircuits
from effpath.effects.neurons import ROUTED
from effpath.effects.reference import Reference
from effpath.kernels.jit import Array
from effpath.paths.base import Path
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePath

if TYPE_CHECKING:
    import pandas as pd

EVERY = -1
"""As a unit or a position: all that the layer has."""
_UNIT_COLUMNS = ("unit", "index", "channel")
_WHOLE_LAYERS = ("mlp", "embedding")


class LayerUnits(NamedTuple):
    """The chosen units of one layer: a table's rows as parallel arrays, or a mapping's indices or mask."""

    unit: Any
    position: Array | None = None
    """Each row's token, or flat place in the layer's grid. ``None`` for a mapping's entry."""
    stand_in: Array | None = None

    @property
    def at_positions(self) -> bool:
        return self.position is not None and bool((self.position != EVERY).any())

    def moved(self, by: int) -> LayerUnits:
        """The same units, some positions further on."""
        if self.position is None or not by:
            return self
        return self._replace(position=np.where(self.position == EVERY, EVERY, self.position + by))

    def mask(self, size: int, layer: str, kind: str) -> Tensor:
        """Truth values [unit]: the units that are chosen at any position."""
        if self.position is None:
            return as_mask(self.unit, size, layer, kind)
        if (self.unit == EVERY).any():
            return torch.ones(size, dtype=torch.bool)
        return _index_mask(torch.as_tensor(self.unit), size, layer, kind)

    def mark(self, chosen: Array, stand_ins: Array, layer: str, kind: str) -> None:
        """In two tables [unit, position], set the chosen cells to true, and to the rows' own stand-ins."""
        size, positions = chosen.shape
        anywhere = self.mask(size, layer, kind)
        if self.position is None:
            chosen[anywhere.numpy()] = True
            return
        if len(self.position) and (last := self.position.max()) >= positions:
            raise MismatchError(
                f"Layer {layer!r} has {positions:,} positions for this input, and a {kind} is chosen at "
                f"position {last}. Give the input that it was found on, or drop the column 'position'."
            )
        own = np.zeros(len(self.unit)) if self.stand_in is None else self.stand_in
        single = (self.unit != EVERY) & (self.position != EVERY)
        for row in np.flatnonzero(~single):
            cell = tuple(slice(None) if i == EVERY else i for i in (self.unit[row], self.position[row]))
            chosen[cell], stand_ins[cell] = True, own[row]
        cells = self.unit[single], self.position[single]
        chosen[cells], stand_ins[cells] = True, own[single]


@dataclass(frozen=True, eq=False)
class UnitSet:
    """Units by layer, with what is known of how they were found. A table's ``attrs`` have these fields' names."""

    layers: dict[str, LayerUnits] = field(default_factory=dict)
    """Layers from which none was chosen are here too, since ``keep=True`` replaces all of theirs."""
    task: str | None = None
    position: int | None = None
    """The token whose scores were explained."""
    stand_in: str | None = None
    """``"baseline"``, ``"mean"`` or ``"zero"``."""
    reference: Reference | None = None
    fingerprint: str | None = None
    """Of the weights. For a comparison of two checkpoints, both, with a space between."""
    key: int | None = None
    """The digest of the input that they were found on."""
    padding: int | None = None
    """How many pad tokens came before that input's first."""

    @staticmethod
    def of(units: Any, model: Model) -> UnitSet:
        """From a mapping of layer names to indices or masks, a table or its columns, a circuit or a path."""
        if isinstance(units, UnitSet):
            return units
        if isinstance(units, ClassCircuits | ClassPaths):
            raise TypeError("Pick from the classes, as in [classes[label].top(10) for label in labels].")
        if isinstance(units, Circuit):
            return _described({name: _rows(each) for name, each in units.indices().items()}, units.attrs)
        if isinstance(units, Path):
            return _of_path(units, model)
        if is_table(units):
            return _of_table(units, model)
        if not isinstance(units, Mapping):
            raise TypeError(
                "units must be a table, a circuit, a path, or a mapping from layer names to indices, not "
                f"{type(units).__name__}."
            )
        return UnitSet({_layer_name(name, model): LayerUnits(each) for name, each in units.items()})

    @property
    def at_positions(self) -> bool:
        return any(each.at_positions for each in self.layers.values())

    @property
    def lists_stand_ins(self) -> bool:
        """Whether its rows bring stand-ins other than zero."""
        return any(each.stand_in is not None and each.stand_in.any() for each in self.layers.values())

    @property
    def needs_stand_ins(self) -> bool:
        """Whether it was found against values that it does not hold for every unit. Zero would not be them."""
        return self.reference is None and (self.stand_in in ("baseline", "mean") or self.lists_stand_ins)


def is_table(units: Any) -> bool:
    """Whether it is a data frame, or a mapping of columns. A model may have layers named like those columns."""
    if not isinstance(units, Mapping):
        return hasattr(units, "columns") and hasattr(units, "attrs")
    layers = units.get("layer")
    named = np.iterable(layers) and any(isinstance(each, str) for each in layers)
    return named or {"layer", "kind"} <= units.keys()


def is_one_set(units: Any) -> bool:
    """Whether it is one set of units, and not one for each sample."""
    single = isinstance(units, UnitSet | Circuit | Path | Mapping | str) or is_table(units)
    return single or not isinstance(units, Iterable)


def unit_sets(units: Any, model: Model) -> tuple[list[UnitSet], bool]:
    """One set for each sample, or one for all, and whether it is for all. It warns of units from other weights."""
    shared = is_one_set(units)
    sets = [UnitSet.of(each, model) for each in ([units] if shared else units)]
    known = {each.fingerprint for each in sets if each.fingerprint}
    own = model_fingerprint(unwrap(model)) if known else ""
    if any(own not in each.split() for each in known):
        warnings.warn(
            "The units were found in a model with other weights, where the same indices may mean something "
            "else. To try them here on purpose, clear the attrs of their table.",
            stacklevel=3,
        )
    return sets, shared


def unit_table(units: Any, model: Model) -> pd.DataFrame:
    """Any set of units as a data frame with a row for each. A table keeps its columns, and a circuit its order."""
    import pandas as pd

    if isinstance(units, Circuit) or _has_neuron_table(units):
        units = units.table()
    if isinstance(units, pd.DataFrame):
        return units
    if is_table(units):
        table = pd.DataFrame(units)
        table.attrs = dict(getattr(units, "attrs", {}))
        return table
    rows = [
        (name, unit)
        for name, each in UnitSet.of(units, model).layers.items()
        for unit in _listed(each.unit, name).tolist()
    ]
    return pd.DataFrame(rows, columns=["layer", "unit"])


def unit_rows(units: Any, model: Model) -> list[dict[str, Any]]:
    """The rows of ``unit_table``, each with its ``layer`` as text and its ``unit`` under that name."""
    table = unit_table(units, model)
    column = next(name for name in _UNIT_COLUMNS if name in table)
    names = {each: _layer_name(each, model) for each in set(table["layer"].tolist())}
    return [
        row | {"layer": names[row["layer"]], "unit": int(row[column])} for row in table.to_dict("records")
    ]


def _described(layers: dict[str, LayerUnits], attrs: Mapping[str, Any]) -> UnitSet:
    facts = ("task", "position", "stand_in", "reference", "fingerprint", "key", "padding")
    none = dict.fromkeys(attrs.get("layers", ()), _rows(()))
    return UnitSet(none | layers, **{name: attrs.get(name) for name in facts})


def _rows(units: Any) -> LayerUnits:
    return LayerUnits(np.array(units, np.int64), np.full(len(units), EVERY))


def _has_neuron_table(path: Any) -> bool:
    return isinstance(path, SamplePath) and path.layer_table.by_relevance


def _of_path(path: Any, model: Model) -> UnitSet:
    """A relevance path's neurons. Of any other path, the channels on it, but for the scores themselves."""
    if _has_neuron_table(path):
        return _of_table(path.table(), model)
    table = path.layer_table
    names = table.weighted if table.by_relevance else [n for n in table.weighted if n in table.enterable][:-1]
    attrs = {}
    if isinstance(path, SamplePath):
        attrs = {"task": path.task, "position": path.position, "key": path.key}
    return _described({name: _rows(path.channels(name)) for name in names}, attrs)


def _of_table(table: Any, model: Model) -> UnitSet:
    column = next((name for name in _UNIT_COLUMNS if name in table), None)
    if column is None or "layer" not in table:
        lacking = "unit" if "layer" in table else "layer"
        raise ValueError(f'A table of units needs the columns "layer" and "unit". It lacks {lacking!r}.')
    given = np.asarray(table["layer"], object).reshape(-1)
    kinds = np.asarray(table["kind"], object) if "kind" in table else np.full(len(given), "", object)
    if (kinds == "weight").any():
        raise ValueError("The table lists weights, and only channels, heads and neurons are taken here.")
    unit = _whole_numbers(table[column], column, len(given))
    if (unit[~np.isin(kinds, _WHOLE_LAYERS)] < 0).any():
        raise ValueError(f"The column {column!r} has an index below 0, which lies outside every layer.")
    position = np.full(len(given), EVERY)
    if "position" in table:
        filled = np.nan_to_num(np.asarray(table["position"], float), nan=EVERY)
        position = _whole_numbers(filled, "position", len(given))
        if (position < EVERY).any():
            raise ValueError("The column 'position' counts from 0. Leave it empty, or -1, for all positions.")
    stand_in = np.asarray(table["stand_in"], float) if "stand_in" in table else None
    if stand_in is not None and not np.isfinite(stand_in).all():
        raise ValueError("The column 'stand_in' needs a number in every row. Fill it in, or drop it.")
    spelled = {each: _layer_name(each, model) for each in dict.fromkeys(given.tolist())}
    names = np.array([spelled[each] for each in given], object)
    layers = {}
    for name in spelled.values():
        rows = names == name
        layers[name] = LayerUnits(unit[rows], position[rows], None if stand_in is None else stand_in[rows])
    return _described(layers, getattr(table, "attrs", {}))


def _whole_numbers(column: Any, name: str, rows: int) -> Array:
    given = np.asarray(column)
    numbers = given.astype(float).reshape(-1)
    if given.dtype == bool or len(numbers) != rows or (numbers != numbers.round()).any():
        raise ValueError(f"The column {name!r} needs whole indices, one in every row.")
    return numbers.astype(np.int64)


def _layer_name(given: Any, model: Model) -> str:
    """Readers of CSV turn the names of ``nn.Sequential`` into numbers, and "0.10" is then "0.1" too."""
    if str(given).endswith(ROUTED):
        raise UnsupportedError(
            f"The neurons of {given!r} are those of routed experts, which get other tokens once anything changes. "
            "Leave those rows out."
        )
    if not isinstance(given, Real):
        return str(given)
    names = module_names(unwrap(model)).values()
    fitting = [name for name in names if name.replace(".", "", 1).isdecimal() and float(name) == given]
    if isinstance(given, int | np.integer) and str(given) in fitting:
        return str(given)
    if len(fitting) > 1:
        raise ValueError(
            f"The layer {given} is a number, which may stand for {' or '.join(map(repr, fitting))}. Give names "
            'as text: read a table with pandas.read_csv(file, dtype={"layer": str}).'
        )
    return fitting[0] if fitting else str(given)


def _as_tensor(units: Any) -> Tensor:
    if isinstance(units, Tensor):
        return units.detach().cpu()
    return torch.tensor(np.array(sorted(units) if isinstance(units, set | frozenset) else units))


def _looks_like_mask(given: Tensor) -> bool:
    """More than two indices that are all 0 or 1 would repeat themselves."""
    return given.numel() > 2 and bool(((given == 0) | (given == 1)).all())


def _listed(units: Any, layer: str) -> Tensor:
    """Indices in their order, where the layer's size is not known."""
    given = _as_tensor(units).reshape(-1)
    if given.dtype == torch.bool or _looks_like_mask(given):
        return given.nonzero()[:, 0]
    return _whole_indices(given, layer, "unit")


def as_mask(units: Any, size: int, layer: str, kind: str) -> Tensor:
    """Truth values [unit], from indices, or from a mask of any shape that holds truth values or 0s and 1s."""
    given = _as_tensor(units).reshape(-1)
    real = given.is_floating_point()
    if given.dtype == torch.bool or (_looks_like_mask(given) and (real or len(given) >= size)):
        if len(given) != size:
            raise ValueError(f"Layer {layer!r} has {size:,} {kind}s, and its mask has {len(given):,}.")
        return given != 0
    if real and len(given) == size <= 2:
        raise ValueError(
            f"The {kind}s of layer {layer!r} may be indices or a mask. Give whole numbers, or truth values."
        )
    return _index_mask(given, size, layer, kind)


def _whole_indices(given: Tensor, layer: str, kind: str) -> Tensor:
    if given.is_floating_point() and not given.equal(given.round()):
        raise ValueError(f"The {kind}s of layer {layer!r} must be whole indices or a mask of truth values.")
    return given.long()


def _index_mask(given: Tensor, size: int, layer: str, kind: str) -> Tensor:
    index = _whole_indices(given, layer, kind)
    if not size or (len(index) and not 0 <= index.min() <= index.max() < size):
        raise ValueError(f"Layer {layer!r} has {size:,} {kind}s, and an index lies outside them.")
    return torch.zeros(size, dtype=torch.bool).index_fill_(0, index, True)
