"""Where the walk starts, and the map that it leaves on the input."""

import copy
from collections import defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, pairs
from tests.walk.rules import reference
from tests.walk.rules.reference import Add, Network
from tests.walk.rules.sandwich import inputs


@dataclass
class Output:
    hidden: torch.Tensor
    logits: torch.Tensor


Pair = namedtuple("Pair", "logits auxiliary")


def mlp(classes=4):
    return Network(first=nn.Linear(6, 12), act=nn.Tanh(), head=nn.Linear(12, classes)).double()


def closed(model, function):
    return Lambda(lambda m, x: function(m.net(x)), net=model)


def assert_as_reference(paths, expected, layers, prefix=""):
    for path, slow in zip(paths, expected, strict=True):
        for layer in layers:
            assert slow.terms[layer]
            assert set(pairs(path, prefix + layer)) == {(term.source, n) for n, term in slow.terms[layer]}


def stable_softmax(z):
    e = torch.exp(z - z.max(1, keepdim=True).values)
    return e / e.sum(1, keepdim=True)


ENDINGS = {
    "softmax": lambda z: z.softmax(1),
    "log-softmax": lambda z: z.log_softmax(1),
    "sigmoid": torch.sigmoid,
    "sigmoid in place": lambda z: z.sigmoid_(),
    "log of softmax": lambda z: z.softmax(1).log(),
    "exp of log-softmax": lambda z: z.log_softmax(1).exp(),
    "softmax by hand": lambda z: z.exp() / z.exp().sum(1, keepdim=True),
    "stable softmax by hand": stable_softmax,
    "log-softmax by hand": lambda z: z - z.logsumexp(1, keepdim=True),
    "softmax of a feature map": lambda z: z[..., None, None].softmax(1).flatten(1),
    "tuple": lambda z: (z, z.argmax(1), z[:, None].expand(-1, 2, -1)),
    "dict": lambda z: {"features": -z, "logits": z},
    "named tuple": lambda z: Pair(z, -z),
    "dataclass": lambda z: Output(-z, z),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("rank", [1, 2, 4])
def test_the_walk_starts_at_the_logit(ending, rank):
    model, x = mlp(), inputs(6, 6)
    paths, expected = (
        effpath.extract(closed(model, ENDINGS[ending]), x, rank=rank),
        reference.paths(model, x, rank=rank),
    )
    assert_as_reference(paths, expected, ["head"], "net.")
    assert paths.targets.tolist() == [slow.target for slow in expected]
    np.testing.assert_allclose(paths.logits, model(x).detach()[range(6), paths.targets])


def test_several_candidates_are_named():
    model, x = closed(mlp(), lambda z: (-z, z)), inputs(2, 6)
    with pytest.raises(ValueError, match=r"out\[0\] \(2, 4\), out\[1\] \(2, 4\).*scores="):
        effpath.extract(model, x)
    assert_same_synapses(effpath.extract(model, x, scores=lambda out: out[1]), effpath.extract(model.net, x))


def test_some_of_the_probabilities():
    model, x = mlp(), inputs(5, 6)
    paths = effpath.extract(closed(model, lambda z: z.softmax(1)), x, scores=lambda p: p[:, [3, 1]], target=0)
    assert_as_reference(paths, reference.paths(model, x, target=3), ["first", "head"], "net.")


def test_a_token_position(device):
    model, x = mlp(), inputs(3, 5, 6)
    expected = reference.paths(model, x, target=(4 * 3 + model(x)[:, 3].argmax(1)).tolist())
    with pytest.raises(ValueError, match="scores="):
        effpath.extract(model, x)
    paths = effpath.extract(model.to(device), x, scores=lambda out: out[:, 3])
    assert_as_reference(paths, expected, ["first", "head"])


def test_a_pixel_of_a_segmenter(device):
    model = Network(
        down=nn.Conv2d(2, 4, 3, 2, 1), relu=nn.ReLU(), up=nn.ConvTranspose2d(4, 3, 4, 2, 1)
    ).double()
    x = inputs(2, 2, 6, 6)
    expected = reference.paths(model, x, target=36 * 2 + 6 * 4 + 1, direction=+1)
    wrapped = closed(model, lambda z: {"out": z.softmax(1)}).to(device)
    paths = effpath.extract(wrapped, x, scores=lambda out: out["out"][:, :, 4, 1], target=2, direction=+1)
    assert_as_reference(paths, expected, ["down", "up"], "net.")


@pytest.mark.parametrize("ending", [lambda z: z, lambda z: z[:, 0], lambda z: z.sigmoid().squeeze(1)])
def test_a_single_logit_stands_for_two_classes(ending):
    model, x = mlp(1), inputs(8, 6)
    model.head.bias.data.zero_()
    positive = (model(x)[:, 0] > 0).long()
    assert 0 < positive.sum() < 8
    first, second = effpath.extract(closed(model, ending), x, rank=(1, 2))
    assert first.targets.tolist() == positive.tolist() == (1 - second.targets).tolist()
    assert_as_reference(first, reference.paths(model, x), ["first", "head"], "net.")
    raised = effpath.extract(closed(model, ending), x, target=1)
    assert_as_reference(raised, reference.paths(model, x, direction=+1), ["first", "head"], "net.")


@pytest.mark.parametrize(
    "options", [{"rank": 1}, {"rank": 3}, {"target": 17}, {"target": 5, "direction": -1}]
)
def test_starting_at_a_hidden_neuron(options, device):
    body = {"first": nn.Conv2d(2, 3, 3), "act": nn.Tanh(), "second": nn.Conv2d(3, 4, 2)}
    rest = {"relu": nn.ReLU(inplace=True), "flat": nn.Flatten(), "head": nn.Linear(36, 2)}
    model, x = Network(**body, **rest).double(), inputs(3, 2, 6, 6)
    expected = reference.paths(Network(**body), x, **options)
    paths = effpath.extract(model.to(device), x, start="second", **options)
    assert_as_reference(paths, expected, ["first", "second"])
    assert paths[0].layers[-1] == "second"


def test_starting_at_a_hidden_neuron_of_a_sequence_first_model():
    model, x = closed(mlp(), lambda z: z.mean(0)), inputs(5, 3, 6)
    paths = effpath.extract(model, x, start="net.first")
    assert_as_reference(
        paths, reference.paths(Network(first=model.net.first), x.transpose(0, 1)), ["first"], "net."
    )


def test_the_input_map_shares_one_unit_out_by_contribution(device):
    model = Network(
        first=nn.Conv2d(2, 3, 3, padding=1),
        act=nn.Tanh(),
        second=nn.Conv2d(3, 3, 3, padding=1),
        add=(Add(), "second", "first"),
        pool=nn.MaxPool2d(2),
        flat=nn.Flatten(),
        head=nn.Linear(18, 3),
    ).double()
    x = inputs(2, 2, 4, 6)
    paths = effpath.extract(copy.deepcopy(model).to(device), x, theta=0.9)
    for path, slow in zip(paths, reference.paths(model, x, theta=0.9)):
        flow = defaultdict(float, {("head", slow.target): 1.0})
        for layer in reversed(model.sources):
            for neuron in slow.neurons[layer]:
                terms = [term for n, term in slow.terms[layer] if n == neuron]
                sizes = np.nan_to_num(np.abs([term.value for term in terms]), nan=1)
                for term, size in zip(terms, sizes):
                    flow[model.sources[layer][term.operand], term.source] += (
                        flow[layer, neuron] * size / sizes.sum()
                    )
        for layer, channels in (("input", 2), ("first", 3)):
            expected = np.reshape([flow[layer, i] for i in range(24 * channels)], (channels, 4, 6)).sum(0)
            np.testing.assert_allclose(path.input_map(layer=None if layer == "input" else layer), expected)
        assert path.input_map().sum() == pytest.approx(1)
