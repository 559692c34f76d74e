"""The variants of the method."""

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.capture.running import ModelInputs, evaluating, traced
from tests.helpers import Lambda, golden, pairs


def above(inputs, layer, neurons, directions, threshold):
    terms = (layer.weight * inputs).detach()
    return [
        (s, t) for t, d in zip(neurons, directions) for s in range(len(inputs)) if d * terms[t, s] > threshold
    ]


def test_absolute_takes_every_term_above_its_threshold(device):
    model, x = nn.Sequential(nn.Linear(40, 50), nn.Tanh(), nn.Linear(50, 3)), torch.randn(6, 40)
    hidden, logits = model[:2](x), model(x)
    for i, path in enumerate(effpath.extract(model.to(device), x, select=effpath.Absolute(0.05))):
        model.cpu()
        last = above(hidden[i], model[2], [path.target], [logits[i, path.target].sign()], 0.05)
        sources = [source for source, _ in last]
        assert pairs(path, "2") == last != []
        assert pairs(path, "0") == above(x[i], model[0], sources, hidden[i, sources].sign(), 0.05)


def test_forward_selection_ignores_later_layers(device):
    model, x, _ = golden("lenet")
    expected = [(each > 0.8).flatten().nonzero()[:, 0].tolist() for each in model.conv1(x)]
    for _ in range(2):
        paths = effpath.extract(model.to(device), x, select=effpath.Forward(0.8))
        assert [path.neurons("conv1").tolist() for path in paths] == expected
        assert all(
            np.unique(path.synapses("conv1").target).tolist() == mine for path, mine in zip(paths, expected)
        )
        model.conv2.weight.data.normal_()


def test_hybrid_chooses_by_layer():
    model, x, _ = golden("lenet")
    select = effpath.Hybrid({"fc*": effpath.Cumulative(0.9), "conv1": effpath.Absolute(1e9)})
    for path, wide in zip(effpath.extract(model, x, select=select), effpath.extract(model, x, theta=0.9)):
        assert pairs(path, "fc1") == pairs(wide, "fc1") and set(pairs(path, "conv2")) < set(
            pairs(wide, "conv2")
        )
        assert len(path.neurons("conv1")) and not pairs(path, "conv1")
    with pytest.raises(KeyError, match="'conv2'"):
        effpath.extract(model, x, select=effpath.Hybrid({"cnv2": effpath.Absolute(1)}))


@pytest.mark.parametrize("count", [1, 2, 4, 9, 50])
def test_last_layers_are_the_end_of_the_whole_path(count):
    model, x, _ = golden("residual")
    for short, whole in zip(
        effpath.extract(model, x, select=effpath.LastLayers(count)), effpath.extract(model, x)
    ):
        assert short.weighted_layers == whole.weighted_layers[-count:]
        assert all(pairs(short, layer) == pairs(whole, layer) for layer in short.weighted_layers)
        assert len(short.to_networkx(level="layer")) > 1


def test_last_layers_hold_nothing_of_earlier_ones():
    model, x, _ = golden("residual")
    with evaluating(model):
        steps = traced(model, ModelInputs.of(x), window=2)[0].trace.steps
    held = {step.name for step in steps if step.output.data is not None and step.name}
    assert held == {"blocks.1.relu#2", "blocks.2.relu", "blocks.2.conv2", "blocks.2.relu#2", "pool", "fc"}


def test_last_layers_with_another_head_after_the_scores():
    layers = {name: nn.Linear(5, 5) for name in "abcd"}
    model, x = Lambda(lambda m, x: (y := m.b(m.a(x)), m.d(m.c(y))), **layers), torch.randn(3, 5)
    short, whole = (
        effpath.extract(model, x, scores=lambda out: out[0], select=s) for s in (effpath.LastLayers(1), None)
    )
    assert short[0].weighted_layers == ["b"] and pairs(short[0], "b") == pairs(whole[0], "b")


@pytest.mark.parametrize(("variant", "unit"), [(effpath.Absolute, "synapse"), (effpath.Forward, "neuron")])
def test_calibration_matches_a_thetas_density(variant, unit):
    model, x, _ = golden("lenet")
    select = effpath.calibrate(model, x, theta=0.7, variant=variant)
    found, wanted = effpath.extract(model, x, select=select), effpath.extract(model, x, theta=0.7)
    for layer in wanted[0].weighted_layers:
        sizes = [sum(path.size(unit=unit, layer=layer) for path in paths) for paths in (found, wanted)]
        assert isinstance(select.at(layer), variant) and sizes[0] == pytest.approx(sizes[1], abs=2)


def test_last_layers_count_only_their_own_memory():
    model, x = nn.Sequential(*(nn.Linear(100, 100) for _ in range(30))), torch.randn(10, 100)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    effpath.extract(model, x, select=effpath.LastLayers(2), memory=5 * x.nbytes)
    assert len(passes) == 1
