"""Backward rules: conservation in many families, and effects against a model with the rules written in by hand."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import effpath
from tests.helpers import Lambda, has_hooks, lively
from tests.relevance.families import FAMILIES, build, prompts

ALL = 10**6
pytestmark = pytest.mark.filterwarnings("error:No backward rule", "ignore:.*attention sink")


def relevance(model, x, rule="relp", neurons=ALL, synapses=False, steps=1, **options):
    select = effpath.Relevance(neurons, rule=rule, synapses=synapses, steps=steps)
    return effpath.extract(model, x, select=select, **{"target": 1, "against": 2} | options)


def input_total(path):
    return sum(path.input_effects(name).sum() for name in path.input_layers)


@pytest.mark.parametrize(
    "family, attention", [(f, a) for f in FAMILIES for a in ("eager", "sdpa") if (f, a) != ("gemma2", "sdpa")]
)
def test_the_inputs_effects_add_up_to_the_contrast(family, attention):
    model = build(family, attention)
    x = prompts(model)
    logits = model(**x).logits[:, -1].detach()
    paths = relevance(model, x, neurons=20, task="next-token")
    np.testing.assert_allclose(
        list(map(input_total, paths)), logits[:, 1] - logits[:, 2], rtol=2e-4, atol=1e-5
    )
    assert {len(path.table()) for path in paths} == {20}


def test_plain_gradients_do_not_add_up():
    model = build("llama")
    (path,) = relevance(model, prompts(model, 1), "gradient", task="next-token")
    assert abs(input_total(path) - path.score) > 0.1 * abs(path.score)


def _by_hand(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.silu(x, inplace=True),
        lambda x: F.hardswish(x[..., :6], inplace=True).repeat(1, 1, 2),
        lambda x: F.relu6(9 * x),
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: x.tanh() * x.flip(-1),
        lambda x: x.clone().mul_(x.flip(-1).tanh()),
        lambda x: x * x.flip(-1).sigmoid(),
        lambda x: F.gelu(F.rms_norm(x, (12,), torch.linspace(-1, 2, 12).double())),
        lambda x: F.gelu(F.group_norm(x, 2, torch.linspace(-1, 2, 4).double())),
        lambda x: F.gelu(F.instance_norm(x, weight=torch.linspace(-1, 2, 4).double())),
        lambda x: F.mish(F.normalize(x, dim=-1)),
        lambda x: F.elu(_by_hand(x)),
        lambda x: F.gelu(F.scaled_dot_product_attention(x, x, x)),
        lambda x: F.gelu(torch.einsum("bqk,bkd->bqd", (x @ x.mT).softmax(-1), x)),
    ],
)
def test_every_spelling_of_an_activation_gate_or_norm_conserves(function):
    parts = {"first": nn.Linear(5, 12, bias=False), "last": nn.Linear(12, 3, bias=False)}
    model = Lambda(lambda m, x: m.last(function(m.first(x))).mean(1), **parts).double()
    x = torch.randn(3, 4, 5).double()
    np.testing.assert_allclose(
        list(map(input_total, relevance(model, x))), (model(x) @ x.new([0, 1, -1])).detach()
    )


def test_torch_s_own_transformer_conserves():
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True, bias=False)
    model = lively(Lambda(lambda m, x: m.head(m.layer(x)[:, 0]), layer=layer, head=nn.Linear(8, 3, False)))
    for path in relevance(model.double(), torch.randn(2, 4, 8).double()):
        assert input_total(path) == pytest.approx(path.score)


class Block(nn.Module):
    """With ``rule``, the rules are written into the forward pass, by detaching."""

    def __init__(self, fused):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 3)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.gate, self.up, self.down = nn.Linear(8, 10), nn.Linear(8, 10), nn.Linear(10, 8)
        self.wide, self.act, self.narrow = nn.Linear(8, 10), nn.GELU(), nn.Linear(10, 8)
        self.fused, self.seen = fused, []

    def forward(self, ids, rule=None):
        def share(x, part):
            return part * x + (1 - part) * x.detach() if rule else x

        def linear(function, x):
            return x * (function(x) / x).detach() if rule else function(x)

        def seen(x):
            self.seen.append(x)
            return x

        def attend(x):
            q, k, v = self.qkv(x).view(*ids.shape, 3, 2, 4).permute(2, 0, 3, 1, 4)
            weights, values = (0.25, 0.5) if rule == "attnlrp" else (0, 1)
            q, k, v = share(q, weights), share(k, weights), share(v, values)
            mixed = F.scaled_dot_product_attention(q, k, v) if self.fused else (q @ k.mT / 2).softmax(-1) @ v
            return self.out(mixed.transpose(1, 2).flatten(2))

        self.seen = []
        x = seen(self.embed(ids))
        x = x + self.down(seen(share(linear(F.silu, self.gate(x)), 0.5) * share(self.up(x), 0.5)))
        x = x + attend(x * share((x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), 0))
        x = x + self.narrow(seen(linear(self.act, self.wide(x))))
        if not rule:
            return self.head(self.norm(x)[:, -1])
        spread = (x.var(-1, False, keepdim=True) + 1e-5).sqrt().detach()
        return self.head(((x - x.mean(-1, keepdim=True)) / spread * self.norm.weight + self.norm.bias)[:, -1])


def by_hand(model, ids, other, rule):
    """The effects of the embedding and of the two layers of neurons."""
    model(other)
    stand_ins = model.seen
    logits = model(ids, None if rule == "gradient" else rule)
    gradients = torch.autograd.grad((logits[:, 1] - logits[:, 2]).sum(), model.seen)
    return [
        (g * (value - start)).detach().numpy() for g, value, start in zip(gradients, model.seen, stand_ins)
    ]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("rule", ["gradient", "relp", "attnlrp"])
def test_effects_are_those_of_rules_written_by_hand(rule, fused):
    model, (ids, other) = lively(Block(fused)).double(), torch.randint(9, (2, 3, 4))
    tokens, *layers = by_hand(model, ids, other, rule)
    for sample, path in enumerate(relevance(model, ids, rule, neurons=25, baseline=other)):
        assert path.select.rule == rule and path.weighted_layers[1] == "act"
        np.testing.assert_allclose(path.input_effects(), tokens[sample].sum(-1), atol=1e-9)
        expected, table = np.stack(layers)[:, sample], path.table()
        strongest = np.abs(expected).ravel().argsort()[::-1][: min(25, np.count_nonzero(expected))]
        where = [table.layer.map(path.weighted_layers.index), table.position, table.channel]
        np.testing.assert_array_equal(np.ravel_multi_index(where, expected.shape), strongest)
        np.testing.assert_allclose(table.effect, expected.ravel()[strongest], atol=1e-9)


@pytest.mark.parametrize("edges", [False, True])
@pytest.mark.parametrize("rule", ["relp", "attnlrp"])
def test_circuits_take_the_same_rules(rule, edges):
    model, ids = lively(Block(fused=True)).double(), torch.randint(9, (2, 4))
    outputs = []
    with model.down.register_forward_hook(lambda *call: outputs.append(call[2])):
        logits = model(ids, rule)
    (gradient,) = torch.autograd.grad((logits[:, 1] - logits[:, 2]).sum(), outputs)
    found = effpath.circuits(model, ids, target=1, against=2, rule=rule, edges=edges)
    np.testing.assert_allclose(found.effects("down"), (gradient * outputs[0]).sum(1).detach(), atol=1e-9)
    if edges:
        graph = found[0].to_networkx()
        for node in set(graph) - {"score"}:
            sent = sum(effect for *_, effect in graph.out_edges(node, data="effect"))
            assert sent == pytest.approx(graph.nodes[node]["effect"], abs=1e-6)


def test_an_op_without_a_rule_gets_its_plain_gradient_and_a_note():
    parts = {"first": nn.Linear(4, 6), "act": nn.ReLU(), "last": nn.Linear(6, 3)}
    model, x = Lambda(lambda m, x: m.last(m.act(m.first(x).sin())), **parts), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="No backward rule covers the op sin in 'sin'"):
        paths = relevance(model, x)
    with warnings.catch_warnings(action="error"):
        plain = relevance(model, x, "gradient")
    np.testing.assert_allclose(paths[0].input_effects(), plain[0].input_effects())


@pytest.mark.parametrize("frozen", [False, True])
def test_outputs_weights_and_gradients_are_left_as_they_were(frozen):
    model, ids = Block(fused=True).requires_grad_(not frozen), torch.randint(9, (2, 4))
    model.head.weight.grad, untouched, outputs = torch.ones(3, 8), copy.deepcopy(model), []
    with model.register_forward_hook(lambda *call: outputs.append(call[2].detach())):
        paths = relevance(model, ids, synapses=True)
    assert outputs[0].equal(untouched(ids)) and paths[0].size() and model.training and not has_hooks(model)
    for name, parameter in model.named_parameters():
        assert parameter.equal(untouched.get_parameter(name)) and parameter.requires_grad != frozen
        assert parameter.grad.eq(1).all() if name == "head.weight" else parameter.grad is None
