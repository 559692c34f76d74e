"""What a report is made from: objects, or the HDF5 files that hold them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from effpath.analysis.detection.detector import Detector
from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.core.errors import MismatchError
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.kernels.jit import Array
from effpath.loading import load
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.recording.run import Run
from effpath.store.files import FilePath

if TYPE_CHECKING:
    import pandas as pd

PathsOrFile = Iterable[SamplePath] | FilePath | None
_DIFFERENCES = ("layer", "kind", "unit", "first", "second", "difference", "p")


@dataclass(frozen=True)
class SampleSet:
    """The paths of some samples, and perhaps the runner-up paths of the same samples."""

    name: str
    paths: SamplePaths
    runner_up: SamplePaths | None

    @property
    def ranks(self) -> dict[int, SamplePaths]:
        return {1: self.paths} if self.runner_up is None else {1: self.paths, 2: self.runner_up}


@dataclass(frozen=True)
class Extras:
    """Results that were worked out with the model, or beside the paths. Each gives the page a part."""

    circuits: Circuits | None = None
    class_circuits: ClassCircuits | None = None
    opposite: SamplePaths | None = None
    faithfulness: Faithfulness | None = None
    differences: pd.DataFrame | None = None
    outliers: Array | None = None


@dataclass(frozen=True)
class ReportInputs:
    classes: ClassPaths
    sets: list[SampleSet]
    detector: Detector | None
    set_names: tuple[str, str] = ("clean", "other")
    extras: Extras = field(default_factory=Extras)


@contextmanager
def opened(
    classes: ClassPaths | FilePath,
    paths: PathsOrFile,
    runner_up: PathsOrFile,
    other: PathsOrFile,
    other_runner_up: PathsOrFile,
    set_names: Sequence[str],
    detector: Detector | FilePath | None,
    **extras: Any,
) -> Iterator[ReportInputs]:
    """Check the arguments against each other. Files that are opened here are closed afterwards."""
    if isinstance(set_names, str) or len(set_names) != 2 or str(set_names[0]) == str(set_names[1]):
        raise ValueError(f'set_names must be two different names, as ("clean", "other"), not {set_names!r}.')
    needs = [
        ("runner_up", runner_up, "paths", paths),
        ("other", other, "paths", paths),
        ("other_runner_up", other_runner_up, "other", other),
        ("detector", detector, "paths", paths),
        *((name, extras.get(name), "paths", paths) for name in ("circuits", "opposite", "outliers")),
    ]
    for name, given, needed, found in needs:
        if given is not None and found is None:
            raise ValueError(f"{name} is of no use without {needed}. Pass {needed} too, or leave {name} out.")
    with ExitStack() as files:
        class_paths = _get(files, "classes", classes, ClassPaths, "effpath.profile")
        _check_classes(class_paths)
        sets = [
            _sample_set(files, str(name), given)
            for name, given in zip(
                set_names,
                [
                    {"paths": paths, "runner_up": runner_up},
                    {"other": other, "other_runner_up": other_runner_up},
                ],
            )
            if any(each is not None for each in given.values())
        ]
        fitted = _get(files, "detector", detector, Detector, "effpath.Detector")
        names = str(set_names[0]), str(set_names[1])
        yield ReportInputs(class_paths, sets, fitted, names, _extras(files, class_paths, sets, **extras))


def _extras(
    files: ExitStack,
    classes: ClassPaths,
    sets: list[SampleSet],
    circuits: Any = None,
    class_circuits: Any = None,
    opposite: Any = None,
    faithfulness: Any = None,
    differences: Any = None,
    outliers: Any = None,
) -> Extras:
    circuits = _get(files, "circuits", circuits, Circuits, "effpath.circuits")
    class_circuits = _get(files, "class_circuits", class_circuits, ClassCircuits, "Circuits.mean(groups)")
    weights = {
        classes.header.origin.fingerprint,
        *(b.origin.fingerprint for each in sets for b in each.paths.batches),
    }
    for name, given in (("circuits", circuits), ("class_circuits", class_circuits)):
        if given and given.settings.fingerprint not in weights:
            raise MismatchError(
                f"{name} come from other model weights than the paths. Make both from one model."
            )
    opposite = _get(files, "opposite", opposite, SamplePaths, "effpath.extract")
    if faithfulness is not None and not isinstance(faithfulness, Faithfulness):
        raise TypeError(
            f"faithfulness must be what effpath.faithfulness gave, not {type(faithfulness).__name__}."
        )
    if differences is not None and not set(_DIFFERENCES) <= set(getattr(differences, "columns", ())):
        raise TypeError(
            f"differences must be the table from effpath.differences, with {', '.join(_DIFFERENCES)}."
        )
    if outliers is not None and (outliers := np.asarray(outliers, float)).shape != (len(sets[0].paths),):
        raise ValueError(
            f"outliers has shape {outliers.shape}, and there are {len(sets[0].paths)} paths: "
            "pass effpath.outliers(paths)."
        )
    return Extras(circuits, class_circuits, opposite, faithfulness, differences, outliers)


def identity(found: SamplePath | Circuit) -> tuple[int, int | None, int | None]:
    """What is explained: the input's digest, the target and the position."""
    key = found.key if isinstance(found, Circuit) else int(found.batch.samples.key[found.row])
    return key, found.target, found.position


