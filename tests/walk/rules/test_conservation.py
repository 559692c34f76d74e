"""All terms of a sum, plus its bias, give the value that PyTorch computed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SEEDED = torch.Generator().manual_seed(0)


def constant(*shape):
    return torch.randn(shape, generator=SEEDED, dtype=torch.float64)


def resize(**options):
    return lambda x: F.interpolate(x, **options)


def attend(queries=(2, 4, 3, 6), keys=(2, 4, 5, 6), **options):
    query, key = constant(*queries), constant(*keys)

    def function(x):
        moved = {name: each.to(x.device) if torch.is_tensor(each) else each for name, each in options.items()}
        return F.scaled_dot_product_attention(query.to(x), key.to(x), x, **moved)

    return function


W, V, B = constant(5, 4), constant(5), constant(4)
SOME_HIDDEN = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]]).bool()
LINEAR = {  # name: (one sample's shape, a function that is linear in its input but for a bias)
    "linear": ((3, 5), nn.Linear(5, 4)),
    "matmul": ((3, 5), lambda x: x @ W.to(x)),
    "matmul from the left": ((4, 3), lambda x: W.to(x) @ x),
    "matmul with a vector": ((3, 5), lambda x: x @ V.to(x)),
    "mv": ((5,), lambda x: torch.mv(x, V.to(x))),
    "bmm": ((3, 5), lambda x: torch.bmm(x, W.to(x).expand(2, 5, 4))),
    "addmm": ((5,), lambda x: torch.addmm(B.to(x), x, W.to(x), beta=2, alpha=-3)),
    "baddbmm": ((3, 5), lambda x: torch.baddbmm(B.to(x), x, W.to(x).expand(2, 5, 4), alpha=0.5)),
    "einsum": ((5, 3), lambda x: torch.einsum("bij,ik->bkj", x, W.to(x))),
    "einsum over two axes": ((4, 3, 5), lambda x: torch.einsum("ki,bijk->bj", W.to(x), x)),
    "einsum with a shared axis": ((4, 5), lambda x: torch.einsum("bhi,ih->bh", x, W.to(x))),
    "einsum with an ellipsis": ((2, 3, 5), lambda x: torch.einsum("...i,ij", x, W.to(x))),
    "conv1d": ((4, 9), nn.Conv1d(4, 2, 4, padding="same", dilation=3, groups=2)),
    "conv2d": ((2, 5, 6), nn.Conv2d(2, 2, 3, (2, 1), 2, padding_mode="reflect")),
    "conv3d": ((2, 3, 3, 4), nn.Conv3d(2, 2, 2, 2, 1, padding_mode="circular")),
    "transposed": ((4, 2, 3), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2)),
    "average pool": ((2, 6, 5), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    "average pool without padding": ((1, 4, 5, 3), nn.AvgPool3d(3, 2, 1, count_include_pad=False)),
    "adaptive pool": ((2, 7, 5), nn.AdaptiveAvgPool2d((3, 4))),
    "mean": ((3, 4, 5), lambda x: x.mean((1, 3))),
    "sum": ((3, 4), lambda x: x.sum(-2, keepdim=True)),
    "cumsum": ((3, 4), lambda x: x.cumsum(1)),
    "linear interpolation": ((2, 5), resize(scale_factor=1.7, mode="linear")),
    "bilinear": ((1, 3, 4), resize(size=(5, 7), mode="bilinear")),
    "bilinear with corners": ((1, 3, 4), resize(size=(5, 7), mode="bilinear", align_corners=True)),
    "bilinear antialiased": ((1, 9, 8), resize(size=(4, 3), mode="bilinear", antialias=True)),
    "bicubic": ((1, 4, 4), resize(scale_factor=1.5, mode="bicubic")),
    "trilinear": ((1, 2, 3, 2), resize(size=(3, 4, 3), mode="trilinear")),
    "area": ((1, 7, 8), resize(size=(3, 3), mode="area")),
    "attention": ((4, 5, 2), attend()),
    "causal attention": ((4, 5, 2), attend(is_causal=True, scale=0.7)),
    "attention with a boolean mask": ((4, 5, 2), attend(attn_mask=SOME_HIDDEN)),
    "attention with an added mask": ((4, 5, 2), attend(attn_mask=constant(2, 1, 3, 5))),
    "grouped-query attention": ((2, 5, 2), attend(keys=(2, 2, 5, 6), enable_gqa=True)),
    "multi-query attention": ((1, 5, 2), attend(keys=(2, 1, 5, 6))),
    "attention without heads": ((5, 2), attend((2, 3, 6), (2, 5, 6))),
}


def every_term(model, x, neurons):
    """For each sample, the array [neuron, source] of all terms of the model's layer ``sum``."""
    ranks = range(1, neurons + 1)
    terms = [0] * len(x)
    for direction in (+1, -1):
        for paths in effpath.extract(model, x, start="sum", rank=ranks, theta=1, direction=direction):
            for i, path in enumerate(paths):
                operands = np.unique(path.synapses("sum").operand)
                terms[i] += sum(path.to_sparse("sum", operand=each).toarray() for each in operands)
    return np.stack(terms)


