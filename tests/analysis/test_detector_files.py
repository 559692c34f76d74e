from pathlib import Path

import h5py
import numpy as np
import pytest

import effpath
from tests.analysis.detection import digits
from tests.analysis.test_detector import KINDS, fitted

FORMAT_1 = Path(__file__).with_name("format1")


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_detector_scores_as_the_saved_one_did(kind, tmp_path):
    data = digits()
    detector = fitted(kind, unit="weight" if kind == "forest" else "synapse").calibrate(data.clean)
    detector.save(tmp_path / "detector.h5")
    paths = effpath.extract(data.model, data.attacked, theta=0.7, rank=(1, 2))
    with effpath.load(tmp_path / "detector.h5") as loaded:
        assert loaded.threshold == detector.threshold and loaded.classes == data.classes
        np.testing.assert_array_equal(loaded.suspicion(paths), detector.suspicion(paths))
        loaded.model = data.model
        np.testing.assert_array_equal(loaded.flag(data.attacked), detector.flag(data.attacked))
        with pytest.raises(FileExistsError):
            loaded.save(tmp_path / "detector.h5")
        loaded.save(tmp_path / "detector.h5", if_exists="replace")


@pytest.mark.parametrize(
    ("kind", "dataset", "damage"),
    [
        ("linear", "scorer/weights", lambda weights: weights[1:]),
        ("linear", "scaling/scale", lambda scale: scale * 0),
        ("clean only", "scorer/precision", lambda precision: precision * np.nan),
        ("forest", "scorer/children", lambda children: children * 0),
        ("forest", "scorer/feature", lambda feature: feature + 1000),
    ],
)
def test_damage_is_reported(kind, dataset, damage, tmp_path):
    fitted(kind, measure="overlap").save(tmp_path / "detector.h5")
    with h5py.File(tmp_path / "detector.h5", "r+") as file:
        file[dataset] = damage(file.pop(dataset)[()])
    with pytest.raises(effpath.FileFormatError, match="damaged"):
        effpath.load(tmp_path / "detector.h5")


def test_a_format_1_file_still_gives_the_scores_that_it_gave_when_written():
    with effpath.load(FORMAT_1 / "detector.h5") as detector:
        scores = detector.suspicion(effpath.load(FORMAT_1 / "paths.h5"))
    np.testing.assert_allclose(scores, np.loadtxt(FORMAT_1 / "suspicion.txt"), atol=1e-6)
