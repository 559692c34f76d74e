"""Rewrites of a model that change no synapse of a weighted layer."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, lively
from tests.walk.rules.sandwich import Sandwich, assert_same_alone, assert_same_path, inputs


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.conv2, self.norm2 = nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.relu, self.pool, self.average = nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
        self.drop, self.head = nn.Dropout(), nn.Linear(6, 5)

    def forward(self, x):
        x = self.pool(self.relu(self.norm1(self.conv1(x))))
        x = self.relu(self.norm2(self.conv2(x)) + x)
        return self.head(self.drop(self.average(x).flatten(1)))


def with_forward(forward):
    return lambda model: Lambda(lambda m, x: forward(m.net, x), net=model)


@with_forward
def functional(m, x):
    def layer(x, conv, norm):
        x = F.conv2d(x, conv.weight, conv.bias, padding=1)
        return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias)

    x = F.max_pool2d(layer(x, m.conv1, m.norm1).clamp(min=0), 2)
    x = torch.relu(torch.add(layer(x, m.conv2, m.norm2), x))
    return torch.addmm(m.head.bias, x.mean((2, 3)), m.head.weight.T)


@with_forward
def in_place(m, x):
    x = m.pool(m.norm1(m.conv1(x)).relu_())
    y = m.norm2(m.conv2(x))
    y += x
    return m.head(m.average(F.relu(y, inplace=True)).flatten(1))


@with_forward
def in_place_through_views(m, x):
    x = m.norm1(m.conv1(x))
    x[:, :2].relu_()
    x.flatten(1)[:, 2 * x[0, 0].numel() :].clamp_(min=0)
    x = m.pool(x)
    y = m.norm2(m.conv2(x))
    y[:].add_(x)
    return m.head(m.average(y.relu()).flatten(1))


@with_forward
def separate_bias(m, x):
    def layer(x, conv):
        return F.conv2d(x, conv.weight, padding=1) + conv.bias[:, None, None]

    x = m.pool(m.norm1(layer(x, m.conv1)).relu())
    x = (m.norm2(layer(x, m.conv2)) + x).relu()
    return m.average(x).flatten(1) @ m.head.weight.T + m.head.bias


@with_forward
def channels_last(m, x):
    return m.to(memory_format=torch.channels_last)(x.contiguous(memory_format=torch.channels_last))


@with_forward
def inference_mode(m, x):
    with torch.inference_mode():
        return m(x)


def folded(model):
    model.conv1 = nn.utils.fuse_conv_bn_eval(model.conv1, model.norm1)
    model.conv2 = nn.utils.fuse_conv_bn_eval(model.conv2, model.norm2)
    model.norm1 = model.norm2 = nn.Identity()
    return model


def negated(model):
    for conv, norm in ((model.conv1, model.norm1), (model.conv2, model.norm2)):
        for tensor in (conv.weight, conv.bias, norm.weight, norm.running_mean):
            tensor.data.neg_()
    return model


@pytest.mark.parametrize(
    "rewrite",
    [
        functional,
        in_place,
        in_place_through_views,
        separate_bias,
        channels_last,
        inference_mode,
        folded,
        negated,
    ],
    ids=["functional", "in place", "views", "bias", "channels last", "inference mode", "folded", "negated"],
)
@pytest.mark.parametrize("theta", [0.5, 0.9])
def test_a_convolutional_network(rewrite, theta, device):
    model, x = lively(Residual()).double().to(device), inputs(6, 3, 8, 8)
    other = rewrite(copy.deepcopy(model))
    paths, others = (effpath.extract(each, x, theta=theta) for each in (model, other))
    assert_same_synapses(paths, others)
    for path, same in zip(paths, others):
        for mine, theirs in zip(path.weighted_layers, same.weighted_layers):
            assert path.weights(mine).tolist() == same.weights(theirs).tolist()


def test_batch_companions(device):
    assert_same_alone(lively(Residual()).double().to(device), inputs(3, 3, 8, 8), theta=0.8)


class Mixed(nn.Module):
    """Ops whose ATen form depends on the grad mode or the memory format."""

    def __init__(self):
        super().__init__()
        self.context = nullcontext
        self.conv = nn.Conv2d(3, 8, 2, padding="same")
        self.group, self.instance = nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.rms, self.head = nn.RMSNorm(8), nn.Linear(8, 4)

    def forward(self, x):
        with self.context():
            x = F.avg_pool2d(self.instance(F.silu(self.group(self.conv(x)))), 2)
            tokens = F.max_pool1d(F.interpolate(x, size=4, mode="bilinear").flatten(2), 2).mT
            pooled = self.rms(self.block(tokens)).mean(1) + F.adaptive_avg_pool2d(x, 1).flatten(1)
            return torch.addmm(self.head.bias, pooled, self.head.weight.t())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("change", ["no_grad", "inference_mode", "enable_grad", "channels_last"])
@pytest.mark.parametrize("inside", [False, True])
def test_names_and_paths_are_the_same_in_every_mode(change, inside):
    model, x = lively(Mixed()).double(), inputs(2, 3, 6, 6)
    expected = effpath.extract(model, x, theta=0.8)
    context = getattr(torch, change)
    if change == "channels_last":
        model, x = model.to(memory_format=context), x if inside else x.contiguous(memory_format=context)
        context = nullcontext
    model.context = context if inside else nullcontext
    with nullcontext() if inside else context():
        paths = effpath.extract(model, x.clone(), theta=0.8)
    assert_same_synapses(paths, expected)
    assert paths[0].layers == expected[0].layers
    for layer in paths[0].weighted_layers:
        assert paths[0].weights(layer).tolist() == expected[0].weights(layer).tolist()


GAIN, BIAS = torch.tensor([[1.5, -0.7, 0.0, 1.0, -1.2, 0.4], [0.3, 0.2, -0.4, -0.6, 0.1, 0.5]]).double()
EPS = 1e-5


def layer_norm(x):
    return F.layer_norm(x, (6,), GAIN.to(x), BIAS.to(x), EPS)


def rms_norm(x):
    return F.rms_norm(x, (6,), GAIN.to(x), EPS)


def mean(x):
    return x.mean(-1, keepdim=True)


def by_moments(x):
    variance, centre = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - centre) * torch.rsqrt(variance + EPS)


def by_centring(x):
    x = x - mean(x)
    return x / (mean(x * x) + EPS).sqrt()


def by_scale_and_shift(x):
    scale = (x.var(-1, correction=0, keepdim=True) + EPS).rsqrt()
    return x * scale - mean(x) * scale


def by_writing(x):
    x = x.clone()
    x -= mean(x)
    x /= mean(x.square()).add_(EPS).sqrt_()
    return x


STANDARDISERS = {
    "mean and pow": lambda x: (x - mean(x)) / torch.sqrt(mean((x - mean(x)).pow(2)) + EPS),
    "var": lambda x: (x - mean(x)) / (x.var(-1, unbiased=False, keepdim=True) + EPS) ** 0.5,
    "std": lambda x: (x - mean(x)) / (x.std(-1, correction=0, keepdim=True) ** 2 + EPS).sqrt(),
    "two moments": lambda x: (x - mean(x)) * torch.rsqrt((mean(x * x) - mean(x) * mean(x)).clamp(0) + EPS),
    "sums": lambda x: (x - x.sum(-1)[..., None] / 6) * (x.var(-1, correction=0)[..., None] + EPS) ** -0.5,
    "expanded": lambda x: (x - mean(x).expand_as(x)) / (x.var(-1, False, True) + EPS).sqrt().expand_as(x),
    **{function.__name__: function for function in (by_moments, by_centring, by_scale_and_shift, by_writing)},
}
RMS_NORMS = {
    "rsqrt": lambda x: GAIN.to(x) * (x * torch.rsqrt(mean(x.pow(2)) + EPS)),
    "divide": lambda x: x / torch.sqrt(mean(x * x) + EPS) * GAIN.to(x),
    "gain first": lambda x: GAIN.to(x) * x / (mean(x**2) + EPS).sqrt(),
    "gain on the statistic": lambda x: x * (GAIN.to(x) * (mean(x.square()) + EPS).rsqrt()),
    "vector norm": lambda x: x / (x.norm(dim=-1, keepdim=True) ** 2 / 6 + EPS).sqrt() * GAIN.to(x),
}
SURROUNDINGS = {  # what is computed around a norm must not be taken for a part of it
    "alone": lambda norm, x: norm(x),
    "twice": lambda norm, x: norm(norm(x)),
    "in a residual block": lambda norm, x: x + norm(x),
    "after mean pooling": lambda norm, x: norm(x.mean(1)),
    "after average pooling": lambda norm, x: norm(F.avg_pool2d(x, (2, 1))),
    "after a squared ReLU": lambda norm, x: norm(x.relu().square()),
    "after a sigmoid": lambda norm, x: norm(x.sigmoid()),
    "after tanh": lambda norm, x: norm(x.tanh()),
    "after adding the mean token": lambda norm, x: norm(x + x.mean(1, keepdim=True)),
    "after subtracting the mean token": lambda norm, x: norm(x - x.mean(1, keepdim=True)),
    "before adding the mean token": lambda norm, x: (h := norm(x))[:, 0] + h.mean(1),
    "before subtracting a pool": lambda norm, x: (h := norm(x)) - F.avg_pool2d(h, 3, 1, 1),
    "before a product": lambda norm, x: norm(x) * x.flip(1),
    "after a gate, before a product": lambda norm, x: norm(x.sigmoid()) @ x.mT,
}


def by_hand(name):
    if name in RMS_NORMS:
        return rms_norm, RMS_NORMS[name]
    return layer_norm, lambda x: STANDARDISERS[name](x) * GAIN.to(x) + BIAS.to(x)


@pytest.mark.parametrize("name", [*STANDARDISERS, *RMS_NORMS])
def test_hand_written_norms(name, device):
    assert_same_path(*by_hand(name), inputs(3, 6, 6), device)


@pytest.mark.parametrize("name", ["two moments", "by_centring", "by_scale_and_shift", "rsqrt"])
@pytest.mark.parametrize("where", SURROUNDINGS)
def test_hand_written_norms_among_other_ops(name, where):
    fused, written = (lambda x, norm=norm: SURROUNDINGS[where](norm, x) for norm in by_hand(name))
    assert_same_path(fused, written, inputs(3, 6, 6))


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def softmax_by_hand(x):
    e = (x - x.max(-1, keepdim=True).values).exp()
    return e / e.sum(-1, keepdim=True)


def group_norm_by_hand(x):
    groups = x.view(len(x), 2, -1)
    return ((groups - mean(groups)) / (groups.var(-1, False, True) + EPS).sqrt()).view_as(x)


C = math.sqrt(2 / math.pi)
FORMS = {
    "GELU": (F.gelu, lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "GELU with its CDF": (F.gelu, lambda x: (0.5 + 0.5 * torch.erf(x * 0.5**0.5)) * x),
    "GELU halved last": (F.gelu, lambda x: x * (torch.erf(x / 2**0.5) + 1) / 2),
    "GELU with erfc": (F.gelu, lambda x: 0.5 * x * torch.erfc(-x / 2**0.5)),
    "GELU with ndtr": (F.gelu, lambda x: x * torch.special.ndtr(x)),
    "GELU tanh": (gelu_tanh, lambda x: 0.5 * x * (1.0 + torch.tanh(C * (x + 0.044715 * torch.pow(x, 3.0))))),
    "GELU tanh, products": (gelu_tanh, lambda x: 0.5 * x * (1 + torch.tanh(C * (x + 0.044715 * x * x * x)))),
    "GELU tanh, factored": (gelu_tanh, lambda x: 0.5 * x * (1 + torch.tanh(x * C * (1 + 0.044715 * x * x)))),
    "SiLU": (F.silu, lambda x: x * torch.sigmoid(x)),
    "SiLU, gate first": (F.silu, lambda x: x.sigmoid() * x),
    "SiLU in place": (F.silu, lambda x: x.mul_(x.sigmoid())),
    "SiLU into its gate": (F.silu, lambda x: x.sigmoid().mul_(x)),
    "SiLU by division": (F.silu, lambda x: x / (1 + torch.exp(-x))),
    "SiLU with a written sigmoid": (F.silu, lambda x: x * (1 / (1 + torch.exp(-x)))),
    "SwiGLU": (lambda x: F.silu(x) * x.flip(1), lambda x: x * x.sigmoid() * x.flip(1)),
    "Mish": (F.mish, lambda x: x * F.softplus(x).tanh()),
    "hard swish": (F.hardswish, lambda x: x * F.relu6(x + 3) / 6),
    "hard swish with a gate": (F.hardswish, lambda x: x * F.hardsigmoid(x)),
    "hard sigmoid gate": (lambda x: x * F.hardsigmoid(mean(x)), lambda x: x * (F.relu6(mean(x) + 3) / 6)),
    "GLU": (F.glu, lambda x: x[..., :3] * x[..., 3:].sigmoid()),
    "softmax": (lambda x: x.softmax(-1), softmax_by_hand),
    "ReLU by a mask": (F.relu, lambda x: x * (x > 0)),
    "ReLU by where": (F.relu, lambda x: torch.where(x > 0, x, 0)),
    "ReLU by maximum": (F.relu, lambda x: torch.maximum(torch.zeros_like(x), x)),
    "group norm": (lambda x: F.group_norm(x, 2), group_norm_by_hand),
    "instance norm": (F.instance_norm, by_centring),
    "division": (lambda x: x / (x.flip(1) - 0.5), lambda x: x * (x.flip(1) - 0.5).reciprocal()),
    "power of a half": (lambda x: (-math.log(2) * x).exp(), lambda x: 0.5**x),
    "fmin": (lambda x: x.minimum(x.flip(1)), lambda x: x.fmin(x.flip(1))),
    "fake quantisation": (
        lambda x: (x * 4).round() / 4,
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -128, 127),
    ),
    "square": (lambda x: x * x, torch.square),
    "absolute value": (torch.abs, lambda x: torch.maximum(x, -x)),
    "lerp": (lambda x: x.lerp(x.flip(1), 0.3), lambda x: 0.7 * x + 0.3 * x.flip(1)),
    "addcmul": (lambda x: x.addcmul(x.flip(1), x.flip(2), value=-2), lambda x: x - 2 * x.flip(1) * x.flip(2)),
    "einsum of one": (lambda x: x.sum(1), lambda x: torch.einsum("bij->bj", x)),
    "einsum without a sum": (lambda x: x * x.mT, lambda x: torch.einsum("bij,bji->bij", x, x)),
}


@pytest.mark.parametrize("name", FORMS)
def test_hand_written_forms(name, device):
    assert_same_path(*FORMS[name], inputs(3, 6, 6) * 0.7, device)


def test_only_a_gate_is_a_constant_scale():
    """The two functions are equal, but a tanh of other neurons is no gate, so both factors are followed."""
    x = inputs(3, 6, 6)
    gate, product = (
        effpath.extract(Sandwich(function, x), x)
        for function in (lambda x: x * x.flip(1).sigmoid(), lambda x: x * ((x.flip(1) / 2).tanh() + 1) / 2)
    )
    for gated, both in zip(gate, product):
        assert set(gated.neurons("first")) < set(both.neurons("first"))
