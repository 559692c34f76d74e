"""A path, read at the level of circuits: how much of it runs through each channel and head."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from effpath.core.errors import MismatchError
from effpath.effects.patching import Patcher
from effpath.kernels.jit import Array
from effpath.paths.base import Path
from effpath.paths.class_path import ClassPath
from effpath.paths.flow import Flow
from effpath.paths.layers import Layer, Layers
from effpath.paths.sample import SamplePath


def enterable(layers: Layers, among: Sequence[str]) -> list[str]:
    """Those of some layers that a path can enter. Queries, keys and gates are not among them."""
    names = {layers[-1].name}
    for layer in reversed(layers.all):
        if layer.name in names:
            names.update(port.name for port in layer.sources)
    return [name for name in among if name in names]


def unit_layers(patcher: Patcher, layers: Layers, kind: str) -> list[str]:
    """The layers with units of a kind that a path can enter."""
    if not (names := enterable(layers, [each.name for each in patcher.units() if each.kind == kind])):
        raise ValueError(f"The path enters no layer that has {kind}s.")
    return names


def check_fits(patcher: Patcher, sample: int, layer: Layer, positions: bool) -> None:
    """Refuse a path's layer that is not the model's, for this input."""
    mine: tuple[int, ...]
    theirs: tuple[int, ...]
    axes, port = patcher.axes(layer.name), layer.output
    if positions and axes.owners is not None:
        trait, mine, theirs = "number of neurons", (port.size,), (len(axes.neurons(sample)),)
    elif positions:
        trait, mine, theirs = "output shape", tuple(n for n in port.shape if n != 1), axes.sample_shape
    else:
        trait, mine, theirs = "number of channels", (port.channels,), (axes.unit.size,)
    if mine != theirs:
        raise MismatchError(
            f"The path and the model differ in the {trait} of layer {layer.name!r}: {mine} against {theirs}."
        )


def strengths(
    path: Path, sample: int, patcher: Patcher, names: Sequence[str], flow: bool = True
) -> dict[str, Array]:
    """For each layer, a number for each unit, which is above 0 where the path runs through it.

    For a sample's path that is the ``flow`` from its start, and for a class path the count.
    """
    flows = Flow(path.batch, path.row).arriving() if flow and isinstance(path, SamplePath) else {}
    if not path.layer_table.numbers.keys() & names:
        raise MismatchError(f"The path has none of the model's layers, such as {names[0]!r}.")
    found = {}
    for name in names:
        axes = patcher.axes(name)
        found[name] = np.zeros(axes.unit.size)
        if name not in path.layer_table.numbers:
            continue
        layer, head = path.layer_table.named(name), patcher.site(name).kind == "head"
        check_fits(patcher, sample, layer, positions=head)
        if isinstance(path, ClassPath) and not head:
            found[name][path.channels(name)] = path.counts(name, unit="channel")
            continue
        neurons = path.neurons(name)
        amounts = path.counts(name, unit="neuron") if isinstance(path, ClassPath) else flows.get(name, 1)
        units = (
            axes.unit_of(axes.neurons(sample)).numpy()[neurons] if head else layer.output.channel_of(neurons)
        )
        np.add.at(found[name], units, np.maximum(amounts, 1e-300))
    return found
