"""Files of detectors: the options, the fitted arrays, the class paths and any reference."""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from effpath.analysis.detection.neighbours import Neighbours
from effpath.analysis.detection.reference import CleanReference
from effpath.analysis.detection.scorers import Forest, Gaussian, Linear, Scaling, Scorer
from effpath.effects.files import read_reference, write_reference
from effpath.paths.class_files import StoredCounts, write_counts
from effpath.paths.classes import ClassPaths
from effpath.store.files import FilePath, json_array, writing
from effpath.store.reading import Reader, require
from effpath.store.writer import Writer

OPTIONS = ("measure", "unit", "classifier", "runner_up", "seed", "shared")
_SCORERS: dict[str, type[Scorer]] = {"linear": Linear, "forest": Forest, "gaussian": Gaussian}


class StoredDetector(NamedTuple):
    """What a detector's file holds."""

    options: dict[str, Any]
    feature_names: list[str]
    classes: ClassPaths
    reference: CleanReference | None
    scaling: Scaling
    scorer: Scorer
    threshold: float | None


def write_detector(detector: StoredDetector, file: FilePath, if_exists: str) -> None:
    meta = {
        "options": detector.options,
        "scorer": type(detector.scorer).__name__.lower(),
        "threshold": None if detector.threshold is None else float(detector.threshold),
    }
    with writing(file, "detector", if_exists) as out:
        out["meta"], out["feature_names"] = json_array(meta), json_array(detector.feature_names)
        for group, part in {"scaling": detector.scaling, "scorer": detector.scorer}.items():
            for name, array in vars(part).items():
                out[f"{group}/{name}"] = array
        write_counts(out.create_group("classes"), detector.classes.counts)
        if detector.reference is not None:
            _write_reference(out.create_group("reference"), detector.reference)


def _write_reference(out: Writer, reference: CleanReference) -> None:
    out["meta"] = json_array({"circuits": list(reference.circuits), "neighbours": list(reference.neighbours)})
    out["classes"], out["groups"], out["keys"] = reference.classes, reference.groups, reference.keys
    write_reference(out.create_group("stand_ins"), reference.stand_ins)
    for number, effects in enumerate(reference.circuits.values()):
        out[f"circuits/{number}"] = effects
    for number, neighbours in enumerate(reference.neighbours.values()):
        for field in fields(neighbours):
            out[f"neighbours/{number}/{field.name}"] = getattr(neighbours, field.name)


def _read_reference(reader: Reader) -> CleanReference:
    meta = reader.json("reference/meta")
    classes, groups, keys = (reader.array(f"reference/{name}") for name in ("classes", "groups", "keys"))
    stand_ins = read_reference(reader, "reference/stand_ins/")
    circuits = {name: reader.array(f"reference/circuits/{n}") for n, name in enumerate(meta["circuits"])}
    neighbours = {
        name: Neighbours(*_arrays(reader, f"reference/neighbours/{n}", Neighbours))
        for n, name in enumerate(meta["neighbours"])
    }
    require(
        groups.ndim == 1
        and keys.shape == groups.shape
        and np.array_equal(np.unique(classes), classes)
        and np.array_equal(np.unique(groups), np.arange(len(classes))),
        "its reference's samples do not fit their classes",
    )
    require(
        all(each.accepts(len(keys), len(classes)) for each in neighbours.values())
        and all(
            each.shape == (len(classes), len(stand_ins.means.get(name, ())))
            for name, each in circuits.items()
        )
        and all(np.isfinite(each).all() for each in circuits.values()),
        "its reference's arrays do not fit each other",
    )
    return CleanReference(classes, groups, keys, stand_ins, circuits, neighbours)


def _arrays(reader: Reader, group: str, kind: type) -> list:
    found = [reader.array(f"{group}/{field.name}")[()] for field in fields(kind)]
    require(all(np.isfinite(each).all() for each in found), f"its {group} is not finite")
    return found


def read_detector(reader: Reader) -> StoredDetector:
    meta = reader.json("meta")
    kind = _SCORERS[meta["scorer"]]
    return StoredDetector(
        meta["options"],
        reader.json("feature_names"),
        ClassPaths(StoredCounts(reader, "classes")),
        _read_reference(reader) if reader.has("reference") else None,
        Scaling(*_arrays(reader, "scaling", Scaling)),
        kind(*_arrays(reader, "scorer", kind)),
        None if meta["threshold"] is None else float(meta["threshold"]),
    )
