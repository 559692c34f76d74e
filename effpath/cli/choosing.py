"""Picks one class or one sample out of a stored file, as ``effpath export``'s options say."""

from pathlib import Path
from typing import Any

from effpath.cli.lists import comparable
from effpath.core.messages import InputError, some
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits
from effpath.explaining.explainer import Explainer
from effpath.explaining.samples import origin_of
from effpath.paths.ranks import of_rank
from effpath.paths.sample import SamplePaths
from effpath.recording.run import Run
from effpath.sources.data.labels import class_index, find_class


def one_class(file: Path, classes: Any, wanted: str | None) -> tuple[str, Any]:
    """The name and the path or circuit of a class that has samples."""
    keys, names = list(classes), classes.names
    counted = [name for key, name in zip(keys, names) if classes[key].samples]
    if wanted is None:
        raise InputError(f"{file} holds classes. Choose one with --class alone: {some(counted)}.")
    if names.count(wanted) == 1:
        index = names.index(wanted)
    elif not (number := wanted.removeprefix("#")).isdecimal():
        index = find_class(wanted, names)
    elif int(number) in keys:  # a file may hold only some of the classes
        index = keys.index(int(number))
    else:
        raise InputError(f"{file} has no class {wanted}. It has {some(counted)}.")
    if not classes[keys[index]].samples:
        raise InputError(
            f"No sample was counted for class {names[index]!r}. These have one: {some(counted)}."
        )
    return names[index], classes[keys[index]]


def samples_of(file: Path, content: Any, rank: int | None) -> SamplePaths | Circuits:
    """A recording gives a rank that it lacks by the settings of the paths that it has."""
    if isinstance(content, Circuit | Circuits):
        return Circuits([content]) if isinstance(content, Circuit) else content
    paths = content if isinstance(content, SamplePaths) else content.paths
    paths = sum(paths, SamplePaths()) if isinstance(paths, tuple) else paths
    origin = origin_of(paths)
    if len(found := of_rank(paths, rank)):
        return found
    if isinstance(content, Run):
        return Explainer.of(None, content, origin).paths(content, [rank or 1])[0]
    raise InputError(f"{file} has no paths of rank {rank}. Extract with --rank {rank}.")


def one_sample(
    file: Path, found: Any, wanted: str | None, group: str | None, position: int | None
) -> tuple[str, Any]:
    """The id and the path or circuit of a sample. One with several is narrowed by class or position."""
    ids = comparable(found.ids)
    distinct = list(dict.fromkeys(ids))
    name = comparable([wanted])[0] if wanted is not None else distinct[0] if len(distinct) == 1 else None
    if name is None or name not in distinct:
        raise InputError(f"{file} holds samples. Choose one with --sample: {some(distinct)}.")
    every = [each for each, its_id in zip(found, ids) if its_id == name]
    if len({each.key for each in every}) > 1:
        raise InputError(f"Several samples in {file} have the id {name!r}. Give each its own.")
    target = group and class_index(group, found.class_names or ())
    left = [each for each in every if target in (None, each.target) and position in (None, each.position)]
    if len({(each.target, each.position) for each in left}) != 1:
        raise InputError(
            f"For sample {name!r}, {file} has {some(each.explains for each in every)}. "
            "Choose one with --class or --position."
        )
    return name, left[0]
