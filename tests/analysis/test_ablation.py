import copy
import itertools

import pytest
import torch
from torch import nn

import effpath
from tests.effects.models import convnet, hooked, images, outputs, tokens, transformer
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


@pytest.mark.parametrize("keep", [False, True])
def test_a_paths_channels_are_replaced_in_one_pass(keep):
    model, x, other = convnet(), images(), images()
    paths, calls = effpath.extract(model, x, against="rest"), []
    theirs = outputs(model, other, paths[0].weighted_layers[:-1])[0]
    with model.register_forward_pre_hook(lambda _, args: calls.append(len(args[0]))):
        found = effpath.ablate(model, x, paths, unit="channel", keep=keep, baseline=other)
        effpath.ablate(model, x, paths)
    assert calls == [3] * 5
    for i, path in enumerate(paths):

        def edit(name, path=path):
            mine = torch.isin(torch.arange(theirs[name].shape[1]), torch.tensor(path.channels(name)))
            return lambda out: out.where(mine.view(-1, *[1] * (out.ndim - 2)) == keep, theirs[name])

        torch.testing.assert_close(found[i], hooked(model, x, {name: edit(name) for name in theirs})[i])


@pytest.mark.parametrize("style", ["fused", "folded"])
def test_a_paths_heads_are_those_that_hold_its_neurons(style):
    model, x = transformer(style), tokens(8)
    paths = effpath.extract(model, x, theta=0.7, against="rest")
    steps = [layer.name for layer in effpath.circuits(model, x, edges=False).units if layer.kind == "head"]
    used = torch.zeros(2, 8, 4, 1, 1, dtype=torch.bool)
    for (block, step), (i, path) in itertools.product(enumerate(steps), enumerate(paths)):
        used[block, i, path.neurons(step) // (6 * 3)] = True
    assert used.any() and not used.all()
    edits = {f"blocks.{n}.attention.heads": lambda out, n=n: out * ~used[n] for n in range(2)}
    torch.testing.assert_close(effpath.ablate(model, x, paths, unit="head"), hooked(model, x, edits))


def test_a_mask_is_not_read_as_indices_nor_a_name_as_letters():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))), torch.randn(4, 8)
    expected = model[1:](model[0](x) * (torch.arange(8) < 5))
    torch.testing.assert_close(effpath.ablate(model, x, {"0": torch.arange(8) >= 5}), expected)
    paths = effpath.extract(model, x, against="rest")
    assert effpath.ablate(model, x, paths, layers="10").equal(effpath.ablate(model, x, paths, layers=["10"]))


def test_a_path_of_another_input_shape_is_refused():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2))
    paths = effpath.extract(model, torch.randn(2, 1, 4, 6), against="rest")
    with pytest.raises(effpath.MismatchError, match="output shape of layer '0'"):
        effpath.ablate(model, torch.randn(2, 1, 6, 4), paths)
