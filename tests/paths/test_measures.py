"""Counts, set operations and measures, against Python's sets and counters."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from tests.helpers import golden, pairs

UNITS = ["synapse", "weight", "neuron", "channel"]


def units(path, layer, unit):
    """A layer's units, worked out from its neurons and synapses alone."""
    if unit == "synapse":
        return set(pairs(path, layer))
    if unit == "weight":
        return set(path.weights(layer).tolist())
    plane = math.prod(path.shape(layer)[1:]) if unit == "channel" else 1
    return {index // plane for index in path.neurons(layer).tolist()}


def overall(path, unit):
    if unit == "channel":  # two paths can share a channel and none of its neurons
        return {(layer, each) for layer in path.weighted_layers for each in path.channels(layer).tolist()}
    return {(layer, each) for layer in path.weighted_layers for each in units(path, layer, unit)}


@pytest.fixture(scope="module")
def paths():
    model, x, _ = golden("residual")
    return effpath.extract(model, x, theta=0.3, batch_size=5)


GROUPS = [i % 3 for i in range(12)]


@pytest.fixture(scope="module")
def classes(paths):
    return effpath.ClassPaths.from_paths(paths[:12], GROUPS)


@pytest.mark.parametrize("unit", UNITS)
def test_counts(paths, classes, unit):
    for layer in paths[0].weighted_layers if unit == "weight" else paths[0].layers:
        if unit == "synapse" and layer.endswith("add"):
            continue  # two operands share each (source, target)
        expected = Counter(each for path in paths[1:12:3] for each in units(path, layer, unit))
        listed = (
            pairs(classes[1], layer) if unit == "synapse" else getattr(classes[1], f"{unit}s")(layer).tolist()
        )
        assert dict(zip(listed, classes[1].counts(layer, unit=unit).tolist())) == expected


@pytest.mark.parametrize("unit", UNITS)
def test_set_operations_and_jaccard(paths, classes, unit):
    for a, b in [(paths[0], paths[13]), (classes[0], classes[1]), (paths[14], classes[2])]:
        first, second = overall(a, unit), overall(b, unit)
        assert [overall(each, unit) for each in (a | b, a & b, a - b)] == [
            first | second,
            first & second,
            first - second,
        ]
        assert a.jaccard(b, unit=unit) == pytest.approx(len(first & second) / len(first | second))
    for layer in (None, "stem.0"):
        sets = [
            overall(each, unit) if layer is None else units(each, layer, unit) for each in classes.values()
        ]
        expected = [[len(a & b) / len(a | b) for b in sets] for a in sets]
        np.testing.assert_allclose(classes.jaccard(unit=unit, layer=layer), expected)
    assert overall(classes.union(), unit) == set().union(*(overall(path, unit) for path in paths[:12]))


def test_jaccard_of_many_classes_and_of_two_sets():
    model, x = nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 2)), torch.randn(60, 6)
    wide, narrow = (effpath.extract(model, x, theta=theta) for theta in (1, 0.5))
    many, few = (
        effpath.ClassPaths.from_paths(wide, range(60)),
        effpath.ClassPaths.from_paths(narrow[:2], "ab"),
    )
    np.testing.assert_allclose(many.jaccard(few), [[a.jaccard(b) for b in narrow[:2]] for a in wide])


@pytest.mark.parametrize("unit", UNITS)
def test_similarity_leaves_out_a_samples_own_counts(paths, classes, unit):
    against = [0] * 16
    overlap = classes.similarity(paths, unit=unit, against=against)
    likelihood = classes.similarity(list(paths), unit=unit, measure="likelihood", against=0)
    for i, path in enumerate(paths):
        others = [paths[j] for j in range(0, 12, 3) if j != i]
        shared = 0
        for column, layer in enumerate(overlap.layers):
            counts = Counter(each for other in others for each in units(other, layer, unit))
            mine = [counts[each] for each in units(path, layer, unit)]
            expected = (
                [np.mean(np.array(mine) > 0), np.mean(np.log((np.array(mine) + 0.1) / len(others)))]
                if mine
                else [np.nan] * 2
            )
            np.testing.assert_allclose([overlap.values[i, column], likelihood.values[i, column]], expected)
            assert overlap.sizes[i, column] == len(mine)
            shared += np.count_nonzero(mine)
        assert overlap.overall[i] == pytest.approx(shared / len(overall(path, unit)))
    assert np.isnan(overlap.values).any(), "some layer should be empty"


