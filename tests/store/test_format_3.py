"""Files as format version 3 was released. Every later effpath must open them whole."""

from pathlib import Path

import numpy as np
import pytest

import effpath
from tests.store.format_3 import make

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FOLDER = Path(make.__file__).parent


def test_paths_of_the_walk():
    model, x, _ = make.example()
    assert effpath.load(FOLDER / "paths.h5") == make.walk.paths()
    assert effpath.load(FOLDER / "classes.h5") == make.walk.classes()
    assert effpath.load(FOLDER / "run.h5").paths == effpath.extract(model, x, against="rest")


def test_relevance_paths_and_their_class_paths():
    found = effpath.load(FOLDER / "relevance.h5")
    assert found == make.relevance_paths() and found[0].table().stand_in.any()
    assert effpath.load(FOLDER / "relevance_classes.h5") == make.relevance_classes()


def test_circuits_with_a_rule_and_means_by_position():
    (model, x), found, expected = make.tagger(), effpath.load(FOLDER / "circuits.h5"), make.circuits()
    np.testing.assert_allclose(found.array, expected.array, atol=1e-5)
    again = effpath.circuits(model, x, task="tokens", positions=-1, reference=found.reference, rule="relp")
    np.testing.assert_allclose(again.array, expected.array, atol=1e-5)
    assert found.settings.rule == "relp" and found.array.any()
