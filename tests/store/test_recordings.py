"""Recordings on disk: their layout, offline use, and faults."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import pytest
import torch
from torch.utils.data import DataLoader

import effpath
from tests.helpers import golden

ROOT = Path(__file__).parents[2]


def python(code, cwd, importable=True):
    prefix = f"import sys; sys.path.insert(0, {str(ROOT)!r})\nfrom tests.helpers import *\n" * importable
    script = f"{prefix}import os, effpath\n{textwrap.dedent(code)}"
    return subprocess.run([sys.executable, "-c", script], cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def recorded(tmp_path):
    model, x, _ = golden("residual")
    with effpath.record(model, tmp_path / "run.h5") as run, torch.no_grad():
        for part in x.split(6):
            run.annotate(labels=model(part).argmax(1))
    return model, x, tmp_path / "run.h5"


def test_plain_h5py_reads_it_and_shared_tensors_are_stored_once(recorded):
    model, x, file = recorded
    with h5py.File(file) as f:
        first, second = f["batches/0/forward"], f["batches/1/forward"]
        assert torch.from_numpy(second["stem:output"][()]).equal(model.stem(x[6:12]))
        assert first["stem.0:output"] == first["stem.1:input"] != first["stem.1:output"]
        weight = next(s for s in json.loads(first["manifest"][()])["trace"]["steps"] if s["name"] == "fc")[
            "args"
        ]["weight"]
        name = f":trace:{weight['tensor']}"
        assert first[name] == second[name] and torch.from_numpy(first[name][()]).equal(model.fc.weight)


def test_another_process_without_the_model_gets_the_live_result_while_we_read(recorded):
    model, x, file = recorded
    with effpath.load(file) as run:
        code = """
            run = effpath.load("run.h5")
            effpath.extract(run, theta=0.9, rank=2).save("paths.h5")
            effpath.profile(run, theta=0.7, out="classes.h5", progress=False)
        """
        done = python(code, file.parent, importable=False)
        assert done.returncode == 0, done.stderr
        labels = run.labels
    live = effpath.extract(model, x, theta=0.9, rank=2, batch_size=6).annotate(labels=labels)
    assert effpath.load(file.parent / "paths.h5") == live
    with pytest.warns(UserWarning):
        expected = effpath.profile(
            model, zip(x.split(6), torch.tensor(labels).split(6)), theta=0.7, progress=False
        )
    assert effpath.load(file.parent / "classes.h5") == expected


def test_forked_workers_read_the_right_samples(recorded):
    _, x, file = recorded
    call = effpath.load(file)["stem.0"]
    call[0].output  # noqa: B018  (the parent has the file open when it forks)
    loader = DataLoader(
        range(16), 4, num_workers=2, multiprocessing_context="fork", collate_fn=lambda rows: call[rows].input
    )
    assert torch.cat(list(loader)).equal(x)


FAULTS = {
    "kill": ("", "os.kill(os.getpid(), 9)"),
    "kill in mid-write": ("", "import h5py; h5py.h5o.link = lambda *a: os.kill(os.getpid(), 9)"),
    "ctrl-c": ("", "os.kill(os.getpid(), 2)"),
    "full disk": (
        "import glob, resource",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(glob.glob('*/data.h5')[0]) + 30_000,) * 2)",
    ),
}


@pytest.mark.parametrize(("fault", "compression"), [*((each, None) for each in FAULTS), ("kill", "gzip")])
def test_finished_batches_outlive_a_fault_and_the_older_file_is_intact(fault, compression, tmp_path):
    (tmp_path / "run.h5").write_bytes(b"older")
    code = f"""
        {FAULTS[fault][0]}
        model, x, _ = golden("lenet")
        options = dict(gradients=True, paths=True, compression={compression!r}, if_exists="replace")
        with effpath.record(model, "run.h5", **options) as run:
            for i, part in enumerate(x.split(4)):
                if i == 3:
                    {FAULTS[fault][1]}
                model(part).sum().backward()
                run.annotate(labels=[i] * 4)
    """
    done = python(code, tmp_path)
    assert done.returncode != 0 and (tmp_path / "run.h5").read_bytes() == b"older"
    assert "kill" in fault or "effpath.recover('run.h5')" in done.stderr
    with pytest.raises(FileExistsError):
        effpath.recover(tmp_path / "run.h5")
    run = effpath.recover(tmp_path / "run.h5", out=tmp_path / "saved.h5")
    model, x, _ = golden("lenet")
    assert run.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert run["conv1"].input.equal(x[:12]) and run["fc3"].grad_output.equal(torch.ones(12, 10))
    assert (
        run.paths
        == effpath.extract(run)
        == effpath.extract(model, x[:12], batch_size=4).annotate(labels=run.labels)
    )


def test_loading_an_interrupted_recording_points_to_recover(tmp_path):
    model, x, _ = golden("lenet")
    with pytest.raises(KeyboardInterrupt), effpath.record(model, tmp_path / "run.h5"):
        model(x)
        raise KeyboardInterrupt
    with pytest.raises(FileNotFoundError, match="recover"):
        effpath.load(tmp_path / "run.h5")
    assert effpath.recover(tmp_path / "run.h5")["fc3"].output.equal(model(x))


def test_many_batches_share_their_description_and_weights(tmp_path):
    """What keeps the write rate flat: a batch adds a fixed number of objects to a group that scales."""
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.ReLU())
    with effpath.record(model, tmp_path / "run.h5") as run, torch.no_grad():
        for x in (every := torch.randn(200, 1, 300)):
            model(x)
    assert run["0"][150].input.equal(every[150, 0])
    assert (tmp_path / "run.h5").stat().st_size < 300 * 300 * 4 + 200 * (3 * 1200 + 5000)
