"""One model of each of torchvision's classification families."""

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


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_path_reaches_the_input_and_is_the_same_alone(name):
    side, options = (QUICK | SLOW)[name]
    model = lively(models.get_model(name, num_classes=10, **options))
    for module in model.modules():
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    x = torch.randn(2, 3, side, side, dtype=torch.float64)  # so that the batch size rounds no tie another way
    for path in assert_same_alone(model.double(), x):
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
