"""Outliers and clusters, in a model that reaches class 0 by two routes."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import effpath


@pytest.fixture(scope="module")
def model():
    """Each half of the input feeds its own half of the hidden layer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 24, bias=False), nn.ReLU(), nn.Linear(24, 2, bias=False))
    model[0].weight.data = torch.block_diag(torch.rand(12, 8), torch.rand(12, 8))
    model[2].weight.data = torch.stack([torch.rand(24), -torch.rand(24)])
    return model


def samples(count, share):
    """Inputs of which the last `share` take the second route, and which those are."""
    odd = torch.arange(count) >= count * (1 - share)
    strong = odd[:, None] == (torch.arange(16) >= 8)
    return torch.rand(count, 16) * torch.where(strong, 1, 0.1), odd.numpy()


@pytest.fixture(params=["paths", "circuits"])
def explain(request, model):
    if request.param == "paths":
        return lambda x, target=0: effpath.extract(model, x, target=target, against="rest", batch_size=64)
    return lambda x, target=0: effpath.circuits(model, x, target=target, edges=False)


@pytest.mark.parametrize("share", [0.02, 0.25])
def test_the_samples_of_the_other_route_stand_out(explain, share):
    x, odd = samples(100, share)
    found = effpath.outliers(explain(x))
    assert roc_auc_score(odd, found) == 1
    assert np.median(found) == pytest.approx(0, abs=0.3) and found[odd].min() > 3


def test_a_tight_minority_does_not_pass_for_the_core(model):
    """The usual samples each use a few of 12 inputs. The odd ones are near copies, and share two with them."""
    random = torch.Generator().manual_seed(0)
    x, odd = torch.zeros(200, 16), np.arange(200) < 50
    x[:, :12] = torch.rand(200, 12, generator=random) ** 4
    x[:50] = x[:50] / 20 + torch.eye(16)[[0, 1, 14, 15]].sum(0)
    found, order = (
        effpath.circuits(model, x, target=0, edges=False),
        np.random.default_rng(0).permutation(200),
    )
    assert roc_auc_score(odd, effpath.outliers(found)) > 0.9
    np.testing.assert_allclose(effpath.outliers(found)[order], effpath.outliers(found[order]), atol=1e-3)


def test_a_sample_is_compared_with_its_own_group_alone_in_any_order(explain):
    (x, _), targets = samples(60, 0.1), np.arange(60) % 2
    found = explain(x, targets)
    together, order = effpath.outliers(found), np.random.default_rng(0).permutation(60)
    np.testing.assert_allclose(together[::2], effpath.outliers(found[::2]), atol=1e-5)
    np.testing.assert_allclose(together[order], effpath.outliers(list(found[order])), atol=1e-4)
    named = effpath.outliers(found, ["a"] * 30 + ["b"] * 30)
    np.testing.assert_allclose(named[30:], effpath.outliers(found[30:], [7] * 30), atol=1e-5)


def test_paths_against_the_definition(model):
    paths = effpath.extract(model, samples(12, 0.2)[0], target=0, against="rest")
    sets = [{(layer, each) for layer in "02" for each in path.weights(layer)} for path in paths]
    core = set(range(12))
    for _ in range(4):
        others = [[sets[j] for j in core - {i}] for i in range(12)]
        roots = [sum(np.mean([w in o for o in rest]) ** 0.5 for w in own) for own, rest in zip(sets, others)]
        oddness = -np.array(roots) / np.array(list(map(len, sets))) ** 0.8
        core = set(np.argsort(oddness)[:9].tolist())
    deviation = oddness - np.median(oddness)
    np.testing.assert_allclose(effpath.outliers(paths), deviation / np.median(np.abs(deviation)), atol=1e-5)


def test_clusters_are_the_routes_and_the_largest_is_0(explain):
    x, odd = samples(80, 0.25)
    assert effpath.clusters(explain(x.flip(0))).tolist() == odd[::-1].tolist()
    sizes = np.bincount(effpath.clusters(explain(x), count=3, layers=["0"]))
    assert len(sizes) == 3 and sizes.tolist() == sorted(sizes, reverse=True)


@pytest.mark.filterwarnings("error", "ignore:.* paths (end before|explain a near tie)")
def test_classes_that_are_tiny_uniform_or_silent(explain):
    x = samples(3, 0.5)[0]
    found = explain(x, [0, 0, 1])
    assert np.isnan(effpath.outliers(found)).tolist() == [False, False, True]
    assert effpath.clusters(found, count=5).tolist() in ([0, 1, 0], [1, 0, 0])
    for same in (explain(x[:1].repeat(12, 1)), explain(torch.zeros(12, 16))):
        assert not effpath.outliers(same).any() and not effpath.clusters(same).any()
    assert effpath.outliers(explain(torch.cat([x[:1].repeat(30, 1), x[2:]]))).argmax() == 30


def test_refusals(explain):
    found = explain(samples(4, 0)[0])
    with pytest.raises(ValueError, match="2 groups for 4"):
        effpath.outliers(found, [0, 1])
    with pytest.raises(ValueError, match="no samples"):
        effpath.outliers(found[:0])
    with pytest.raises(ValueError, match="1 or more"):
        effpath.clusters(found, count=0)


def test_clusters_tell_opposite_effects_apart():
    x = torch.randn(60, 4) * 0.1 + torch.tensor([0.5] * 31 + [-0.5] * 29)[:, None]
    found = effpath.circuits(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), x, target=0, reference=x)
    assert effpath.clusters(found).tolist() == [0] * 31 + [1] * 29


def test_paths_of_other_settings_or_weights_are_not_pooled_in_silence(model):
    x, later = samples(6, 0)[0], copy.deepcopy(model)
    later[0].weight.data += 0.1
    with pytest.raises(effpath.MismatchError, match="selection"):
        effpath.outliers(effpath.extract(model, x) + effpath.extract(model, x, theta=0.9))
    with pytest.warns(UserWarning, match="different weights"):
        effpath.clusters(effpath.extract(model, x) + effpath.extract(later, x))
