"""Writing a file so that it appears whole or not at all, and never damages the one that was there."""

import glob
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from effpath import __version__

FORMAT_VERSION = 1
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


def interrupted(path: Path) -> list[Path]:
    """The folders that unfinished recordings to ``path`` have left."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.*.partial"))


def create(path: Path, kind: str) -> h5py.File:
    """A new HDF5 file with effpath's marks."""
    file = h5py.File(path, "x", locking=False)
    file.attrs.update(
        format=np.bytes_("effpath"),
        format_version=FORMAT_VERSION,
        kind=np.bytes_(kind),
        written_by=np.bytes_(__version__),
    )
    return file


def sync(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("rb+") as written:
        os.fsync(written.fileno())


def publish(finished: Path, path: Path, if_exists: str) -> None:
    """Put a finished file in its place."""
    if if_exists == "error" and path.exists():
        raise FileExistsError(f"{path} appeared in the meantime, so the new file was left at {finished}.")
    finished.replace(path)


@contextmanager
def writing(file: FilePath, kind: str, if_exists: str) -> Iterator[h5py.File]:
    """Yield a new HDF5 file of ``kind``, which takes its name only when the block has finished."""
    path = checked_destination(file, if_exists)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    handle = create(draft, kind)
    try:
        yield handle
        handle.close()
        sync(draft)
    except BaseException:
        with suppress(Exception):
            handle.close()
        draft.unlink()
        raise
    publish(draft, path, if_exists)


def json_array(content: Any) -> np.ndarray:
    """JSON as a scalar string, which ``json.loads(dataset[()])`` reads."""
    return np.array(json.dumps(content, separators=(",", ":")).encode())
