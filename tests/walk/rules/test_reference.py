"""``extract`` against the per-neuron reference, on random networks."""

import copy
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.kernels import compiled
from tests.helpers import lively
from tests.walk.rules import reference
from tests.walk.rules.reference import Add, Concatenate, Network, Product, Reduce, Scale

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SETTINGS = [
    {"theta": 0.5},
    {"theta": 0.15, "rank": 2},
    {"theta": 0.9, "target": [0, 1, 3]},
    {"theta": 0.7, "target": 1, "direction": +1},
    {"theta": 1.0},
    {"theta": 0.5, "rank": 2, "direction": -1},
]


def check(network, x, device, **options):
    """Compare every layer, and give the corners of the definition that came up."""
    expected = reference.paths(network, x, **options)
    paths = effpath.extract(copy.deepcopy(network).to(device), x, **options)
    for path, slow in zip(paths, expected, strict=True):
        assert path.target == slow.target
        for layer in ["input", *network.sources]:
            if layer == "gate":  # a constant scale, which no path can enter
                assert layer not in path.layers and not slow.neurons[layer]
                continue
            assert path.neurons(layer).tolist() == sorted(slow.neurons[layer]), layer
            if layer == "input" or isinstance(getattr(network, layer), nn.Flatten):
                continue
            terms = Counter()
            for neuron, term in slow.terms[layer]:
                terms[neuron, term.operand, term.source] += term.value
            found = path.synapses(layer)
            assert list(zip(found.target, found.operand, found.source)) == sorted(terms), layer
            values = np.array([terms[key] for key in sorted(terms)])
            sums = ~np.isnan(values)
            np.testing.assert_allclose(found.contribution[sums], values[sums], rtol=1e-4, atol=1e-6)
            if layer in path.weighted_layers:
                assert path.weights(layer).tolist() == sorted({t.weight for _, t in slow.terms[layer]}), layer
    if options.keys() == {"theta"}:  # other classes' paths are narrow, and may well end at a zero scale
        assert any(slow.neurons["input"] for slow in expected), "the check is too weak"
    return set().union(*(slow.cases for slow in expected))


def classifier(shape, **layers):
    """Close the layers with a linear head, and give the network and three inputs, in float64."""
    x = torch.randn(3, *shape, dtype=torch.float64)
    width = Network(**layers).double().eval()(x)[0].numel()
    network = lively(Network(**layers, flat=nn.Flatten(), head=nn.Linear(width, 4))).double()
    for module in network.modules():
        if "Norm" in type(module).__name__ and module.weight is not None:
            module.weight.data.view(-1)[1] = 0
    return broadened(network, x)


def broadened(network, x):
    """Give each sample a class whose terms are all positive, so that its path is broad."""
    features = network.values(x)["flat"].detach()
    network.head.weight.data[:3] = network.head.weight.data[:3].abs() * features.sign()
    return network, x


def whole_numbers(network, x):
    """Small integers everywhere, so that terms tie and thresholds are met exactly."""
    for parameter in network.parameters():
        parameter.data = torch.randint_like(parameter, -2, 3)
    return broadened(network.float(), torch.randint_like(x, -2, 3).float())


def random_convolution(pick, axes, channels):
    def each(*choices):
        return tuple(pick(choices) for _ in range(axes))

    settings = {"kernel_size": each(1, 2, 3), "dilation": each(1, 2), "groups": pick([1, 2, channels])}
    settings["bias"] = pick([True, False])
    form = pick(["strided", "strided", "same", "transposed"])
    if form == "transposed":
        stride = each(1, 2, 3)
        settings |= {"stride": stride, "output_padding": [pick(range(s)) for s in stride]}
        return getattr(nn, f"ConvTranspose{axes}d")(channels, 4, padding=each(0, 1), **settings)
    settings |= {"padding": "same"} if form == "same" else {"padding": each(0, 1, 2), "stride": each(1, 2)}
    mode = pick(["zeros", "reflect", "replicate", "circular"])
    return getattr(nn, f"Conv{axes}d")(channels, 4, padding_mode=mode, **settings)


