"""Reading a file that may be damaged or foreign, from any process."""

from __future__ import annotations

import errno
import glob
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5l

from effpath.core.errors import EffpathError, FileFormatError, NotRecordedError
from effpath.core.interrupts import uninterrupted
from effpath.store.damage import DamageError, RefusedError, check_fits, hdf5_errors, require
from effpath.store.datasets import Dataset
from effpath.store.disk import FileInUseError
from effpath.store.writer import FORMAT_VERSION

__all__ = ["Reader", "check_fits", "close_readers", "interrupted", "require"]

_OPEN_DATASETS = 32
_open_readers: weakref.WeakSet[Reader] = weakref.WeakSet()


class Reader:
    """An effpath file, open for reading. It opens again after ``close``, after a fork and after pickling.

    It never gives the data of another file that has taken its name.
    """

    def __init__(self, file: str | os.PathLike[str], growing: h5py.File | None = None) -> None:
        """``growing`` is the file's handle if this process is still writing it."""
        self.path = Path(file).absolute()
        self._file, self._growing, self._process = growing, growing is not None, os.getpid()
        self._identity: Any = None
        self._state: tuple[int, ...] = ()
        self._datasets: Callable[[str], Dataset] | None = None
        self._lacks_checksums = False
        if growing is None and not self.path.is_file():
            hint = " A recording to it was interrupted: effpath.recover gets its finished batches."
            raise FileNotFoundError(f"There is no file {file}.{hint * bool(interrupted(self.path))}")
        try:
            with self._reading() as handle, hdf5_errors():
                self.kind = self._check_marks(handle.attrs)
        except BaseException:
            self.close()
            raise

    def _check_marks(self, marks: h5py.AttributeManager) -> str:
        found, version, kind = (_mark(marks, name) for name in ("format", "format_version", "kind"))
        if found != b"effpath" or version is None or not isinstance(kind, bytes):
            raise FileFormatError(f"{self.path} is an HDF5 file, but not one that effpath wrote.")
        if int(version) > FORMAT_VERSION:
            raise FileFormatError(
                f"{self.path} has format version {version}, and this effpath reads up to {FORMAT_VERSION}. "
                "Upgrade effpath."
            )
        return kind.decode()

    @contextmanager
    def _reading(self) -> Iterator[h5py.File]:
        with uninterrupted(), self._naming_the_file():  # in one of h5py's callbacks, Ctrl-C would be lost
            if not self._file or self._process != os.getpid() or self._was_overwritten():
                self._open()
            yield self._file

    def _was_overwritten(self) -> bool:
        """Whether the open file itself has changed. If another only took its name, it can still be read."""
        with suppress(FileNotFoundError):
            state = file_state(self.path)
            return not self._growing and state[0] == self._state[0] and state != self._state
        return False

    def _open(self) -> None:
        self.close()
        if self._growing:
            raise NotRecordedError(
                f"The recording in {self.path.parent} is not finished, so only its own process can read it, inside "
                "its block. If it was interrupted, effpath.recover gets its finished batches."
            )
        state = file_state(self.path)
        for other in list(_open_readers):  # HDF5 would share their outdated picture of the file with this one
            if other._state[0] == state[0] and other._state != state:
                other.close()
        with hdf5_errors():
            handle = _open_hdf5(self.path)
            identity = _mark(handle.attrs, "digest") or state  # format version 1 has no digest
        if self._identity not in (None, identity):
            handle.close()
            raise FileFormatError(f"{self.path} was replaced since it was loaded. Load it again.")
        self._file, self._process, self._identity, self._state = handle, os.getpid(), identity, state
        self._datasets = lru_cache(_OPEN_DATASETS)(partial(_dataset, handle))
        _open_readers.add(self)

    def close(self) -> None:
        if self._growing:  # its writer closes it
            return
        with uninterrupted():
            if self._file and self._process == os.getpid():
                self._file.close()
            self._file = self._datasets = None
            _open_readers.discard(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None, "_datasets": None}

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            raise FileFormatError(f"{self.path} is truncated or damaged: {error}.") from error
        except RefusedError as error:
            raise FileFormatError(f"{self.path}: {error}.") from error

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Around code that makes sense of what was read: a ``require`` that fails is damage to this file.

        Any other error is effpath's own if all that was read matched its checksums. Without checksums, as in
        format version 1, damage may show only as a missing field or a value of the wrong kind.
        """
        try:
            with self._naming_the_file():
                yield
        except (LookupError, ValueError, TypeError) as error:
            if isinstance(error, EffpathError) or not self._lacks_checksums:
                raise
            raise FileFormatError(
                f"{self.path} is probably damaged, though it has no checksums that would prove it: {error!r}"
            ) from error

    def has(self, name: str) -> bool:
        """Whether the file itself holds ``name``. A link on the way to it is refused."""
        with self._reading() as handle:
            return _has(handle, name)

    def count(self, group: str) -> int:
        """How many members a group has. One that is not there has none."""
        with self._reading() as handle, hdf5_errors():
            return len(handle[group]) if _has(handle, group) else 0

    def array(self, name: str, index: Any = ()) -> np.ndarray:
        """A dataset, or some rows of it."""
        with self._reading() as handle:
            return self._read(self._datasets(name) if self._datasets else _dataset(handle, name), index)

    def _read(self, dataset: Dataset, index: Any) -> np.ndarray:
        self._lacks_checksums |= not dataset.has_checksums
        return dataset.read(index)

    def json(self, name: str) -> Any:
        text = self.array(name)
        with self._naming_the_file():
            require(text.dtype.kind == "S" and text.size == 1, f"{name} holds no text")
            try:
                return json.loads(text.item())
            except (ValueError, RecursionError) as error:
                raise DamageError(f"{name} is not JSON ({error})") from error


def _open_hdf5(path: Path, locking: bool | None = None) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=locking)
    except OSError as error:
        said = str(error).lower()
        no_locks = "unable to lock" in said and error.errno not in (errno.EAGAIN, errno.EACCES, None)
        if locking is None and (no_locks or "locking flag" in said):
            return _open_hdf5(path, locking=False)  # the disk has none, or this process reads it without them
        if no_locks:
            raise OSError(
                error.errno, f"{path} is on a disk that has no file locks. Set HDF5_USE_FILE_LOCKING=FALSE."
            ) from error
        if error.errno == errno.EAGAIN or any(
            words in said for words in ("unable to lock", "already open", "locking flag")
        ):
            raise FileInUseError(
                f"{path} is in use: another program has it open for writing. Close it there. If that program "
                "was killed, HDF5's tool `h5clear -s` frees the file."
            ) from error
        if "file signature not found" in said:
            raise FileFormatError(f"{path} is not an HDF5 file, so effpath did not write it.") from error
        raise


def _mark(marks: h5py.AttributeManager, name: str) -> Any:
    return marks[name] if name in marks and marks.get_id(name).shape == () else None


def file_state(path: Path) -> tuple[int, ...]:
    """What changes when the file is written to or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _has(file: h5py.File, name: str) -> bool:
    links, parts = file.id.links, name.strip("/").split("/")
    with hdf5_errors():
        for depth in range(1, len(parts) + 1):
            part = "/".join(parts[:depth])
            if not links.exists(part.encode()):
                return False
            if links.get_info(part.encode()).type != h5l.TYPE_HARD:
                raise RefusedError(f"{part} is a link, which effpath does not follow")
    return True


def _dataset(file: h5py.File, name: str) -> Dataset:
    require(_has(file, name), f"{name} is missing")
    return Dataset(file, name)


def close_readers(path: Path) -> None:
    """Make this process let go of a file. Its readers open it again when they are next used."""
    for reader in list(_open_readers):
        if reader.path.resolve() == path:
            reader.close()


def interrupted(path: Path) -> list[Path]:
    """The folders that unfinished recordings to ``path`` have left."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.*.partial"))
