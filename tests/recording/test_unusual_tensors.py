"""Tensors with no elements, and quantised ones."""

import pytest
import torch
from torch import nn
from torch.ao.nn import quantized
from torch.testing import assert_close

import effpath
from tests.helpers import Lambda

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:Initializing zero-element")


@pytest.fixture(params=["memory", "file", "gzip"])
def where(request, tmp_path):
    file = None if request.param == "memory" else tmp_path / "run.h5"
    return {"file": file, "compression": "gzip" if request.param == "gzip" else None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_empty_slice(where, dtype):
    def forward(m, x):
        return m.head(torch.cat([x[:, :4].relu(), m.rest(x[:, 4:])], 1))

    model, x = Lambda(forward, rest=nn.Tanh(), head=nn.Linear(4, 2)).to(dtype), torch.randn(3, 4).to(dtype)
    with effpath.record(model, **where, gradients=True, paths=True, against="rest") as run:
        for _ in range(2):
            model(x).sum().backward()
    assert run["head"][:3].output.equal(model(x))
    assert run["rest"].output.shape == run["rest"].grad_output.shape == (6, 0)
    assert run["rest"][1].input.shape == (0,) and run["rest"].input.dtype == dtype
    assert run.paths == effpath.extract(run, against="rest")


def test_an_expert_that_gets_no_sample(where):
    def forward(m, x):
        (rows,) = torch.where(x[:, 0] > 9)
        return m.head(x.index_add(0, rows, m.expert(x[rows])))

    model, x = Lambda(forward, expert=nn.Linear(4, 4), head=nn.Linear(4, 2)), torch.randn(3, 4)
    with effpath.record(model, **where, gradients=True) as run:
        model(x).sum().backward()
    assert run.samples == 3 and run["head"].output.equal(model(x))
    assert run["expert"].output.shape == run["expert"][1].output.shape == (0, 4)
    assert run["expert"].grad_parameters["weight"].equal(torch.zeros(4, 4))


def test_a_batch_with_no_samples(where):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.randn(3, 4)
    with effpath.record(model, **where, gradients=True) as run:
        for part in (x[:0], x[:2], x[:0], x[2:]):
            model(part).sum().backward()
    assert [batch.samples for batch in run.batches] == [0, 2, 0, 1]
    assert run["0"].input.equal(x) and run["0"][1:].input.equal(x[1:]) and run["0"][2].input.equal(x[2])


@pytest.mark.parametrize("layers", [None, "1"])
@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32])
def test_a_quantised_tensor_keeps_its_grid(where, dtype, layers):
    model = nn.Sequential(nn.Linear(4, 3), quantized.Quantize(0.05, 64, dtype), quantized.DeQuantize())
    with effpath.record(model, **where, layers=layers) as run:
        expected = torch.cat([model(x) for x in torch.randn(2, 2, 4)])
    found = run["1"].output
    assert (found.dtype, found.q_zero_point()) == (dtype, 64)
    assert found.dequantize().equal(expected) and run["1"][3].output.dequantize().equal(expected[3])


QUANTISERS = {
    "a grid for each batch": lambda _, x: torch.quantize_per_tensor(x, len(x) / 100, 128, torch.quint8),
    "a grid for each channel": lambda _, x: torch.quantize_per_channel(
        x, torch.tensor([0.1, 0.02]), torch.tensor([100, 128]), 1, torch.quint8
    ),
}


@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
def test_tensors_on_several_grids_come_back_as_their_values(quantise, where):
    model = nn.Sequential(Lambda(quantise), quantized.DeQuantize())
    with effpath.record(model, **where) as run:
        expected = torch.cat([model(x) for x in torch.randn(7, 2).split([5, 2])])
    assert run["0"].output.equal(expected)


@pytest.mark.parametrize("how", ["static", "dynamic"])
def test_a_whole_quantised_model(how, where):
    quantization, x = torch.ao.quantization, torch.randn(6, 4)
    layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    if how == "static":
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        quantization.prepare(model, inplace=True)(x)
        quantization.convert(model, inplace=True)
    else:
        model = quantization.quantize_dynamic(model)
    with effpath.record(model, **where) as run:
        assert model(x).equal(run["4"].output)
    before = model[:2](x).dequantize()
    assert (before < 0).any()
    assert_close(run["1"].output.dequantize(), before)
    assert_close(run["2"][4].output.dequantize(), before[4].relu())
