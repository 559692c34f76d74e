"""What a report is made from, as one value, and the checks that its parts belong together."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from effpath.analysis.describing.descriptions import Descriptions
from effpath.analysis.detection.detector import Detector
from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.analysis.faithfulness.neurons import Neuron
from effpath.analysis.faithfulness.trials import Trial
from effpath.core.errors import MismatchError
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.loading import load
from effpath.paths.classes import ClassPaths
from effpath.paths.compatibility import METHOD, check_same_question, check_together
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.recording.run import Run
from effpath.store.files import FilePath

PathsOrFile = Iterable[SamplePath] | FilePath | None
Identity = tuple[int, int | None, int | None]
_DIFFERENCES = ("layer", "kind", "unit", "first", "second", "difference", "p")
_PATHS = (SamplePaths, "effpath.extract")
_STORED: dict[str, tuple[type, str]] = {
    "classes": (ClassPaths, "effpath.profile"),
    **dict.fromkeys(("paths", "runner_up", "other", "other_runner_up", "opposite", "relevance"), _PATHS),
    "checkpoint": _PATHS,
    "detector": (Detector, "effpath.Detector"),
    "circuits": (Circuits, "effpath.circuits"),
    "class_circuits": (ClassCircuits, "Circuits.mean(groups)"),
}
"""The fields that may name a file, each with its type and what makes it."""
_NEEDS = {
    **dict.fromkeys(
        ("runner_up", "other", "detector", "circuits", "opposite", "outliers", "relevance"), "paths"
    ),
    "checkpoint": "paths",
    "other_runner_up": "other",
}


class Answer(NamedTuple):
    """A language model's answer of several tokens. Choosing a token in the page shows its path."""

    tokens: Sequence[str]
    """As they read, with any space before them."""
    probabilities: Sequence[float]
    rows: Sequence[int]
    """For each token, the row of its path in ``Content.paths``."""
    whole: int | None = None
    """The row of the path for the whole answer's log probability."""


class Steering(NamedTuple):
    """What a language model said before and after some of a path's neurons were scaled."""

    neurons: int
    """How many of the path's top neurons."""
    scale: float
    before: Sequence[tuple[str, float]]
    """The likeliest tokens, as they read, with their probabilities."""
    after: Sequence[tuple[str, float]]
    continuations: tuple[str, str] | None = None
    """The text that it generated, before and after."""


@dataclass(frozen=True, eq=False)
class Content:
    """The arguments of ``write_report``, and what only ``explain`` adds. It needs ``classes`` or ``paths``.

    After ``opened``, each field that named a file holds its object.
    """

    classes: Any = None
    paths: Any = None
    runner_up: Any = None
    other: Any = None
    other_runner_up: Any = None
    set_names: Sequence[str] = ("clean", "other")
    detector: Any = None
    opposite: Any = None
    relevance: Any = None
    circuits: Any = None
    class_circuits: Any = None
    faithfulness: Faithfulness | None = None
    differences: Any = None
    outliers: Any = None
    checkpoint: Any = None
    examples: bool = True
    title: str | None = None
    data: str | None = None

    method: str | None = None
    """A sentence on the method and the stand-ins that were chosen."""
    deletion: Trial | None = None
    """From ``deletion_test``."""
    notes: Sequence[str] = ()
    """What could not be worked out, and why."""
    descriptions: Descriptions | None = None
    """From ``describe``, for the units that the stories name."""
    replaced: Mapping[Identity, Mapping[Neuron, float]] = field(default_factory=dict)
    """From ``replaced_alone``, by the ``identity`` of a relevance path."""
    markers: Mapping[int, Sequence[bool]] = field(default_factory=dict)
    """By row of ``paths``: which tokens are special, or written by a chat template."""
    answers: Sequence[Answer] = ()
    steering: Mapping[int, Steering] = field(default_factory=dict)
    """By row of ``paths``."""

    def answer_of(self, row: int) -> Answer | None:
        return next((each for each in self.answers if row == each.whole or row in each.rows), None)

    @property
    def sets(self) -> list[SampleSet]:
        given = zip(self.set_names, (self.paths, self.other), (self.runner_up, self.other_runner_up))
        return [SampleSet(*each) for each in given if each[1] is not None]


class SampleSet(NamedTuple):
    """The paths of some samples, and perhaps the runner-up paths of the same samples."""

    name: str
    paths: SamplePaths
    runner_up: SamplePaths | None

    @property
    def ranks(self) -> dict[int, SamplePaths]:
        return {1: self.paths} if self.runner_up is None else {1: self.paths, 2: self.runner_up}


