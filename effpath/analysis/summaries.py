"""The main figures of each kind of result, as plain values and lists of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from effpath.analysis.accuracy import Accuracy
from effpath.analysis.detection.detector import Detector
from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.paths.batch import STANDING_ALONE, Origin
from effpath.paths.classes import ClassPaths
from effpath.paths.layers import Unit
from effpath.paths.ranks import of_rank, ranks_of, sample_count
from effpath.paths.sample import SamplePaths
from effpath.recording.run import Run

_STRONGEST = 5


def origin_figures(origin: Origin) -> dict[str, Any]:
    against = origin.class_name(origin.against) if isinstance(origin.against, int) else origin.against
    return {
        "model": origin.model,
        "fingerprint": origin.fingerprint,
        "task": origin.task,
        "selection": origin.select,
        "against": against,
        "stand_in": origin.stand_in,
    }


def finest(units: Sequence[Unit]) -> Unit:
    return next(unit for unit in ("synapse", "weight", "neuron", "channel") if unit in units)  # type: ignore[return-value]


def class_figures(classes: ClassPaths) -> dict[str, Any]:
    """Classes of which there was no sample are left out of the table."""
    unit, seen = finest(classes.units), int(classes.seen.sum())
    origin, share = classes.header.origin, classes.samples.sum() / seen if seen else None
    return origin_figures(origin) | {
        "units": classes.units,
        "weighted_layers": len(classes.weighted_layers),
        "samples": seen,
        "accuracy": None if origin.task in STANDING_ALONE else share,
        "recall": share if origin.task == "multi-label" else None,
        "classes_with_a_path": np.count_nonzero(classes.samples),
        "density_unit": unit,
        "classes": [
            {"class": key, "name": name, "samples": met, "counted": counted, "density": density}
            for key, name, met, counted, density in zip(
                classes, classes.names, classes.seen, classes.samples, classes.density(unit=unit)
            )
            if met
        ],
    }


def _sample_paths(paths: SamplePaths) -> dict[str, Any]:
    if not len(paths):
        return {"samples": 0}
    origin, first = paths.batches[0].origin, of_rank(paths)
    return origin_figures(origin) | {
        "ranks": ranks_of(paths) if origin.rank else None,
        "weighted_layers": len(paths[0].weighted_layers),
        "samples": sample_count(first),
        "accuracy": Accuracy.of(first).share,
        "mean_synapses": np.mean([path.size(unit="synapse") for path in paths]),
        "paths": path_rows(paths),
    }


def path_rows(paths: SamplePaths) -> list[dict[str, Any]]:
    return [
        {
            "id": path.id,
            "explains": path.batch.origin.class_name(path.target),
            "question": path.explains,
            "logit": path.logit,
            "score": path.score,
            "neurons": path.size(unit="neuron"),
            "synapses": path.size(unit="synapse"),
        }
        for path in paths
    ]


def _recording(run: Run) -> dict[str, Any]:
    first = run.batches[0] if run.batches else None
    columns = ("call", "type", "input", "output", "gradients")
    calls = [dict(zip(columns, first[name].summary())) for name in first.names] if first else []
    return run.provenance | {
        "samples": run.samples,
        "batches": len(run.batches),
        "calls_of_the_first_batch": calls,
    }


def _detector(detector: Detector) -> dict[str, Any]:
    settings = {name: getattr(detector, name) for name in ("measure", "unit", "runner_up", "threshold")}
    return (
        settings
        | {"reference_samples": None if detector.reference is None else len(detector.reference)}
        | {"scorer": type(detector.fitted_parts()[1]).__name__.lower()}
        | class_figures(detector.classes)
    )


def circuit_figures(found: Circuit | Circuits | ClassCircuits) -> dict[str, Any]:
    found = Circuits([found]) if isinstance(found, Circuit) else found
    settings, by_class = found.settings, isinstance(found, ClassCircuits)
    rows = [
        ({"class": name, "samples": each.samples} if by_class else {"id": name})
        | {"explains": each.explains, "score": each.score, "strongest": each.top(_STRONGEST).nodes}
        for name, each in zip(found.names if isinstance(found, ClassCircuits) else found.ids, found.members)
    ]
    return {
        "model": settings.model,
        "fingerprint": settings.fingerprint,
        "task": settings.task,
        "stand_in": settings.stand_in,
        "steps": settings.steps,
        "rule": settings.rule,
        "effects": "first-order estimates",
        "units": len(found.units),
        "mean_edges": np.mean([len(each.edges.effects) if each.edges else 0 for each in found.members]),
        "samples": sum(each.samples for each in found.members),
        "classes" if by_class else "circuits": rows,
    }


def sample_table(found: SamplePaths | Circuits) -> pd.DataFrame:
    """Each sample's id and classes, by name."""
    names = dict(enumerate(found.class_names or ())) | {-1: None}
    classes = {"class": found.targets, "label": found.labels, "predicted": found.predicted}
    columns: dict[str, Any] = {key: [names.get(i, i) for i in each.tolist()] for key, each in classes.items()}
    if (found.positions >= 0).any():
        columns["position"] = found.positions
    return pd.DataFrame({"id": found.ids} | columns, dtype=object)


def faithfulness_rows(measured: Faithfulness) -> list[dict[str, Any]]:
    """The share of the predictions that change, with so many units replaced or with only those kept."""
    curves = {f"replaced_{name}": curve for name, curve in measured.replaced.items()}
    curves |= {f"kept_{name}": curve for name, curve in measured.kept.items()}
    return [
        {"units": count} | {name.replace(" ", "_"): curve.changed[row] for name, curve in curves.items()}
        for row, count in enumerate(measured.counts)
    ]


SUMMARIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "class_paths": class_figures,
    "sample_paths": _sample_paths,
    "recording": _recording,
    "circuits": circuit_figures,
    "detector": _detector,
}
