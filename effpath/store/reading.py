"""Reading a file that may be damaged or foreign, from any process."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from h5py import h5l, h5z

from effpath.core.errors import EffpathError, FileFormatError
from effpath.store.files import FilePath, interrupted
from effpath.store.writer import FORMAT_VERSION

_FILTERS = frozenset({h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32})
_BEST_DEFLATE_RATIO = 1100


class Reader:
    """An effpath file, open for reading. It opens again after ``close``, after a fork and after pickling."""

    def __init__(self, file: FilePath, handle: h5py.File | None = None) -> None:
        self.path = Path(file).absolute()
        self._file, self._process = handle, os.getpid()
        self._identity: tuple[int, int] | None = None
        if handle is None and not self.path.is_file():
            unfinished = bool(interrupted(self.path))
            hint = (
                " A recording to it was interrupted: effpath.recover gets its finished batches." * unfinished
            )
            raise FileNotFoundError(f"There is no file {file}.{hint}")
        try:
            with self.checking():
                self.kind = self._check_marks()
        except BaseException:
            self.close()
            raise

    def _check_marks(self) -> str:
        marks = self.file.attrs
        small = all(
            name in marks and marks.get_id(name).shape == () for name in ("format", "format_version", "kind")
        )
        if not small or marks["format"] != b"effpath":
            raise FileFormatError(f"{self.path} is an HDF5 file, but not one that effpath wrote.")
        if (version := int(marks["format_version"])) > FORMAT_VERSION:
            raise FileFormatError(
                f"{self.path} has format version {version}, and this effpath reads up to {FORMAT_VERSION}. "
                "Upgrade effpath."
            )
        return marks["kind"].decode()

    @property
    def file(self) -> h5py.File:
        if not self._file or self._process != os.getpid():
            status = self.path.stat()
            if self._identity not in (None, identity := (status.st_ino, status.st_size)):
                raise FileFormatError(f"{self.path} was replaced since it was loaded. Load it again.")
            if not h5py.is_hdf5(self.path):
                raise FileFormatError(f"{self.path} is not an HDF5 file, so effpath did not write it.")
            self._file, self._process, self._identity = h5py.File(self.path, "r"), os.getpid(), identity
        return self._file

    def close(self) -> None:
        if self._file and self._process == os.getpid():
            self._file.close()
        self._file = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None}

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Report whatever goes wrong in making sense of the file as damage to it."""
        try:
            yield
        except (EffpathError, PermissionError, FileNotFoundError):
            raise
        except (
            OSError,
            LookupError,
            ValueError,
            TypeError,
            RuntimeError,
            AttributeError,
            ArithmeticError,
        ) as error:
            raise FileFormatError(f"{self.path} is truncated or damaged: {error}") from error

    def has(self, name: str) -> bool:
        """Whether the file itself holds ``name``. A link on the way to it is refused."""
        links, parts = self.file.id.links, name.strip("/").split("/")
        for depth in range(1, len(parts) + 1):
            part = "/".join(parts[:depth]).encode()
            if not links.exists(part):
                return False
            if links.get_info(part).type != h5l.TYPE_HARD:
                raise FileFormatError(
                    f"{self.path}: {part.decode()} is a link, which effpath does not follow."
                )
        return True

    def count(self, group: str) -> int:
        """How many members a group has. One that is not there has none."""
        with self.checking():
            return len(self.file[group]) if self.has(group) else 0

    def dataset(self, name: str) -> h5py.Dataset:
        """A dataset of plain numbers or text whose content really is in this file."""
        found = self.file[name] if self.has(name) else None
        if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biufcS":
            raise FileFormatError(f"{self.path} is damaged: {name} is missing, or holds no plain data.")
        settings = found.id.get_create_plist()
        filters = {settings.get_filter(i)[0] for i in range(settings.get_nfilters())}
        if found.is_virtual or settings.get_external_count() or filters - _FILTERS:
            raise FileFormatError(
                f"{self.path}: {name} needs another file or a plug-in, which effpath refuses."
            )
        stored = min(found.id.get_storage_size(), self.file.id.get_filesize())
        if max(found.nbytes, math.prod(found.chunks or (0,)) - (1 << 24)) > stored * (
            _BEST_DEFLATE_RATIO if filters else 1
        ):
            raise FileFormatError(
                f"{self.path}: {name} declares {found.nbytes:,} bytes, and holds {stored:,}."
            )
        return found

    def array(self, name: str | h5py.Dataset, index: Any = ()) -> np.ndarray:
        """A dataset, or some rows of it."""
        with self.checking():
            found = self.dataset(name) if isinstance(name, str) else name
            if isinstance(index, tuple) and not index:
                check_fits(found.nbytes, f"{self.path}: {found.name}")
            return np.asarray(found[index])

    def json(self, name: str) -> Any:
        with self.checking():
            return json.loads(self.array(name).item())


def check_fits(nbytes: int, what: str) -> None:
    if nbytes > 1 << 26 and nbytes > (memory := psutil.virtual_memory().total):
        raise FileFormatError(
            f"{what} needs {nbytes:,} bytes, and this machine has {memory:,}. Read less at a time."
        )


def require(condition: Any, fault: str) -> None:
    """Inside ``Reader.checking``: the compiled loops trust their indices, so a file's must be checked."""
    if not condition:
        raise ValueError(fault)
