"""``load``: picking the reader for a file's kind."""

import os
from collections.abc import Callable
from typing import Any

from effpath.analysis.detection.detector import load_detector
from effpath.core.errors import FileFormatError
from effpath.effects.circuit_sets import load_circuits
from effpath.paths.class_files import StoredCounts
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePaths
from effpath.paths.sample_files import load_batches
from effpath.recording.run import load_run
from effpath.store.reading import Reader

_LOADERS: dict[str, Callable[[Reader], Any]] = {
    "sample_paths": lambda reader: SamplePaths(load_batches(reader)),
    "class_paths": lambda reader: ClassPaths(StoredCounts(reader)),
    "recording": load_run,
    "circuits": load_circuits,
    "detector": load_detector,
}


def load(file: str | os.PathLike[str]) -> Any:
    """Open a file that effpath wrote: ``SamplePaths``, ``ClassPaths``, circuits, a ``Run`` or a ``Detector``.

    Loading runs no code from the file, and follows no link out of it. Class paths and recordings are read
    as they are used, so close them, or use them in a ``with`` block.
    """
    reader = Reader(file)
    try:
        if reader.kind not in _LOADERS:
            raise FileFormatError(f"{reader.path} holds {reader.kind!r}, which this effpath cannot read.")
        with reader.checking():
            return _LOADERS[reader.kind](reader)
    except BaseException:
        reader.close()
        raise
