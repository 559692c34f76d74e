"""The figures that ``effpath compare`` prints. Classes with no path are left out."""

from itertools import combinations
from typing import Any

import numpy as np

from effpath.core.errors import unknown_layer
from effpath.core.messages import InputError
from effpath.paths.classes import ClassPaths
from effpath.paths.layers import Unit
from effpath.paths.sample import SamplePaths


def class_pairs(classes: ClassPaths, unit: Unit, layer: str | None) -> dict[str, Any]:
    """Each two classes, the most alike first."""
    matrix, names = classes.jaccard(unit=unit, layer=layer), classes.names
    pairs = sorted(
        combinations(np.flatnonzero(classes.samples), 2), key=lambda pair: -np.nan_to_num(matrix[pair])
    )
    if not pairs:
        raise InputError("Fewer than two classes have a path, so there is no pair. Profile more classes.")
    rows = [{"class": names[a], "other": names[b], "jaccard": matrix[a, b]} for a, b in pairs]
    return {"mean_jaccard": _mean([matrix[pair] for pair in pairs]), "pairs": rows}


def namesakes(first: ClassPaths, second: ClassPaths, unit: Unit, layer: str | None) -> dict[str, Any]:
    theirs = {key for key, count in zip(second, second.samples) if count}
    rows = [
        {"class": name, "jaccard": first[key].jaccard(second[key], unit=unit, layer=layer)}
        for key, name, count in zip(first, first.names, first.samples)
        if count and key in theirs
    ]
    if not rows:
        raise InputError("No class has a path in both files. Profile the same classes.")
    return {"mean_jaccard": _mean([row["jaccard"] for row in rows]), "classes": rows}


def samples(
    classes: ClassPaths, paths: SamplePaths, unit: Unit, layer: str | None, measure: Any
) -> dict[str, Any]:
    """Each layer's mean, and each sample, the least like its class first."""
    if layer is not None and layer not in classes.weighted_layers:
        raise unknown_layer(layer, classes.weighted_layers)
    similarity = classes.similarity(paths, unit=unit, measure=measure)
    values = similarity.overall if layer is None else similarity.values[:, similarity.layers.index(layer)]
    names, ids, targets = dict(zip(classes, classes.names)), paths.ids, paths.targets.tolist()
    layers = [
        {"layer": name, measure: _mean(column)}
        for name, column in zip(similarity.layers, similarity.values.T)
    ]
    return {
        f"mean_{measure}": _mean(values),
        "layers": [row for row in layers if layer in (None, row["layer"])],
        "samples": [
            {"id": ids[i], "class": names[targets[i]], measure: values[i]}
            for i in np.argsort(values, kind="stable")
        ],
    }


def _mean(values: Any) -> float | None:
    known = np.asarray(values)[~np.isnan(values)]
    return float(known.mean()) if len(known) else None
