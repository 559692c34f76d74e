"""The report's tables against Python sets, and against counting by hand."""

import csv
import json
from itertools import combinations

import numpy as np
import pytest

import effpath
from tests.report.digits import LAYERS, MISLABELLED, SHOWN, class_units, digits, units

UNITS = ["synapse", "weight", "neuron", "channel"]


@pytest.fixture(scope="module")
def tables(report):
    found = json.loads((report.parent / "report_numbers/numbers.json").read_text())["tables"]
    return {name: [dict(zip(table, row)) for row in zip(*table.values())] for name, table in found.items()}


def jaccard(a, b, layers, unit):
    pairs = [[class_units(SHOWN.index(name), layer, unit) for name in (a, b)] for layer in layers]
    return sum(len(x & y) for x, y in pairs) / sum(len(x | y) for x, y in pairs)


@pytest.mark.parametrize("unit", UNITS)
def test_class_pairs(tables, unit):
    assert [(row["class_a"], row["class_b"]) for row in tables["class_pairs"]] == list(combinations(SHOWN, 2))
    assert len(tables["class_pairs_by_layer"]) == 10 * len(LAYERS)
    for row in tables["class_pairs"] + tables["class_pairs_by_layer"]:
        layers = [row["layer"]] if "layer" in row else LAYERS
        assert row[f"{unit}_jaccard"] == pytest.approx(jaccard(row["class_a"], row["class_b"], layers, unit))


def test_density_and_specialisation(tables):
    totals = {"synapse": 12 * 16 * 6 * 9, "weight": 12 * 6 * 9, "neuron": 12 * 16, "channel": 12}
    rows = {row["unit"]: row for row in tables["layers"] if row["layer"] == "2"}
    for unit, total in totals.items():
        row, classes = rows[unit], [class_units(group, "2", unit) for group in range(5)]
        assert row["density_all_classes"] == pytest.approx(len(set().union(*classes)) / total)
        assert row["density_one_class"] == pytest.approx(np.mean(list(map(len, classes))) / total)
        sizes = [len(units(path, "2", unit)) for path in digits().counted]
        assert row["density_one_sample"] == pytest.approx(np.mean(sizes) / total)
        alike = np.mean([jaccard(a, b, ["2"], unit) for a, b in combinations(SHOWN, 2)])
        assert row["specialisation"] == pytest.approx(1 - alike)


def whole(path):
    return {(layer, unit) for layer in LAYERS for unit in units(path, layer, "synapse")}


def test_the_saturation_curve_is_the_mean_union_of_all_subsets():
    paths = digits().counted[:7]
    curve = effpath.report_figures(effpath.ClassPaths.from_paths(paths, ["all"] * 7))["saturation"].data[0]
    sets = list(map(whole, paths))
    expected = [np.mean([len(set().union(*some)) for some in combinations(sets, m)]) for m in range(1, 8)]
    assert curve.x.tolist() == list(range(1, 8))
    np.testing.assert_allclose(curve.y, expected, rtol=1e-6)


def test_novelty_is_what_each_sample_adds_to_the_others(tables):
    sets = [whole(path) for path in digits().counted if path.target == 1]
    new = [len(mine - set().union(*sets[:i], *sets[i + 1 :])) for i, mine in enumerate(sets)]
    row = tables["classes"][1]
    assert (row["samples"], row["synapse_size"]) == (len(sets), len(set().union(*sets)))
    assert row["synapse_novelty"] == pytest.approx(sum(new) / sum(map(len, sets)))


def overlap(path, group, layer):
    mine = units(path, layer, "synapse")
    return len(mine & class_units(group, layer, "synapse")) / len(mine) if mine and group < 5 else None


def test_samples_by_layer(tables):
    sets = {("@clean", 1): "paths", ("@clean", 2): "runner_up", ("<u>noisy", 1): "other"}
    for key, name in (sets | {("<u>noisy", 2): "other_runner_up"}).items():
        found = [
            row["synapse_overlap"] for row in tables["samples_by_layer"] if (row["set"], row["rank"]) == key
        ]
        expected = [overlap(path, path.target, layer) for path in digits().given[name] for layer in LAYERS]
        assert found == pytest.approx(expected)


def test_the_mislabelled_sample_is_the_least_like_its_class(tables, report):
    found = [row["synapse_mean_overlap_with_label"] for row in tables["samples"] if row["set"] == "@clean"]
    expected = [np.mean([overlap(path, path.label, layer) for layer in LAYERS]) for path in digits().paths]
    assert found == pytest.approx(expected)
    assert np.argmin(found) == MISLABELLED
    gallery = report.read_text("utf-8").split('data-for="gallery" data-key="all"')[1]
    assert gallery.split("sample=")[1].startswith(f"0-{MISLABELLED}&")


def test_auc_is_the_share_of_pairs_in_the_right_order(tables):
    d, areas = digits(), {row["score"]: row["auc"] for row in tables["roc"]}
    scores = {
        "detector": [d.detector.suspicion(x) for x in [(d.paths, d.runner_up), (d.other, d.other_runner_up)]],
        "low synapse overlap": [-d.classes.similarity(x).overall for x in (d.paths, d.other)],
    }
    for name, (clean, noisy) in scores.items():
        assert areas[name] == pytest.approx(np.mean([(b > a) + (b == a) / 2 for a in clean for b in noisy]))
    assert [row["suspicion"] for row in tables["samples"]] == pytest.approx(
        np.concatenate(scores["detector"])
    )


def test_each_layers_auc_is_the_share_of_pairs_in_the_right_order(tables):
    rows = [row for row in tables["layer_auc"] if (row["rank"], row["unit"]) == (1, "synapse")]
    assert [row["layer"] for row in rows] == LAYERS
    for row in rows:
        clean, noisy = (
            [found for path in paths if (found := overlap(path, path.target, row["layer"])) is not None]
            for paths in (digits().paths, digits().other)
        )
        assert (row["first_samples"], row["second_samples"]) == (len(clean), len(noisy))
        assert row["overlap_auc"] == pytest.approx(
            np.mean([(b < a) + (b == a) / 2 for a in clean for b in noisy])
        )


def test_csv_has_the_numbers_of_the_json_and_no_formula(tables, report):
    def cell(value):
        return "" if value is None else f"'{value}" if value in ("=1+1", "@clean") else str(value)

    assert len(tables) == 12
    for name, rows in tables.items():
        with (report.parent / f"report_numbers/{name}.csv").open(newline="", encoding="utf-8") as file:
            assert list(csv.DictReader(file)) == [{k: cell(v) for k, v in row.items()} for row in rows]
