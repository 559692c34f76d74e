"""What does not belong together is not joined in silence."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import effpath
from effpath.paths.compatibility import MODEL, check_pairs, mismatches

pytestmark = pytest.mark.filterwarnings("ignore:.*(near tie|more than one of the merged)")


def mlp(activation):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), activation, nn.Linear(16, 3))


def recorded(model, x):
    with effpath.record(model, paths=True) as run:
        model(x)
    return run


@pytest.mark.parametrize("other", [nn.Tanh(), nn.LeakyReLU(0.2)])
def test_the_same_weights_in_another_architecture_are_another_model(other, tmp_path):
    x, models = torch.randn(20, 8), [mlp(nn.LeakyReLU(0.1)), mlp(other)]
    effpath.ClassPaths.from_paths(effpath.extract(models[0], x)).save(tmp_path / "first.h5")
    run = recorded(models[1], x)
    with effpath.load(tmp_path / "first.h5") as first:
        for paths in (effpath.extract(models[1], x), run.paths, effpath.extract(run)):
            with pytest.raises(effpath.MismatchError, match="architecture"):
                first.merge(effpath.ClassPaths.from_paths(paths))
    circuits = [effpath.circuits(each, x) for each in models]
    with pytest.raises(effpath.MismatchError, match="architecture"):
        (circuits[0] + circuits[1]).mean()
    assert mismatches(*circuits, ignore=MODEL) == []


def test_what_changes_no_answer_and_what_a_file_lacks_still_merge():
    x = torch.randn(20, 8)
    first, second = (
        effpath.extract(mlp(nn.Sequential(nn.ReLU(inplace=rate > 0), nn.Dropout(rate))), x)
        for rate in (0, 0.5)
    )
    older = effpath.SamplePaths(
        replace(b, origin=replace(b.origin, architecture=None)) for b in first.batches
    )
    merged = effpath.ClassPaths.from_paths(older).merge(*map(effpath.ClassPaths.from_paths, (first, second)))
    assert merged.samples.sum() == 60
    assert merged.header.origin.architecture == first.origins[0].architecture is not None


def test_shifted_ids_are_no_pairs():
    found = effpath.circuits(mlp(nn.ReLU()), torch.randn(6, 8))
    check_pairs(found[:3], found[3:])
    with pytest.raises(effpath.MismatchError, match="pair 1 has the ids 1 and 2"):
        check_pairs(found[[0, 1, 3]], found[[0, 2, 3]])


@pytest.mark.parametrize("form", ["circuit", "importance", "differences", "path"])
def test_units_from_other_weights_get_a_warning(form):
    model, x = mlp(nn.ReLU()), torch.randn(20, 8)
    found, other = effpath.circuits(model, x), copy.deepcopy(model)
    other[0].weight.data *= -1
    units = {
        "circuit": lambda: found[0].top(2),
        "importance": lambda: effpath.importance(found).tail(2),
        "differences": lambda: effpath.differences(found[:10], found[10:]).head(2),
        "path": lambda: effpath.extract(model, x, select=effpath.Relevance(neurons=4))[0],
    }[form]()
    for function in (effpath.switch_off, effpath.patch):
        with pytest.warns(UserWarning, match="other weights"):
            function(other, x, units)
        with warnings.catch_warnings(action="error"):
            function(model, x, units)


def test_samples_are_scored_against_classes_of_other_settings_only_with_a_warning():
    model, x = mlp(nn.ReLU()), torch.randn(20, 8)
    classes = effpath.ClassPaths.from_paths(effpath.extract(model, x, theta=0.5))
    with pytest.warns(UserWarning, match="selection"):
        classes.similarity(effpath.extract(model, x, theta=0.9))
