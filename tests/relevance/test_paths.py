"""Relevance paths as ordinary paths: synapses, graphs, tables, maps, class paths and files."""

import copy

import networkx as nx
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import effpath
from tests.helpers import Lambda, lively
from tests.relevance.families import build, prompts
from tests.relevance.test_rules import ALL, Block, relevance

pytestmark = pytest.mark.filterwarnings("ignore:.*attention sink", "ignore:.*no correctly predicted")


def mlp():
    layers = nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)
    return nn.Sequential(*layers).double()


def vit(layers=2):
    sizes = dict(hidden_size=8, intermediate_size=12, num_hidden_layers=layers, num_attention_heads=2)
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=3, initializer_range=0.5, **sizes)
    return transformers.ViTForImageClassification(config).double().eval()


def case(name):
    if name == "mlp":
        return mlp(), torch.randn(3, 4).double(), {}
    if name == "vit":
        return vit(), torch.randn(2, 3, 12, 12).double(), {}
    model = build(name, "sdpa", biases=True)
    return model, prompts(model, length=3), {"task": "next-token"}


@pytest.mark.parametrize(
    "name, rule, steps",
    [
        ("mlp", "gradient", 3),
        ("vit", "attnlrp", 1),
        ("llama", "relp", 1),
        ("gpt2", "attnlrp", 2),
        ("t5", "relp", 1),
        ("mixtral", "relp", 1),
    ],
)
def test_a_neuron_s_synapses_add_up_to_its_effect(name, rule, steps):
    model, x, options = case(name)
    for path in relevance(model, x, rule, synapses=True, steps=steps, **options):
        graph = path.to_networkx(level="neuron")
        assert nx.is_directed_acyclic_graph(graph) and graph.number_of_edges() > len(graph) > 10
        assert {kind for _, kind in graph.nodes(data="kind")} > {"neurons", "score"}
        for node in set(graph) - {"score:0"}:
            sent = sum(each for *_, each in graph.out_edges(node, data="contribution"))
            assert sent == pytest.approx(graph.nodes[node]["effect"], abs=1e-5), node
            assert graph.nodes[node]["left_out"] == pytest.approx(0, abs=1e-5)


def test_a_synapse_of_an_mlp_is_change_times_weight_times_slope_times_gradient():
    model, x = mlp(), torch.randn(1, 4).double()
    (path,) = relevance(model, x, synapses=True)
    first, before = model[:2](x)[0], model[:3](x)[0]
    gradient = (model[4].weight[1] - model[4].weight[2]) * before.tanh() / before
    expected = gradient[:, None] * model[2].weight * first
    np.testing.assert_allclose(path.to_sparse("3", operand=1).toarray(), expected.detach())
    assert not path.to_sparse("3", operand=0).nnz  # the input reaches it only through the first layer


@pytest.mark.parametrize("synapses", [True, 4])
def test_the_graph_says_what_goes_to_neurons_that_are_left_out(synapses):
    model, ids = lively(Block(fused=True)).double(), torch.randint(9, (2, 4))
    whole = relevance(model, ids, synapses=True)[1].to_networkx(level="neuron")
    path = relevance(model, ids, neurons=30, synapses=synapses)[1]
    graph = path.to_networkx(level="neuron")
    targets = {target for _, target in graph.edges}
    assert len(targets) == 1 + (30 if synapses is True else 4)
    for node in set(graph) - {"score:0"}:
        edges = {target: each["contribution"] for target, each in whole[node].items()}
        kept = {target: each for target, each in edges.items() if target in targets}
        assert {target: each["contribution"] for target, each in graph[node].items()} == pytest.approx(kept)
        assert graph.nodes[node]["left_out"] == pytest.approx(sum(edges.values()) - sum(kept.values()))
    for level in ("channel", "layer"):
        coarse = path.to_networkx(level=level)
        assert coarse.size("contribution") == pytest.approx(graph.size("contribution"))
        effects = [each["effect"] for each in coarse.nodes.values() if each["kind"] == "neurons"]
        assert sum(effects) == pytest.approx(path.table().effect.sum())
        list(nx.generate_graphml(coarse))


