"""Parts on disk: how much room they take, and that no interruption loses or repeats a count."""

import os
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

import effpath
from effpath.profiling import part_files
from effpath.store.disk import NewFile
from tests.store.format_1 import make, make_unfinished
from tests.store.full_disk import failing_at_each_write

pytestmark = pytest.mark.filterwarnings("ignore:.*no correctly predicted")
FORMAT_1 = Path(make.__file__).parent


def shuffled(batches, size, width):
    """A model of 16 classes, and batches that each hold most of them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 5), nn.Flatten(), nn.Linear(4 * (width - 4), 16, bias=False))
    nn.init.zeros_(model[0].bias)
    return model, [(x, model(x).argmax(1)) for x in torch.randn(batches, size, 2, width)]


def profile(model, loader, **options):
    return effpath.profile(
        model, loader, **{"progress": False, "checkpoint_seconds": 0, "examples": 0} | options
    )


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(part_files, "_SMALL_BYTES", 0)


@pytest.mark.parametrize("large", [False, True])
def test_shuffled_data_needs_at_most_twice_the_final_file(tmp_path, monkeypatch, large):
    (model, loader), select = shuffled(12, 10, 2500), effpath.Absolute(0)
    peak, files, sync = 0, 0, NewFile.sync

    def measure(file):  # a finished draft lies beside all that it is made of
        nonlocal peak, files
        sizes = [each.stat().st_size for each in tmp_path.rglob("*") if each.is_file()]
        peak, files = max(peak, sum(sizes)), max(files, len(sizes))
        sync(file)

    monkeypatch.setattr(NewFile, "sync", measure)
    monkeypatch.setattr(part_files, "_SMALL_BYTES", 0 if large else 1 << 40)
    found = profile(model, loader, out=tmp_path / "classes.h5", select=select)
    assert found == profile(model, loader, select=select) and (files > 8) == large
    own_records = 12_000 * files  # what any file holds beside its counts
    final = (tmp_path / "classes.h5").stat().st_size
    assert peak - own_records <= 2.02 * final, "fuller counts may compress a little better"
    assert own_records < final / 8


@pytest.mark.usefixtures("as_if_large")
def test_the_folder_can_be_resumed_from_at_every_moment(tmp_path, monkeypatch):
    """A kill leaves the folder as it is before some rename or deletion. Each such state holds the right counts."""
    model, loader = shuffled(11, 6, 20)
    states, folder = [], tmp_path / "classes.h5.parts"
    monkeypatch.setattr(part_files, "_BASE_FILES", 3)
    monkeypatch.setattr(part_files, "_OPEN_AT_ONCE", 2)
    options = {"units": ["synapse"], "examples": 1}

    def keeping_state(change):
        def call(file, *args):
            states.append(tmp_path / str(len(states)))
            shutil.copytree(folder, states[-1] / folder.name)
            return change(file, *args)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", keeping_state(Path.unlink))
        patch.setattr(Path, "replace", keeping_state(Path.replace))
        patch.setattr(part_files, "_SHARE_BESIDE_BASE", 0.8)
        whole = profile(model, loader, out=tmp_path / "classes.h5", **options)
    assert whole == profile(model, loader, **options) and len(states) > 25
    expected = (tmp_path / "classes.h5").read_bytes()
    so_far = cache(lambda batches: profile(model, loader[:batches], **options))
    for state in states:
        if (state / folder.name / "published").exists():
            continue
        if (files := part_files.PartFiles(state / folder.name, "part-0-of-1", state)).parts:
            with part_files.adding_up(files.parts) as merged:
                found, right = effpath.ClassPaths(merged), so_far(files.latest.last)
                assert found.seen.sum() == right.seen.sum() and all(found[key] == right[key] for key in found)
                assert found.examples.sources == right.examples.sources
    for state in states[::15]:
        profile(model, loader, out=state / "classes.h5", **options, checkpoint_seconds=1e9).close()
        assert (state / "classes.h5").read_bytes() == expected and os.listdir(state) == ["classes.h5"]


def test_a_full_disk_costs_only_the_batch_in_hand(tmp_path):
    (model, _, _), loader, out = make.example(), make_unfinished.batches()[:2], tmp_path / "classes.h5"
    expected, passes = profile(model, loader, units=["weight"]), []
    model.register_forward_hook(lambda *_: passes.append(1))

    def write():
        passes.clear()
        assert profile(model, loader, out=out, units=["weight"]) == expected

    for _ in failing_at_each_write(write, tmp_path, step=2):
        finished = len(passes) - 1
        assert not out.exists()
        write()
        assert len(passes) <= 1 + len(loader) - finished and os.listdir(tmp_path) == ["classes.h5"]


@pytest.mark.usefixtures("as_if_large")
def test_a_missing_part_is_noticed(tmp_path):
    model, loader = shuffled(9, 6, 60)
    with pytest.raises(ValueError, match="must yield"):
        profile(model, [*loader, "stop"], out=tmp_path / "classes.h5")
    min(tmp_path.glob("*/part-*")).unlink()
    with pytest.raises(effpath.FileFormatError, match="lost some of its parts"):
        profile(model, loader, out=tmp_path / "classes.h5")


@pytest.mark.parametrize("checkpoint_seconds", [0, 60])
def test_parts_of_format_1_resume(tmp_path, checkpoint_seconds):
    (model, _, _), loader, passes = make.example(), make_unfinished.batches(), []
    expected = profile(model, loader)
    shutil.copytree(FORMAT_1 / "profile.h5.parts", tmp_path / "profile.h5.parts")
    model.register_forward_hook(lambda *_: passes.append(1))
    options = {"out": tmp_path / "profile.h5", "checkpoint_seconds": checkpoint_seconds, "progress": False}
    assert effpath.profile(model, loader, **options) == expected and len(passes) == 1 + 3
