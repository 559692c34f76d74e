"""Damaged, locked and replaced files, and effpath's own errors while it reads a sound one."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import effpath
from effpath.paths import sample_files
from effpath.store.disk import FileInUseError
from effpath.store.files import json_array, writing
from effpath.store.reading import Reader
from tests.store.format_1 import make

FORMAT_1 = Path(make.__file__).parent


def flipped(content, position):
    damaged = bytearray(content)
    damaged[position] ^= 1 << position % 8
    return damaged


def test_no_flipped_bit_is_read_as_other_data(tmp_path):
    """Every fifth byte of a file with each kind of dataset, HDF5's own records included."""
    arrays = {"meta": json_array({"a": 17}), "a/plain": np.arange(9.0), "a/packed": np.arange(300) ** 2}
    with writing(tmp_path / "good.h5", "test", "error") as out:
        for name, array in arrays.items():
            out[name] = array
    content, noticed = (tmp_path / "good.h5").read_bytes(), 0
    for position in range(0, len(content), 5):
        (file := tmp_path / f"{position}.h5").write_bytes(flipped(content, position))
        try:
            reader = Reader(file)
            assert reader.kind == "test" and reader.count("a") == 2
            assert all(reader.has(k) and np.array_equal(reader.array(k), v) for k, v in arrays.items()), (
                position
            )
        except effpath.FileFormatError:
            noticed += 1
    assert noticed > len(content) / 5 * 0.9


def middles_of_datasets(file):
    found = {}

    def note(name, item):
        if isinstance(item, h5py.Dataset) and item.nbytes:
            chunk = item.chunks and item.id.get_chunk_info(0)
            found[name] = (
                chunk.byte_offset + chunk.size // 2 if chunk else item.id.get_offset() + item.nbytes // 2
            )

    with h5py.File(file) as opened:
        opened.visititems(note)
    return found


@pytest.mark.parametrize("kind", ["paths", "classes", "run", "compressed run"])
def test_every_dataset_of_every_kind_of_file_is_checked(tmp_path, kind):
    model, x, _ = make.example()
    compression = "gzip" if "compressed" in kind else None
    with effpath.record(model, file := tmp_path / "run.h5", paths=True, compression=compression) as run:
        model(x.repeat(20, 1, 1, 1))
    if "run" not in kind:
        result = run.paths if kind == "paths" else effpath.ClassPaths.from_paths(run.paths)
        result.save(file := tmp_path / "result.h5")
    for name, position in middles_of_datasets(file).items():
        (damaged := tmp_path / f"{position}.h5").write_bytes(flipped(file.read_bytes(), position))
        try:  # some bits of a compressed stream only fill up a byte
            assert np.array_equal(Reader(damaged).array(name), Reader(file).array(name)), name
        except effpath.FileFormatError as error:
            assert f"{position}.h5 is truncated or damaged" in str(error)


@pytest.mark.parametrize("bug", [KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError, OSError])
def test_a_bug_in_effpath_is_not_called_damage(tmp_path, monkeypatch, bug):
    def broken(*_):
        raise bug("a bug")

    effpath.load(FORMAT_1 / "paths.h5").save(tmp_path / "paths.h5")
    monkeypatch.setattr(sample_files, "decode_annotations", broken)
    may_be_damage = issubclass(bug, KeyError | ValueError | TypeError)
    for file in [tmp_path / "paths.h5"] + [FORMAT_1 / "paths.h5"] * (not may_be_damage):
        with pytest.raises(bug) as raised:
            effpath.load(file)
        assert type(raised.value) is bug


def test_a_garbled_field_in_a_file_without_checksums_is_called_damage(tmp_path):
    content = (FORMAT_1 / "paths.h5").read_bytes()
    (tmp_path / "paths.h5").write_bytes(content.replace(b'"weight_shape"', b'"weight_shapd"'))
    with pytest.raises(effpath.FileFormatError, match="probably damaged"):
        effpath.load(tmp_path / "paths.h5")


@pytest.mark.parametrize("locking", [True, False])
def test_a_file_that_another_program_writes_is_in_use_and_not_damaged(tmp_path, locking):
    effpath.load(FORMAT_1 / "paths.h5").save(file := tmp_path / "paths.h5")
    code = (
        f"import h5py, sys\nwith h5py.File(sys.argv[1], 'r+', locking={locking}): print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, file], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(FileInUseError, match="in use"):
            effpath.load(file)
        other.communicate(b"\n")
    assert len(effpath.load(file)) == 4


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_opens_on_a_disk_without_locks(number, monkeypatch):
    plain, forced = h5py.File.__init__, False

    def without_locks(self, name, *args, locking=None, **options):
        if isinstance(name, Path) and (forced or locking is not False):
            raise OSError(
                number, f"Unable to synchronously open file (unable to lock file, errno = {number})"
            )
        plain(self, name, *args, locking=locking, **options)

    monkeypatch.setattr(h5py.File, "__init__", without_locks)
    assert len(effpath.load(FORMAT_1 / "paths.h5")) == 4
    forced = True  # as by HDF5_USE_FILE_LOCKING=TRUE
    with pytest.raises(OSError, match="HDF5_USE_FILE_LOCKING"):
        effpath.load(FORMAT_1 / "paths.h5")


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("how", ["recorded again", "copied over"])
def test_a_run_never_gives_the_data_of_a_file_that_replaced_its_own(tmp_path, how, is_open):
    model, x, _ = make.example()
    file, new = tmp_path / "run.h5", tmp_path / "new.h5"
    with effpath.record(model, file) as kept:
        model(x)
    assert not is_open or kept["0"].output.equal(model[0](x))
    for number in range(1, 7):  # a file system may hand out the first file's inode again
        with effpath.record(model, file if how == "recorded again" else new, if_exists="replace"):
            model(x + number)
        if how == "copied over":
            shutil.copyfile(new, file)
        with effpath.load(file) as latest:
            assert latest["0"].input.equal(x + number)
        try:
            assert kept["0"].input.equal(x)
        except effpath.FileFormatError as error:
            assert "was replaced" in str(error)


def test_a_run_outlives_a_copy_of_its_own_file(tmp_path):
    model, x, _ = make.example()
    with effpath.record(model, tmp_path / "run.h5") as kept:
        model(x)
    os.replace(shutil.copy(tmp_path / "run.h5", tmp_path / "copy.h5"), tmp_path / "run.h5")
    assert kept["0"].input.equal(x)


def test_replacing_an_open_file_as_windows_refuses_to(tmp_path, monkeypatch):
    """A stand-in for Windows: a rename fails while this process, or another, has its target open."""
    file, replace, open_elsewhere = tmp_path / "classes.h5", Path.replace, False

    def as_on_windows(source, target):
        names = [each.name for each in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)]
        if open_elsewhere or os.fsencode(target) in names:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    older = effpath.load(shutil.copy(FORMAT_1 / "classes.h5", file))
    with older.merge(out=file, if_exists="replace") as newer:
        assert newer == effpath.load(FORMAT_1 / "classes.h5")
        open_elsewhere = True
        with pytest.raises(FileInUseError, match="left at"):
            newer.save(file, if_exists="replace")
    assert len(os.listdir(tmp_path)) == 2