def test_density_counts_only_synapses_that_exist():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, groups=2, bias=False), nn.Flatten(), nn.Linear(36, 2, bias=False)
    )
    for parameter in model.parameters():
        parameter.data.fill_(1)
    (path,) = effpath.extract(model, torch.ones(1, 2, 3, 3), theta=1)
    assert path.size(layer="0") == 4 * 49 and path.density(layer="0") == 1
    assert path.density() == (4 * 49 + 36) / (4 * 49 + 72)
    assert [path.density(unit=unit) for unit in UNITS[1:]] == [72 / 108, 37 / 38, 5 / 6]


def test_sparse_arrays_hold_contributions_and_counts(paths, classes):
    model, _, _ = golden("residual")
    path, table = paths[0], paths[0].to_sparse("fc").toarray()
    expected = np.zeros((10, 16), np.float32)
    expected[path.target, path.neurons("pool")] = path.activations("pool")
    np.testing.assert_allclose(table, expected * model.fc.weight.detach().numpy(), rtol=1e-6)
    assert (
        classes[0].to_sparse("stem.0") != sum((p.to_sparse("stem.0") != 0).astype(int) for p in paths[:12:3])
    ).nnz == 0
    assert sum(path.to_sparse("blocks.0.add", operand=i).nnz for i in (0, 1)) == len(
        path.synapses("blocks.0.add")
    )


def test_different_layers_or_shapes_are_refused_by_name(paths, classes):
    model, x, _ = golden("residual")
    (smaller,), (other,) = (
        effpath.extract(model, x[:1, :, :20], theta=0.3),
        effpath.extract(golden("lenet")[0], x[:1]),
    )
    for compare in (
        lambda p: paths[0].jaccard(p),
        lambda p: classes.similarity(p, against=0),
        lambda p: paths[0] | p,
    ):
        with pytest.raises(
            effpath.MismatchError, match=r"output shape of layer.*\(.*28, 28\) against \(.*20, 28\)"
        ):
            compare(smaller)
        with pytest.raises(effpath.MismatchError, match="no layer 'stem.0'"):
            compare(other)
    assert 0 < smaller.jaccard(paths[0], unit="weight") < 1
    mixed = effpath.ClassPaths.from_paths([smaller, paths[0]], "aa", units=("weight", "channel"))
    assert overall(mixed["a"], "weight") == overall(smaller, "weight") | overall(paths[0], "weight")
    with pytest.raises(effpath.NotRecordedError, match="Add 'synapse' to units="):
        mixed.jaccard()


def test_shards_merge_exactly_and_mismatches_do_not(paths, classes, tmp_path):
    first, second = (
        effpath.ClassPaths.from_paths(paths[part], GROUPS[part]) for part in (slice(2), slice(2, 12))
    )
    assert first.merge(second) == classes == second.merge(first, out=tmp_path / "all.h5")
    model, x, _ = golden("residual")
    with pytest.raises(effpath.MismatchError, match=r"selection.*0\.3.*0\.9"):
        first.merge(effpath.ClassPaths.from_paths(effpath.extract(model, x, theta=0.9)))
    model.fc.bias.data[0] += 1e-6
    with pytest.raises(effpath.MismatchError, match="model weights"):
        first.merge(effpath.ClassPaths.from_paths(effpath.extract(model, x, theta=0.3)))
