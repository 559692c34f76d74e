"""What layers are called, and what their channels are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        y = self.relu(self.linear(self.relu(x)))
        return F.relu(x + y) + x


def test_names():
    model = nn.Sequential(Block(), nn.Flatten(), nn.Linear(4, 2))
    (path,) = effpath.extract(model, torch.randn(1, 4), theta=1)
    assert path.layers == ["input", "0.relu", "0.linear", "0.relu#2", "0.add", "0.relu_op", "0.add#2", "2"]
    assert path.weighted_layers == ["0.linear", "2"]
    assert path.neurons("0").tolist() == path.neurons("1").tolist() == path.neurons("0.add#2").tolist()


@pytest.mark.parametrize("samples", [1, 3])
def test_channels_follow_their_axis(samples):
    def forward(m, x):
        maps = m.pool(m.conv(x))
        tokens = m.norm(maps.flatten(2).permute(2, 0, 1))
        return m.head(m.act(m.linear(tokens)).mean(0))

    parts = {"conv": nn.Conv2d(3, 16, 3), "pool": nn.MaxPool2d(2), "norm": nn.LayerNorm(16)}
    model = Lambda(forward, **parts, linear=nn.Linear(16, 20), act=nn.GELU(), head=nn.Linear(20, 2))
    channel_of = {
        "input": lambda i: i // 48,
        "conv": lambda i: i // 24,
        "pool": lambda i: i // 6,
        "norm": lambda i: i % 16,
        "linear": lambda i: i % 20,
        "act": lambda i: i % 20,
        "mean": lambda i: i,
    }
    for path in effpath.extract(model, torch.randn(samples, 3, 6, 8), theta=0.7):
        assert [path.shape(layer) for layer in ("conv", "norm", "mean")] == [(16, 4, 6), (6, 16), (20,)]
        for layer, channel in channel_of.items():
            assert path.channels(layer).tolist() == sorted(set(channel(path.neurons(layer)))) != []
