"""Saving and loading paths, and files that cannot be trusted."""

import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import effpath
from effpath.paths import sample_files
from effpath.store.reading import Reader
from tests.helpers import golden, pairs
from tests.store.format_1 import make

KINDS = ("paths", "classes", "run")
FORMAT_1 = Path(make.__file__).parent


@pytest.fixture(scope="module")
def paths():
    model, x, _ = golden("residual")
    select = effpath.LastLayers(
        6, effpath.Hybrid({"blocks.2.*": effpath.Absolute(0.3)}, default=effpath.Forward(1))
    )
    images = [np.full((2 + i, 3, 3), i, np.uint8) for i in range(16)]
    return effpath.extract(model, x, select=select, batch_size=6).annotate(
        labels=np.arange(16) % 10,
        ids=[f"é/{i}" for i in range(16)],
        thumbnails=images,
        class_names=list("abcdefghij"),
    )


def test_sample_paths_come_back_equal(paths, tmp_path):
    paths.save(tmp_path / "paths.h5")
    with effpath.load(tmp_path / "paths.h5") as loaded:
        assert loaded == paths and loaded != paths[::-1] and loaded[3].select == paths[3].select
    assert loaded[7].id == "é/7" and loaded[7].thumbnail.shape == (9, 3, 3) and loaded.class_names[1] == "b"
    with h5py.File(tmp_path / "paths.h5") as f:
        batch = f["batches/1"]
        row = [layer["name"] for layer in json.loads(batch["layers"][()])["layers"]].index("fc")
        mine = slice(*batch["synapse_offsets"][row, 1:3])
        assert list(zip(batch["source"][mine], batch["target"][mine])) == pairs(paths[7], "fc")


def test_class_paths_come_back_equal_and_one_class_reads_one_class(paths, tmp_path, monkeypatch):
    classes = effpath.ClassPaths.from_paths(paths, ["even", "odd"] * 8)
    classes.save(tmp_path / "classes.h5")
    with effpath.load(tmp_path / "classes.h5") as loaded:
        assert loaded == classes == pickle.loads(pickle.dumps(loaded)) and loaded.select == paths[0].select
        assert loaded != effpath.ClassPaths.from_paths(paths, ["odd", "even"] * 8)
        read, array = [], Reader.array
        monkeypatch.setattr(Reader, "array", lambda *args: read.append(found := array(*args)) or found)
        loaded["odd"].weights("fc")
    assert sum(each.size for each in read) == 2 * classes["odd"].size(unit="weight")


def test_a_write_never_damages_a_file(paths, tmp_path, monkeypatch):
    file = tmp_path / "paths.h5"
    paths[0].save(file)
    before = file.read_bytes()
    with pytest.raises(FileExistsError, match="if_exists"):
        paths.save(file)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sample_files, "encode_batch", lambda _: 1 / 0)
        paths.save(file, if_exists="replace")
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]
    paths.save(file, if_exists="replace")
    assert len(effpath.load(file)) == 16


def test_files_of_format_1_open_whole():
    model, x, labels = make.example()
    expected = effpath.extract(model, x).annotate(labels=labels)
    run = effpath.load(FORMAT_1 / "run.h5")
    for found in (effpath.load(FORMAT_1 / "paths.h5"), run.paths, effpath.extract(run)):
        assert found == expected
    assert effpath.load(FORMAT_1 / "classes.h5") == effpath.ClassPaths.from_paths(expected, labels)
    assert run["0"].input.equal(x) and run["4"].grad_output.equal(torch.ones(4, 2))