def summing(function, device):
    layer = function if isinstance(function, nn.Module) else Lambda(lambda _, x: function(x))
    anchor = nn.Parameter(torch.zeros(1))  # so that the model has a device
    return Lambda(lambda m, x: m.sum(x), sum=layer, anchor=anchor).double().to(device)


@pytest.mark.parametrize("name", LINEAR)
def test_terms_are_derivative_times_input_and_add_up(name, device):
    shape, function = LINEAR[name]
    model, x = summing(function, device), torch.randn(2, *shape, dtype=torch.float64, device=device)
    with torch.no_grad():
        output, bias = (model(each).reshape(2, -1).cpu() for each in (x, torch.zeros_like(x)))
    terms = every_term(model, x, output.shape[1])
    np.testing.assert_allclose(terms.sum(2) + bias.numpy(), output, atol=1e-9)
    products = (torch.autograd.functional.jacobian(model, x) * x).view(2, output.shape[1], 2, -1).cpu()
    np.testing.assert_allclose(terms, torch.stack([products[i, :, i] for i in range(2)]), atol=1e-9)


@pytest.mark.parametrize(
    ("function", "factors"),
    [
        (lambda a, b: a + b, 1),
        (lambda a, b: torch.sub(a, b, alpha=2.5), 1),
        (lambda a, b: torch.rsub(a, b, alpha=2), 1),
        (lambda a, b: a @ b, 2),
        (lambda a, b: torch.einsum("bij,bkj->bki", a, b), 2),
    ],
)
def test_sums_of_two_inputs_add_up(function, factors, device):
    """A term that is a product of two neurons is a synapse from each."""
    anchor = nn.Parameter(torch.zeros(1))
    layer = Lambda(lambda _, a, b: function(a, b))
    model = Lambda(lambda m, x: m.sum(x[:, 0], x[:, 1]), sum=layer, anchor=anchor).to(device)
    x = torch.randn(2, 2, 3, 3, dtype=torch.float64)
    np.testing.assert_allclose(every_term(model, x, 9).sum(2), factors * model(x).view(2, 9), atol=1e-9)


def test_folding_adds_up(device):
    model = summing(nn.Fold((4, 5), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)), device)
    x = torch.randn(2, 12, 12, dtype=torch.float64)
    paths = effpath.extract(model, x, start="sum", rank=range(1, 41), theta=1, direction=+1)
    raised = torch.zeros(2, 40, dtype=torch.float64)
    for each in paths:
        for i, path in enumerate(each):
            raised[i, path.target] = x[i].view(-1)[path.neurons("input")].sum()
    torch.testing.assert_close(raised, model(x.relu()).view(2, 40))


def test_probabilities_from_the_input_are_weights(device):
    layer = Lambda(lambda _, p, v: p @ v)
    anchor = nn.Parameter(torch.zeros(1))
    model = Lambda(lambda m, x: m.sum((x @ x.mT).softmax(-1), x), sum=layer, anchor=anchor).to(device)
    x = torch.randn(2, 3, 4, dtype=torch.float64)
    expected = torch.einsum("bqk,bkf,fg->bqfkg", (x @ x.mT).softmax(-1), x, torch.eye(4).double())
    np.testing.assert_allclose(every_term(model, x, 12), expected.reshape(2, 12, 12), atol=1e-9)
