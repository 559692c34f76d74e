"""The table of differences, against counts taken path by path and tests taken one unit at a time."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import effpath
from effpath import MismatchError
from tests.analysis.test_switching import Attention


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.fixture(scope="module")
def groups():
    x = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
    return x + torch.tensor([2.0, 0, 0, 0, 0, 0]), x


def paths_of(model, x):
    return effpath.extract(model, x, target=0, against="rest", batch_size=16)


def circuits_of(model, x):
    return effpath.circuits(model, x, target=0, edges=False)


def corrected(p):
    """Benjamini and Hochberg's rule, spelled out."""
    p = np.minimum(p, 1)
    return [min(1, *(q * len(p) / (p <= q).sum() for q in p[p >= each])) for each in p]


def has(paths, row):
    return np.array([row.unit in getattr(path, f"{row.kind}s")(row.layer) for path in paths])


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("unit", ["channel", "weight"])
def test_rates_and_exact_tests(model, groups, unit, paired):
    first, second = paths_of(model, groups[0]), paths_of(model, groups[1][: 40 if paired else 25])
    table, p = effpath.differences(first, second, unit=unit, layers=["0"], paired=paired), []
    assert set(table.unit) == {each for path in first + second for each in getattr(path, f"{unit}s")("0")}
    for row in table.itertuples():
        a, b = has(first, row), has(second, row)
        assert (row.first, row.second, row.difference) == pytest.approx(
            (a.mean(), b.mean(), a.mean() - b.mean())
        )
        if paired:
            p.append(stats.binomtest((a & ~b).sum(), (a != b).sum()).pvalue if (a != b).any() else 1)
        else:
            counts = [[a.sum(), (~a).sum()], [b.sum(), (~b).sum()]]
            p.append(2 * min(stats.fisher_exact(counts, side).pvalue for side in ("less", "greater")))
    np.testing.assert_allclose(table.p, corrected(np.array(p)), rtol=1e-6)
    assert table.p.min() < 0.05 and table.difference.abs().is_monotonic_decreasing


@pytest.mark.parametrize("paired", [False, True])
def test_effects_and_t_tests(model, groups, paired):
    first, second = circuits_of(model, groups[0]), circuits_of(model, groups[1][: 40 if paired else 25])
    table, p = effpath.differences(first, second, paired=paired), []
    for row in table.itertuples():
        a, b = (
            np.array([each.effects(row.layer)[row.unit] for each in group], float)
            for group in (first, second)
        )
        assert (row.first, row.second) == pytest.approx((a.mean(), b.mean()))
        tests = (
            [stats.ttest_1samp(a - b, 0)] if paired else [stats.ttest_ind(a, b, equal_var=v) for v in (0, 1)]
        )
        p.append(max(each.pvalue for each in tests))
    np.testing.assert_allclose(table.p, corrected(np.array(p)), rtol=1e-6)
    assert table.p.min() < 0.05 and set(table.layer) == {"0", "2"}


@pytest.mark.parametrize("explain", [paths_of, circuits_of])
@pytest.mark.parametrize("size", [150, 10])
def test_random_parts_of_one_set_give_next_to_nothing(model, explain, size):
    found, rng = explain(model, torch.randn(300, 6)), np.random.default_rng(0)
    masks = [rng.permutation(300) < size for _ in range(40)]
    assert (
        sum((effpath.differences(found[mask], found[~mask]).p < 0.05).any() for mask in masks) <= 5
    )  # 2 are expected


@pytest.mark.parametrize("explain", [paths_of, circuits_of])
def test_two_checkpoints_differ_most_in_the_channel_that_changed(model, groups, explain):
    later = copy.deepcopy(model)
    later[2].bias.data[5] += 3
    later[2].weight.data[5] = 0
    later[4].weight.data[:, 5] = torch.tensor([1.0, 0, 0])
    table = effpath.differences(explain(later, groups[1]), explain(model, groups[1]), paired=True)
    best = table[table.difference > 0].iloc[0]
    assert (best.layer, best.unit) == ("2", 5) and best.p < 1e-4


@pytest.mark.parametrize("unit", [None, "weight"])
def test_class_paths_give_the_table_of_their_samples(model, groups, unit):
    first, second = (paths_of(model, x) for x in groups)
    counted = effpath.ClassPaths.from_paths(first)[0]
    table = effpath.differences(first, second, unit=unit)
    assert effpath.differences(counted, list(second), unit=unit).equals(table)
    assert ("4" in set(table.layer)) == (unit == "weight")  # the scores are no channels


