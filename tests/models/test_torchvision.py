"""One model of each of torchvision's classification families."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import lively
from tests.walk.rules.sandwich import assert_same_alone

models = pytest.importorskip("torchvision.models")

QUICK = {  # name: (side of the input, options)
    "resnet18": (32, {}),
    "mobilenet_v3_small": (32, {}),
    "shufflenet_v2_x0_5": (32, {}),
    "squeezenet1_1": (35, {}),
}
SLOW = {
    "alexnet": (64, {}),
    "convnext_tiny": (32, {"layer_scale": 0.5}),
    "densenet121": (32, {}),
    "efficientnet_b0": (32, {}),
    "efficientnet_v2_s": (32, {}),
    "googlenet": (32, {"init_weights": False, "transform_input": True}),
    "inception_v3": (75, {"init_weights": False}),
    "maxvit_t": (224, {}),
    "mnasnet0_5": (32, {}),
    "mobilenet_v2": (32, {}),
    "regnet_y_400mf": (32, {}),
    "resnext50_32x4d": (32, {}),
    "swin_t": (64, {}),
    "swin_v2_t": (64, {}),
    "vgg11_bn": (32, {}),
    "vit_b_32": (64, {"image_size": 64}),
    "wide_resnet50_2": (32, {}),
}


def inputs_from_hooks(model, x):
    """Each linear layer and convolution that is called once, with the second half of its input: the last sample's."""
    seen = defaultdict(list)
    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                keep = partial(lambda name, _, args: seen[name].append(args[0].chunk(2)[-1].clone()), name)
                hooks.enter_context(module.register_forward_pre_hook(keep))
        model(x)
    return {name: calls[0] for name, calls in seen.items() if len(calls) == 1}


def terms_of(module, x, target):
    """Every term of one output neuron, laid out as the input is: weight × input, with the weights from autograd."""
    x = x.requires_grad_()
    if isinstance(module, nn.Linear):
        row, output = divmod(target, module.out_features)
        weights = torch.zeros_like(x).contiguous()
        weights.view(-1, module.in_features)[row] = module.weight[output]
    else:
        (weights,) = torch.autograd.grad(module(x).flatten()[target], x)
    return (weights * x).detach().flatten().numpy()


def assert_terms_are_weight_times_input(model, x, path, most_layers=12):
    """For a sampled neuron of some layers: its synapses are the largest terms, and just reach half of the total."""
    seen, random = inputs_from_hooks(model, x), np.random.default_rng(0)
    layers = [name for name in path.weighted_layers if name in seen and path.size(layer=name)]
    assert len(layers) > 2
    for name in {layers[0], layers[-1], *random.permutation(layers)[:most_layers]}:
        synapses = path.synapses(name)
        target = random.choice(synapses.target)
        sources, found = (
            each[synapses.target == target] for each in (synapses.source, synapses.contribution)
        )
        terms = terms_of(model.get_submodule(name), seen[name], target)
        np.testing.assert_allclose(found, terms[sources], rtol=1e-6, err_msg=name)
        ranked = np.sort(terms * np.sign(found[0]))[::-1]
        needed = np.argmax(ranked.cumsum() >= 0.5 * ranked.sum()) + 1
        np.testing.assert_allclose(np.sort(abs(found))[::-1], ranked[:needed], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_path_reaches_the_input_and_is_the_same_alone(name):
    side, options = (QUICK | SLOW)[name]
    model = lively(models.get_model(name, num_classes=10, **options))
    for module in model.modules():
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    x = torch.randn(2, 3, side, side, dtype=torch.float64)  # so that the batch size rounds no tie another way
    paths = assert_same_alone(model.double(), x)
    assert_terms_are_weight_times_input(model, x, paths[1])
    for path in paths:
        assert path.size(layer=path.weighted_layers[0]) and path.size(layer=path.weighted_layers[-1])
        assert len(path.neurons("input"))
        assert path.input_map().shape == (side, side)


@pytest.mark.parametrize("family", ["vit", "swin"])
def test_small_transformers(family):
    if family == "vit":
        model = models.VisionTransformer(16, 4, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32)
        model.heads.head.reset_parameters()
    else:
        model = models.SwinTransformer([2, 2], 8, depths=[2, 2], num_heads=[2, 2], window_size=[3, 3])
    x = torch.randn(3, 3, 16, 16, dtype=torch.float64)
    assert all(len(path.neurons("input")) for path in assert_same_alone(lively(model).double(), x, theta=0.9))