def test_format_1_merges_with_format_2_and_its_interrupted_recordings_are_recovered(tmp_path):
    model, x, labels = make.example()
    paths = effpath.extract(model, torch.cat([x, x + 1]))
    effpath.ClassPaths.from_paths(paths[4:], labels).save(tmp_path / "new.h5")
    merged = effpath.load(FORMAT_1 / "classes.h5").merge(effpath.load(tmp_path / "new.h5"))
    assert merged == effpath.ClassPaths.from_paths(paths, labels * 2)
    run = effpath.recover(FORMAT_1 / "killed.h5", out=tmp_path / "run.h5")
    assert run["0"].input.equal(x.repeat(6, 1, 1, 1)) and run.labels.tolist() == labels * 6


def use(file):
    with effpath.load(file) as loaded:
        if isinstance(loaded, effpath.Run):
            return loaded["0"].input, effpath.extract(loaded)
        return [
            path.synapses("4")
            for path in (loaded.values() if isinstance(loaded, effpath.ClassPaths) else loaded)
        ]


@pytest.fixture(params=KINDS)
def victim(request, tmp_path):
    """A good file, and one of its datasets that ``use`` reads."""
    name = {"paths": "batches/0/source", "classes": "units/synapse/keys", "run": "batches/0/forward/0:input"}
    return Path(shutil.copy(FORMAT_1 / f"{request.param}.h5", tmp_path)), name[request.param]


def test_truncated_foreign_and_newer_files_are_named_as_such(victim):
    file, _ = victim
    with h5py.File(file, "r+") as f:
        f.attrs["format_version"] = 99
    with pytest.raises(effpath.FileFormatError, match="version 99.*Upgrade"):
        use(file)
    file.write_bytes(file.read_bytes()[:-3000])
    with pytest.raises(effpath.FileFormatError, match="truncated"):
        use(file)
    h5py.File(file, "w").close()
    with pytest.raises(effpath.FileFormatError, match="not one that effpath wrote"):
        use(file)
    file.write_text("a,b\n1,2\n")
    with pytest.raises(effpath.FileFormatError, match="not an HDF5 file"):
        use(file)


@pytest.mark.parametrize("trick", ["external link", "external storage", "virtual", "huge"])
def test_other_files_and_impossible_sizes_are_refused(victim, trick):
    file, name = victim
    other = shutil.copy(file, file.with_name("other.h5"))
    with h5py.File(file, "r+") as f:
        shape, dtype = f[name].shape, f[name].dtype
        del f[name]
        if trick == "external link":
            f[name] = h5py.ExternalLink(str(other), name)
        elif trick == "external storage":
            f.create_dataset(name, shape, dtype, external=[(str(other), 0, 1 << 20)])
        elif trick == "virtual":
            layout = h5py.VirtualLayout(shape, dtype)
            layout[:] = h5py.VirtualSource(str(other), name, shape)
            f.create_virtual_dataset(name, layout)
        else:
            f.create_dataset(name, (1 << 45,), dtype, chunks=(1024,), compression="gzip")
    with pytest.raises(effpath.FileFormatError, match="declares" if trick == "huge" else "link|another file"):
        use(file)


@pytest.mark.parametrize(("kind", "name"), [("paths", "batches/0/source"), ("classes", "units/synapse/keys")])
def test_indices_out_of_range_are_damage(kind, name, tmp_path):
    file = shutil.copy(FORMAT_1 / f"{kind}.h5", tmp_path)
    with h5py.File(file, "r+") as f:
        f[name][0] = -5
    with pytest.raises(effpath.FileFormatError, match="damaged"):
        use(file)


def test_an_impossible_shape_in_a_trace_is_refused(tmp_path):
    file = shutil.copy(FORMAT_1 / "run.h5", tmp_path)
    with h5py.File(file, "r+") as f:
        manifest = json.loads(f["batches/0/forward/manifest"][()])
        manifest["trace"]["steps"][-2]["shape"] = [4, 1 << 50]
        del f["batches/0/forward/manifest"]
        f["batches/0/forward/manifest"] = np.bytes_(json.dumps(manifest))
    with pytest.raises(effpath.FileFormatError, match="needs .* bytes, and this machine has"):
        use(file)