@contextmanager
def opened(given: Content) -> Iterator[Content]:
    """Check the fields against each other. Files that are opened here are closed afterwards."""
    names = given.set_names
    if isinstance(names, str) or len(names) != 2 or str(names[0]) == str(names[1]):
        raise ValueError(f'set_names must be two different names, as ("clean", "other"), not {names!r}.')
    for name, needed in _NEEDS.items():
        if getattr(given, name) is not None and getattr(given, needed) is None:
            raise ValueError(f"{name} is of no use without {needed}. Pass {needed} too, or leave {name} out.")
    with ExitStack() as files:
        objects = {name: _read(files, name, getattr(given, name)) for name in _STORED}
        outliers = None if given.outliers is None else np.asarray(given.outliers, float)
        content = replace(given, set_names=tuple(map(str, names)), outliers=outliers, **objects)
        _check_classes(content)
        _check_set(content, "paths", "runner_up")
        _check_set(content, "other", "other_runner_up")
        _check_results(content)
        yield content


def _read(files: ExitStack, argument: str, given: Any) -> Any:
    (kind, maker), is_file = _STORED[argument], isinstance(given, str | os.PathLike)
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


def _check_classes(content: Content) -> None:
    if content.classes is None:
        if content.paths is None:
            raise TypeError("A report needs the ClassPaths from effpath.profile, or paths=, or both.")
    elif not content.classes.samples.any():
        raise ValueError(
            "No class has a path, because no sample was predicted as its label. "
            "Check the labels and the preprocessing, and profile again."
        )
    elif not content.classes.weighted_layers:
        raise ValueError(
            "A report compares linear layers and convolutions, and these paths pass through none."
        )


def _check_set(content: Content, first: str, second: str) -> None:
    paths, runner_up = getattr(content, first), getattr(content, second)
    if paths is not None and not len(paths):
        raise ValueError(f"{first} holds no samples. Pass some, or leave it out.")
    if runner_up is not None and not np.array_equal(paths.column("key"), runner_up.column("key")):
        raise MismatchError(
            f"{first} and {second} are of different samples, or in different orders. "
            "Take both from one extract(..., rank=(1, 2))."
        )
    if runner_up is not None and np.array_equal(paths.targets, runner_up.targets):
        raise MismatchError(f"{first} and {second} explain the same classes. Extract {second} with rank=2.")


def _check_results(content: Content) -> None:
    weights = {batch.origin.fingerprint for each in content.sets for batch in each.paths.batches}
    if content.classes is not None:
        weights.add(content.classes.header.origin.fingerprint)
    for name in ("circuits", "class_circuits"):
        if (given := getattr(content, name)) and given.settings.fingerprint not in weights:
            raise MismatchError(
                f"{name} come from other model weights than the paths. Make both from one model."
            )
    if not isinstance(content.faithfulness, Faithfulness | None):
        raise TypeError(
            f"faithfulness must be what effpath.faithfulness gave, not {type(content.faithfulness).__name__}."
        )
    table, outliers = content.differences, content.outliers
    if table is not None and not set(_DIFFERENCES) <= set(getattr(table, "columns", ())):
        raise TypeError(
            f"differences must be the table from effpath.differences, with {', '.join(_DIFFERENCES)}."
        )
    if outliers is not None and outliers.shape != (len(content.paths),):
        raise ValueError(
            f"outliers has shape {outliers.shape}, and there are {len(content.paths)} paths: "
            "pass effpath.outliers(paths)."
        )


def identity(found: SamplePath | Circuit) -> Identity:
    """What is explained: the input's digest, the target and the position."""
    return found.key, found.target, found.position


def check_one_story(path: SamplePath, other: SamplePath | Circuit, refusal: str) -> None:
    """A plain logit's path may have a circuit against the rest, as by default. The story names both."""
    if isinstance(other, Circuit) and identity(path) == identity(other):
        defaults = path.against is None and other.settings.against == "rest"
        two_classes = other.settings.classes == 2 and None not in (path.against, other.settings.against)
        if defaults or two_classes:
            return check_together(path, other, refusal, (*METHOD, "against"))
    check_same_question(path, other, refusal)


def check_opposite(path: SamplePath, opposite: SamplePath) -> None:
    if opposite.direction == path.direction or opposite.against != path.against:
        raise MismatchError(
            f"The opposite of a path for “{path.explains}” cannot be one for “{opposite.explains}”. "
            f"Extract it with the same against=, and direction={-path.direction}."
        )