@pytest.mark.parametrize("name", ["vit", "llama"])
def test_a_path_is_found_on_the_model_s_device(name, device):
    model, x, options = case(name)
    options |= {"neurons": 20, "synapses": True, "reference": x}
    expected, found = (relevance(model.to(each), x, **options)[0] for each in ("cpu", device))
    np.testing.assert_allclose(found.table().effect, expected.table().effect, rtol=1e-3)
    np.testing.assert_allclose(
        found.synapses("score").contribution, expected.synapses("score").contribution, atol=1e-5
    )


def test_without_synapses_the_graph_has_the_neurons_and_says_so():
    (path,) = relevance(mlp(), torch.randn(1, 4).double(), neurons=5)
    with pytest.warns(UserWarning, match="synapses=True"):
        assert len(path.to_networkx(level="neuron")) == 6


@pytest.mark.parametrize("family, side", [("llama", "left"), ("llama", "right"), ("mixtral", "right")])
def test_padding_and_batch_companions_change_nothing(family, side):
    model, ids = build(family, "sdpa", biases=True), torch.randint(3, 40, (3, 6))
    mask, own = torch.ones_like(ids), slice(2, None) if side == "left" else slice(4)
    mask[1], mask[1, own] = 0, 1
    x, options = {"input_ids": ids * mask, "attention_mask": mask}, dict(neurons=30, task="next-token")
    together = relevance(model, x, synapses=True, **options)[1]
    (alone,) = relevance(model, {"input_ids": ids[1:2, own]}, synapses=True, **options)
    mine, theirs = together.table(), alone.table()
    assert mine[["layer", "channel"]].equals(theirs[["layer", "channel"]])
    assert (mine.position - theirs.position == 2 * (side == "left")).all()
    np.testing.assert_allclose(mine.effect, theirs.effect, rtol=1e-3)
    np.testing.assert_allclose(together.input_effects()[own], alone.input_effects(), rtol=1e-3)
    assert not together.input_effects()[mask[1] == 0].any()
    total = [each.to_networkx(level="layer").size("contribution") for each in (together, alone)]
    assert total[0] == pytest.approx(total[1], rel=1e-3)


@pytest.mark.parametrize("samples", [1, 3])
def test_each_expert_has_its_own_neurons_however_the_experts_are_run(samples):
    looped = build("mixtral", biases=True).float()
    grouped, x = copy.deepcopy(looped), prompts(looped, samples)
    grouped.set_experts_implementation("grouped_mm")
    mine, theirs = (
        relevance(each, x, neurons=30, task="next-token")[-1].table() for each in (grouped, looped)
    )
    expert = theirs.layer.str.extract(r"\[(\d)\]")[0].astype(int)
    assert mine.channel.equals(expert * 24 + theirs.channel) and expert.nunique() > 1
    assert mine.position.equals(theirs.position) and mine.position.nunique() > 1
    assert (mine.position[mine.layer.str.contains("layers.1")] == 4).all()  # the last layer counts there only
    np.testing.assert_allclose(mine.effect, theirs.effect, rtol=1e-3)
    with pytest.raises(effpath.UnsupportedError, match="routed"):
        effpath.patch(grouped, x, mine)


@pytest.mark.parametrize("limit", [{"batch_size": 2}, {"memory": 3000}])
def test_a_batch_in_parts_gives_the_same_paths(limit):
    model, x, sizes = mlp(), torch.randn(40, 4).double(), []
    whole = relevance(model, x, neurons=6, baseline=x.flip(0))
    model[0].register_forward_hook(lambda *call: sizes.append(len(call[2]) * torch.is_grad_enabled()))
    parts = relevance(model, x, neurons=6, baseline=x.flip(0), **limit)
    assert 0 < max(sizes[1:]) < 20 and parts.ids == whole.ids
    for mine, theirs in zip(parts, whole):
        np.testing.assert_allclose(mine.table().effect, theirs.table().effect)


