import copy

import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda, golden, has_hooks


def zeroed(tensor, index, keep):
    mask = torch.zeros(tensor.numel(), dtype=torch.bool)
    mask[index] = True
    return tensor * (mask == keep).view(tensor.shape)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("unit", ["neuron", "weight"])
def test_ablation_equals_editing_a_copy_by_hand(unit, keep):
    model, x, _ = golden("residual")
    x, before = x[:3], model(x[:3])
    paths = effpath.extract(model, x)
    found = effpath.ablate(model, x, paths, unit=unit, keep=keep)
    for i, path in enumerate(paths):
        twin = copy.deepcopy(model)
        for name in path.weighted_layers:
            layer = twin.get_submodule(name)
            if unit == "weight":
                layer.weight.data = zeroed(layer.weight.data, path.weights(name), keep)
            elif name != "fc":
                layer.register_forward_hook(lambda m, _, out, at=path.neurons(name): zeroed(out, at, keep))  # noqa: B008
        torch.testing.assert_close(found[i], twin(x[i : i + 1])[0])
    assert not found.allclose(before) and model(x).equal(before) and not has_hooks(model)


def test_functional_layers_a_shared_path_and_own_indices():
    model = Lambda(
        lambda m, x: (x @ m.first.T).relu() @ m.second,
        first=nn.Parameter(torch.randn(6, 4)),
        second=nn.Parameter(torch.randn(6, 3)),
    )
    x = torch.randn(5, 4)
    union = effpath.ClassPaths.from_paths(effpath.extract(model, x)).union()
    expected = (x @ zeroed(model.first, union.weights("matmul"), False).T).relu() @ model.second
    torch.testing.assert_close(effpath.ablate(model, x, union, unit="weight", layers=["matmul"]), expected)
    expected = ((x @ model.first.T).relu() * torch.tensor([1, 0, 1, 1, 0, 1])) @ model.second
    torch.testing.assert_close(effpath.ablate(model, x, {"relu": [1, 4]}), expected)
    with pytest.raises(ValueError, match="'relu' has 6 neurons"):
        effpath.ablate(model, x, {"relu": [6]})
