"""Two checkpoints part at the layer that was retrained."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda, lively


def mlp():
    model = nn.Sequential(
        nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU()
    )
    return model.append(nn.Linear(16, 3)), torch.randn(40, 8)


def residual():
    def forward(self, x):
        x = self.stem(x).relu()
        x = self.second(self.norm(self.first(x)).relu()) + self.skip(x)
        return self.head(x.relu().mean((2, 3)))

    convolutions = {name: nn.Conv2d(6, 6, 3, padding=1) for name in ("first", "second")}
    parts = {"stem": nn.Conv2d(1, 6, 3), "norm": nn.BatchNorm2d(6), "skip": nn.Conv2d(6, 6, 1)}
    return lively(Lambda(forward, head=nn.Linear(6, 3), **parts, **convolutions)), torch.randn(20, 1, 8, 8)


def retrained(model, x, layer, steps=10):
    later, labels = copy.deepcopy(model), torch.arange(len(x)) % 3
    optimiser = torch.optim.Adam(later.get_submodule(layer).parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        F.cross_entropy(later(x), labels).backward()
        optimiser.step()
    return later


def paths_of(model, x, **options):
    return effpath.extract(
        model, x, **{"target": torch.arange(len(x)) % 3, "against": "rest", "theta": 0.9} | options
    )


@pytest.mark.parametrize("steps", [1, 30])
@pytest.mark.parametrize(
    ("build", "layer"),
    [(mlp, name) for name in "0246"]
    + [(residual, name) for name in ("stem", "first", "norm", "second", "skip", "head")],
)
def test_each_layer_retrained_in_turn_is_named(build, layer, steps):
    model, x = build()
    found = effpath.compare(paths_of(model, x), paths_of(retrained(model, x, layer, steps), x, batch_size=7))
    assert (found.first_layer, found.unseen) == (layer, ())
    assert f"part at layer {layer}:" in found.verdict and "bias" not in found.verdict
    before = found.layers[: found.layers.layer.tolist().index(layer)]
    assert not before.changed.any() and (before.change < 1e-5).all()


def test_the_table_against_sets_and_hooks_whatever_the_order():
    model, x = mlp()
    later = retrained(model, x, "2")
    first, second = paths_of(model, x), paths_of(later, x)
    found = effpath.compare(first, second[::-1], unit="weight", layers=["2", "4"])
    assert found.layers.layer.tolist() == ["2", "4"]
    for row in found.layers.itertuples():
        one, other = ({(p.id, w) for p in paths for w in p.weights(row.layer)} for paths in (first, second))
        assert row.jaccard == pytest.approx(len(one & other) / len(one | other))
        one, other = ({(p.id, n) for p in paths for n in p.neurons(row.layer)} for paths in (first, second))
        where = tuple(np.array(list(one & other)).T)
        a, b = (net[: int(row.layer) + 1](x).detach().numpy()[where] for net in (model, later))
        assert row.shared == len(a)
        assert row.change == pytest.approx(2 * abs(a - b).sum() / (abs(a) + abs(b)).sum(), rel=1e-4)


def test_one_model_does_not_part_from_itself():
    model, x = residual()
    found = effpath.compare(paths_of(model, x), paths_of(model, x, batch_size=3))
    assert found.first_layer is None and found.mean > 0.99 and "do not part" in found.verdict


def test_a_branch_that_the_paths_pass_by_is_named_as_unseen():
    model, x = residual()
    found = effpath.compare(
        *(paths_of(net, x, theta=0.1) for net in (model, retrained(model, x, "first", 1)))
    )
    assert (found.first_layer, found.unseen) == ("add", ("first", "second"))


def test_a_change_that_no_path_enters_is_among_the_unseen_layers():
    def forward(self, x):
        for block in self.blocks:
            x = x + F.scaled_dot_product_attention(block["query"](x), block["key"](x), 5 * block["value"](x))
        return self.head(x.mean(1))

    blocks = [nn.ModuleDict({name: nn.Linear(6, 6) for name in ("query", "key", "value")}) for _ in range(2)]
    model, x = Lambda(forward, blocks=nn.ModuleList(blocks), head=nn.Linear(6, 3)), torch.randn(12, 4, 6)
    found = effpath.compare(paths_of(model, x), paths_of(retrained(model, x, "blocks.1.key"), x))
    assert found.unseen == ("blocks.1.query", "blocks.1.key") and "blocks.1.key" in found.verdict


def test_a_channel_that_was_switched_off_is_not_blamed_on_the_next_layers_weights():
    model, x = mlp()
    found = effpath.compare(paths_of(model, x), paths_of(effpath.switch_off(model, x, {"0": [3]}), x))
    assert found.first_layer == "2" and "earlier units that only one model uses" in found.verdict


def test_only_paths_of_one_input_and_class_are_paired():
    model, x = mlp()
    later = retrained(model, x, "4")
    found = effpath.compare(paths_of(model, x), paths_of(later, x, target=0))
    assert found.first_layer == "4" and "14 of 40 paths" in found.verdict
    with pytest.raises(effpath.MismatchError, match="same inputs"):
        effpath.compare(paths_of(model, x), paths_of(later, x + 1))
    with pytest.raises(effpath.MismatchError, match="selection"):
        effpath.compare(paths_of(model, x), paths_of(later, x, theta=0.5))
    with pytest.raises(ValueError, match="Give those too"):
        effpath.compare(paths_of(model, x))