def test_the_strongest_neurons_of_a_large_layer_are_those_of_gradient_times_value():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8 * 256, 3))
    x = torch.randn(2, 1, 18, 18)
    effects = (model[:3](x) * (model[3].weight[1] - model[3].weight[2])).detach()
    for path, row in zip(relevance(model, x, neurons=7), effects):
        index = row.abs().topk(7).indices
        assert path.neurons("1").tolist() == sorted(index.tolist())
        assert path.table().position.tolist() == (index % 256).tolist()
        assert path.top(2).effect.tolist() == pytest.approx(row.topk(2).values.tolist())


def test_many_steps_give_integrated_gradients():
    model, (x, other) = mlp(), 2 * torch.randn(2, 2, 4).double()
    change = (model(x) - model(other)).detach() @ x.new([0, 1, -1])
    paths = relevance(model, x, "gradient", steps=60, baseline=other)
    np.testing.assert_allclose([path.input_effects().sum() for path in paths], change, atol=0.01)


def test_patching_a_last_layer_s_top_neurons_takes_away_their_effects():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(36, 3))
    x, reference = torch.randn(1, 1, 5, 5), torch.randn(9, 1, 5, 5)
    (path,) = relevance(model, x, reference=reference)
    top, means = path.top(5), model[:2](reference).mean((0, 2, 3)).detach()
    np.testing.assert_allclose(top.stand_in, means[top.channel.to_numpy().copy()], rtol=1e-5)
    after = effpath.patch(model, x, top)[0]
    assert float(after[1] - after[2]) == pytest.approx(path.score - top.effect.sum(), abs=1e-5)


def test_a_picture_s_map_holds_the_effects_of_each_patch_s_later_neurons():
    (path,) = relevance(vit(layers=4), torch.randn(1, 3, 12, 12).double(), "attnlrp", neurons=200)
    table = path.table().query("position > 0")
    table = table[table.layer.isin(path.weighted_layers[2:])]
    expected = np.bincount(table.position - 1, table.effect, 9).reshape(3, 3)
    found = path.input_map(signed=True)
    np.testing.assert_allclose(found.reshape(3, 4, 3, 4).sum((1, 3)), expected / np.abs(expected).sum())
    assert path.input_effects().shape == (12, 12) and (path.input_map() == np.abs(found)).all()


def test_each_task_gets_its_paths():
    model = build("llama", biases=True)
    x = prompts(model)
    select = effpath.Relevance(10)
    every = effpath.extract(model, x, select=select, task="next-token", positions=[1, 3], against="rest")
    assert every.positions.tolist() == [1, 3, 1, 3] and every[0].select.rule == "relp"
    (short,) = effpath.extract(
        model, x["input_ids"][1:, :2], select=select, task="next-token", against="rest"
    )
    np.testing.assert_allclose(every[2].table().effect, short.table().effect, rtol=1e-4)
    model, x = mlp(), torch.randn(5, 4).double()
    first, second = effpath.extract(model, x, select=select, rank=(1, 2))
    assert second.targets.tolist() == model(x).argsort(1)[:, 1].tolist() and first[0].direction == 1
    assert len(effpath.extract(model, x, select=select, task="regression")) == 15
    assert len(effpath.extract(model, x, select=select, task="multi-label")) == (model(x) > 0).sum()


def test_the_default_rule_goes_by_the_kind_of_model():
    kinds = {
        "gradient": (vit(), torch.randn(1, 3, 12, 12).double()),
        "attnlrp": (Block(fused=False), torch.randint(9, (1, 4))),
        "relp": (mlp(), torch.randn(1, 4).double()),
    }
    for rule, (model, x) in kinds.items():
        (path,) = effpath.extract(model, x, select=effpath.Relevance(9), target=1, against=2)
        assert path.select.rule == rule and path == relevance(model, x, rule, neurons=9)[0]


