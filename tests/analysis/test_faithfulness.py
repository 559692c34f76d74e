"""Faithfulness curves, against replacing each ranking's first channels with plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import effpath
from effpath.core.errors import NonFiniteError
from tests.effects.models import convnet, hooked, images, log_odds, outputs, tokens, transformer
from tests.helpers import golden


def by_hand(model, x, many, layers, merit, count, keep):
    first = torch.tensor(merit).argsort(1, descending=True).argsort(1) < count
    means = {
        k: v.mean((0, *range(2, v.ndim)), keepdim=True) for k, v in outputs(model, many, layers)[0].items()
    }
    masks = dict(zip(layers, first.split([means[name].shape[1] for name in layers], 1)))

    def edit(name):
        return lambda out: out.where(masks[name].view(len(x), *means[name].shape[1:]) == keep, means[name])

    return hooked(model, x, {name: edit(name) for name in layers}).detach()


def test_the_curves_and_the_wrong_class_control():
    model, x, many = convnet(), images(6), images(9)
    found = effpath.circuits(model, x, reference=many, against="runner-up", edges=False)
    result = effpath.faithfulness(model, x, found, shares=(0.1, 0.5), batch_size=4)
    assert result.counts.tolist() == [3, 16] and result.score == pytest.approx(found.scores.mean())
    target, rival = model(x).topk(2).indices.T
    for keep, curves in enumerate((result.replaced, result.kept)):
        for ranking, merit, aimed in (("ranked", found.array, target), ("wrong class", -found.array, rival)):
            for number, count in enumerate((3, 16)):
                after = by_hand(model, x, many, found.layers, merit, count, keep)
                measures = (
                    after[range(6), target] - after[range(6), rival],
                    after.argmax(1) != target,
                    after.argmax(1) == aimed,
                )
                expected = [float(each.double().mean()) for each in measures]
                assert [each[number] for each in curves[ranking]] == pytest.approx(expected)
    assert (
        len(pd.DataFrame(result.table())) == 12
        and len(result.plot().data) == 12
        and "wrong class" in repr(result)
    )


def test_class_paths_rank_channels_by_their_counts():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    x = torch.randn(300, 4).double() * 3
    paths = effpath.extract(model, x, theta=0.9, against="rest")
    classes, counts = effpath.ClassPaths.from_paths(paths), np.zeros((2, 8))
    for path in paths:
        counts[path.target, path.channels("0")] += 1
    assert all(row[-2] != row[-3] for row in np.sort(counts))
    result = effpath.faithfulness(model, x, classes, reference=x, shares=[0.25])
    for ranking, rows in (("ranked", paths.targets), ("wrong class", 1 - paths.targets)):
        expected = log_odds(by_hand(model, x, x, ["0"], counts[rows], 2, False), paths.targets).mean()
        assert result.replaced[ranking].score[0] == pytest.approx(float(expected))


def test_a_path_ranks_channels_by_the_flow_through_them():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).double(), torch.randn(6, 4).double()
    paths = effpath.extract(model, x, theta=1, against="runner-up")
    target, rival = model(x).topk(2).indices.T
    terms = (model[:2](x) * (model[2].weight[target] - model[2].weight[rival])).detach()
    after = by_hand(model, x, x, ["0"], terms.numpy(), 1, False)
    result = effpath.faithfulness(model, x, paths, reference=x, shares=[1 / 8])
    assert result.replaced["ranked"].score[0] == pytest.approx(
        float((after[range(6), target] - after[range(6), rival]).mean())
    )


@pytest.mark.parametrize("kind", ["circuits", "class circuits", "one circuit", "paths", "one class path"])
def test_a_trained_networks_ranking_beats_the_controls(kind):
    model, x, _ = golden("lenet")
    labels = model(x).argmax(1)
    circuits, paths = (
        effpath.circuits(model, x, reference=x, edges=False),
        effpath.extract(model, x, against="rest"),
    )
    rows = np.arange(len(x)) if "one" not in kind else (labels == labels.mode().values).numpy()
    found = {
        "circuits": circuits,
        "class circuits": circuits.mean("target"),
        "one circuit": circuits[rows].mean(),
        "paths": paths,
        "one class path": effpath.ClassPaths.from_paths(paths)[int(labels.mode().values)],
    }[kind]
    curves = effpath.faithfulness(model, x[rows], found, reference=x, against="rest", shares=[0.1]).replaced
    assert curves["ranked"].score[0] < curves["random"].score[0] - 2
    if "circuit" in kind:  # the paths to any two classes run through the same strong channels
        assert curves["ranked"].score[0] < curves["wrong class"].score[0]


def test_a_sample_that_is_nan_to_begin_with_is_refused():
    model, x, y = convnet(), images(6), torch.arange(6) % 2
    classes = effpath.circuits(model, x, target=y, mean="target")
    x[3, 0, 0, 0] = torch.nan
    with pytest.raises(NonFiniteError, match="Sample 3"):
        effpath.faithfulness(model, x, classes, target=y, shares=[0.5], batch_size=2)


@pytest.mark.parametrize("explain", ["circuits", "extract"])
def test_shuffled_samples_get_a_warning_and_noisy_ones_none(explain, recwarn):
    model, x = convnet(), images()
    found = getattr(effpath, explain)(model, x)
    for same in (x, x + 0.01):
        effpath.faithfulness(model, same, found, shares=0.5, batch_size=2)
    assert not recwarn
    with pytest.warns(UserWarning, match="0 was found for sample 2 of x"):
        effpath.faithfulness(model, x.flip(0), found, shares=0.5, batch_size=2)


def test_an_explanation_from_other_weights_gets_a_warning():
    model, x = convnet(), images()
    found = effpath.circuits(model, x, edges=False)
    next(model.parameters()).data *= 2
    with pytest.warns(UserWarning, match="another model. They differ in model weights"):
        effpath.faithfulness(model, x, found, shares=0.5)


def test_heads_alone_and_all_of_them():
    model, x, other = transformer(), tokens(), tokens()
    found = effpath.circuits(model, x, baseline=other, edges=False)
    names = [f"blocks.{n}.attention.heads" for n in range(2)]
    edits = {name: lambda _, each=each: each for name, each in outputs(model, other, names)[0].items()}
    expected = log_odds(hooked(model, x, edits).detach(), found.targets).mean()
    for explanation in (found, effpath.extract(model, x, against="rest")):
        result = effpath.faithfulness(model, x, explanation, baseline=other, unit="head", shares=[1])
        assert (result.units, result.unit) == (8, "head")
        assert result.replaced["random"].score[0] == pytest.approx(float(expected))
        assert result.kept["ranked"].score[0] == pytest.approx(result.score)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"shares": [5]}, ValueError, "shares must"),
        ({"unit": "head"}, ValueError, "no heads"),
        ({"layers": "nothing"}, KeyError, "no layer"),
        ({"x": images(2)}, ValueError, "3 circuits or paths for 2"),
        ({"x": images(4)}, ValueError, "3 circuits or paths for"),
        ({"found": "circuits.h5"}, TypeError, "not str"),
    ],
)
def test_bad_arguments(options, error, words):
    model, x = convnet(), images()
    with pytest.raises(error, match=words):
        effpath.faithfulness(
            **{"model": model, "x": x, "found": effpath.circuits(model, x, edges=False)} | options
        )