def check_opposite(path: SamplePath, opposite: SamplePath) -> None:
    if opposite.direction == path.direction or opposite.against != path.against:
        raise MismatchError(
            f"The opposite of a path for “{path.explains}” cannot be one for “{opposite.explains}”. "
            f"Extract it with the same against=, and direction={-path.direction}."
        )


def _get(files: ExitStack, argument: str, given: Any, kind: type, maker: str) -> Any:
    is_file = isinstance(given, str | os.PathLike)
    found = files.enter_context(load(given)) if is_file else given
    if kind is SamplePaths:
        if isinstance(found, Run):
            found = found.paths
        elif isinstance(found, SamplePath | list | Iterator):
            found = SamplePaths.of(found)
    if kind is Circuits and isinstance(found, Circuit | list):
        found = Circuits([found] if isinstance(found, Circuit) else found)
    if found is None or isinstance(found, kind):
        return found
    wanted = f"{argument} must be the {kind.__name__} from {maker}"
    if is_file:
        raise ValueError(f"{wanted}, but {given} holds {type(found).__name__}. Name the right file.")
    raise TypeError(f"{wanted}, or the name of its file, not {type(found).__name__}.")


def _check_classes(classes: ClassPaths | None) -> None:
    if classes is None:
        raise TypeError("classes must be the ClassPaths from effpath.profile, or the name of its file.")
    if not classes.samples.any():
        raise ValueError(
            "No class has a path, because no sample was predicted as its label. "
            "Check the labels and the preprocessing, and profile again."
        )
    if not classes.weighted_layers:
        raise ValueError(
            "A report compares linear layers and convolutions, and these paths pass through none."
        )


def _sample_set(files: ExitStack, name: str, given: dict[str, PathsOrFile]) -> SampleSet:
    first, second = given
    paths, runner_up = (_get(files, *each, SamplePaths, "effpath.extract") for each in given.items())
    if not len(paths):
        raise ValueError(f"{first} holds no samples. Pass some, or leave it out.")
    if runner_up is not None and not np.array_equal(paths.column("key"), runner_up.column("key")):
        raise MismatchError(
            f"{first} and {second} are of different samples, or in different orders. "
            "Take both from one extract(..., rank=(1, 2))."
        )
    if runner_up is not None and np.array_equal(paths.targets, runner_up.targets):
        raise MismatchError(f"{first} and {second} explain the same classes. Extract {second} with rank=2.")
    return SampleSet(name, paths, runner_up)
