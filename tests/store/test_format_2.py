"""A file of each kind, as format version 2 was released. Every later effpath must open them whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import effpath
from tests.store.format_2 import make, make_contrast

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FOLDER = Path(make.__file__).parent
MODEL, X, LABELS = make.example()


def test_sample_paths():
    found = effpath.load(FOLDER / "paths.h5")
    assert found == make.paths() and found.class_names == tuple(make.NAMES)
    assert [path.score for path in found] == pytest.approx([path.score for path in make.paths()])


def test_class_paths_with_examples_and_an_unfinished_profile(tmp_path):
    expected = make.classes()
    shutil.copytree(FOLDER / "profile.h5.parts", tmp_path / "profile.h5.parts")
    for found in (effpath.load(FOLDER / "classes.h5"), make.classes(out=tmp_path / "profile.h5")):
        assert found == expected and found.names == make.NAMES
        strengths = [[each.strength for each in c.examples["0", 1]] for c in (found, expected)]
        assert strengths[0] and strengths[0] == strengths[1]


def test_circuits():
    for found, expected in zip(effpath.load(FOLDER / "circuits.h5"), make.circuits(), strict=True):
        np.testing.assert_allclose(found.effects("0"), expected.effects("0"), rtol=1e-4, atol=1e-4)
        assert set(found.to_networkx().edges) == set(expected.to_networkx().edges)


def test_a_detector_with_a_reference():
    with effpath.load(FOLDER / "detector.h5") as detector:
        detector.model = MODEL
        np.testing.assert_allclose(detector.suspicion(X * 2), np.loadtxt(FOLDER / "suspicion.txt"), rtol=1e-3)


def test_a_detector_of_contrasts_keeps_its_scores(tmp_path):
    """Its runner-up paths are lost contrasts, of which it knows the largest term only."""
    model, x = make_contrast.example()
    expected = np.loadtxt(FOLDER / "contrast_suspicion.txt")
    effpath.load(FOLDER / "contrast_detector.h5").save(tmp_path / "again.h5")
    with effpath.record(model) as run:
        model(x[:8] * 2)
    for file in (FOLDER / "contrast_detector.h5", tmp_path / "again.h5"):
        with effpath.load(file) as detector:
            detector.model = model
            np.testing.assert_allclose(detector.suspicion(x[:8] * 2), expected, rtol=1e-4)
            np.testing.assert_allclose(detector.suspicion(run), expected, rtol=1e-4)
            with pytest.warns(UserWarning, match="lost contrast"):
                other = detector.suspicion(effpath.extract(model, x[:8] * 2, against="rest", rank=(1, 2)))
            assert not np.allclose(other, expected, rtol=0.01)


def test_class_paths_of_contrasts_merge_with_new_ones_unless_those_are_mostly_lost():
    old, new = effpath.load(FOLDER / "contrast_detector.h5").classes, make_contrast.classes()
    assert sum(old.merge(new).samples) == 120
    with pytest.raises(effpath.MismatchError, match="lost contrast"):
        effpath.load(FOLDER / "contrast_opposite.h5").merge(make_contrast.opposite())


def test_a_recording_and_an_interrupted_one(tmp_path):
    run, x = effpath.load(FOLDER / "run.h5"), X.repeat(3, 1, 1, 1)
    assert run["0"].input.equal(x) and run["4"].grad_output.equal(torch.ones(12, 2))
    assert run.paths == effpath.extract(run) == effpath.extract(MODEL, x).annotate(labels=LABELS * 3)
    assert effpath.recover(FOLDER / "killed.h5", out=tmp_path / "run.h5")["0"].output.equal(MODEL[0](X))
