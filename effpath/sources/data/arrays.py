"""Arrays with one sample a row: ``.npy``, ``.npz`` and IDX, the format of MNIST."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from effpath.core.messages import InputError, cause, note, some
from effpath.sources.data.images import flattened
from effpath.sources.data.source import LABEL_NAMES, Source, Unreadable
from effpath.sources.models.preprocessing import Raw

INPUT_NAMES = ("x", "inputs", "input", "images", "data", "features")
#: IDX files and the arrays of an ``.npz`` are read whole. An ``.npy`` is mapped, and has no limit.
MAX_BYTES = 8 * 2**30
_IDX_NAME = re.compile(r"(idx\d*([-.]\w+)?|ubyte)(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_array_file(file: Path) -> bool:
    return file.suffix.lower() in (".npy", ".npz") or _IDX_NAME.search(file.name) is not None


def read_arrays(
    file: Path, *, inputs: Sequence[str], labels: str | None, pictures: bool, task: str
) -> Source:
    """With ``pictures``, uint8 arrays that have the shape of pictures are read as pictures."""
    y = None
    if file.suffix.lower() == ".npz":
        label_file = labels is not None and Path(labels).is_file()
        x, y = _read_npz(file, inputs, None if label_file else labels, find_labels=not label_file)
        labels = labels if label_file else None
    elif inputs:
        raise InputError(
            f"{file} holds a single array, so there is nothing for inputs= to choose. Leave it out."
        )
    else:
        x = _read_single(file)
        if not labels and (beside := labels_beside(file)) != file and beside.is_file():
            note(f"Taking the labels from {beside}.")
            labels = str(beside)
    if labels is not None:
        if not Path(labels).is_file():
            raise InputError(f"There is no file {labels}. Give labels= an .npy or IDX file of labels.")
        y = _read_single(Path(labels))
    source = array_source(x, file, pictures=pictures)
    if y is None or task in ("regression", "next-token"):
        return source
    return replace(source, labels=label_texts(y, len(x), labels or file, task))


def array_source(x: np.ndarray, file: Path | str, *, pictures: bool) -> Source:
    if x.ndim < 2 or x.dtype.kind not in "buif" or not x.size:
        raise InputError(
            f"{file} holds {x.dtype} of shape {list(x.shape)}. The inputs have to be numbers, "
            "one sample a row."
        )
    read = _picture if pictures and x.dtype == np.uint8 and _picture_layout(x.shape[1:]) else _numbers
    mapped = file.resolve() if isinstance(file, Path) and isinstance(x, np.memmap) else None
    return Source([str(index) for index in range(len(x))], _Rows(read, x, mapped), None)


class _Rows:
    """Reads an array's rows. A worker that gets it pickled maps the file again, in place of copying it all."""

    def __init__(self, read: Callable[[np.ndarray], Raw], x: Any, file: Path | None) -> None:
        self._read, self._file = read, file
        self._x = _read_single(file) if x is None and file else x

    def __call__(self, index: int) -> Raw:
        return self._read(self._x[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rows, (self._read, None if self._file else self._x, self._file)


def _picture_layout(shape: tuple[int, ...]) -> str | None:
    if len(shape) == 3:
        return "HWC" if shape[2] in (1, 3, 4) else "CHW" if shape[0] in (1, 3, 4) else None
    return "HW" if len(shape) == 2 else None


def _picture(row: np.ndarray) -> Raw:
    pixels = np.moveaxis(row, 0, -1) if _picture_layout(row.shape) == "CHW" else row
    return flattened(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _numbers(row: np.ndarray) -> Raw:
    row = np.array(row)
    if not np.isfinite(row).all():
        raise Unreadable("it holds NaN or infinity")
    return row


def label_texts(y: np.ndarray, samples: int, file: object, task: str) -> list[Any]:
    if task != "classification" and y.ndim == 2 and len(y) == samples:
        return [tuple(map(_label_text, row)) for row in y.tolist()]
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape != (samples,):
        raise InputError(
            f"The labels in {file} have shape {list(y.shape)}, but there are {samples} samples. "
            "Give one label, or one one-hot row, for each sample. For other rows, give task=."
        )
    return list(map(_label_text, y.tolist()))


def _label_text(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def labels_beside(file: Path) -> Path:
    """MNIST and its kin keep ``train-labels-idx1-ubyte`` beside ``train-images-idx3-ubyte``."""
    return file.parent / re.sub(r"images([-.]idx)\d", r"labels\g<1>1", file.name)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        MemoryError,
        struct.error,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if re.search("pickle|Python objects", str(error)):
            raise InputError(
                f"{file} is not a plain array, and pickles are never loaded. "
                "Save arrays of numbers or strings with numpy.save or numpy.savez."
            ) from error
        raise InputError(f"Cannot read {file} ({cause(error)}). Check that the file is complete.") from error


def _check_size(file: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{file} declares an array of {size / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_BYTES / 2**30:g} GiB. "
            "Save it as .npy, which is read piece by piece."
        )


def _read_single(file: Path) -> np.ndarray:
    with _reading(file):
        if file.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(file, mode="r")
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            zero, kind, axes = struct.unpack(">HBB", stream.read(4))
            if zero or kind not in _IDX_TYPES:
                raise InputError(f"{file} does not start as an IDX file does. Give an .npy or IDX file.")
            shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
            dtype = np.dtype(_IDX_TYPES[kind])
            _check_size(file, size := math.prod(shape) * dtype.itemsize)
            content = stream.read(size)
            if len(content) < size:
                raise EOFError(f"it declares {size:,} bytes and has {len(content):,}")
            return np.frombuffer(content, dtype).reshape(shape)


def _read_npz(
    file: Path, inputs: Sequence[str], labels: str | None, *, find_labels: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    if len(inputs) > 1:
        raise InputError(f"inputs= takes one array of {file}, not {len(inputs)}.")
    with _reading(file), zipfile.ZipFile(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

        def load(name: str) -> np.ndarray:
            _check_size(file, members[name].file_size)
            with archive.open(members[name]) as stream:
                return np.lib.format.read_array(stream, allow_pickle=False)

        positional = set(members) == {"arr_0", "arr_1"}  # numpy.savez(file, x, y)
        y = _choose(file, members, labels, ("arr_1",) if positional else LABEL_NAMES, "labels=")
        rest = [name for name in members if name != y]
        x = _choose(
            file, members, next(iter(inputs), None), rest if len(rest) == 1 else INPUT_NAMES, "inputs="
        )
        if x is None:
            raise InputError(f"{file} holds {some(members, 10)}. Say which to use with inputs= and labels=.")
        return load(x), load(y) if y and find_labels else None


def _choose(
    file: Path, names: Mapping[str, object], given: str | None, usual: Sequence[str], option: str
) -> str | None:
    if given in names:
        return given
    wanted = {name.lower() for name in ([given] if given else usual)}
    found = [name for name in names if name.lower() in wanted]
    if len(found) > 1 or (given and not found):
        raise InputError(f"{file} holds {some(names, 10)}. Give one of them to {option}.")
    return next(iter(found), None)
