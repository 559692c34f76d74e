"""Running a model with a path's units removed, or with only those kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from effpath.analysis.editing.ablation_weights import without_weights
from effpath.analysis.path_units import check_fits, enterable, strengths, unit_layers
from effpath.capture.running import evaluating
from effpath.core.errors import MismatchError
from effpath.effects.activation_sites import Site
from effpath.effects.patching import Edit, Patcher, patchers
from effpath.effects.stand_ins import check_one_kind
from effpath.effects.unit_set import UnitSet, as_mask
from effpath.paths.base import Path
from effpath.walk.request import Request

Units = Path | Mapping[str, Any]


def ablate(
    model: nn.Module,
    x: Any,
    paths: Units | Iterable[Units],
    *,
    unit: Literal["neuron", "weight", "channel", "head"] = "neuron",
    keep: bool = False,
    layers: str | Sequence[str] | None = None,
    scores: Callable[[Any], Tensor] | None = None,
    baseline: Any = None,
    reference: Any = None,
) -> Tensor:
    """The scores [sample, class] with each sample's path set to zero. The model itself is not changed.

    Args:
        paths: One path for each sample, or one for all, such as a class path. A mapping from layer names to
            flat indices or masks serves as well, for controls.
        unit: Zero the layers' critical outputs, their critical weights, or each channel or head that holds a
            critical output. Weights that differ between the samples take one pass for each sample.
        keep: Zero everything else in those layers instead.
        layers: By default, the weighted layers or attention steps that a path can enter. That leaves out
            queries, keys and gates and, but for weights, the last layer, whose critical neuron is the logit.
        scores: As for ``extract``.
        baseline, reference: Put stand-ins in place of channels or heads, not zero. See ``circuits``.
    """
    if unit not in ("neuron", "weight", "channel", "head"):
        raise ValueError(f'unit must be "neuron", "weight", "channel" or "head", not {unit!r}.')
    check_one_kind(baseline, reference)
    if unit in ("neuron", "weight") and (baseline is not None or reference is not None):
        raise ValueError('baseline= and reference= need unit="channel" or unit="head".')
    names = [layers] if isinstance(layers, str) else layers
    one = isinstance(paths, Path | Mapping)
    listed: list[Any] = [paths] if one else list(paths)  # type: ignore[arg-type]
    if wrong := [each for each in listed if not isinstance(each, Path | Mapping)]:
        raise TypeError(
            f"ablate takes paths or mappings, not {type(wrong[0]).__name__}. For circuits, use effpath.patch."
        )
    if any(isinstance(each, Path) and each.layer_table.by_relevance for each in listed):
        raise TypeError(
            "ablate takes paths of the paper's walk. For a relevance path's neurons, use effpath.patch."
        )
    request, found = Request.of(scores=scores), []
    with evaluating(model) as inner:
        for patcher, mine in patchers(inner, x, request, listed, one, baseline):
            mine = mine[:1] if one else mine
            if unit == "weight":
                found.append(without_weights(inner, patcher.inputs, request, mine, one, keep, names))
                continue
            each = [_chosen(path, i, patcher, unit, names) for i, path in enumerate(mine)]
            each *= patcher.samples if one else 1
            if unit == "neuron":
                found.append(patcher.scores_of(patcher.edited(_neuron_edits(patcher, each, keep))))
                continue
            reference = patcher.prepare(
                [name for chosen in each for name in chosen], patcher.baseline, reference
            )
            found.append(
                patcher.scores_of(patcher.replaced([UnitSet.of(chosen, inner) for chosen in each], keep))
            )
    return torch.cat(found)


def _chosen(
    path: Units, sample: int, patcher: Patcher, unit: str, names: Sequence[str] | None
) -> Mapping[str, Any]:
    if not isinstance(path, Path):
        return path if names is None else {name: path[name] for name in names}
    table = path.layer_table
    if names is None:
        names = unit_layers(patcher, table, unit) if unit == "head" else enterable(table, table.weighted)[:-1]
    names = [table[table.index(name, alias=True)].name for name in names]
    if unit != "neuron":
        return {name: each > 0 for name, each in strengths(path, sample, patcher, names, flow=False).items()}
    for name in names:
        check_fits(patcher, sample, table.named(name), positions=True)
    return {name: path.neurons(name) for name in names}


def _neuron_edits(patcher: Patcher, each: list[Mapping[str, Any]], keep: bool) -> dict[Site, Edit]:
    def edit(name: str) -> Edit:
        site = patcher.site(name)
        if site.named_by is not site.value.base.step or len(patcher.sites(name)) > 1:
            raise MismatchError(
                f"The neurons of layer {name!r} cannot be ablated: it is not the output of one call of a torch "
                'function. Try unit="channel".'
            )
        mask = torch.zeros(site.value.size, dtype=torch.bool)
        for sample, chosen in enumerate(each):
            if name in chosen:
                own = patcher.axes(name).neurons(sample)
                mask[own] = as_mask(chosen[name], len(own), name, "neuron") ^ keep
        return lambda tensor: tensor.masked_fill(mask.to(tensor.device).view(tensor.shape), 0)

    return {
        patcher.site(name): edit(name) for name in dict.fromkeys(name for chosen in each for name in chosen)
    }
