"""Every byte that effpath writes passes through here, so that a full disk always gives the same clear error."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from effpath.core.errors import EffpathError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(EffpathError, OSError):
    """The disk refused a write, most often because it is full. The message names the file."""

    def __str__(self) -> str:
        return str(self.strerror)


class FileInUseError(EffpathError, OSError):
    """Another program has a file open in a way that shuts effpath out."""


@contextmanager
def writing_to(destination: Path) -> Iterator[None]:
    """Put a refusal by the disk in the user's terms: ``destination`` is the file that they asked for."""
    try:
        yield
    except OSError as error:
        if isinstance(error, WriteError) or error.errno not in (*_NO_ROOM, errno.EIO):
            raise
        cause = "there is no room on its disk" if error.errno in _NO_ROOM else "its disk failed"
        raise WriteError(
            error.errno, f"{destination} could not be written: {cause} ({error.strerror})."
        ) from error


def make_folder(folder: Path, destination: Path | None = None) -> None:
    """Make a folder unless it is there. An error names ``destination``, if the folder only serves that."""
    with writing_to(destination or folder):
        folder.mkdir(exist_ok=True)


class NewFile(io.FileIO):
    """A new file at ``path``, on its way to ``destination``. A write is complete, or raises."""

    def __init__(self, path: Path, destination: Path) -> None:
        self.path, self.destination = path, destination
        with writing_to(destination):
            super().__init__(path, "x+")

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        with writing_to(self.destination):
            while rest:
                rest = rest[os.write(self.fileno(), rest) :]
        return len(whole)

    def sync(self) -> None:
        """Wait until the file is on the disk. A network disk may say only now that it is full."""
        with writing_to(self.destination):
            os.fsync(self.fileno())

    def close(self) -> None:
        with writing_to(self.destination):
            super().close()
