"""Where no exact path can be given, the error says why."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, has_hooks
from tests.walk.rules.sandwich import Sandwich, inputs


def test_an_op_without_a_rule_names_itself_and_its_layer():
    x = inputs(2, 6)
    model = Sandwich(Lambda(lambda _, x: x.cumprod(1).tanh()), x)
    with pytest.raises(effpath.UnsupportedError, match=r"'function\.cumprod'.*op cumprod"):
        effpath.extract(model, x)
    assert not has_hooks(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.cumprod(1).sigmoid(),
        lambda x: torch.where(x < 1e9, x, x.cumprod(1)),
        lambda x: x + 0 * x.cumprod(1),
        lambda x: (x, torch.fft.rfft(x).abs())[0],
        lambda x: (x, x.detach().numpy().sum(), x.tolist())[0],
    ],
    ids=["behind a gate", "not chosen", "zero scale", "unused", "logged"],
)
def test_it_raises_only_if_the_path_reaches_it(function):
    x = inputs(2, 6)
    assert all(path.size(layer="first") for path in effpath.extract(Sandwich(function, x), x, theta=1))


WITHOUT_A_RULE = {
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    "abs": lambda x: x * torch.fft.fft(x).abs(),
    "floor_divide": lambda x: x // 0.1,
    "div": lambda x: x.div(0.1, rounding_mode="floor"),
    "norm": lambda x: x.norm(float("inf"), 1),
    "pow": lambda x: x.abs() ** x,
    "prod": lambda x: x.prod(1),
    "layer_norm": lambda x: F.layer_norm(x, (6,), x[0, 0]),
    "conv1d": lambda x: F.conv1d(x, x[0, :, :, None]),
    "scatter": lambda x: x.scatter_reduce(1, x.argsort(1), x, "prod"),
}


@pytest.mark.parametrize("op", WITHOUT_A_RULE)
def test_forms_without_a_rule(op):
    x = inputs(1, 6, 6)
    with pytest.raises(effpath.UnsupportedError, match=op):
        effpath.extract(Sandwich(WITHOUT_A_RULE[op], x), x, theta=1)


MIXING = {
    "batch mean": lambda x: x - x.mean(0),
    "flip": lambda x: x + x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "first sample": lambda x: x + x[:1],
    "shifted slices": lambda x: torch.cat([x[1:], x[:1]]),
    "transpose": lambda x: x + x.transpose(0, 1),
    "view of a transpose": lambda x: x.permute(2, 1, 0).reshape(x.shape),
    "sort": lambda x: x.sort(0).values,
    "running sum": lambda x: x.cumsum(0),
    "attention between samples": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(
        0, 1
    ),
    "similarities": lambda x: x.flatten(1) @ x.flatten(1).T,
    "linear layer over the batch": lambda x: torch.ones(4, 4).to(x) @ x.flatten(1),
    "convolution over the batch": lambda x: F.conv1d(
        x.permute(1, 2, 0), x.new_ones(6, 6, 3), padding=1
    ).permute(2, 0, 1),
    "pool over the batch": lambda x: F.max_pool1d(x.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1),
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_samples_is_refused(name):
    x = inputs(4, 4, 6)
    with pytest.raises(effpath.UnsupportedError, match="mixes the samples"):
        effpath.extract(Sandwich(MIXING[name], x), x, theta=1)


@pytest.mark.parametrize("shape", [(4, 6), (4, 1, 6)])
def test_mixed_single_logits_are_not_taken_for_the_classes_of_one_sample(shape):
    model = Lambda(lambda m, x: m.head(x.flip(0)).flatten(), head=nn.Linear(6, 1))
    with pytest.raises(effpath.UnsupportedError, match="mixes the samples"):
        effpath.extract(model, torch.randn(shape))


def overwritten_by_numpy(x):
    x = x.detach().clone()
    np.negative(x.numpy(), out=x.numpy())
    return x


def copied_from_numpy(x):
    out = torch.zeros_like(x)
    out.numpy()[:] = np.tanh(x.detach().numpy())
    return x + out


OUTSIDE = {
    "from_numpy": lambda x: torch.from_numpy(np.tanh(x.detach().numpy())),
    "beside a skip connection": lambda x: x + torch.from_numpy(np.tanh(x.detach().numpy())),
    "asarray": lambda x: x + torch.as_tensor(np.tanh(np.asarray(x.detach()))),
    "a NumPy function": lambda x: x + np.tanh(x.detach()),
    "constructor": lambda x: x + torch.DoubleTensor(x.detach().numpy() * 2),
    "new_tensor": lambda x: x + x.new_tensor(x.detach().numpy() * 2),
    "lists": lambda x: x + torch.tensor(x.tolist(), dtype=x.dtype),
    "overwritten": overwritten_by_numpy,
    "copied": copied_from_numpy,
}


@pytest.mark.filterwarnings("ignore:__array")
@pytest.mark.parametrize("name", OUTSIDE)
def test_work_outside_torch_is_refused(name):
    x = inputs(2, 6)
    with pytest.raises(effpath.UnsupportedError, match="NumPy"):
        effpath.extract(Sandwich(OUTSIDE[name], x), x, theta=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_modules_are_refused():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)), torch.randn(2, 6)
    for scripted in (
        torch.jit.script(model),
        torch.jit.trace(model, x),
        nn.Sequential(torch.jit.script(model)),
    ):
        with pytest.raises(effpath.UnsupportedError, match="TorchScript"):
            effpath.extract(scripted, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_function_is_followed():
    def swish(x):
        return x * torch.sigmoid(x)

    x = inputs(2, 6)
    scripted, plain = (Sandwich(each, x) for each in (torch.jit.script(swish), swish))
    for _ in range(4):  # TorchScript optimises a function after its first calls
        assert_same_synapses(effpath.extract(scripted, x, theta=1), effpath.extract(plain, x, theta=1))
