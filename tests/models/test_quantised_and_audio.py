"""Quantised layers, half precision, and models that compute their own spectrogram."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import effpath
from effpath.core.fingerprints import device_states, model_fingerprint
from tests.helpers import Lambda, assert_same_synapses

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(deprecated|reduce_range|run observer)")


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_a_dynamically_quantised_layer_is_the_float_layer_with_rounded_weights(dtype):
    model, x = nn.Sequential(nn.Linear(6, 3)), torch.randn(5, 6)
    quantised = quantization.quantize_dynamic(model, dtype=dtype)
    model[0].weight.data = quantised[0].weight().dequantize()
    found = effpath.extract(quantised, x, theta=0.8, direction=1, target=1)
    assert found[0].weighted_layers == ["0"]
    assert_same_synapses(found, effpath.extract(model, x, theta=0.8, direction=1, target=1))


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRUCell])
def test_quantised_weights_count_in_the_fingerprint(layer):
    first, second = (quantization.quantize_dynamic(nn.Sequential(layer(4, 4))) for _ in range(2))
    assert model_fingerprint(first) == model_fingerprint(copy.deepcopy(first)) != model_fingerprint(second)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_quantised_recurrent_layer_is_refused_with_advice_that_works(layer):
    model = Lambda(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=layer(3, 5, batch_first=True), head=nn.Linear(5, 2)
    )
    x = torch.randn(2, 4, 3)
    with pytest.raises(effpath.UnsupportedError, match=r"'rnn.*quantize_dynamic\(model, \{nn.Linear\}\)"):
        effpath.extract(quantization.quantize_dynamic(model), x)
    assert all(
        path.input_map().any()
        for path in effpath.extract(quantization.quantize_dynamic(model, {nn.Linear}), x)
    )


def test_the_fused_fake_quantiser_is_the_plain_one():
    fused, parts = quantization.get_default_qat_qconfig().activation(), mlp()
    model, x = nn.Sequential(parts[0], fused, parts[2]), torch.randn(5, 6)
    model(x)
    fused.disable_observer()
    grid = fused.scale.item(), fused.zero_point.item(), fused.quant_min, fused.quant_max
    plain = nn.Sequential(
        parts[0], Lambda(lambda _, x: torch.fake_quantize_per_tensor_affine(x, *grid)), parts[2]
    )
    assert_same_synapses(effpath.extract(model, x), effpath.extract(plain, x))


def test_a_converted_model_is_refused_with_advice_that_works():
    model, x = nn.Sequential(quantization.QuantStub(), mlp(), quantization.DeQuantStub()), torch.randn(5, 6)
    model.qconfig = quantization.get_default_qat_qconfig()
    prepared = quantization.prepare_qat(model)
    prepared(x)
    with pytest.raises(effpath.UnsupportedError, match=r"before convert\(\)"):
        effpath.extract(quantization.convert(prepared.eval()), x)
    assert all(path.input_map().any() for path in effpath.extract(prepared, x))


def test_a_sum_that_overflows_half_precision_is_no_nan():
    model, x, last = mlp().half(), torch.randn(64, 6).half(), effpath.LastLayers(1)
    nn.init.constant_(model[2].bias, 1000)
    with torch.no_grad(), effpath.record(model, paths=True, select=last) as run:
        assert model(x).sum().isinf()
    assert run.paths == effpath.extract(model, x, select=last)


def test_the_cached_digest_of_device_weights_notices_a_fused_optimiser():
    weight = nn.Parameter(torch.randn(5, 3))
    weight.grad = torch.ones(5, 3)
    before = device_states([weight])
    assert device_states([weight]) == before
    torch.optim.Adam([weight], fused=True).step()
    stepped = device_states([weight])
    weight.data.mul_(2)
    assert before != stepped != device_states([weight])


def stft(waves):
    return torch.stft(waves, 16, 8, window=torch.hann_window(16), return_complex=True)


SPECTROGRAMS = {
    "magnitude": lambda waves: stft(waves).abs(),
    "log power": lambda waves: (stft(waves)[..., :-1].abs() ** 2 + 1e-3).log(),
    "real pairs": lambda waves: torch.view_as_real(stft(waves)).pow(2).sum(-1),
    "parts": lambda waves: stft(waves).real ** 2,
    "own frames": lambda waves: torch.fft.rfft(waves.unfold(1, 16, 8)).abs().transpose(1, 2),
}


@pytest.mark.parametrize("form", SPECTROGRAMS)
def test_a_path_ends_at_the_spectrogram(form):
    plain = Lambda(
        lambda m, x: m.head(m.conv(x).relu().mean(2)), conv=nn.Conv1d(9, 6, 3), head=nn.Linear(6, 3)
    )
    model = Lambda(lambda m, x: plain.function(m, SPECTROGRAMS[form](x)), conv=plain.conv, head=plain.head)
    waves = torch.randn(3, 64)
    found, expected = effpath.extract(model, waves), effpath.extract(plain, SPECTROGRAMS[form](waves))
    assert_same_synapses(found, expected)
    for path, right in zip(found, expected):
        frames = path.input_map().reshape(len(right.input_map()), -1).sum(1)
        assert frames == pytest.approx(right.input_map())
