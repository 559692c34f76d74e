"""Edges, against finite differences along one edge at a time, and against their source's effect."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.effects import edges
from tests.effects.models import (
    HEADS,
    STYLES,
    WIDTH,
    assert_edges_add_up,
    convnet,
    hooked,
    images,
    log_odds,
    outputs,
    tokens,
    transformer,
)
from tests.helpers import Lambda

TINY = 1e-6


def by_ends(circuit):
    table = circuit.table("edges")
    return dict(zip(zip(table["source"], table["target"], table["port"]), table["effect"]))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("norm_first", [True, False])
def test_a_transformers_outgoing_edges_add_up(norm_first, steps):
    model, x, other = transformer(norm_first=norm_first), tokens(), tokens()
    found = effpath.circuits(model, x, baseline=other, steps=steps)
    plain = effpath.circuits(model, x, baseline=other, steps=steps, edges=False)
    np.testing.assert_allclose(found.array, plain.array, atol=1e-12)
    for circuit in (found[1], found.mean()):
        assert_edges_add_up(circuit)
    graph = found[0].to_networkx()
    assert Counter(kind for _, kind in graph.nodes(data="kind")) == {
        "embedding": 1,
        "head": 8,
        "mlp": 2,
        "score": 1,
    }
    assert {"embed", "blocks.0.mlp", "blocks.1.mlp"} < set(graph)
    assert Counter(port for *_, port in graph.edges(keys=True)) == {"input": 5 + 10 + 11} | dict.fromkeys(
        ("query", "key", "value"), 4 * (1 + 6)
    )


@pytest.mark.parametrize(("style", "groups"), STYLES)
def test_each_port_of_each_head_against_a_small_change_along_that_edge(style, groups):
    model, x, other = transformer(style, groups), tokens(2), tokens(2)
    found = effpath.circuits(model, x, baseline=other)
    first, second = (block.attention for block in model.blocks)
    names = ["blocks.0.attention.heads", "blocks.0"]
    clean, logits = outputs(model, x, names)
    change = (clean[names[0]] - outputs(model, other, names)[0][names[0]]).detach()
    written = change[:, 1] @ first.o.weight[:, WIDTH : 2 * WIDTH].T
    streams = [model.blocks[1].norms[0](clean["blocks.0"] - each * written) for each in (0, TINY)]
    source, reader = (layer.name for layer in found.units if layer.kind == "head")
    for port in ("query", "key", "value"):
        operands = (
            layer(streams[name == port]).unflatten(2, (-1, WIDTH)).transpose(1, 2)
            for name, layer in (("query", second.q), ("key", second.k), ("value", second.v))
        )
        moved = second.attend(*operands)
        for head in range(HEADS):
            only = (torch.arange(HEADS) == head)[:, None, None]
            after = hooked(model, x, {"blocks.1.attention.heads": lambda out: moved.where(only, out)})  # noqa: B023
            expected = (log_odds(logits, found.targets) - log_odds(after, found.targets)) / TINY
            measured = [by_ends(each)[f"{source}:1", f"{reader}:{head}", port] for each in found]
            assert measured == pytest.approx(expected.tolist(), rel=1e-3, abs=1e-8)


class Doubled(torch.autograd.Function):
    """Its gradient is right, and cannot be differentiated again."""

    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient.detach()


@pytest.mark.parametrize(
    "between",
    [
        nn.Identity,
        lambda: nn.GroupNorm(2, 8),
        lambda: nn.ChannelShuffle(2),
        lambda: Lambda(lambda _, x: x + Doubled.apply(x)),
    ],
)
def test_a_channels_edges_against_a_small_change_along_each(between):
    model, x = convnet(between), images()
    found = effpath.circuits(model, x)
    assert_edges_add_up(found[2])
    clean, logits = outputs(model, x, ["first"])
    for source, reader in ((0, 0), (3, 5), (7, 2)):
        less = clean["first"] * (1 - TINY * (torch.arange(8) == source).double())[:, None, None]
        moved, only = model.second(model.between(less.relu())), (torch.arange(6) == reader)[:, None, None]
        after = hooked(model, x, {"second": lambda out: moved.where(only, out)})  # noqa: B023
        expected = (log_odds(logits, found.targets) - log_odds(after, found.targets)) / TINY
        measured = [by_ends(each)[f"first:{source}", f"second:{reader}", "input"] for each in found]
        assert measured == pytest.approx(expected.tolist(), rel=1e-3, abs=1e-8)


def test_the_quick_way_to_channels_edges_gives_what_one_reader_at_a_time_does(monkeypatch):
    model, x = convnet(), images()
    results, quick_way = [], edges.pushed_channels
    monkeypatch.setattr(
        edges, "pushed_channels", lambda *given: results.append(quick_way(*given)) or results[-1]
    )
    quick = effpath.circuits(model, x, reference=images(5))
    assert len(results) == 5 and all(each is not None for each in results)
    monkeypatch.setattr(edges, "is_plain", lambda _: False)
    slow = effpath.circuits(model, x, reference=quick.reference)
    for one, other in zip(quick, slow):
        assert by_ends(one) == pytest.approx(by_ends(other), abs=1e-12)


@pytest.mark.parametrize(("style", "groups"), STYLES)
def test_heads_go_back_together_only_where_they_share_no_projection(monkeypatch, style, groups):
    model, x, taken = transformer(style=style, groups=groups), tokens(), []
    together = edges.EdgeSums._add_heads
    monkeypatch.setattr(
        edges.EdgeSums, "_add_heads", lambda *args: taken.append(together(*args)) or taken[-1]
    )
    found = effpath.circuits(model, x, baseline=x.flip(0))
    assert set(taken) == {groups == HEADS}
    monkeypatch.setattr(edges.EdgeSums, "_add_heads", lambda *_: False)
    for mine, slow in zip(found, effpath.circuits(model, x, baseline=x.flip(0))):
        np.testing.assert_array_equal(mine.edges.ends, slow.edges.ends)
        np.testing.assert_allclose(mine.edges.effects, slow.edges.effects, atol=1e-12)


@pytest.mark.parametrize("kind", ["transformer", "convnet"])
def test_edges_among_some_nodes_are_those_of_the_whole_graph(kind):
    model, x = (transformer(), tokens()) if kind == "transformer" else (convnet(), images())
    whole, count = effpath.circuits(model, x, edges=True), 6 if kind == "transformer" else 20
    for mine, theirs in zip(effpath.circuits(model, x, edges=count), whole):
        assert len(by_ends(mine)) > 3 and by_ends(mine) == pytest.approx(by_ends(theirs.top(count)))
    top = whole.mean().top(count)
    assert by_ends(effpath.circuits(model, x, edges=top, batch_size=2).mean()) == pytest.approx(by_ends(top))
    shared = by_ends(effpath.circuits(model, x, edges=count).mean())
    assert shared == pytest.approx({ends: by_ends(whole.mean())[ends] for ends in shared})


def test_edges_between_chosen_layers_and_through_in_place_ops():
    model = nn.Sequential(
        *(each for _ in range(3) for each in (nn.Linear(6, 6), nn.ReLU(inplace=True))), nn.Linear(6, 3)
    )
    found = effpath.circuits(model, torch.randn(8, 6), layers=nn.ReLU, edges=True)
    assert found.layers == ["1", "3", "5"]
    assert_edges_add_up(found.mean())


@pytest.mark.parametrize("weights", [False, True])
def test_torchs_own_attention_adds_up(weights):
    def forward(m, x):
        x = m.first(x).transpose(0, 1)
        return m.head((x + m.attention(x, x, x, need_weights=weights)[0]).mean(0))

    model = Lambda(
        forward, first=nn.Linear(4, 6), attention=nn.MultiheadAttention(6, 3), head=nn.Linear(6, 3)
    )
    circuit = effpath.circuits(model.double(), torch.randn(2, 5, 4).double())[1]
    assert_edges_add_up(circuit)
    ports = Counter(port for *_, port in by_ends(circuit))
    assert ports == {"query": 3, "key": 3, "value": 3, "input": 4}


def test_too_many_edges_are_left_out_by_default_with_advice(monkeypatch):
    monkeypatch.setattr(edges, "FEW_EDGES", 10)
    model, x = convnet(), images()
    found = effpath.circuits(model, x)
    np.testing.assert_allclose(found.array, effpath.circuits(model, x, edges=False).array, atol=1e-12)
    with pytest.warns(UserWarning, match="edges=True"):
        assert found[0].top(4).to_networkx().number_of_nodes() == 5
    with pytest.raises(effpath.NotRecordedError, match="edges=50"):
        found[0].table("edges")
    with pytest.raises(ValueError, match="threshold="):
        effpath.circuits(model, x, edges=True)[0].to_networkx(max_edges=5)


def test_batch_size_does_not_lift_the_limit_on_default_edges(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 3))
    monkeypatch.setattr("effpath.effects.edges.FEW_BYTES", 4 * 400 * 10)
    for samples, kept in ((10, True), (11, False)):
        found = effpath.circuits(model, torch.randn(samples, 8), batch_size=4)
        assert [each.edges is not None for each in found] == [kept] * samples


@pytest.mark.parametrize("groups", [1, 4])
def test_each_samples_own_edges_are_among_all_edges(groups, monkeypatch):
    monkeypatch.setattr("effpath.effects.channel_edges._ELEMENTS", 2000)
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=groups), nn.ReLU(), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(64, 12), nn.ReLU(), nn.Linear(12, 3)), torch.randn(5, 1, 6, 6)
    for few, every in zip(effpath.circuits(model, x, edges=15), effpath.circuits(model, x, edges=True)):
        among = np.isin(every.edges.ends[:, :2], [*every.top(15).node_numbers(), 44]).all(1)
        np.testing.assert_array_equal(few.edges.ends, every.edges.ends[among])
        np.testing.assert_allclose(few.edges.effects, every.edges.effects[among], atol=1e-6)
