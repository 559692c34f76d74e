"""Fused attention gives the path of attention that is written out, and padding changes nothing."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, lively, pairs, weighted_synapses
from tests.walk.rules.sandwich import assert_same_alone, assert_same_path, inputs

TOKENS = 5
VISIBLE = torch.rand(TOKENS, TOKENS, generator=torch.Generator().manual_seed(0)).fill_diagonal_(1) > 0.5
CAUSAL = torch.ones(TOKENS, TOKENS).tril().bool()


def heads(x):
    return x.view(len(x), TOKENS, 3, 4, 2).permute(2, 0, 3, 1, 4).unbind()


def fused(q, k, v, mask=None):
    if mask is CAUSAL:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.scaled_dot_product_attention(q, k, v, None if mask is None else mask.to(q.device))


def logits(q, k, mask):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    return scores if mask is None else scores.masked_fill(~mask.to(q.device), -math.inf)


def by_matmul(q, k, v, mask):
    return F.dropout(logits(q, k, mask).softmax(-1).to(v.dtype), 0.1, training=False) @ v


def by_einsum(q, k, v, mask):
    return torch.einsum("bhkd,bhqk->bhqd", v, logits(q, k, mask).softmax(-1))


def by_bmm(q, k, v, mask):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    bias = q.new_zeros(TOKENS, TOKENS)
    if mask is not None:
        bias.masked_fill_(~mask.to(q.device), torch.finfo(q.dtype).min)
    return torch.bmm(torch.baddbmm(bias, q, k.mT, alpha=0.5**0.5).softmax(-1), v).unflatten(0, (-1, 4))


def transposed(q, k, v, mask):
    return (v.mT @ logits(q, k, mask).mT.softmax(-2)).mT


def by_exp(q, k, v, mask):
    scores = logits(q, k, mask)
    e = (scores - scores.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)) @ v


def by_log_softmax(q, k, v, mask):
    return logits(q, k, mask).log_softmax(-1).exp() @ v


def by_broadcasting(q, k, v, mask):
    return (logits(q, k, mask).softmax(-1)[..., None] * v[:, :, None]).sum(-2)


def masked_afterwards(q, k, v, mask):
    weights = logits(q, k, None).softmax(-1) * (1.0 if mask is None else mask.to(q))
    return (weights / weights.sum(-1, keepdim=True)) @ v


@pytest.mark.parametrize("mask", [None, VISIBLE, CAUSAL], ids=["unmasked", "masked", "causal"])
@pytest.mark.parametrize(
    "written",
    [by_matmul, by_einsum, by_bmm, transposed, by_exp, by_log_softmax, by_broadcasting, masked_afterwards],
)
def test_hand_written_attention(written, mask, device):
    x = inputs(2, TOKENS, 24) / 2
    assert_same_path(lambda x: fused(*heads(x), mask), lambda x: written(*heads(x), mask), x, device)


def test_grouped_query_attention(device):
    def grouped(x):
        q, k, v = heads(x)
        return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)

    def repeated(x):
        q, k, v = heads(x)
        return by_matmul(q, k[:, :2].repeat_interleave(2, 1), v[:, :2].repeat_interleave(2, 1), None)

    assert_same_path(grouped, repeated, inputs(2, TOKENS, 24), device)


def test_the_path_follows_the_values_and_never_looks_ahead():
    def forward(m, x):
        return m.head(F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x), is_causal=True)[:, 2])

    model = Lambda(forward, **{name: nn.Linear(8, 8) for name in ("q", "k", "v", "head")})
    for path in effpath.extract(model, torch.randn(3, TOKENS, 8), theta=1):
        assert path.size(layer="q") == path.size(layer="k") == 0
        assert set(path.neurons("v") // 8) == {0, 1, 2}


def written_out(attention, x, padding):
    """What ``nn.MultiheadAttention`` computes for a batch-first input, in its own layout of tokens first."""
    packed = F.linear(x.transpose(0, 1), attention.in_proj_weight, attention.in_proj_bias)
    q, k, v = packed.unflatten(-1, (3, attention.num_heads, -1)).permute(2, 1, 3, 0, 4)
    mixed = logits(q, k, ~padding[:, None, None]).softmax(-1) @ v
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention(need_weights, batch_first, device):
    def module(m, x, padding):
        x = m.first(x) if batch_first else m.first(x).transpose(0, 1)
        out = m.attention(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]
        return m.head(out[:, 0] if batch_first else out[0])

    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first)
    parts = {"first": nn.Linear(8, 8), "attention": attention, "head": nn.Linear(8, 3)}
    model = Lambda(module, **parts).double().to(device)
    other = Lambda(lambda m, x, padding: m.head(written_out(m.attention, m.first(x), padding)[:, 0]), **parts)
    x = inputs(3, TOKENS, 8), torch.arange(TOKENS) >= torch.tensor([[5], [2], [4]])
    paths = effpath.extract(model, x, theta=0.9)
    assert_same_synapses(paths, effpath.extract(other, x, theta=0.9))
    assert "attention.out_proj" in paths[0].weighted_layers
    assert not paths[1].input_map()[2:].any()


def test_cross_attention_with_extra_keys():
    attention = nn.MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, kdim=6, vdim=6)
    model = Lambda(
        lambda m, memory, x: m.attention(x, memory, memory)[0].mean(0), attention=attention
    ).double()
    assert_same_alone(model, {"memory": inputs(TOKENS, 3, 6), "x": inputs(2, 3, 8)}, axis=1, theta=0.9)


class Sentences(nn.Module):
    def __init__(self, pooling, **options):
        super().__init__()
        self.pooling, self.words, self.places = pooling, nn.Embedding(20, 8), nn.Embedding(12, 8)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options), 2
        )
        self.head = nn.Linear(8, 3)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places((mask.long().cumsum(1) - 1).clamp(min=0))
        x = self.encoder(x, src_key_padding_mask=mask == 0)
        return self.head(self.pooling(x, mask))


POOLINGS = {
    "first token": lambda x, mask: x[:, 0],
    "last token": lambda x, mask: x[torch.arange(len(x), device=x.device), mask.long().sum(1) - 1],
    "masked mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1e-9),
    "mean by matmul": lambda x, mask: (mask[:, None].to(x) @ x)[:, 0] / mask.sum(1, keepdim=True),
    "masked max": lambda x, mask: x.masked_fill(mask[..., None] == 0, -math.inf).amax(1),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("pooling", "norm_first"), [(name, i % 2 == 1) for i, name in enumerate(POOLINGS)])
def test_padding_changes_nothing(pooling, norm_first, device):
    model = lively(Sentences(POOLINGS[pooling], norm_first=norm_first, activation="gelu")).double().to(device)
    lengths, ids = [7, 3, 5], torch.randint(20, (3, 7))
    mask = (torch.arange(7) < torch.tensor(lengths)[:, None]).to(torch.bool if norm_first else torch.long)
    padded = effpath.extract(model, (ids, mask), theta=0.9)
    assert any(path.size(layer=path.weighted_layers[0]) for path in padded)
    for i, (path, length) in enumerate(zip(padded, lengths)):
        (alone,) = effpath.extract(model, (ids[i : i + 1, :length], mask[i : i + 1, :length]), theta=0.9)
        assert weighted_synapses([alone]) == weighted_synapses([path])
        assert path.jaccard(alone, unit="weight") == 1
        assert path.neurons("words").max() < 8 * length
        np.testing.assert_allclose(path.input_map(), np.pad(alone.input_map(), (0, 7 - length)))
        assert path.input_map().sum() > 0.5


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_encoder_gives_the_logits_of_its_fused_fast_path():
    model, ids = Sentences(POOLINGS["first token"]).eval(), torch.randint(20, (2, 6))
    mask = torch.arange(6) < torch.tensor([[6], [2]])
    with torch.no_grad():
        expected = model(ids, mask).max(1).values
    np.testing.assert_allclose(effpath.extract(model, (ids, mask)).logits, expected, atol=1e-5)


def test_an_embedding_ends_the_path():
    model = Lambda(
        lambda m, ids: m.head(m.words(ids).flatten(1)), words=nn.Embedding(9, 4), head=nn.Linear(12, 2)
    )
    indexed = Lambda(lambda m, ids: m.head(m.words.weight[ids].flatten(1)), **dict(model.named_children()))
    ids = torch.randint(9, (3, 3))
    for path, same in zip(effpath.extract(model, ids), effpath.extract(indexed, ids)):
        assert path.neurons("words").tolist() == path.synapses("head").source.tolist()
        assert not len(path.synapses("words"))
        assert pairs(same, "head") == pairs(path, "head")
        assert same.input_map().tolist() == path.input_map().tolist()


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("samples", [2, TOKENS, 8])
def test_sequence_first_batches(samples, device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)
    model = Lambda(lambda m, x: m.head(m.encoder(x).mean(0)), encoder=encoder, head=nn.Linear(8, 3))
    model, x = lively(model).double().to(device), inputs(TOKENS, samples, 8)
    paths = assert_same_alone(model, x, axis=1, theta=0.8)
    batch_first = Lambda(lambda m, x: m.inner(x.transpose(0, 1)), inner=copy.deepcopy(model))
    assert_same_synapses(paths, effpath.extract(batch_first, x.transpose(0, 1), theta=0.8))


@pytest.mark.parametrize("samples", [3, 4])
def test_windows_folded_into_the_batch(samples, device):
    def forward(m, x):
        windows = x.roll(1, 1).view(-1, 2, 2, 2, 2, 8).transpose(2, 3).reshape(-1, 4, 8)
        windows = m.attention(windows, windows, windows)[0]
        return m.head(windows.view(-1, 2, 2, 2, 2, 8).transpose(2, 3).reshape(len(x), -1))

    model = Lambda(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True), head=nn.Linear(128, 3))
    assert_same_alone(model.double().to(device), inputs(samples, 4, 4, 8), theta=1)
