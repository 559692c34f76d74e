"""Ranking for a few classes puts first the channels that only those classes use."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.analysis.editing.switching import switch_off
from effpath.analysis.groups.importance import importance


@pytest.fixture(scope="module")
def specialists():
    """Channels 2c and 2c + 1 fire for class c alone, and make its score."""
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 4, bias=False))
    model[0].weight.data = torch.eye(4).repeat_interleave(2, 0)
    model[2].weight.data = model[0].weight.data.T.clone()
    labels = torch.tensor([0, 0, 0, 1, 2, 2])
    return model, (torch.eye(4)[labels] * 2 - 1) * torch.arange(1, 7)[:, None], labels


@pytest.fixture(params=["paths", "class paths", "circuits", "class circuits"])
def found(request, specialists):
    model, x, _ = specialists
    if "paths" in request.param:
        paths = effpath.extract(model, x, theta=1).annotate(class_names=list("abcd"))
        return paths if request.param == "paths" else effpath.ClassPaths.from_paths(paths)
    return effpath.circuits(
        model, x, class_names=list("abcd"), mean="target" if "class" in request.param else None
    )


def test_pruning_by_the_table_keeps_the_chosen_classes(specialists, found):
    model, x, labels = specialists
    table = importance(found, [0, "c"])
    assert sorted(table.unit[:4]) == [0, 1, 4, 5] and list(table.importance > 0) == [True] * 4 + [False] * 4
    pruned = switch_off(model, x, table.tail(4))
    assert pruned(x)[labels != 1].equal(model(x)[labels != 1]) and not pruned(x)[labels == 1].any()
    assert sorted(importance(found).unit[6:]) == [6, 7]


def test_each_class_counts_alike_whatever_its_size(specialists):
    model, x, _ = specialists
    effects = importance(effpath.circuits(model, x), [0, 1]).sort_values("unit").importance
    np.testing.assert_allclose(effects, np.array([2, 2, 4, 4, 0, 0, 0, 0]) / 2)


@pytest.mark.parametrize("classes", [[3], [0, "e"], []])
def test_a_class_without_samples_is_refused(found, classes):
    with pytest.raises((ValueError, KeyError), match=r"no |at least one"):
        importance(found, classes)


@pytest.mark.parametrize("given", [np.int64(2), torch.tensor(2), np.array([2]), [torch.tensor(2)], "c", {2}])
def test_a_class_is_taken_in_any_form(found, given):
    assert importance(found, given).equals(importance(found, [2]))


def test_memory_does_not_grow_with_the_classes():
    model = nn.Sequential(nn.Linear(4, 2000), nn.ReLU(), nn.Linear(2000, 100))
    classes = effpath.ClassPaths.from_paths(
        effpath.extract(model, torch.randn(100, 4), target=torch.arange(100)), units=["channel"]
    )
    peaks = []
    for count in (100, 5, 100):
        tracemalloc.start()
        importance(classes, range(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]
