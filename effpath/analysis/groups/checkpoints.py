"""Where two checkpoints of one model part, from their paths of the same samples.

A retrained layer changes which units are critical in every layer before it, so a low Jaccard index does not
locate it. But until the forward pass reaches it, a neuron that is critical in both models has one value in both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from effpath.core.errors import MismatchError
from effpath.core.messages import some
from effpath.paths.layers import Layers, check_match
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.tally import member_keys

TOLERANCE = 1e-4
"""Values that differ by less than this share of their size are equal, up to float32's rounding."""
Pair = tuple[SamplePath, SamplePath]


@dataclass(frozen=True)
class FirstDifference:
    """The first layer whose values are seen to differ between two models."""

    layer: str | None
    unseen: tuple[str, ...]
    """The weighted layers in which it may have begun, since the two models' paths share no neuron there."""
    verdict: str


def paired(first: SamplePaths, second: SamplePaths) -> list[Pair]:
    """The paths that answer one question about one input, in whatever order they come."""
    mine, theirs = (
        dict(zip((key for batch in paths.batches for key in member_keys(batch.samples).tolist()), paths))
        for paths in (first, second)
    )
    pairs = [(path, theirs[key]) for key, path in mine.items() if key in theirs]
    if not pairs:
        raise MismatchError(
            "No sample is explained as the same class in both. Extract the paths of both models from the very "
            "same inputs, and with the same target."
        )
    for one, other in pairs:
        check_match(one.layer_table, other.layer_table, positions=True)
    return pairs


def by_layer(pairs: Sequence[Pair], unit: str) -> pd.DataFrame:
    """For each layer: the units of ``both`` and ``either`` path, and how the shared neurons' values differ."""
    names = dict.fromkeys(name for path, _ in pairs for name in path.layer_table.numbers)
    return pd.DataFrame([{"layer": name} | _layer_figures(pairs, name, unit) for name in names])


def _layer_figures(pairs: Sequence[Pair], name: str, unit: str) -> dict[str, float]:
    both, either, values = 0, 0, []
    for one, other in pairs:
        if (index := one.layer_table.numbers.get(name)) is None:
            continue
        mine, theirs = one.found_in(index), other.found_in(index)
        _, here, there = np.intersect1d(mine.neuron, theirs.neuron, assume_unique=True, return_indices=True)
        values.append((mine.activation[here], theirs.activation[there]))
        a, b = (each.units(one.layer_table[index], unit)[1] for each in (mine, theirs))
        shared = len(np.intersect1d(a, b, assume_unique=True))
        both, either = both + shared, either + len(a) + len(b) - shared
    before, after = (np.concatenate(each).astype(np.float64) for each in zip(*values))
    figures = {"both": both, "either": either, "shared": len(before), "changed": np.nan, "change": np.nan}
    if len(before):
        size = (np.abs(before).sum() + np.abs(after).sum()) / 2
        figures |= {
            "changed": _differ(before, after).mean(),
            "change": np.abs(after - before).sum() / (size or 1),
        }
    return figures


def _differ(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.abs(after - before) > TOLERANCE * (np.abs(before) + np.abs(before).mean())


def parting(pairs: Sequence[Pair], table: pd.DataFrame) -> FirstDifference:
    """From the table that ``by_layer`` gives."""
    changed = table[table["changed"] > 0]
    name = changed["layer"].iloc[0] if len(changed) else None
    layers = next(path.layer_table for path, _ in pairs if name is None or name in path.layer_table.numbers)
    unseen = _unseen(layers, name, set(table["layer"][table["changed"] == 0]))
    listed = some(unseen, 6)
    if name is None:
        verdict = "The models do not part: each neuron that is critical in both has one value in both."
        return FirstDifference(
            None, unseen, verdict + (f" The paths share none in {listed}." if unseen else "")
        )
    row = changed.iloc[0]
    verdict = (
        f"The models part at layer {name}: {round(row['changed'] * row['shared']):,} of the {row['shared']:,} "
        f"neurons that are critical in both have other values there, by {100 * row['change']:.2g}% on average."
    )
    if layers.by_relevance:
        agreeing = [
            each for each in layers.weighted if layers.index(each) < layers.index(name) and each not in unseen
        ]
        since = f"anywhere between {agreeing[-1]} and there" if agreeing else "anywhere before it"
        verdict += f" Relevance paths hold only neurons, so the weights that changed may lie {since}."
    if unseen:
        verdict += f" They may have parted earlier, in {listed}, where the paths share no neuron."
    if layers.named(name).weighted and _synapses_agree(pairs, name):
        verdict += (
            " The synapses that they share there are unchanged, so the cause may be the layer's bias, or a few "
            "earlier units that only one model uses."
        )
    if all(one.batch.origin.fingerprint == other.batch.origin.fingerprint for one, other in pairs):
        verdict += " The weights are the same, so the cause is the model's code, its device or its precision."
    return FirstDifference(name, unseen, verdict)


def _unseen(layers: Layers, first: str | None, agreeing: set[str]) -> tuple[str, ...]:
    """The weighted layers before ``first`` that neither agree, nor feed a layer that does."""
    cleared, mixed_later, unseen = set(agreeing), False, []
    for layer in reversed(layers.all[: layers.numbers.get(first or "", len(layers))]):
        # Paths do not record what queries, keys and gates feed: it is the next op that mixes values.
        if layer.name in cleared or (mixed_later and layer.name not in layers.enterable):
            cleared.update(port.name for port in layer.sources)
            mixed_later |= not layer.weighted and layer.kind not in ("view", "affine")
        elif layer.name in layers.weighted:
            unseen.append(layer.name)
    return tuple(reversed(unseen))


def _synapses_agree(pairs: Sequence[Pair], name: str) -> bool:
    """Whether the paths share synapses in a layer, and each of those has one contribution in both."""
    values = []
    for pair in pairs:
        if name in pair[0].layer_table.numbers:
            mine, theirs = (path.synapses(name) for path in pair)
            size = pair[0].layer_table.named(name).source_size
            keys = (each.target * size + each.source for each in (mine, theirs))
            _, here, there = np.intersect1d(*keys, return_indices=True)
            assert mine.contribution is not None and theirs.contribution is not None
            values.append((mine.contribution[here], theirs.contribution[there]))
    before, after = map(np.concatenate, zip(*values))
    return bool(len(before)) and not _differ(before, after).any()
