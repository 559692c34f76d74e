"""A report's numbers as tables, for CSV and JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.noise_floor import halves
from effpath.report.findings import Findings
from effpath.report.sample_measures import MEASURES

Table = dict[str, list[Any]]
"""Columns by name. A value that is missing or not defined is None."""
_Part = dict[str, Any]


def tables(findings: Findings) -> dict[str, Table]:
    """Those of ``TABLES`` that the inputs have rows for. A page with no class paths has none."""
    if findings.classes is None:
        return {}
    found = {name: _joined(parts(findings)) for name, parts in TABLES.items()}
    return {name: table for name, table in found.items() if table}


def _joined(parts: Iterable[_Part]) -> Table:
    """Parts one under another. Within a part, a single value stands for a whole column."""
    table: Table = {}
    for part in parts:
        length = max(len(each) for each in part.values() if isinstance(each, list | np.ndarray))
        for name, column in part.items():
            listed = _listed(column) if isinstance(column, list | np.ndarray) else [column] * length
            table.setdefault(name, []).extend(listed)
    return table if any(table.values()) else {}


def _listed(column: Array | list[Any]) -> list[Any]:
    if isinstance(column, list):
        return column
    if column.dtype.kind != "f":
        return column.tolist()
    return np.where(np.isfinite(column), column.astype(object), None).tolist()  # type: ignore[call-overload]


def _names(findings: Findings, groups: Iterable[Any]) -> Array:
    return np.array([None if group == -1 else findings.full_name(group) for group in groups], object)


def _classes(findings: Findings) -> Iterable[_Part]:
    part: _Part = {"key": findings.groups, "class": _names(findings, findings.groups)}
    part["samples"] = [findings.header.samples[group] for group in findings.groups]
    part["seen"] = [findings.header.seen[group] for group in findings.groups]
    for unit in findings.units:
        measures = findings.of_classes(unit)
        columns = {"size": measures.sizes.sum(1), "density": measures.density, "novelty": measures.novelty}
        own = np.array(list(map(halves, measures.frequencies, measures.samples.tolist())))
        columns |= dict(zip(("itself", "itself_low", "itself_high"), own.T))
        part |= {f"{unit}_{name}": column for name, column in columns.items()}
    yield part


def _class_pairs(findings: Findings) -> Iterable[_Part]:
    names = _names(findings, findings.groups)
    a, b = np.triu_indices(len(names), 1)
    values = {f"{unit}_jaccard": findings.of_classes(unit).jaccard[a, b] for unit in findings.units}
    yield {"class_a": names[a], "class_b": names[b]} | values


def _class_pairs_by_layer(findings: Findings) -> Iterable[_Part]:
    names = _names(findings, findings.groups)[findings.by_layer]
    a, b = np.triu_indices(len(names), 1)
    for i, layer in enumerate(findings.layers):
        values = {f"{u}_jaccard": findings.of_classes(u).layer_jaccard[i, a, b] for u in findings.units}
        yield {"layer": layer, "class_a": names[a], "class_b": names[b]} | values


def _noise_floors(findings: Findings) -> Iterable[_Part]:
    full_names = dict(zip(findings.names, _names(findings, findings.groups)))
    for unit in findings.units if len(findings.groups) > 1 else ():
        tested = _columns(findings.class_comparison(unit).tables["pairs"].dropna(subset="differ"))
        first, second = ([full_names[name] for name in tested.pop(side)] for side in ("class", "other"))
        yield {"unit": unit, "class_a": first, "class_b": second} | tested


def _checkpoints(findings: Findings) -> Iterable[_Part]:
    if findings.checkpoints is not None:
        yield _columns(findings.checkpoints.layers)


def _differences(findings: Findings) -> Iterable[_Part]:
    if findings.content.differences is not None:
        yield _columns(findings.content.differences)


def _columns(table: Any) -> _Part:
    return {name: column.to_numpy() for name, column in table.items()}


def layer_table(findings: Findings) -> Iterable[_Part]:
    for unit in findings.units:
        measures = findings.of_classes(unit)
        yield {
            "unit": unit,
            "layer": findings.layers,
            "total": measures.totals,
            "density_all_classes": measures.together / measures.totals,
            "density_one_class": measures.sizes.mean(0) / measures.totals,
            "density_one_sample": measures.sample_density,
            "specialisation": 1 - measures.mean_jaccard,
        }


def _saturation(findings: Findings) -> Iterable[_Part]:
    for unit in findings.units:
        for row, name in enumerate(_names(findings, findings.groups)):
            samples, size = findings.of_classes(unit).growth(row)
            yield {"unit": unit, "class": name, "samples": samples, "expected_size": size}


def _samples(findings: Findings) -> Iterable[_Part]:
    for side, each in enumerate(findings.sets):
        part: _Part = {"set": each.name, "id": each.paths.ids}
        part["label"] = _names(findings, each.paths.labels.tolist())
        part["predicted"] = _names(findings, each.paths.predicted.tolist())
        for unit in findings.sample_units:
            part |= {f"{unit}_{m}": findings.of_samples(side, 1, unit, m).overall for m in MEASURES}
            part[f"{unit}_mean_overlap_with_label"] = findings.typicality(side, unit)
        if findings.suspicion:
            part["suspicion"] = findings.suspicion[side]
        yield part


def _samples_by_layer(findings: Findings) -> Iterable[_Part]:
    depth = len(findings.layers)
    for side, each in enumerate(findings.sets):
        for rank, paths in each.ranks.items():
            part: _Part = {"set": each.name, "id": np.array(paths.ids, object).repeat(depth), "rank": rank}
            part["class"] = _names(findings, paths.targets.tolist()).repeat(depth)
            part["layer"] = findings.layers * len(paths)
            for unit in findings.sample_units:
                part[f"{unit}_size"] = findings.of_samples(side, rank, unit, "overlap").sizes.ravel()
                part |= {
                    f"{unit}_{m}": findings.of_samples(side, rank, unit, m).values.ravel() for m in MEASURES
                }
            yield part


def _roc(findings: Findings) -> Iterable[_Part]:
    for curve in findings.rocs:
        rates = {
            name: getattr(curve, name) for name in ("threshold", "false_positive_rate", "true_positive_rate")
        }
        yield {"score": curve.name, "auc": curve.auc} | rates


def _layer_aucs(findings: Findings) -> Iterable[_Part]:
    if len(findings.sets) < 2:
        return
    for rank, unit in product(
        sorted(findings.sets[0].ranks.keys() & findings.sets[1].ranks), findings.sample_units
    ):
        part: _Part = {"rank": rank, "unit": unit, "layer": findings.layers}
        for side, whose in enumerate(("first", "second")):
            values = findings.of_samples(side, rank, unit, "overlap").values
            part[f"{whose}_samples"] = np.isfinite(values).sum(0)
        yield part | {f"{measure}_auc": findings.layer_aucs(rank, unit, measure) for measure in MEASURES}


def _faithfulness(findings: Findings) -> Iterable[_Part]:
    if findings.content.faithfulness is not None:
        yield {name: np.array(column) for name, column in findings.content.faithfulness.table().items()}


TABLES: dict[str, Callable[[Findings], Iterable[_Part]]] = {
    "classes": _classes,
    "class_pairs": _class_pairs,
    "class_pairs_by_layer": _class_pairs_by_layer,
    "noise_floors": _noise_floors,
    "checkpoints": _checkpoints,
    "differences": _differences,
    "layers": layer_table,
    "saturation": _saturation,
    "samples": _samples,
    "samples_by_layer": _samples_by_layer,
    "roc": _roc,
    "faithfulness": _faithfulness,
    "layer_auc": _layer_aucs,
}
