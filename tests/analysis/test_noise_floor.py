"""Noise floors, against the indices of groups that are really drawn."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath import ClassPaths
from effpath.analysis.groups import comparison


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 40), nn.ReLU(), nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, 3))


def paths_of(model, x):
    return effpath.extract(model, x, target=0, against="rest")


def unit_sets(paths, layers, unit="weight"):
    return [{(name, each) for name in layers for each in getattr(path, f"{unit}s")(name)} for path in paths]


def index(sets, first, second=None):
    """Of the unions of some rows and of others, by default all the others."""
    second = set(range(len(sets))) - set(first) if second is None else second
    one, other = (set().union(*(sets[row] for row in rows)) for rows in (first, second))
    return len(one & other) / len(one | other)


@pytest.mark.parametrize("unit", ["weight", "neuron"])
@pytest.mark.parametrize("sizes", [(4, 4), (3, 7), (1, 5)])
def test_a_floor_is_the_mean_of_all_deals_into_groups_of_the_same_sizes(model, sizes, unit):
    paths = paths_of(model, torch.randn(sum(sizes), 12))
    classes = ClassPaths.from_paths(paths, np.repeat(["a", "b"], sizes))
    found = effpath.compare(classes, unit=unit, layers=["0", "2"])
    deals = list(combinations(range(len(paths)), sizes[0]))
    for row, layers in (
        (found.pairs.iloc[0], "02"),
        (found.layers.iloc[0], "0"),
        (found.layers.iloc[1], "2"),
    ):
        sets = unit_sets(paths, layers, unit)
        assert row.jaccard == pytest.approx(index(sets, range(sizes[0])))
        assert row.floor == pytest.approx(np.mean([index(sets, deal) for deal in deals]))
    sets = unit_sets(paths[sizes[0] :], "02", unit)
    halves = [index(sets, half) for half in combinations(range(sizes[1]), sizes[1] // 2)]
    assert found.classes.itself[1] == pytest.approx(np.mean(halves))
    assert np.isnan(found.classes.itself[0]) == (sizes[0] == 1)


@pytest.mark.parametrize("sizes", [(10, 10), (40, 40), (8, 60)])
def test_groups_of_one_kind_seldom_differ_and_the_interval_is_not_idly_wide(model, sizes):
    paths, rng, rows = paths_of(model, torch.randn(400, 12)), np.random.default_rng(0), []
    for _ in range(30):
        drawn = paths[rng.permutation(400)[: sum(sizes)]]
        rows.append(
            effpath.compare(
                ClassPaths.from_paths(drawn, np.repeat(["a", "b"], sizes), units=["weight"])
            ).pairs.iloc[0]
        )
    errors = np.array([row.jaccard - row.floor for row in rows])
    assert sum(not row.low <= row.jaccard <= row.high for row in rows) <= 3
    assert np.mean([row.high - row.low for row in rows]) < 16 * errors.std()


def test_a_low_index_of_few_samples_is_no_difference_and_a_higher_one_of_many_is(model):
    x = torch.randn(406, 12)
    x[206:, :4] += 2
    groups = np.repeat(["few", "other few", "many", "shifted"], [3, 3, 200, 200])
    found = effpath.compare(ClassPaths.from_paths(paths_of(model, x), groups))
    pairs = found.pairs.set_index(["class", "other"])
    few, many = pairs.loc["few", "other few"], pairs.loc["many", "shifted"]
    assert few.jaccard < many.jaccard and not few.differ and many.differ
    assert found.verdict.startswith(f"{pairs.differ.sum()} of the 6 pairs")


def test_only_the_most_alike_of_many_pairs_get_a_floor(model, monkeypatch):
    monkeypatch.setattr(comparison, "MOST_PAIRS", 4)
    classes = ClassPaths.from_paths(paths_of(model, torch.randn(50, 12)), np.arange(50) % 5)
    found = effpath.compare(classes)
    assert found.pairs.jaccard.tolist() == sorted(classes.jaccard()[np.triu_indices(5, 1)], reverse=True)
    assert found.pairs.floor.notna().tolist() == [True] * 4 + [False] * 6 and "4 most alike" in found.verdict


def test_namesakes_differ_where_the_model_does(model):
    x, other = torch.randn(200, 12), nn.Sequential(nn.Linear(12, 40), *model[1:])
    first, again, fresh, changed = (
        ClassPaths.from_paths(paths_of(net, each))
        for net, each in ((model, x[:100]), (model, x[:100]), (model, x[100:]), (other, x[100:]))
    )
    same, alike, unlike = (effpath.compare(first, each) for each in (again, fresh, changed))
    assert same.mean == 1 and "100 of the same samples" in same.verdict
    assert not alike.classes.differ[0] and "same samples" not in alike.verdict
    assert unlike.classes.differ[0] and unlike.layers.differ[0] == 1
    assert unlike.layers.jaccard.tolist() == [first.jaccard(changed, layer=name)[0, 0] for name in "024"]


def test_namesakes_in_another_order_are_refused(model):
    paths = paths_of(model, torch.randn(4, 12))
    first, second = (
        ClassPaths.from_paths(paths.annotate(class_names=list(names))) for names in ("abc", "bac")
    )
    with pytest.raises(effpath.MismatchError, match="order of classes"):
        effpath.compare(first, second)


def test_a_file_of_the_first_format_has_a_floor():
    with effpath.load(Path(__file__).parents[1] / "store/format_1/classes.h5") as classes:
        pairs = effpath.compare(classes).pairs
    assert ((pairs.low <= pairs.floor) & (pairs.floor <= pairs.high) & (pairs.floor > 0)).all()


def test_samples_are_scored_over_the_layers_that_are_named(model):
    classes, paths = (
        ClassPaths.from_paths(paths_of(model, torch.randn(9, 12))),
        paths_of(model, torch.randn(5, 12)),
    )
    union = unit_sets([classes[0]], "04")[0]
    overlaps = [len(each & union) / len(each) for each in unit_sets(paths, "04")]
    found = effpath.compare(classes, paths, unit="weight", layers=["0", "4"])
    assert found.samples.sort_values("id").overlap.tolist() == pytest.approx(overlaps)
    assert found.layers.layer.tolist() == ["0", "4"] and found.samples.overlap.is_monotonic_increasing


def test_the_verdict_names_a_small_layer_that_differs_where_the_whole_does_not():
    model = nn.Sequential(nn.Linear(2000, 8), nn.ReLU(), nn.Linear(8, 2))
    model[2].weight.data[1] = model[2].weight.data[0].abs_()
    paths = effpath.extract(model, torch.randn(30, 2000), target=torch.arange(30) % 2, theta=0.9, direction=1)
    found = effpath.compare(ClassPaths.from_paths(paths))
    assert found.layers.differ.tolist() == [0, 1] and not found.pairs.differ[0]
    assert "cannot be told apart" in found.verdict and found.verdict.endswith("set them apart: '2'.")
