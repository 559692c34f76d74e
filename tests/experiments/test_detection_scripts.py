"""Each detection experiment runs at its quick setting, and writes tables and a figure."""

import importlib
import re

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow


def run(name, folder, *arguments):
    importlib.import_module(f"experiments.detect_{name}").main(["--quick", "--out", str(folder), *arguments])
    assert list(folder.glob(f"{name}-*.png"))
    return (folder / f"{name}.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    pytest.importorskip("foolbox")
    monkeypatch.setattr("experiments.attacks.CACHE", tmp_path / "cache")


@pytest.mark.parametrize(
    ("name", "row"),
    [("attacks", "Mean of all"), ("unseen", "Uniform noise"), ("adaptive", "PGD 0.1"), ("settings", "300")],
)
def test_the_default_detector_beats_chance_on_fashion_mnist(name, row, tmp_path):
    tables = run(name, tmp_path, "--networks", "lenet")
    assert "nan" not in tables.split()
    assert float(re.search(rf"\| {row} \| (\S+)", tables)[1]) > 0.6


def test_photos(tmp_path):
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, colour in [("n02206856", (220, 180, 30)), ("n02219486", (90, 40, 20))]:
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(96):
                blotches = rng.normal(colour, 50, (6, 6, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(blotches).resize((64, 64)).save(tmp_path / split / name / f"{number}.png")
    tables = run("photos", tmp_path, "--data", str(tmp_path))
    assert "| Mean |" in tables and "nan" not in tables.split()


def test_no_source_image_is_on_both_sides_and_every_attack_works():
    import effpath
    from experiments.protocol import CLEAN, Contest, fashion_parser, fashion_trial

    trial = fashion_trial("lenet", fashion_parser("", []).parse_args(["--quick"]))
    clean = trial.sets[CLEAN]
    truth = dict(zip(clean.sources, trial.model(clean.images).argmax(1).tolist()))
    contest = Contest(trial, trial.profile(effpath.Cumulative(0.5)), {"Default": {}}, baselines=False)
    judged = {s for scores in contest.scores("Default", trial.attacks).values() for s in scores.sources}
    fitted = {s for name, examples in trial.sets.items() for s in examples.sources[trial.fits(name)]}
    assert not judged & fitted and len(fitted) == round(len(clean) / 10)
    for name in trial.attacks:
        predicted = trial.model(trial.sets[name].images).argmax(1).tolist()
        assert all(truth[source] != each for source, each in zip(trial.sets[name].sources, predicted))
