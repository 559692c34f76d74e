"""A disk that fills up, for a moment or for good, under each writer of HDF5 files."""

import os
import resource
from contextlib import suppress

import numpy as np
import pytest

import effpath
from effpath.store import recovery
from effpath.store.disk import WriteError
from effpath.store.files import writing
from tests.store.format_1 import make
from tests.store.full_disk import disk_full, failing_at_each_write

MODEL, X, LABELS = make.example()


@pytest.mark.parametrize("kind", ["paths", "classes", "merged"])
def test_a_failed_save_leaves_the_older_file_and_nothing_else(tmp_path, kind):
    paths = effpath.extract(MODEL, X)
    halves = [effpath.ClassPaths.from_paths(each) for each in (paths[:2], paths[2:])]
    expected = paths if kind == "paths" else effpath.ClassPaths.from_paths(paths)
    (file := tmp_path / "out.h5").write_bytes(b"older")

    def write():
        if kind == "merged":
            halves[0].merge(halves[1], out=file, if_exists="replace").close()
        else:
            expected.save(file, if_exists="replace")

    for error in failing_at_each_write(write, tmp_path):
        assert "out.h5 could not" in str(error)
        assert os.listdir(tmp_path) == ["out.h5"] and file.read_bytes() == b"older"
    assert effpath.load(file) == expected


def record(file, finished, compression=None, batches=3):
    finished.clear()
    with effpath.record(MODEL, file, layers=["0"], compression=compression) as run:
        for number in range(batches):
            MODEL(X.repeat(3, 1, 1, 1) + number)
            run.annotate(labels=[number % 2] * 12)
            finished.append(number)


def assert_holds(run, at_least):
    assert len(run.batches) >= at_least
    for number, batch in enumerate(run.batches):
        assert batch["0"].input.equal(x := X.repeat(3, 1, 1, 1) + number)
        assert batch["0"].output.equal(MODEL[0](x))
    assert run.labels[: 12 * at_least].tolist() == np.repeat(np.arange(at_least) % 2, 12).tolist()


@pytest.mark.parametrize(("for_good", "compression"), [(False, None), (True, "gzip")])
def test_a_recording_keeps_its_finished_batches(tmp_path, for_good, compression):
    file, finished = tmp_path / "run.h5", []
    for _ in failing_at_each_write(lambda: record(file, finished, compression), tmp_path, for_good=for_good):
        assert not file.exists()
        if finished:
            with effpath.recover(file) as run:
                assert_holds(run, len(finished))
    assert_holds(effpath.load(file), 3)


def test_a_recording_is_not_published_if_its_script_swallows_the_error(tmp_path):
    with pytest.raises(WriteError), effpath.record(MODEL, tmp_path / "run.h5"):
        MODEL(X)
        with disk_full(at=1), pytest.raises(WriteError):
            MODEL(X + 1)
        with suppress(WriteError):
            MODEL(X + 2)
    assert effpath.recover(tmp_path / "run.h5")["0"].input.equal(X)


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("effpath.store.journal.Journalled.finish", lambda _: 1 / 0)
        record(tmp_path / "run.h5", [])
    (folder,) = tmp_path.iterdir()
    return folder


def test_recover_can_be_run_again_when_there_is_room(tmp_path, interrupted):
    for _ in failing_at_each_write(lambda: effpath.recover(tmp_path / "run.h5").close(), tmp_path):
        assert list(tmp_path.iterdir()) == [interrupted]
    assert_holds(effpath.load(tmp_path / "run.h5"), 3)


@pytest.mark.parametrize("name", [recovery.DATA, recovery.JOURNAL])
def test_recover_stops_with_a_warning_where_a_power_cut_left_other_bytes(interrupted, name):
    content = (interrupted / name).read_bytes()
    lost = (X + 2).numpy().tobytes() if name == recovery.DATA else b"batches/2/forward"
    (interrupted / name).write_bytes(content.replace(lost, bytes(len(lost))))
    with pytest.warns(UserWarning, match="damaged after its first 2 batches"):
        run = effpath.recover(interrupted)
    assert len(run.batches) == 2
    assert_holds(run, 2)


def test_hdf5_outlives_a_real_limit_after_it_has_begun_to_write_its_records(tmp_path):
    """So many datasets overflow HDF5's cache, which then writes, and reads back, when it chooses."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, before[1]))
        with pytest.raises(WriteError, match="no room"), writing(tmp_path / "a.h5", "test", "error") as out:
            for number in range(20_000):
                out[f"{number % 100}/{number}"] = np.arange(3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not os.listdir(tmp_path)
