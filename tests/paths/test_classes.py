"""What class paths take their groups for, what they merge with, and the graphs of their set operations."""

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath import ClassPaths

NAMES = ["cat", "dog", "bird"]


@pytest.fixture(scope="module")
def example():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), 3 * torch.randn(60, 8)


@pytest.fixture(scope="module")
def paths(example):
    return effpath.extract(*example).annotate(class_names=NAMES)


def test_numbers_are_named_after_classes_only_if_they_are_classes(paths, tmp_path):
    numbers = np.arange(60) % 3
    ClassPaths.from_paths(paths, numbers).save(tmp_path / "folds.h5")
    assert effpath.load(tmp_path / "folds.h5").names == ["0", "1", "2"]
    assert ClassPaths.from_paths(paths.annotate(labels=numbers), numbers).names == NAMES
    assert ClassPaths.from_paths(paths, paths.targets).names == ClassPaths.from_paths(paths).names == NAMES


@pytest.mark.parametrize("groups", [dict.fromkeys(range(60), "a"), set(range(60)), 1], ids=type)
def test_groups_must_be_a_list_in_order(paths, groups):
    with pytest.raises(TypeError, match="one group for each path"):
        ClassPaths.from_paths(paths, groups)


def test_a_mask_is_not_read_as_classes(paths):
    mask = np.arange(60) < 30
    with pytest.raises(KeyError, match="True"):
        ClassPaths.from_paths(paths).similarity(paths, against=mask)
    assert ClassPaths.from_paths(paths, mask)[True].samples == 30


def test_merge_refuses_what_does_not_belong_together(example, paths):
    model, x = example
    first = ClassPaths.from_paths(paths[:30])
    for difference, other in {
        "name of class 0": ClassPaths.from_paths(paths[30:].annotate(class_names=["dog", "cat", "bird"])),
        "rank": ClassPaths.from_paths(effpath.extract(model, x[30:], rank=2)),
        "number of classes": ClassPaths.from_paths(effpath.extract(model, x[30:], scores=lambda z: z[:, :2])),
        "their groups": ClassPaths.from_paths(paths[30:], [0, 1] * 15),
    }.items():
        with pytest.raises(effpath.MismatchError, match=difference):
            first.merge(other)
    with pytest.raises(TypeError, match="not a list"):
        first.merge([first])
    with pytest.warns(UserWarning, match="^5 samples are in more than one"):
        first.merge(ClassPaths.from_paths(paths[25:]))


@pytest.mark.parametrize("counted", [None, +1, -1])
@pytest.mark.parametrize("asked", [None, +1, -1])
def test_a_sample_is_left_out_of_the_counts_where_its_own_path_is_in_them(example, counted, asked):
    model, x = example
    x, targets = x[model(x)[:, 0].argsort()[[0, 1, 2, 3, -4, -3, -2, -1]]], [0] * 8
    assert len(model(x)[:, 0].sign().unique()) == 2
    members, scored = (effpath.extract(model, x, target=targets, direction=each) for each in (counted, asked))
    found = ClassPaths.from_paths(members).similarity(scored, measure="likelihood").values[:, 0]
    for row, path in enumerate(scored):
        others = [set(each.weights("0")) for each in members if each != path]
        counts = np.array([sum(weight in each for each in others) for weight in path.weights("0")])
        expected = np.log((counts + 0.1) / len(others)).mean() if len(counts) else np.nan
        assert found[row] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("operation", ["intersection", "difference"])
def test_the_graph_of_a_set_operation_shows_all_its_synapses(paths, operation):
    classes = ClassPaths.from_paths(paths)
    result = getattr(classes[1], operation)(classes[2])
    source_of = dict(zip(result.layers[1:], result.layers))
    expected = {
        (f"{source_of[layer]}:{source}", f"{layer}:{target}")
        for layer in source_of
        for source, target in zip(result.synapses(layer).source, result.synapses(layer).target)
    }
    assert expected and set(result.to_networkx(level="neuron").edges) == expected
    assert set(result.to_networkx(level="channel").edges) == expected, "each neuron is a channel here"
    by_layer = {(source.split(":")[0], target.split(":")[0]) for source, target in expected}
    assert set(result.to_networkx(level="layer").edges) == by_layer


def test_a_difference_without_synapses_draws_layers_from_its_channels(paths):
    classes = ClassPaths.from_paths(paths, units=["channel"])
    graphs = [(classes[1] - classes[2]).to_networkx(level=level) for level in ("channel", "layer")]
    by_layer = {(source.split(":")[0], target.split(":")[0]) for source, target in graphs[0].edges}
    assert by_layer and set(graphs[1].edges) == by_layer
