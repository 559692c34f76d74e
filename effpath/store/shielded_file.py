"""Keeping failed writes away from HDF5, which may lose one, or crash the process after it."""

import os
from typing import Any

from effpath.store.disk import NewFile, writing_to


class ShieldedFile:
    """A new file as HDF5 sees it: one whose writes never fail.

    The first failure is kept for ``check`` to raise. From then on the file on disk is frozen, and what HDF5
    writes stays in memory, where it can read it back.
    """

    def __init__(self, file: NewFile) -> None:
        self._file, self._process = file, os.getpid()
        self._failure: OSError | None = None
        self._frozen = False
        self._position = 0
        self._unwritten: list[tuple[int, bytes]] = []

    def freeze(self, failure: OSError | None = None) -> None:
        self._frozen, self._failure = True, self._failure or failure

    def check(self) -> None:
        if self._failure:
            raise self._failure

    @property
    def _writable(self) -> bool:
        return not self._frozen and self._process == os.getpid()  # a forked child must not touch the file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (os.fstat(self._file.fileno()).st_size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> None:
        try:
            if self._writable:
                self._file.seek(self._position)
                self._file.write(data)
                return
        except OSError as error:
            self.freeze(error.with_traceback(None))
        self._unwritten.append((self._position, bytes(data)))

    def truncate(self, size: int) -> None:
        try:
            if self._writable:
                with writing_to(self._file.destination):
                    os.ftruncate(self._file.fileno(), size)
        except OSError as error:
            self.freeze(error)

    def read(self, size: int) -> bytes:
        start, content = self._position, bytearray()
        if self._process == os.getpid():  # a forked child shares the file's position with its parent
            self._file.seek(start)
            while len(content) < size and (piece := self._file.read(size - len(content))):
                content += piece
        content = content.ljust(size, b"\0")
        for position, data in self._unwritten:
            low, high = max(start, position), min(start + size, position + len(data))
            if low < high:
                content[low - start : high - start] = data[low - position : high - position]
        return bytes(content)

    def flush(self) -> None:
        """Nothing is buffered."""
