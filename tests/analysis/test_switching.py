"""A copy with units switched off computes what plain hooks do, from its state dict alone."""

import copy
import io

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import effpath
from effpath.analysis.editing.switching import switch_off
from tests.helpers import Lambda, golden, has_hooks, lively


def reloaded(model, edited):
    """An unedited copy of the model that has read the edited one's saved state."""
    file = io.BytesIO()
    torch.save(edited.state_dict(), file)
    fresh = copy.deepcopy(model)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


@torch.no_grad()
def hooked(model, x, units, axis=1, reference=None, inputs=False):
    """The output with some indices of modules' outputs, or inputs, at zero or at their means over `reference`."""

    def run(data, change):
        def register(name):
            module = model.get_submodule(name)
            if inputs:
                return module.register_forward_pre_hook(lambda _, args: change(name, args[0]))
            return module.register_forward_hook(lambda _, __, out: change(name, out))

        handles = [register(name) for name in units]
        output = model(data)
        for handle in handles:
            handle.remove()
        return output

    def replace(name, tensor):
        tensor = tensor.clone()
        tensor.movedim(axis, -1)[..., units[name]] = means[name][units[name]] if means else 0
        return tensor

    means = {}
    if reference is not None:
        first = int(hasattr(model, "generate"))  # a language model's first token is a sink
        run(
            reference,
            lambda name, t: means.update({name: t[:, first:].movedim(axis, -1).flatten(0, -2).mean(0)}),
        )
    return run(x, replace)


def assert_computes(model, edited, x, expected, pick=lambda out: out):
    assert not torch.allclose(pick(model(x)), pick(expected), atol=1e-4), "the units do nothing"
    torch.testing.assert_close(pick(reloaded(model, edited)(x)), pick(expected), atol=2e-5, rtol=1e-4)


def test_channels_are_zero_and_the_model_is_left_alone():
    model, x, _ = golden("lenet")
    before, units = copy.deepcopy(model.train().state_dict()), {"conv1": [2], "conv2": [0, 9], "fc1": [5, 83]}
    edited = switch_off(model, x[:2], units)
    assert_computes(model, edited, x, hooked(model, x, units))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training and edited.training and not has_hooks(model) and not has_hooks(edited)
    assert all(each.requires_grad and each.is_leaf for each in edited.parameters())


def test_a_batch_norm_after_a_channel_is_silenced_and_the_shortcut_stays():
    model, x, _ = golden("residual")
    edited = switch_off(model, x[:1], {"stem.0": [1], "blocks.1.conv2": [3, 4], "blocks.2.conv1": [0]})
    expected = hooked(model, x, {"stem.1": [1], "blocks.1.bn2": [3, 4], "blocks.2.bn1": [0]})
    assert_computes(model, edited, x, expected)


@pytest.mark.parametrize(
    ("name", "units"),
    [("lenet", {"conv2": [0, 9], "fc2": [50]}), ("residual", {"stem.0": [1], "blocks.1.shortcut.0": [3, 4]})],
)
def test_a_reference_holds_channels_at_their_means(name, units):
    model, x, _ = golden(name)
    edited = switch_off(model, x[:2], units, reference=x[4:])
    assert_computes(model, edited, x, hooked(model, x, units, reference=x[4:]))


def frozen_norm():
    norm = FrozenBatchNorm2d(6)
    norm.bias += 1
    return norm


@pytest.mark.parametrize(
    ("first", "second", "zero_at"),
    [
        (lambda: nn.ConvTranspose2d(4, 6, 2, groups=2), nn.Tanh, "0"),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect", groups=2), nn.Sigmoid, "0"),
        (lambda: nn.Conv2d(4, 6, 2), lambda: nn.BatchNorm2d(6, affine=False), "1"),
        (lambda: nn.Conv2d(4, 6, 2), frozen_norm, "1"),
        (lambda: nn.Conv2d(4, 6, 2).to(memory_format=torch.channels_last), lambda: nn.GroupNorm(2, 6), "0"),
    ],
)
def test_other_convolutions_and_norms(first, second, zero_at):
    model = nn.Sequential(first(), second(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(6, 3))
    model, x = lively(model), torch.randn(3, 4, 5, 5)
    assert_computes(model, switch_off(model, x, {"0": [1, 3]}), x, hooked(model, x, {zero_at: [1, 3]}))


def test_a_norm_that_is_not_the_only_reader_is_left_as_it_is():
    parts = {"a": nn.Linear(4, 5), "norm": nn.BatchNorm1d(5), "out": nn.Linear(5, 3)}
    model, x = lively(Lambda(lambda m, x: m.out((h := m.a(x)) + m.norm(h)), **parts)), torch.randn(3, 4)
    assert_computes(model, switch_off(model, x, {"a": [2]}), x, hooked(model, x, {"a": [2]}))


class Attention(nn.Module):
    """Four heads of width 2, from one fused projection."""

    def __init__(self, how, bias=True):
        super().__init__()
        self.how, self.qkv = how, nn.Linear(8, 24)
        self.mix, self.out = nn.Linear(8, 8, bias=bias), nn.Linear(8, 3)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 2)).permute(2, 0, 3, 1, 4)
        if self.how == "grouped":
            heads = F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)
        else:
            heads = (q @ k.mT).softmax(-1) @ v
        joined = heads.permute(0, 2, 3, 1) if self.how == "interleaved" else heads.transpose(1, 2)
        joined = F.layer_norm(joined.flatten(2), (8,)) if self.how == "normed" else joined.flatten(2)
        return self.out((x + self.mix(joined)).tanh().mean(1))


