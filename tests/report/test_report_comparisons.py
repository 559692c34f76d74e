"""The page's noise floors and checkpoints are those of ``compare``."""

import copy

import pandas as pd
import pytest

import effpath
from tests.report.digits import SHOWN, digits


@pytest.mark.parametrize("unit", ["synapse", "channel"])
def test_noise_floors_and_each_class_with_itself(report, unit):
    found = effpath.compare(digits().classes, unit=unit)
    floors, classes = (
        pd.read_csv(report.parent / f"report_numbers/{name}.csv") for name in ("noise_floors", "classes")
    )
    floors = floors[floors.unit == unit]
    for column in ("jaccard", "floor", "low", "high", "differ"):
        assert floors[column].tolist() == pytest.approx(found.pairs[column].tolist())
    assert classes[f"{unit}_itself"].tolist() == pytest.approx(found.classes.itself.tolist())
    assert len(classes) == len(SHOWN) and found.verdict in report.read_text(encoding="utf-8")


@pytest.mark.parametrize("with_classes", [True, False])
def test_the_page_names_the_layer_at_which_a_checkpoint_parts(tmp_path, with_classes):
    later, out = copy.deepcopy(digits().model), tmp_path / "r.html"
    later[2].weight.data *= 1.05
    effpath.extract(later, digits().x[200:203]).save(tmp_path / "later.h5")
    classes = digits().classes if with_classes else None
    effpath.write_report(classes, out, paths=digits().paths[:3], checkpoint=tmp_path / "later.h5")
    page = out.read_text(encoding="utf-8")
    assert "The models part at layer 2:" in page and '<tr class="wrong"><td title="2">' in page
    if with_classes:
        assert pd.read_csv(tmp_path / "r_numbers/checkpoints.csv").changed.tolist() == [0, 1, 1]
