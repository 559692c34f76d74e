"""The HDF5 format. Only this package imports h5py. ``docs/format.md`` describes the files."""

import importlib
import os
from typing import Any

from effpath.errors import FileFormatError
from effpath.store.reading import Reader

_LOADERS = {
    "sample_paths": ("effpath.store.sample_paths", "load_paths"),
    "class_paths": ("effpath.store.class_paths", "load_class_paths"),
    "recording": ("effpath.recording.run", "load_run"),
    "detector": ("effpath.store.detectors", "load_detector"),
}


def load(file: str | os.PathLike[str]) -> Any:
    """Open a file that effpath wrote: ``SamplePaths``, ``ClassPaths``, a ``Run`` or a ``Detector``.

    Loading runs no code from the file, and follows no link out of it. Class paths and recordings are read
    as they are used, so close them, or use them in a ``with`` block.
    """
    reader = Reader(file)
    try:
        if reader.kind not in _LOADERS:
            raise FileFormatError(f"{reader.path} holds {reader.kind!r}, which this effpath cannot read.")
        module, function = _LOADERS[reader.kind]
        with reader.checking():
            return getattr(importlib.import_module(module), function)(reader)
    except BaseException:
        reader.close()
        raise