def attention_steps(model, x, **options):
    return [each.name for each in effpath.circuits(model, x, **options).units if each.kind == "head"]


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize(
    ("how", "columns"), [("plain", [2, 3, 4, 5]), ("grouped", [2, 3, 4, 5]), ("interleaved", [1, 2, 5, 6])]
)
def test_heads(how, columns, mean):
    model, x = Attention(how).eval(), torch.randn(3, 5, 8)
    reference = torch.randn(6, 5, 8) if mean else None
    edited = switch_off(model, x, {attention_steps(model, x)[0]: [1, 2]}, reference=reference)
    assert_computes(model, edited, x, hooked(model, x, {"mix": columns}, -1, reference, inputs=True))


@pytest.mark.parametrize("samples", [1, 3])
def test_torchs_own_attention(samples):
    parts = {"att": nn.MultiheadAttention(8, 4, batch_first=True), "out": nn.Linear(8, 3)}
    model = Lambda(lambda m, x: m.out(m.att(x, x, x)[0].mean(1)), **parts).eval()
    x, expected = torch.randn(3, 5, 8), copy.deepcopy(model)
    expected.att.in_proj_weight.data[16 + 6 :] = expected.att.in_proj_bias.data[16 + 6 :] = 0  # its values
    assert_computes(
        model, switch_off(model, x[:samples], {attention_steps(model, x)[0]: [3]}), x, expected(x)
    )


def test_gpt2_with_its_transposed_and_tied_weights():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=4, initializer_range=0.5)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (3, 6))

    def last(out):
        return out.logits[:, -1]

    for units, expected in (
        (
            {attention_steps(model, ids, scores=last)[1]: [2]},
            hooked(model, ids, {"transformer.h.1.attn.c_proj": [4, 5]}, -1, ids, inputs=True),
        ),
        (channels := {"transformer.h.0.mlp.c_fc": [7]}, hooked(model, ids, channels, -1, ids)),
    ):
        assert_computes(model, switch_off(model, ids, units, reference=ids, scores=last), ids, expected, last)
    with pytest.raises(effpath.UnsupportedError, match="'lm_head' and 'transformer.wte' share"):
        switch_off(model, ids, {"lm_head": [3]}, scores=last)


def test_a_layer_that_runs_twice_is_switched_off_in_both_calls_or_not_at_all():
    model = Lambda(lambda m, x: m.out(m.a(m.a(x).tanh())), a=nn.Linear(4, 4), out=nn.Linear(4, 3))
    x = torch.randn(3, 4)
    once, again = effpath.circuits(model, x).layers
    assert_computes(model, switch_off(model, x, {once: [1], again: [1]}), x, hooked(model, x, {"a": [1]}))
    for units, reference in (
        ({once: [1]}, None),
        ({once: [1], again: [2]}, None),
        ({once: [1], again: [1]}, x),
    ):
        with pytest.raises(effpath.UnsupportedError, match=r"share 'a\.(weight|bias)'"):
            switch_off(model, x, units, reference=reference)


def test_tables_and_circuits_name_units_as_mappings_do():
    model, x, _ = golden("lenet")
    top = effpath.circuits(model, x[:1])[0].top(4)
    rows = [node.split(":") for node in top.nodes]
    table = pd.DataFrame({"layer": [layer for layer, _ in rows], "unit": [int(unit) for _, unit in rows]})
    expected = hooked(model, x, {layer: list(rows.unit) for layer, rows in table.groupby("layer")})
    for units in (top, table):
        assert_computes(model, switch_off(model, x, units), x, expected)
    top = effpath.circuits(model, x[:1], reference=x)[0].top(4)
    assert_computes(model, switch_off(model, x, top), x, effpath.patch(model, x, top))
    assert switch_off(model, x, table.head(0))(x).equal(model(x))


@pytest.mark.parametrize(
    ("units", "error", "words"),
    [
        ({"blocks.1": [0]}, effpath.UnsupportedError, "'blocks.1.conv2', 'blocks.1.shortcut.0': name those"),
        ({"stem.1": [0]}, effpath.UnsupportedError, "come from 'stem.0'"),
        ({"blocks.1.conv": [0]}, KeyError, "blocks.1.conv2"),
        ({"stem.0": [8]}, ValueError, "8 channels, and an index lies outside"),
        ({"stem.0": [-1]}, ValueError, "an index lies outside"),
        (pd.DataFrame({"layer": ["fc"], "kind": "weight", "unit": 0}), ValueError, "lists weights"),
        (pd.DataFrame({"layer": ["fc"]}), ValueError, "lacks 'unit'"),
        ([1, 2], TypeError, "not list"),
    ],
)
def test_wrong_units_are_refused(units, error, words):
    model, x, _ = golden("residual")
    with pytest.raises(error, match=words):
        switch_off(model, x[:2], units)


def test_what_weights_cannot_express_is_refused():
    x = torch.randn(3, 5, 8)
    for model, reference, words in (
        (Attention("normed"), None, "not by one linear layer"),
        (Attention("plain", bias=False), x, "'mix' has no bias"),
    ):
        with pytest.raises(effpath.UnsupportedError, match=words):
            switch_off(model, x, {attention_steps(model, x)[0]: [0]}, reference=reference)
    for first, reference, words in (
        (nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)), None, "computed as it runs"),
        (nn.Linear(8, 4, bias=False), x[0], "'0' has no bias"),
    ):
        model = nn.Sequential(first, nn.ReLU(), nn.Linear(4, 2))
        with pytest.raises(effpath.UnsupportedError, match=words):
            switch_off(model, x[0], {effpath.circuits(model, x[0]).layers[0]: [0]}, reference=reference)
