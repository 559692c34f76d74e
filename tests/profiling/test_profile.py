import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import effpath
from tests.profiling.job import example

pytestmark = pytest.mark.filterwarnings("ignore:.*no correctly predicted")
ROOT = Path(__file__).parents[2]


def profile(model, loader, **options):
    return effpath.profile(model, loader, progress=False, **options)


def test_class_paths_count_the_correctly_predicted_samples():
    model, data = example()
    x, labels = data[:]
    labels[0] = 0
    with pytest.warns(
        UserWarning, match="all samples of class 'a'.* were predicted wrongly; .* no sample of class"
    ):
        classes = profile(model, DataLoader(data, 5), class_names=list("abcdefghij"))
    expected = effpath.ClassPaths.from_paths(effpath.extract(model, x[2:]))
    assert list(classes) == list(range(10)) and all(classes[key] == expected[key] for key in expected)
    assert classes.seen.tolist() == labels.bincount(minlength=10).tolist() and classes.samples.sum() == 14
    assert classes["b"] == classes[1] and classes[0].size() == 0
    assert profile(model, [{"x": x, "labels": labels}]) == classes


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda x: [], "loader is empty"),
        (lambda x: [x], r"must yield \(x, labels\)"),
        (lambda x: [(x, torch.full((16,), 10))], "label 10 is outside the 10 classes"),
        (lambda x: [(x, torch.full((16,), -1))], "label -1 is outside"),
        (lambda x: [(x, torch.rand(16))], "whole class indices"),
        (lambda x: [(x, torch.zeros(15, dtype=torch.long))], "give one each"),
    ],
)
def test_bad_loaders(batches, message, tmp_path):
    model, data = example()
    with pytest.raises(ValueError, match=message):
        profile(model, batches(data[:][0]), out=tmp_path / "classes.h5")
    assert not list(tmp_path.iterdir())


def job(*args, launcher=()):
    command = [sys.executable, *launcher, "-m", "tests.profiling.job", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("function", "calls", "batches_left"),
    [("add", 3, 4), ("json_array", 4, 3), ("json_array", 7, 0), ("publish", 1, 0), ("unlink", 6, 0)],
    ids=["counting", "writing a part", "merging", "publishing", "clearing up"],
)
def test_a_killed_profile_resumes_to_the_same_bytes(function, calls, batches_left, tmp_path):
    model, data = example()
    assert job(tmp_path / "killed.h5", function, calls).returncode == -9
    profile(model, DataLoader(data, 3), out=tmp_path / "whole.h5")
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    profile(model, DataLoader(data, 3), out=tmp_path / "killed.h5")
    assert len(passes) == 1 + batches_left, "only the first batch runs again, as a check"
    assert (tmp_path / "killed.h5").read_bytes() == (tmp_path / "whole.h5").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["killed.h5", "whole.h5"]


def test_resuming_something_else_is_refused(tmp_path):
    model, data = example()
    batches, out = list(DataLoader(data, 3)), tmp_path / "classes.h5"
    with pytest.raises(ValueError, match="must yield"):
        profile(model, [*batches[:4], "no batch"], out=out, checkpoint_seconds=0)
    swapped = [batches[0], batches[2], batches[1], *batches[3:]]
    for loader, options, difference in [
        (batches, {"theta": 0.9}, "selection"),
        (batches, {"units": ["weight"]}, "units"),
        (batches, {"scores": torch.neg}, "scores="),
        (swapped, {}, "order"),
        (batches[::-1], {}, "order"),
        (batches[:2], {}, "there was more"),
    ]:
        with pytest.raises(effpath.MismatchError, match=difference):
            profile(model, loader, out=out, **options)
    model.fc1.bias.data[0] += 1
    with pytest.raises(effpath.MismatchError, match="model weights"):
        profile(model, batches, out=out)
    assert profile(example()[0], batches, out=out) == profile(example()[0], batches)


def test_two_processes_count_what_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    done = job(
        tmp_path / "shared.h5", launcher=[*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    )
    assert done.returncode == 0, done.stderr
    model, data = example()
    assert effpath.load(tmp_path / "shared.h5") == profile(model, DataLoader(data, 3))
    by_relevance = {"select": effpath.Relevance(20), "against": "rest", "reference": data[:][0]}
    assert effpath.load(tmp_path / "relevance.h5") == profile(model, DataLoader(data, 3), **by_relevance)
    expected = profile(model, [data[:15]])
    for name in ("shuffled", "sampler", "one-batch"):
        assert effpath.load(tmp_path / f"{name}-0.h5") == effpath.load(tmp_path / f"{name}-1.h5") == expected
