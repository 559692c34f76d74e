"""A function under test between two linear layers, and comparisons of whole paths."""

import copy
from contextlib import nullcontext

import torch
from torch import nn

import effpath
from tests.helpers import assert_same_synapses, weighted_synapses


class Sandwich(nn.Module):
    """``first``, the function, a scale of both signs with a shift, and ``head``. The seed fixes all weights.

    The scale and shift hand the function directions that are not its neurons' own signs.
    """

    def __init__(self, function, x, context=nullcontext):
        super().__init__()
        self.function, self.context = function, context
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(1)
            self.first = nn.Linear(x.shape[-1], x.shape[-1]).double()
            self.first.weight *= 3
            width = function(self.first(x)).numel() // len(x)
            self.scale, self.shift = (nn.Parameter(torch.randn(width).double()) for _ in range(2))
            self.head = nn.Linear(width, 3).double()

    def forward(self, x):
        with self.context():
            return self.head(self.function(self.first(x)).reshape(len(x), -1) * self.scale + self.shift)


def inputs(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same_path(function, other, x, device="cpu"):
    models = [copy.deepcopy(Sandwich(each, x)).to(device) for each in (function, other)]
    torch.testing.assert_close(*(model(x.to(device)) for model in models))
    for theta in (0.5, 1):  # at 1, about half of the function's neurons are critical
        for mine, theirs in zip(*(effpath.extract(model, x, theta=theta, rank=(1, 2)) for model in models)):
            assert_same_synapses(mine, theirs)


def assert_same_alone(model, x, axis=0, **options):
    """Each sample has the same neurons and synapses alone as in the batch. Give the batch's paths."""

    def one(tensor, i):
        return tensor.narrow(axis, i, 1)

    paths = effpath.extract(model, x, **options)
    assert len(paths) == (next(iter(x.values())) if isinstance(x, dict) else x).shape[axis]
    for i, path in enumerate(paths):
        sample = {name: one(each, i) for name, each in x.items()} if isinstance(x, dict) else one(x, i)
        (alone,) = effpath.extract(model, sample, **options)
        assert alone.weighted_layers == path.weighted_layers
        assert weighted_synapses([alone]) == weighted_synapses([path])
        for layer in set(path.layers) & set(alone.layers):
            assert alone.neurons(layer).tolist() == path.neurons(layer).tolist(), layer
    assert any(path.input_map().sum() > 0 for path in paths)
    return paths
