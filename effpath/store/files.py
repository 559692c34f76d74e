"""Writing a file so that it appears whole or not at all, and never damages the one that was there."""

from __future__ import annotations

import io
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, TextIO

from effpath.store.disk import FileInUseError, NewFile, make_folder, writing_to
from effpath.store.reading import close_readers
from effpath.store.writer import NewHDF5, Writer, json_array

__all__ = ["Drafts", "FilePath", "IfExists", "checked_destination", "json_array", "publish", "writing"]

IfExists = Literal["error", "replace"]
FilePath = str | os.PathLike[str]


def checked_destination(file: FilePath, if_exists: str) -> Path:
    """Refuse now, before any work is done, a destination that would be refused at the end."""
    if if_exists not in ("error", "replace"):
        raise ValueError(f'if_exists must be "error" or "replace", not {if_exists!r}.')
    path = Path(file).resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{file} is a folder. Name a file.")
    if path.exists() and if_exists == "error":
        raise FileExistsError(f'{file} exists. Choose another name, or pass if_exists="replace".')
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")
    return path


def publish(finished: Path, path: Path, if_exists: str) -> None:
    """Put a finished file in its place."""
    if if_exists == "error" and path.exists():
        raise FileExistsError(f"{path} appeared in the meantime, so the new file was left at {finished}.")
    with writing_to(path):
        with suppress(PermissionError):
            finished.replace(path)
            return
        close_readers(path)  # Windows cannot replace a file that is open
        try:
            finished.replace(path)
        except PermissionError as error:
            raise FileInUseError(
                f"{path} could not be replaced: another program has it open, or it is protected. "
                f"The new file was left at {finished}."
            ) from error


class Drafts:
    """Files that take their names, in the order in which they were begun, once all are whole on the disk.

    If the ``with`` block or a write fails, none appears and nothing is left behind.
    """

    def __init__(self, if_exists: str) -> None:
        self._if_exists = if_exists
        self._files: list[NewFile] = []
        self._streams: list[BinaryIO | TextIO] = []
        self._undo = ExitStack()

    def folder(self, folder: Path) -> None:
        """Make a folder for some of the files, unless it is there."""
        if not folder.is_dir():
            make_folder(folder)
            self._undo.callback(folder.rmdir)

    def unbuffered(self, file: FilePath) -> NewFile:
        path = checked_destination(file, self._if_exists)
        draft = NewFile(path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp"), path)
        self._undo.callback(draft.path.unlink)
        self._undo.callback(draft.close)
        self._files.append(draft)
        return draft

    def binary(self, file: FilePath) -> BinaryIO:
        """A stream of bytes. Leave it open."""
        self._streams.append(stream := io.BufferedWriter(self.unbuffered(file), 1 << 16))
        return stream

    def text(self, file: FilePath) -> TextIO:
        """A stream of UTF-8 text, whose line ends are written as they are given. Leave it open."""
        self._streams.append(stream := io.TextIOWrapper(self.binary(file), "utf-8", "backslashreplace", ""))
        return stream

    def __enter__(self) -> Drafts:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None:
                self._finish()
        finally:
            with suppress(OSError):
                self._undo.close()

    def _finish(self) -> None:
        for stream in self._streams:
            stream.flush()
        for file in self._files:
            file.sync()
            file.close()
        self._undo.pop_all()
        for file in self._files:
            publish(file.path, file.destination, self._if_exists)


@contextmanager
def writing(file: FilePath, kind: str, if_exists: str) -> Iterator[Writer]:
    """Yield the writer of a new HDF5 file of ``kind``, which takes its name only when the block has finished."""
    with Drafts(if_exists) as drafts:
        new = NewHDF5(drafts.unbuffered(file), kind)
        try:
            yield Writer(new)
            new.close()
        finally:
            new.abandon()
