"""Files of detectors: the options, the fitted arrays, and the class paths in a group of their own."""

from dataclasses import fields

import numpy as np

from effpath.analysis.detector import Detector
from effpath.analysis.detector_scorers import Forest, Gaussian, Linear, Scaling, Scorer
from effpath.paths.class_files import StoredCounts, write_counts
from effpath.paths.classes import ClassPaths
from effpath.store.files import FilePath, json_array, writing
from effpath.store.reading import Reader, require

_OPTIONS = ("measure", "unit", "classifier", "runner_up", "seed")
_SCORERS: dict[str, type[Scorer]] = {"linear": Linear, "forest": Forest, "gaussian": Gaussian}


def save_detector(detector: Detector, file: FilePath, if_exists: str) -> None:
    scaling, scorer = detector.fitted_parts()
    meta = {
        "options": {name: getattr(detector, name) for name in _OPTIONS},
        "scorer": type(scorer).__name__.lower(),
        "threshold": None if detector.threshold is None else float(detector.threshold),
    }
    with writing(file, "detector", if_exists) as out:
        out["meta"], out["feature_names"] = json_array(meta), json_array(detector.feature_names)
        for group, part in {"scaling": scaling, "scorer": scorer}.items():
            for name, array in vars(part).items():
                out[f"{group}/{name}"] = array
        write_counts(out.create_group("classes"), detector.classes.counts)


def load_detector(reader: Reader) -> Detector:
    def arrays(group: str, kind: type) -> list:
        found = [reader.array(f"{group}/{field.name}")[()] for field in fields(kind)]
        require(all(np.isfinite(each).all() for each in found), f"its {group} is not finite")
        return found

    meta = reader.json("meta")
    detector = Detector(None, ClassPaths(StoredCounts(reader, "classes")), **meta["options"])
    require(reader.json("feature_names") == detector.feature_names, "its features do not match its options")
    kind = _SCORERS[meta["scorer"]]
    scaling, scorer = Scaling(*arrays("scaling", Scaling)), kind(*arrays("scorer", kind))
    width = len(detector._features.used)
    require(scaling.accepts(width) and scorer.accepts(width), "its fitted arrays do not match its features")
    detector._fitted = scaling, scorer
    detector.threshold = None if meta["threshold"] is None else float(meta["threshold"])
    return detector