@pytest.mark.parametrize("seed", range(36))
def test_convolutions(seed, device):
    torch.manual_seed(seed)
    axes = 1 + seed % 3
    layer = random_convolution(random.Random(seed).choice, axes, 4)
    network, x = classifier((4, *[(11,), (6, 7), (5, 5, 5)][axes - 1]), conv=layer)
    if seed % 2:
        network, x = whole_numbers(network, x)
    check(network, x, device, **SETTINGS[seed // 6])


LAYERS = [
    nn.MaxPool1d(3, 2, 1),
    nn.MaxPool2d(2),
    nn.MaxPool2d((3, 2), (2, 1), (1, 0), dilation=(1, 2), ceil_mode=True),
    nn.MaxPool3d(2, 1),
    nn.AdaptiveMaxPool1d(4),
    nn.AdaptiveMaxPool2d((3, 2)),
    nn.AdaptiveMaxPool3d(2),
    nn.AvgPool1d(3, 2, 1),
    nn.AvgPool2d(2),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    nn.AvgPool2d((3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
    nn.AvgPool2d(3, 1, 1, divisor_override=-4),
    nn.AvgPool3d((2, 3, 2), 2, (0, 1, 1)),
    nn.AdaptiveAvgPool1d(4),
    nn.AdaptiveAvgPool2d(1),
    nn.AdaptiveAvgPool2d((4, 9)),
    nn.AdaptiveAvgPool3d((2, 1, 3)),
    Reduce("mean", 2, 3),
    Reduce("mean", -1, 1),
    Reduce("sum", 1),
    Reduce("amax", 2),
    nn.BatchNorm1d(4),
    nn.BatchNorm2d(4),
    nn.BatchNorm3d(4, affine=False),
    nn.InstanceNorm2d(4, affine=True),
    nn.GroupNorm(2, 4),
    nn.LayerNorm([6, 7]),
    nn.RMSNorm(7),
    Scale(torch.tensor([-2.0, 0.0, 0.5, -1.0]).view(4, 1, 1)),
    *(make() for make in (nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish)),
    *(make() for make in (nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Hardswish, nn.Hardtanh, nn.LogSigmoid)),
    nn.Linear(7, 3),
]


@pytest.mark.parametrize("number", range(len(LAYERS)), ids=[type(each).__name__ for each in LAYERS])
def test_layers(number, device):
    """The norm after the layer hands on directions that are not the neurons' own signs."""
    layer = copy.deepcopy(LAYERS[number])
    axes = {"1d": 1, "3d": 3}.get(type(layer).__name__[-2:], 2)
    shape = (2, *[(11,), (6, 7), (3, 4, 5)][axes - 1])
    conv = getattr(nn, f"Conv{axes}d")(2, 4, 3, padding=1)
    conv.weight.data *= 5
    channels = layer.eval()(conv(torch.zeros(1, *shape))).shape[1]
    after = getattr(nn, f"BatchNorm{axes}d")(channels) if channels > 1 else nn.Tanh()
    network, x = classifier(shape, conv=conv, layer=layer, after=after)
    for options in (SETTINGS[0], SETTINGS[1 + number % 5]):
        check(network, x, device, **options)


def branching():
    return classifier(
        (2, 6, 6),
        stem=nn.Conv2d(2, 4, 3, padding=1),
        relu=nn.ReLU(),
        norm=nn.BatchNorm2d(4),
        conv=nn.Conv2d(4, 4, 3, padding=1),
        residual=(Add(), "conv", "stem"),
        squeeze=Reduce("mean", 2, 3),
        excite=nn.Conv2d(4, 4, 1),
        gate=nn.Sigmoid(),
        gated=(Product(), "residual", "gate"),
        product=(Product(), "norm", "stem"),
        difference=(Add(-1), "gated", "product"),
        broadcast=(Add(-3), "squeeze", "norm"),
        joined=(Concatenate(), "difference", "norm", "broadcast"),
        pool=nn.MaxPool2d(2),
    )


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_branches_products_and_gates(options, device):
    check(*branching(), device, **options)


def test_the_corners_of_the_definition(device):
    cases = check(*branching(), device, theta=0.95)
    assert {"conflict", "switched off", "negative scale", "zero scale", "total not positive"} <= cases


@pytest.mark.parametrize("theta", [0.25, 0.5, 0.75, 1])
def test_ties(theta, device):
    network, x = classifier(
        (2, 8, 8),
        first=nn.Conv2d(2, 4, 3, padding=1),
        relu=nn.ReLU(),
        scale=Scale(torch.ones(4, 1, 1)),
        second=nn.Conv2d(4, 4, 1),
        add=(Add(), "second", "first"),
        product=(Product(), "add", "relu"),
        both=(Add(-1), "product", "add"),
        largest=nn.MaxPool2d(2),
        average=nn.AvgPool2d(2),
    )
    cases = check(*whole_numbers(network, x), device, theta=theta)
    assert "tie" in cases or theta == 1


@pytest.mark.parametrize("width", [31, 32, 33, 1024, 1025, 2500])
@pytest.mark.parametrize("ties", [False, True])
def test_wide_sums(width, ties, device):
    network, x = classifier((width,), wide=nn.Linear(width, 6))
    check(*(whole_numbers(network, x) if ties else (network, x)), device, theta=0.75)


def test_several_threads(monkeypatch):
    if pytest.importorskip("numba").config.NUMBA_NUM_THREADS < 2:
        pytest.skip("one core")
    calls, parallel, threads = [], compiled.select_parallel, torch.get_num_threads()
    monkeypatch.setattr(
        compiled, "select_parallel", lambda *args, **more: calls.append(args) or parallel(*args, **more)
    )
    network, x = classifier((4, 10, 10), first=nn.Conv2d(4, 8, 3), relu=nn.ReLU(), second=nn.Conv2d(8, 8, 3))
    network, x = whole_numbers(network, x)
    torch.set_num_threads(2)
    try:
        check(network, x, "cpu", theta=0.75)
        check(network, x, "cpu", theta=1)
    finally:
        torch.set_num_threads(threads)
    assert calls