def test_heads():
    model, x = Attention("plain").eval(), torch.randn(20, 5, 8)
    model.mix.weight.data *= 10
    paths = paths_of(model, x)
    table = effpath.differences(paths[:10], paths[10:], unit="head")
    for row in table.itertuples():
        assert row.first == np.mean([row.unit in path.neurons(row.layer) // (5 * 2) for path in paths[:10]])
    found = circuits_of(model, x)
    assert set(table.layer) == set(effpath.differences(found[:10], found[10:], unit="head").layer)
    assert set(effpath.differences(paths[:10], paths[10:]).kind) == {"channel", "head"}


def test_refusals(model, groups):
    paths, found = paths_of(model, groups[1]), circuits_of(model, groups[1])
    counted, wider = effpath.ClassPaths.from_paths(paths), nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 3))
    means = [effpath.means(model, groups[1], by_position=each) for each in (True, False)]
    for first, second, options, error, words in (
        (paths, found, {}, TypeError, "two of a kind"),
        (paths, paths[:0], {}, ValueError, "no samples"),
        (paths, paths[:5], {"paired": True}, ValueError, "40 and 5"),
        (paths, counted[0], {"paired": True}, ValueError, "cannot be paired"),
        (paths, counted, {}, TypeError, "each sample's own"),
        (found, found.mean(), {}, TypeError, "each sample's own"),
        (found, found, {"unit": "weight"}, ValueError, "no weights"),
        (paths, paths, {"unit": "head"}, ValueError, "no layer with heads"),
        (paths, paths, {"unit": "synapse"}, ValueError, "unit must be"),
        (paths, paths, {"layers": ["7"]}, KeyError, "no layer '7'"),
        (paths, paths_of(wider, groups[1]), {}, MismatchError, "no layer '0' with 12 channels"),
        (
            found,
            effpath.circuits(model, groups[0], reference=groups[1]),
            {},
            MismatchError,
            "stand-ins",
        ),
        (paths, effpath.extract(model, groups[1], theta=0.9, against="rest"), {}, MismatchError, "selection"),
        (counted[0], effpath.extract(model, groups[1]), {}, MismatchError, "contrast"),
        (found, effpath.circuits(model, groups[1], against=None), {}, MismatchError, "contrast"),
        (paths + effpath.extract(model, groups[1]), paths, {}, MismatchError, "one group"),
        (*(effpath.circuits(model, x, reference=x) for x in groups), {}, MismatchError, "means of different"),
        (
            *(effpath.circuits(model, groups[1], reference=each) for each in means),
            {},
            MismatchError,
            "by position",
        ),
        (paths[:-1], paths[1:], {"paired": True}, MismatchError, "ids 0 and 1"),
    ):
        with pytest.raises(error, match=words):
            effpath.differences(first, second, **options)


def test_means_of_the_same_samples_agree_and_each_checkpoint_has_its_own(model, groups):
    later, x = copy.deepcopy(model), groups[1]
    later[0].bias.data += 1
    first, again, changed = (
        effpath.circuits(net, x, target=0, reference=each)
        for net, each in ((model, x), (model, x.flip(0)), (later, x))
    )
    assert effpath.differences(first, again).p.min() > 0.9
    assert effpath.differences(first, changed, paired=True).difference.abs().max() > 1e-3


@pytest.mark.parametrize(
    ("explain", "sizes", "paired"),
    [
        (circuits_of, (1, 40), False),
        (paths_of, (40, 1), False),
        (paths_of, (3, 3), False),
        (paths_of, (5, 5), True),
    ],
)
def test_groups_that_are_too_small_for_a_test_get_a_note(model, groups, explain, sizes, paired):
    with pytest.warns(UserWarning, match="too small for a test"):
        table = effpath.differences(*(explain(model, x[:n]) for x, n in zip(groups, sizes)), paired=paired)
    assert "too small" in table.attrs["notes"][0]


def test_the_table_says_what_it_compares_and_of_which_classes(model, groups):
    paths = effpath.extract(model, groups[1], target=[0] * 10 + [2] * 30).annotate(class_names=list("abc"))
    told = effpath.differences(paths[:16], paths[16:]).head().attrs
    assert (told["samples"], told["classes"]) == ((16, 24), ({"a": 10, "c": 6}, {"c": 24}))
    assert "share" in told["compares"] and "Fisher" in told["test"] and "mixes of classes" in told["notes"][0]
    assert effpath.differences(paths[::2], paths[1::2]).attrs["notes"] == []
