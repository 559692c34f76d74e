"""Arrays written by the store come back the same, through effpath and through plain h5py."""

import os
import signal
import zlib

import h5py
import numpy as np
import pytest
import xxhash

from effpath.store import chunks
from effpath.store.disk import NewFile
from effpath.store.files import writing
from effpath.store.reading import Reader

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "scalar": np.array(2.5),
    "text": np.array(b'{"a":1}'),
    "empty": np.empty((0, 3), np.float32),
    "no columns": np.empty((3, 0), np.float32),
    "short": np.arange(7, dtype=np.uint8),
    "long": RANDOM.integers(-(1 << 60), 1 << 60, 2 * chunks.ELEMENTS + 5),
    "mask": RANDOM.random((9, 40_000)) > 0.5,
    "wide": RANDOM.random((3, 5, 30_001)).astype(np.float16),
    "transposed": RANDOM.random((300, 700)).T,
    "complex": RANDOM.random(500).astype(np.complex64),
}


@pytest.mark.parametrize("compress", [False, True])
def test_arrays_and_their_parts_come_back(tmp_path, compress):
    with writing(tmp_path / "a.h5", "test", "error") as out:
        for name, array in ARRAYS.items():
            out.create_group("group").put(name, array, compress)
    reader = Reader(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        for name, array in ARRAYS.items():
            for found in (np.asarray(file["group"][name][()]), reader.array(f"group/{name}")):
                np.testing.assert_array_equal(found, array, strict=True)
            for _ in range(5 * bool(array.ndim)):
                index = tuple(slice(*sorted(RANDOM.integers(0, n + 1, 2))) for n in array.shape[:2])
                np.testing.assert_array_equal(reader.array(f"group/{name}", index), array[index], strict=True)
        assert (file["group/long"].compression == "gzip") == compress
    assert reader.array("group/long", 70_000) == ARRAYS["long"][70_000] and reader.json("group/text") == {
        "a": 1
    }


@pytest.mark.parametrize("length", [0, 10, chunks.ELEMENTS, 3 * chunks.ELEMENTS + 1])
def test_an_array_may_be_written_in_pieces(tmp_path, length):
    whole = ARRAYS["long"].repeat(2)[:length]
    with writing(tmp_path / "a.h5", "test", "error") as out, out.appending("a", np.int64) as append:
        for piece in np.split(whole, [0, 3, 70_000, 70_001]):
            append(piece)
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(file["a"], whole) and np.array_equal(
            Reader(tmp_path / "a.h5").array("a"), whole
        )


def test_checksums_are_as_the_format_says(tmp_path):
    array = ARRAYS["transposed"]
    with writing(tmp_path / "a.h5", "test", "error") as out:
        out.put("plain", array, compress=False)
        out["packed"] = np.arange(1000, dtype="<u2")
    rows = 2**18 // array[0].nbytes
    with h5py.File(tmp_path / "a.h5") as file:
        expected = [
            xxhash.xxh3_64_intdigest(array[i : i + rows].tobytes()) for i in range(0, len(array), rows)
        ]
        assert file["plain"].attrs["xxh3"].tolist() == expected
        planes = zlib.decompress(file["packed"].id.read_direct_chunk((0,))[1])
    assert planes == bytes(i % 256 for i in range(1000)) + bytes(i // 256 for i in range(1000))


def test_ctrl_c_in_the_midst_of_a_write_arrives_after_it(tmp_path, monkeypatch):
    write, finished = NewFile.write, []

    def interrupted(file, data):
        signal.raise_signal(signal.SIGINT)
        finished.append(write(file, data))

    monkeypatch.setattr(NewFile, "write", interrupted)
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / "a.h5", "test", "error") as out:
        out["a"] = np.arange(5)
    assert finished and not os.listdir(tmp_path)
