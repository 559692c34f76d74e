"""Putting arrays into a new HDF5 file."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from effpath import __version__
from effpath.store.disk import NewFile, writing_to

FORMAT_VERSION = 1


class _Shield:
    """The file as HDF5 sees it: one whose writes never fail.

    After a failed write HDF5 may lose the error, or crash the process. So the first failure is kept for the
    ``Writer`` to raise, and what HDF5 writes from then on stays in memory, where it can read it back.
    """

    def __init__(self, file: NewFile) -> None:
        self.file, self._process = file, os.getpid()
        self.failure: OSError | None = None
        self._position = 0
        self._unwritten: list[tuple[int, bytes]] = []

    @property
    def _writable(self) -> bool:
        return not self.failure and self._process == os.getpid()  # a forked child must not touch the file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (os.fstat(self.file.fileno()).st_size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> None:
        if self._writable:
            try:
                self.file.seek(self._position)
                self.file.write(data)
                return
            except OSError as error:
                self.failure = error.with_traceback(None)
        self._unwritten.append((self._position, bytes(data)))

    def read(self, size: int) -> bytes:
        self.file.seek(start := self._position)
        content = bytearray(self.file.read(size).ljust(size, b"\0"))
        for position, data in self._unwritten:
            low, high = max(start, position), min(start + size, position + len(data))
            if low < high:
                content[low - start : high - start] = data[low - position : high - position]
        return bytes(content)

    def truncate(self, size: int) -> None:
        try:
            if self._writable:
                with writing_to(self.file.destination):
                    os.ftruncate(self.file.fileno(), size)
        except OSError as error:
            self.failure = error

    def flush(self) -> None:
        """Nothing is buffered."""


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends. Inside a call from HDF5 it would be lost, or pass for a failed write."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


class NewHDF5:
    """An HDF5 file with effpath's marks, while it is written."""

    def __init__(self, file: NewFile, kind: str) -> None:
        self._shield = _Shield(file)
        with uninterrupted():
            self.handle = h5py.File(self._shield, "w")
            self.abandon = weakref.finalize(self, self.handle.close)  # HDF5 must let go before Python ends
            self.handle.attrs.update(
                format=np.bytes_("effpath"),
                format_version=FORMAT_VERSION,
                kind=np.bytes_(kind),
                written_by=np.bytes_(__version__),
            )

    @contextmanager
    def changing(self) -> Iterator[h5py.File]:
        """Every change is made in this block, which raises if any write so far has failed."""
        self._check()
        with uninterrupted():
            yield self.handle
        self._check()

    def _check(self) -> None:
        if self._shield.failure:
            raise self._shield.failure

    def close(self) -> None:
        with self.changing():
            self.abandon()


class Writer:
    """A group of a new file. ``out["a/b"] = array`` stores an array, and makes the groups on its way."""

    def __init__(self, file: NewHDF5, prefix: str = "") -> None:
        self._file, self._prefix = file, prefix

    def __setitem__(self, name: str, array: Any) -> None:
        with self._file.changing() as handle:
            handle[self._prefix + name] = np.asarray(array)

    def create_group(self, name: str) -> Writer:
        """A writer whose names lie under ``name``."""
        return Writer(self._file, f"{self._prefix}{name}/")

    def link(self, name: str, target: str) -> None:
        """Give a second name to the array that this writer stored as ``target``."""
        with self._file.changing() as handle:
            handle[self._prefix + name] = handle[self._prefix + target]

    @contextmanager
    def appending(self, name: str, dtype: Any) -> Iterator[Any]:
        """Yield a function that adds to a one-dimensional array, which need not fit in memory."""
        with self._file.changing() as handle:
            dataset = handle.create_dataset(
                self._prefix + name, (0,), dtype, maxshape=(None,), chunks=(4096,)
            )

        def append(values: np.ndarray) -> None:
            with self._file.changing():
                dataset.resize((len(dataset) + len(values),))
                dataset[len(dataset) - len(values) :] = values

        yield append
