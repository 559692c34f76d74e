"""Writing a recording so that a kill or a full disk costs only the batch in hand.

No HDF5 file is safe against a kill, since its index is rewritten in place. Its raw data stays where it is,
though. So the file grows inside a folder ``NAME.*.partial``, beside a journal that says where the bytes of each
finished dataset lie. A clean end moves the file into place. After a crash, ``recovery.rebuild`` copies those bytes
into a new file without opening the old one as HDF5.
"""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import xxhash

from effpath.store.disk import NewFile, make_folder
from effpath.store.files import FilePath, checked_destination, publish
from effpath.store.reading import Reader
from effpath.store.recovery import DATA, JOURNAL
from effpath.store.writer import NewHDF5


class Journalled:
    """A recording's file while it is written. Once a write has failed, so does every later call but ``abandon``."""

    def __init__(self, file: FilePath, if_exists: str, compression: str | None) -> None:
        if compression not in (None, "gzip"):
            raise ValueError(
                f'compression must be None or "gzip", which every HDF5 reads, not {compression!r}.'
            )
        self.path, self._if_exists = checked_destination(file, if_exists), if_exists
        self._compress = bool(compression)
        self.folder = self.path.with_name(f"{self.path.name}.{secrets.token_hex(4)}.partial")
        self._open = ExitStack()
        make_folder(self.folder, self.path)
        try:
            self._data = self._open.enter_context(NewFile(self.folder / DATA, self.path))
            self._journal = self._open.enter_context(NewFile(self.folder / JOURNAL, self.path))
            self._file = NewHDF5(self._data, "recording")
            self._open.callback(self._file.abandon)
            with self._file.changing():
                self._file.group("batches")
            self.reader = Reader(self.folder / DATA, self._file.handle)
        except BaseException:
            self.abandon(keep=False)
            raise

    def put(self, group: str, arrays: Mapping[str, np.ndarray], links: Mapping[str, str]) -> None:
        """Add or replace datasets, and further names for datasets. Either all of them survive a crash, or none."""
        with self._file.changing():
            self._put(group, arrays, links)

    def _put(self, group: str, arrays: Mapping[str, np.ndarray], links: Mapping[str, str]) -> None:
        made, places = {}, {}
        for name, array in arrays.items():
            made[name], checksums = self._file.dataset(array, self._compress)
            places[name] = {"dtype": array.dtype.str, "shape": array.shape} | _place(made[name], checksums)
            self._file.shield.check()
        line = json.dumps({"group": group, "data": places, "links": links}).encode()
        try:
            self._journal.write(b"%s %s\n" % (xxhash.xxh3_64_hexdigest(line).encode(), line))
        except OSError as error:
            self._file.shield.freeze(error)
            raise
        parent = self._file.group(group)  # only now may the space of what is replaced be used again
        for name, dataset in (*made.items(), *links.items()):
            self._file.name(parent, name, dataset)

    def finish(self) -> None:
        self._file.close()
        if self.path.exists():  # the older file must not give way to one that a power cut could still empty
            self._data.sync()
        self._open.close()
        publish(self.folder / DATA, self.path, self._if_exists)
        shutil.rmtree(self.folder)
        self.reader = Reader(self.path)
        self.reader.close()

    def abandon(self, keep: bool) -> None:
        with suppress(OSError):
            self._open.close()
        if not keep:
            shutil.rmtree(self.folder)


def _place(dataset: Any, checksums: np.ndarray | None) -> dict[str, Any]:
    """Where a dataset's bytes lie in the file."""
    if checksums is not None:
        return {"offset": dataset.get_offset(), "checksums": checksums.tolist()}
    pieces: list[Any] = []
    dataset.chunk_iter(lambda c: pieces.append((c.chunk_offset, c.filter_mask, c.byte_offset, c.size)))
    return {"chunks": dataset.get_create_plist().get_chunk(), "pieces": pieces}
