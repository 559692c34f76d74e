"""Groups of relevance paths, against the paths' own tables of neurons. Texts differ in length."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn

import effpath
from tests.helpers import Lambda

NEURONS = ["first.1", "second.1"]


@pytest.fixture(scope="module")
def model():
    def forward(self, ids):
        x = self.embed(ids)
        x = x + self.first(x)
        return self.head((x + self.second(x)).mean(1))

    torch.manual_seed(0)
    blocks = {
        name: nn.Sequential(nn.Linear(8, 60), nn.GELU(), nn.Linear(60, 8)) for name in ("first", "second")
    }
    return Lambda(forward, embed=nn.Embedding(20, 8), head=nn.Linear(8, 2), **blocks)


def texts(count, words):
    """Half of 4 tokens and half of 6, from a range of words."""
    return [torch.randint(*words, (count // 2, length)) for length in (4, 6)]


def paths_of(model, batches, target=0):
    select = effpath.Relevance(neurons=25)
    first, second = (effpath.extract(model, x, select=select, target=target, against="rest") for x in batches)
    return first + second


def effects(paths):
    """[sample, (layer, channel)]."""
    return pd.DataFrame([path.table().groupby(["layer", "unit"]).effect.sum() for path in paths]).fillna(0)


def raising(path):
    return set(path.table().query("effect > 0")[["layer", "unit"]].itertuples(index=False, name=None))


def test_differences_are_those_of_the_channels_summed_effects(model):
    first, second = paths_of(model, texts(20, (0, 6))), paths_of(model, texts(14, (4, 10)))
    table = effpath.differences(first, second).set_index(["layer", "unit"])
    a, b = (effects(each).reindex(columns=table.index, fill_value=0) for each in (first, second))
    assert set(table.index) == set(effects(first + second)) and (table["first"] < 0).any()
    np.testing.assert_allclose(table[["first", "second"]].T, [a.mean(), b.mean()], atol=1e-7)
    p = np.maximum(*(stats.ttest_ind(a, b, equal_var=each).pvalue for each in (True, False)))
    np.testing.assert_allclose(table.p, stats.false_discovery_control(p), rtol=1e-3)
    assert "effect" in table.attrs["compares"] and set(table.kind) == {"channel"}


def test_beside_a_class_path_only_the_neurons_that_raise_the_score_count(model):
    paths = paths_of(model, texts(20, (0, 10)))
    counted = effpath.ClassPaths.from_paths(paths)
    table = effpath.differences(counted[0], paths)
    assert not table.difference.any()
    shares = [np.mean([unit in raising(path) for path in paths]) for unit in zip(table.layer, table.unit)]
    np.testing.assert_allclose(table["second"], shares)
    ranked = effpath.importance(counted).query("importance > 0")
    assert dict(zip(zip(ranked.layer, ranked.unit), ranked.importance)) == dict(
        zip(zip(table.layer, table.unit), shares)
    )


def test_importance_is_the_mean_absolute_effect(model):
    paths = paths_of(model, texts(10, (0, 20)))
    table = effpath.importance(paths).set_index(["layer", "unit"]).importance
    assert len(table) == 120
    np.testing.assert_allclose(
        table, effects(paths).abs().mean().reindex(table.index, fill_value=0), atol=1e-7
    )


def test_texts_of_other_words_are_outliers_and_a_cluster(model):
    paths = paths_of(model, texts(54, (0, 3))) + paths_of(model, texts(12, (10, 12)))
    odd = np.arange(66) >= 54
    assert roc_auc_score(odd, effpath.outliers(paths)) > 0.98
    assert effpath.clusters(paths).tolist() == odd.tolist()
    with pytest.raises(ValueError, match="no layer with weights"):
        effpath.outliers(paths, unit="weight")


def test_clusters_tell_the_same_neurons_with_opposite_effects_apart(model):
    x = texts(20, (0, 2))
    paths = paths_of(model, x, 0) + paths_of(model, x, 1)[:15]
    assert effpath.clusters(paths, ["all"] * 35).tolist() == [0] * 20 + [1] * 15


def test_class_paths_their_floor_and_the_overlap_of_samples(model):
    groups = [paths_of(model, texts(16, (0, 8)), target) for target in (0, 1)]
    classes = effpath.ClassPaths.from_paths(groups[0] + groups[1])
    one, other = (set().union(*map(raising, each)) for each in groups)
    found = effpath.compare(classes)
    assert found.unit == "channel" and found.layers.layer.tolist() == NEURONS and found.pairs.differ[0]
    assert found.mean == classes.jaccard()[0, 1] == pytest.approx(len(one & other) / len(one | other))
    sets = [raising(path) for path in groups[0]]
    without_itself = [
        len(own & set().union(*sets[:i], *sets[i + 1 :])) / len(own) for i, own in enumerate(sets)
    ]
    np.testing.assert_allclose(classes.similarity(groups[0]).overall, without_itself)
    assert effpath.compare(classes, groups[0]).mean == pytest.approx(np.mean(without_itself))


@pytest.mark.parametrize(
    ("changed", "seen", "words"),
    [
        ("embed", "first.1", "anywhere before it"),
        ("first.0", "first.1", "anywhere before it"),
        ("first.2", "second.1", "between first.1 and there"),
        ("head", "score", "between second.1 and there"),
    ],
)
def test_checkpoints_part_at_the_next_layer_of_neurons(model, changed, seen, words):
    later, x = copy.deepcopy(model), texts(10, (0, 20))
    later.get_submodule(changed).weight.data *= 1.02
    first, second = paths_of(model, x), paths_of(later, x)
    found = effpath.compare(first, second)
    assert (found.first_layer, found.unit, found.unseen) == (seen, "neuron", ()) and words in found.verdict
    with pytest.raises(ValueError, match="no synapses"):
        effpath.compare(first, second, unit="synapse")
