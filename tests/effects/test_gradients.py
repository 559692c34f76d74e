"""Gradients that are not what they seem: in float16, across samples, between codes, and under a softmax."""

import copy
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import effpath

SIZES = dict(vocab_size=30, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Table(nn.Module):
    """The middle column holds a category's code, and the other two are numbers."""

    def __init__(self):
        super().__init__()
        self.category, self.hidden, self.head = nn.Embedding(6, 3), nn.Linear(5, 12), nn.Linear(12, 3)

    def features(self, rows):
        return torch.cat([self.category(rows[:, 1].long()), rows[:, ::2]], 1)

    def forward(self, rows):
        return self.head(self.hidden(self.features(rows)).tanh())


def table_rows():
    return torch.stack([torch.randn(6), torch.arange(6.0), torch.randn(6)], 1)


@pytest.mark.parametrize("edges", [False, True])
def test_float16_gradients_do_not_underflow(edges):
    pooled = nn.Conv2d(1, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    model, x = nn.Sequential(*pooled), torch.randn(1, 1, 256, 256).half()
    model[4].weight.data *= 0.01
    found, exact = (
        effpath.circuits(copy.deepcopy(model.half()).to(dtype), x.to(dtype), target=0, edges=edges)[0]
        for dtype in (torch.float16, torch.float32)
    )
    np.testing.assert_allclose(found.row, exact.row, atol=0.01 * np.abs(exact.row).max())
    if edges:
        np.testing.assert_allclose(found.edges.effects, exact.row, atol=0.01 * np.abs(exact.row).max())


def test_a_float16_relevance_path_has_the_effects_and_synapses_of_float32():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)).half()
    x, select = torch.randn(1, 4).half(), effpath.Relevance(neurons=16, synapses=True)
    found, exact = (
        effpath.extract(copy.deepcopy(model).to(dtype), x.to(dtype), select=select, target=0, against=1)[0]
        for dtype in (torch.float16, torch.float32)
    )
    np.testing.assert_allclose(found.input_effects(), exact.input_effects(), atol=1e-3)
    np.testing.assert_allclose(sorted(found.table().effect), sorted(exact.table().effect), atol=1e-3)
    np.testing.assert_allclose(*(each.synapses("3").contribution for each in (found, exact)), atol=1e-3)


def test_a_batch_norm_that_mixes_samples_gets_a_warning():
    def model(norm):
        return nn.Sequential(nn.Conv1d(2, 4, 1), norm, nn.ReLU(), nn.Flatten(), nn.Linear(12, 3))

    x = torch.randn(5, 2, 3)
    with pytest.warns(UserWarning, match="'1' normalises by the statistics of the batch"):
        effpath.circuits(model(nn.BatchNorm1d(4, track_running_stats=False)), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        effpath.circuits(model(nn.BatchNorm1d(4)), x)
        effpath.circuits(model(nn.InstanceNorm1d(4)), x)


def test_steps_run_between_the_embeddings_of_category_codes():
    model, x = Table(), table_rows()
    other = x.flip(0)
    end, start = (model.hidden(model.features(each)).detach() for each in (x, other))
    points = torch.stack([start + k / 4 * (end - start) for k in range(1, 5)]).requires_grad_()
    (gradient,) = torch.autograd.grad(model.head(points.tanh())[..., 0].sum(), points)
    found = effpath.circuits(model, x, baseline=other, steps=4, target=0, against=None)
    np.testing.assert_allclose(found.effects("hidden"), gradient.mean(0) * (end - start), atol=1e-5)


def test_a_column_of_categories_is_on_the_map(tmp_path):
    rows = table_rows() * torch.tensor([0, 1, 0])
    effpath.extract(Table(), rows, against="rest").save(tmp_path / "paths.h5")
    np.testing.assert_allclose(effpath.load(tmp_path / "paths.h5")[2].input_map(), [0, 1, 0], atol=1e-6)


@pytest.mark.parametrize("keyword", ["token_type_ids", "position_ids"])
def test_steps_give_the_same_heads_when_a_default_input_is_spelled_out(keyword):
    config = transformers.BertConfig(**SIZES, initializer_range=0.3)
    model, x = transformers.BertForSequenceClassification(config), {"input_ids": torch.randint(3, 30, (3, 6))}
    default = {"token_type_ids": torch.zeros(3, 6).long(), "position_ids": torch.arange(6).repeat(3, 1)}
    expected, found = (
        effpath.circuits(model, each, steps=5, edges=False).heads()
        for each in (x, x | {keyword: default[keyword]})
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_log_probability_is_explained_as_it_is_or_gets_a_warning():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(2, 4)
    options = {
        "scores": lambda out: out.log_softmax(1).gather(1, torch.tensor([[2], [0]])),
        "task": "regression",
    }
    hidden = model[0](x)
    score = options["scores"](model[1:](hidden))[:, 0]
    expected = torch.autograd.grad(score.sum(), hidden)[0] * hidden
    found = effpath.circuits(model, x, **options)
    np.testing.assert_allclose(found.scores, score.detach(), atol=1e-5)
    np.testing.assert_allclose(found.effects("0"), expected.detach(), atol=1e-5)
    with pytest.warns(UserWarning, match="only the logit under it"):
        effpath.extract(model, x, **options)


@pytest.mark.parametrize("projection", ["q_proj", "v_proj", "o_proj"])
def test_a_low_rank_adapter_of_attention_is_no_mlp_node(projection):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down, self.up = base, nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.3))
    attention = model.model.layers[0].self_attn
    setattr(attention, projection, Adapted(getattr(attention, projection)))
    (found,) = effpath.circuits(model, torch.randint(3, 30, (1, 5)), task="next-token")
    assert list(found.top(10, kind="mlp").nodes) == ["model.layers.0.mlp"]
    graph = found.to_networkx()
    for node, effect in ((name, graph.nodes[name]["effect"]) for name in found.nodes):
        assert sum(e for *_, e in graph.out_edges(node, data="effect")) == pytest.approx(effect, abs=1e-3)
