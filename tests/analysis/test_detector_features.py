"""The detector's features, against their definitions written with dictionaries."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from tests.analysis.detection import digits


def units_of(path, layer, unit):
    """For each unit of a path: its contribution, and what it adds to a class's count."""
    found, synapses = defaultdict(lambda: [0.0, 0]), path.synapses(layer)
    for source, target, term in zip(
        *(a.tolist() for a in (synapses.source, synapses.target, synapses.contribution))
    ):
        entry = found[source if unit == "source" else (source, target)]
        entry[0] += abs(term)
        entry[1] += 1
    return found


def expected_features(paths, profiled):
    """By name, the default features of one sample, from its two paths and the paths that were counted."""
    groups = {
        "predicted class": [each for each in profiled if each.target == paths[0].target],
        "runner-up class": [each for each in profiled if each.target == paths[1].target],
        "all classes": profiled,
    }
    expected = {"predicted class has a class path": 1, "runner-up class has a class path": 1}
    for layer in paths[0].weighted_layers:
        for unit in ("synapse", "source"):
            for against, group in groups.items():
                counts = Counter()
                for each in group:
                    counts.update({key: added for key, (_, added) in units_of(each, layer, unit).items()})
                for rank, path in enumerate(paths, 1):
                    units, name = units_of(path, layer, unit), f"{layer}, rank {rank}: {unit}"
                    logs = [math.log((counts[key] + 0.1) / len(group)) for key in units]
                    weights = [weight for weight, _ in units.values()]
                    expected[f"{name} size"] = math.log(1 + len(units))
                    expected[f"{layer}, rank {rank}: synapse contribution"] = math.log(sum(weights))
                    expected[f"{name} likelihood, {against}"] = np.mean(logs)
                    expected[f"{name} weighted likelihood, {against}"] = np.average(logs, weights=weights)
                    rarity = sum(1 / (1 + counts[key]) for key in units)
                    expected[f"{name} rarity, {against}"] = math.log(0.1 + rarity)
    return expected


def test_features_follow_their_definitions_and_leave_a_profiled_sample_out():
    data = digits()
    profiled = effpath.extract(data.model, data.known[:80], theta=0.7)
    detector = effpath.Detector(data.model, effpath.ClassPaths.from_paths(profiled))
    x = torch.cat([data.known[:1], data.attacked[:1]])
    references = [list(profiled)[1:], list(profiled)]
    ranks = effpath.extract(data.model, x, theta=0.7, rank=(1, 2))
    for row, paths, reference in zip(detector.features(x), zip(*ranks), references):
        assert dict(zip(detector.feature_names, row)) == pytest.approx(
            expected_features(paths, reference), 1e-5
        )


@pytest.mark.parametrize("unit", ["synapse", "weight"])
@pytest.mark.parametrize(("measure", "name"), [("overlap", "overlap"), ("counts", "likelihood")])
def test_features_agree_with_the_class_paths_similarity(measure, name, unit):
    data = digits()
    detector = effpath.Detector(data.model, data.classes, measure=measure, unit=unit)
    x = torch.cat([data.known[:10], data.attacked[:10]])
    columns = dict(zip(detector.feature_names, detector.features(x).T))
    for rank, against in [(1, "predicted"), (2, "runner-up")]:
        paths = effpath.extract(data.model, x, theta=0.7, rank=rank)
        similarity = data.classes.similarity(paths, unit=unit, measure=name)
        found = [
            columns[f"{layer}, rank {rank}: {unit} {name}, {against} class"] for layer in similarity.layers
        ]
        np.testing.assert_allclose(np.transpose(found), similarity.values)


def test_a_weight_weighs_as_much_as_all_its_synapses():
    model = nn.Sequential(nn.Conv1d(1, 1, 2, bias=False), nn.Flatten(), nn.Linear(2, 2, bias=False))
    model[0].weight.data, model[2].weight.data = torch.ones(1, 1, 2), torch.tensor([[1.0, 1], [0, 0]])
    seen = effpath.extract(model, torch.tensor([[[1.0, 0, 0]]]), theta=1)  # uses the first weight only
    detector = effpath.Detector(model, effpath.ClassPaths.from_paths(seen), unit="weight", runner_up=False)
    found = dict(zip(detector.feature_names, detector.features(torch.tensor([[[1.0, 2, 4]]]))[0]))
    expected = ((1 + 2) * math.log(1.1) + (2 + 4) * math.log(0.1)) / 9
    assert found["0, rank 1: weight weighted likelihood, predicted class"] == pytest.approx(expected)


def test_weights_compare_across_image_sizes_and_synapses_do_not():
    data = digits()
    larger = nn.functional.interpolate(data.clean[:5], 12)
    detector = effpath.Detector(data.model, data.classes, unit="weight").fit(*data.fit)
    assert np.isfinite(detector.suspicion(larger)).all()
    with pytest.raises(effpath.MismatchError, match="Only weights and channels"):
        effpath.Detector(data.model, data.classes).features(larger)
