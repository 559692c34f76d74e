"""Samples come as data for the model or, with no model, as a recording or as their paths."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from effpath.core.messages import InputError, note
from effpath.loading import load
from effpath.paths.batch import Origin
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePaths
from effpath.recording.run import Run
from effpath.sources.data import Data
from effpath.sources.data.labels import UnknownLabels
from effpath.store.files import FilePath
from effpath.store.reading import Reader

Samples = Data | Run | SamplePaths

_KINDS = {
    "class_paths": "class paths (from effpath profile)",
    "sample_paths": "sample paths (from effpath extract)",
    "recording": "a recording (from effpath record)",
    "circuits": "circuits (from effpath circuit)",
    "detector": "a detector (from effpath detect)",
}


def is_stored(given: Any) -> bool:
    """Whether something that was given as data is an HDF5 file."""
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):
        return False
    with open(given, "rb") as stream:
        return Path(given).suffix.lower() in (".h5", ".hdf5") or stream.read(4) == b"\x89HDF"


def kind_of(file: FilePath) -> str:
    with closing(Reader(file)) as reader:
        return reader.kind


def read(file: FilePath, *kinds: str) -> Any:
    """What a file of one of these kinds holds."""
    if kinds and (kind := kind_of(file)) not in kinds:
        wanted = " or ".join(_KINDS[each] for each in kinds)
        raise InputError(f"{file} holds {_KINDS.get(kind, kind)}. This takes {wanted}.")
    return load(file)


def with_any_labels(load_set: Callable[..., Any], given: Any) -> Any:
    """Load a set that may come from other classes than the model's, and then goes without its labels."""
    try:
        return load_set(given)
    except UnknownLabels:
        name = given if isinstance(given, str | os.PathLike) else "the second set"
        note(f"The labels of {name} are not the model's classes, so it is used without them.")
        return load_set(given, labelled=False)


def origin_of(stored: ClassPaths | SamplePaths) -> Origin:
    """How class paths or sample paths were found."""
    return stored.header.origin if isinstance(stored, ClassPaths) else _batches(stored)[0].origin


def has_labels(samples: Samples) -> bool:
    if isinstance(samples, Data):
        return samples.labelled
    if isinstance(samples, SamplePaths):
        return bool((samples.labels >= 0).any())
    return "labels" in _batches(samples)[0].annotations


def is_text(samples: Samples) -> bool:
    if isinstance(samples, Data):
        return samples.samples.preprocessing.tokenizer is not None
    first = _batches(samples)[0]
    return (first.annotations.get("tokens") if isinstance(samples, Run) else samples[0].tokens) is not None


def _batches(stored: Run | SamplePaths) -> Any:
    if not len(stored.batches):
        raise InputError("The file holds no samples. Write it again from some data.")
    return stored.batches