def test_class_paths_count_the_channels_that_raise_the_score_in_texts_of_any_length():
    model = Block(fused=True).double()
    paths = sum(
        (relevance(model, torch.randint(9, (4, n)), neurons=9) for n in (3, 5)), effpath.SamplePaths()
    )
    classes = effpath.ClassPaths.from_paths(paths, [0, 1] * 4)
    raising = [set(zip(top.layer, top.channel)) for top in (path.top(ALL) for path in paths)]
    assert classes.units == ("channel",) and sum(map(len, raising)) < 8 * 9
    expected = np.bincount([c for each in raising[::2] for layer, c in each if layer == "act"], minlength=10)
    assert classes[0].counts("act").tolist() == expected[expected > 0].tolist()
    even, odd = (set().union(*raising[start::2]) for start in (0, 1))
    assert classes.jaccard()[0, 1] == pytest.approx(len(even & odd) / len(even | odd))
    others = set().union(*raising[2::2])
    overlap = classes.similarity(paths[0], against=0).overall[0]
    assert overlap == pytest.approx(len(raising[0] & others) / len(raising[0]))


def test_profile_counts_what_extract_gives_and_resumes(tmp_path):
    model, x = mlp(), 3 * torch.randn(24, 4).double()
    y, select = model(x).argmax(1), effpath.Relevance(5, synapses=True)
    options = dict(select=select, against="rest", reference=x)
    expected = effpath.ClassPaths.from_paths(effpath.extract(model, x, **options))
    options |= dict(out=tmp_path / "classes.h5", checkpoint_seconds=0, progress=False)

    def batches(fails=False):
        yield from zip(x[:16].split(8), y[:16].split(8))
        if fails:
            raise ConnectionError
        yield x[16:], y[16:]

    with pytest.raises(ConnectionError):
        effpath.profile(model, batches(fails=True), **options)
    with pytest.raises(effpath.MismatchError):
        effpath.profile(model, batches(), **options | {"reference": x[:9]})
    with effpath.profile(model, batches(), **options) as classes:
        assert classes.units == ("synapse", "neuron", "channel") and len(classes.examples["1", 0]) <= 8
        for key in expected:
            assert classes[key] == expected[key] and classes[key].to_networkx().number_of_edges()


def test_paths_come_back_from_a_file(tmp_path):
    model = build("t5", biases=True)
    paths = relevance(model, prompts(model), neurons=12, synapses=True, task="next-token")
    paths.save(tmp_path / "paths.h5")
    again = effpath.load(tmp_path / "paths.h5")
    assert again == paths and again[1].table().equals(paths[1].table())
    assert [again[0].input_effects(name).shape for name in again[0].input_layers] == [(5,), (3,)]


def test_what_cannot_be_done_is_refused_with_the_cause():
    model, x, select = mlp(), torch.randn(2, 4).double(), effpath.Relevance()
    with effpath.record(model) as run:
        model(x)
    with pytest.raises(effpath.NotRecordedError, match="backward pass of its own"):
        effpath.extract(run, select=select)
    with pytest.raises(effpath.NotRecordedError, match="backward pass of its own"):
        effpath.record(model, paths=True, select=select).__enter__()
    with pytest.raises(effpath.UnsupportedError, match="no neurons"):
        effpath.extract(model[0], x, select=select)
    paths = effpath.extract(model, x, select=select)
    with pytest.raises(TypeError, match="effpath.patch"):
        effpath.ablate(model, x, paths)
    with pytest.raises(ValueError, match="paper's walk"):
        effpath.Detector(model, effpath.ClassPaths.from_paths(paths))
    with pytest.raises(ValueError, match="both signs"):
        effpath.extract(model, x, select=select, direction=-1)
    with pytest.raises(ValueError, match="no stand-ins"):
        effpath.extract(model, x, baseline=x)
    with pytest.raises(effpath.NotRecordedError, match="Relevance"):
        effpath.extract(model, x)[0].table()
    with pytest.raises(ValueError, match="no gradient"):
        effpath.extract(Lambda(lambda m, x: m.net[4](m.net[:4](x).detach()), net=model), x, select=select)


def test_the_signed_map_of_the_paper_s_walk_warns_on_a_transformer():
    (path,) = effpath.extract(vit(), torch.randn(1, 3, 12, 12).double(), against="rest")
    with pytest.warns(UserWarning, match="Relevance"):
        path.input_map(signed=True)
