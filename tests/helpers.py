"""Models and comparisons that many tests share."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from experiments.golden import networks


def golden(name):
    """A trained network in eval mode, its 16 inputs, and the file of expected synapses."""
    data = np.load(Path(networks.__file__).with_name(f"{name}.npz"))
    model = networks.NETWORKS[name]()
    model.load_state_dict({k[6:]: torch.from_numpy(data[k]) for k in data if k.startswith("state/")})
    return model.eval(), torch.from_numpy(data["inputs"]), data


class Lambda(nn.Module):
    """A module from a function of (module, *inputs), with any submodules and parameters as keywords."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def lively(model):
    """Give norms statistics and scales of both signs, as training does."""
    for module in model.modules():
        if "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None:
            with torch.no_grad():
                module.weight.uniform_(0.5, 1.5).mul_(
                    torch.where(torch.rand_like(module.weight) < 0.3, -1, 1)
                )
                if getattr(module, "bias", None) is not None:
                    module.bias.normal_(0, 0.2)
                if getattr(module, "running_mean", None) is not None:
                    module.running_mean.normal_(0, 0.2)
                    module.running_var.uniform_(0.5, 1.5)
    return model.eval()


def pairs(path, layer):
    found = path.synapses(layer)
    return list(zip(found.source.tolist(), found.target.tolist()))


def weighted_synapses(paths):
    """For each path, the synapses of each weighted layer in turn, whatever the layers are called."""
    return [[pairs(path, layer) for layer in path.weighted_layers] for path in paths]


def assert_same_synapses(first, second):
    mine = weighted_synapses(first)
    assert any(layers[0] for layers in mine), "no path reaches the first layer, so the check is too weak"
    assert mine == weighted_synapses(second)


def has_hooks(model):
    hooked = any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return bool(hooked or modes or any(p._backward_hooks for p in model.parameters()))
