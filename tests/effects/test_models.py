"""Circuits of other kinds of model: each sample's is the one that it has alone, and its edges add up."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import effpath
from tests.effects.models import assert_edges_add_up, log_odds, products, tokens, transformer
from tests.helpers import Lambda

SIZES = {
    "vocab_size": 30,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 12,
}
LENGTHS = (6, 4, 3)


def hugging_face(name, attention):
    extra = {"num_key_value_heads": 2} if name == "Llama" else {}
    sizes = SIZES | extra | {"pad_token_id": 0, "initializer_range": 0.3, "attn_implementation": attention}
    config = getattr(transformers, f"{name}Config")(**sizes, bos_token_id=1, eos_token_id=1)
    return getattr(transformers, f"{name}ForSequenceClassification")(config).eval()


@pytest.mark.parametrize(("name", "attention"), [("Llama", "sdpa"), ("Llama", "eager"), ("Bert", "sdpa")])
def test_padding_changes_neither_effects_nor_means(name, attention):
    model, mask = hugging_face(name, attention), (torch.arange(6) < torch.tensor(LENGTHS)[:, None]).long()
    x = {"input_ids": torch.randint(2, 30, (3, 6)) * mask, "attention_mask": mask}
    alone = [{"input_ids": ids[None, :length]} for ids, length in zip(x["input_ids"], LENGTHS)]
    found = effpath.circuits(model, x, reference=x)
    expected = effpath.circuits(model, alone, reference=alone)
    assert found.heads().shape == (3, 2, 4)
    np.testing.assert_allclose(found.array, expected.array, atol=1e-4 * np.abs(expected.array).max())
    assert_edges_add_up(found[1])
    blocks = [node for node, kind in found[0].to_networkx().nodes(data="kind") if kind == "mlp"]
    assert len(blocks) == (2 if name == "Llama" else 3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layers_units_are_the_channels_of_its_outputs(kind):
    model = Lambda(
        lambda m, x: m.head(m.seen(m.rnn(m.first(x))[0])[:, -1]),
        first=nn.Linear(3, 4),
        rnn=kind(4, 5, 2, batch_first=True),
        seen=nn.Identity(),
        head=nn.Linear(5, 3),
    ).double()
    x = torch.randn(2, 6, 3).double()
    found = effpath.circuits(model, x)
    expected = products(model, x, ["first", "seen"], lambda out: log_odds(out, found.targets))
    np.testing.assert_allclose(found.array, torch.cat([each.sum(1) for each in expected.values()], 1))
    assert_edges_add_up(found[0])


def test_a_cell_in_a_loop_is_one_layer_whatever_the_length():
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state) * m.scale
        return m.head(state)

    scale = nn.Parameter(torch.ones(5))
    model = Lambda(forward, cell=nn.GRUCell(3, 5), scale=scale, head=nn.Linear(5, 3)).double()
    x = torch.randn(1, 4, 3).double()
    found = effpath.circuits(model, x, by_position=True)
    (expected,) = torch.autograd.grad(log_odds(model(x), found.targets).sum(), model.scale)
    np.testing.assert_allclose(found[0].array, expected)
    (layer,) = found.layers
    assert found[0].effects(layer, by_position=True).shape == (5, 4)
    assert effpath.circuits(model, torch.randn(2, 7, 3).double()).layers == [layer]
    assert_edges_add_up(found[0])
    after = effpath.patch(model, x, {layer: [2]})
    model.scale.data[2] = 0
    torch.testing.assert_close(after, model(x))


def test_each_graph_of_a_batch_gets_its_own_circuit_and_patch():
    def forward(m, x, edges, graph):
        for layer in (m.first, m.second):
            x = layer(x).tanh()
            x = x + torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
        return m.head(x.new_zeros(int(graph.max()) + 1, 6).index_add(0, graph, x))

    model = Lambda(forward, first=nn.Linear(3, 6), second=nn.Linear(6, 6), head=nn.Linear(6, 2)).double()
    x, graph = torch.randn(7, 3).double(), torch.tensor([0, 0, 0, 1, 1, 1, 1])
    edges = torch.tensor([[0, 1, 3, 4, 6], [1, 2, 4, 5, 5]])
    second = (x[3:], edges[:, 2:] - 3, graph[3:] - 1)
    found = effpath.circuits(model, (x, edges, graph), reference=second, by_position=True)
    alone = effpath.circuits(model, second, reference=second, by_position=True)[0]
    np.testing.assert_allclose(
        found[1].effects("first", by_position=True), alone.effects("first", by_position=True)
    )
    np.testing.assert_allclose(found[1].edges.effects, alone.edges.effects, atol=1e-12)
    after = effpath.patch(model, (x, edges, graph), [each.top(2) for each in found])
    torch.testing.assert_close(after[1:], effpath.patch(model, second, alone.top(2)))


def test_batches_that_use_other_experts_line_up():
    def forward(m, x):
        y = torch.zeros_like(x)
        for expert, mine in zip(m.experts, (x[:, 0] > 0, x[:, 0] <= 0)):
            if len(rows := mine.nonzero()[:, 0]):
                y = y.index_add(0, rows, expert(x[rows]).tanh())
        return m.head(y)

    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    model, x = Lambda(forward, experts=experts, head=nn.Linear(4, 3)).double(), torch.randn(5, 4).double()
    x[:, 0] = torch.tensor([1, 1, -1, 1, -1])
    whole, apart = (effpath.circuits(model, x, batch_size=size) for size in (5, 1))
    for layer in ("experts.0", "experts.1"):
        np.testing.assert_allclose(apart.effects(layer), whole.effects(layer), atol=1e-12)
        np.testing.assert_allclose(apart.mean().effects(layer), whole.effects(layer).mean(0), atol=1e-12)
    assert whole.effects("experts.1").any(1).tolist() == [False, False, True, False, True]
    assert_edges_add_up(apart.mean())


def test_routed_experts_are_never_paired_with_other_tokens():
    sizes = SIZES | {
        "num_key_value_heads": 2,
        "num_local_experts": 3,
        "initializer_range": 0.3,
        "pad_token_id": 0,
    }
    model = transformers.MixtralForSequenceClassification(transformers.MixtralConfig(**sizes)).eval()
    x, other = torch.randint(3, 30, (2, 3, 6))
    whole = effpath.circuits(model, x)
    experts = [name for name in whole.layers if "experts" in name]
    np.testing.assert_allclose(whole.array, effpath.circuits(model, x, batch_size=1).array, atol=1e-4)
    assert_edges_add_up(whole[1])
    with pytest.warns(UserWarning, match="as a routed expert does"):
        paired = effpath.circuits(model, x, baseline=other)
    assert experts and paired.layers == [name for name in whole.layers if name not in experts]
    assert_edges_add_up(paired[1])
    with pytest.raises(effpath.MismatchError, match="gets other tokens"):
        effpath.patch(model, x, {whole.layers[2]: range(8), experts[-1]: [0]})


def test_a_list_of_images_of_unequal_size_shares_its_layers():
    def forward(m, images):
        return m.head(torch.stack([m.conv(each[None]).tanh().mean((0, 2, 3)) for each in images]))

    model = Lambda(forward, conv=nn.Conv2d(1, 6, 3), head=nn.Linear(6, 3)).double()
    images = [torch.randn(1, 5, 5).double(), torch.randn(1, 6, 7).double()]
    found = effpath.circuits(model, (images,), by_position=True)
    expected = products(model, images[1:], ["conv"], lambda out: log_odds(out, found.targets[1:]))["conv"]
    assert found.layers == ["conv"]
    np.testing.assert_allclose(found[1].effects("conv", by_position=True), expected[0])
    assert_edges_add_up(found[1])


def test_autocast_gives_about_the_same_edges():
    model, x = transformer().float(), tokens()
    expected = effpath.circuits(model, x, target=0)[0].edges.effects
    with torch.autocast("cpu"):
        found = effpath.circuits(model, x, target=0)[0].edges.effects
    np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())
