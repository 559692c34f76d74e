"""Graph networks and mixtures of experts: many graphs, or routed tokens, in one batch."""

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|typing._eval_type|[Ss]parse)")


@pytest.fixture(scope="module")
def pyg():
    return pytest.importorskip("torch_geometric")


def random_graph(pyg, nodes):
    """Its last node has no edges."""
    edges = (torch.rand(nodes - 1, nodes - 1) < 0.5).fill_diagonal_(False).nonzero().T
    return pyg.data.Data(
        x=torch.randn(nodes, 4).double(), edge_index=edges, edge_attr=torch.randn(edges.shape[1], 4).double()
    )


def graph_classifier(pyg, layer, pool="global_mean_pool"):
    def forward(m, graph):
        edges = (graph.edge_index, graph.edge_attr) if layer == "GINEConv" else (graph.edge_index,)
        nodes = m.second(m.first(graph.x, *edges).relu(), *edges)
        return m.head(getattr(pyg.nn, pool)(nodes, graph.batch))

    def convolution():
        if layer == "GATConv":
            return pyg.nn.GATConv(4, 2, heads=2)
        return pyg.nn.GINEConv(nn.Linear(4, 4)) if layer == "GINEConv" else getattr(pyg.nn, layer)(4, 4)

    return Lambda(forward, first=convolution(), second=convolution(), head=nn.Linear(4, 3)).double()


@pytest.mark.parametrize(
    ("layer", "pool", "sizes"),
    [
        ("GCNConv", "global_mean_pool", (5, 8, 4)),
        ("GCNConv", "global_add_pool", (6, 6, 6, 6)),
        ("SAGEConv", "global_max_pool", (5, 8, 4)),
        ("GATConv", "global_add_pool", (4, 6, 8)),
        ("GINEConv", "global_add_pool", (5, 8, 4)),
    ],
)
def test_each_graph_of_a_batch_gets_the_path_that_it_gets_alone(pyg, layer, pool, sizes):
    model, graphs = graph_classifier(pyg, layer, pool), [random_graph(pyg, nodes) for nodes in sizes]
    paths = effpath.extract(model, pyg.data.Batch.from_data_list(graphs), theta=0.9)
    alone = [effpath.extract(model, graph, theta=0.9)[0] for graph in graphs]
    assert_same_synapses(paths, alone)
    for path, right, nodes in zip(paths, alone, sizes):
        assert path.input_map().shape == (nodes,) and path.density() == right.density()
        np.testing.assert_allclose(path.input_map(), right.input_map())


def dense_form(layer, conv, x, adjacency):
    """The layer's arithmetic with a matrix [target, source]. Its sums over neighbours are no weighted layers."""
    if layer == "SAGEConv":
        shares = adjacency / adjacency.sum(1, keepdim=True).clamp(min=1)
        return conv.lin_l((shares[:, :, None] * x).sum(1)) + conv.lin_r(x)
    looped, rows = adjacency + torch.eye(len(x)), conv.lin(x)
    if layer == "GCNConv":
        scale = looped.sum(1).rsqrt()
        return ((scale[:, None] * looped * scale)[:, :, None] * rows).sum(1) + conv.bias
    rows = rows.view(len(x), 2, 2)
    scores = (rows * conv.att_dst).sum(2)[:, None] + (rows * conv.att_src).sum(2)
    shares = nn.functional.leaky_relu(scores, 0.2).masked_fill(looped[..., None] == 0, -torch.inf).softmax(1)
    return (shares[..., None] * rows).sum(1).flatten(1) + conv.bias


@pytest.mark.parametrize("layer", ["GCNConv", "SAGEConv", "GATConv"])
def test_node_classification_against_a_dense_adjacency_matrix(pyg, layer):
    parts, graph = dict(graph_classifier(pyg, layer).named_children()), random_graph(pyg, 7)
    adjacency = pyg.utils.to_dense_adj(graph.edge_index, max_num_nodes=7)[0].T.double()
    model = Lambda(lambda m, x, edges: m.head(m.second(m.first(x, edges).relu(), edges)), **parts)

    def dense(m, x):
        return m.head(dense_form(layer, m.second, dense_form(layer, m.first, x, adjacency).relu(), adjacency))

    x, plain = (graph.x, graph.edge_index), Lambda(dense, **parts)
    torch.testing.assert_close(model(*x), plain(graph.x))
    paths = effpath.extract(model, x, task="tokens", positions=[0, 3, 6], theta=0.9)
    expected = [
        effpath.extract(plain, graph.x, scores=lambda out, n=n: out[n][None], theta=0.9)[0] for n in (0, 3, 6)
    ]
    assert_same_synapses(paths, expected)
    np.testing.assert_allclose([path.input_map() for path in paths], [path.input_map() for path in expected])
    assert not paths[2].input_map()[:6].any(), "a node with no edges depends on itself alone"
    with pytest.raises(effpath.UnsupportedError, match='task="tokens"'):
        effpath.extract(model, x)


@pytest.mark.filterwarnings("ignore:.*no correctly predicted")
def test_graphs_through_profile_record_and_files(pyg, tmp_path):
    model, graphs = graph_classifier(pyg, "GCNConv"), [random_graph(pyg, nodes) for nodes in (5, 8, 4, 6)]
    batch, halves = pyg.data.Batch.from_data_list(graphs), list(pyg.loader.DataLoader(graphs, 2))
    paths = effpath.extract(model, batch)
    loader = [(half, model(half).argmax(1)) for half in halves]
    classes = effpath.profile(model, loader, units=("weight", "channel"), progress=False)
    assert set(classes.union().weights("first.lin")) == {
        w for path in paths for w in path.weights("first.lin")
    }
    in_halves = effpath.extract(model, halves[0]) + effpath.extract(model, halves[1])
    assert (
        in_halves.column("key").tolist() == paths.column("key").tolist()
        and len(set(paths.column("key"))) == 4
    )

    with effpath.record(model, tmp_path / "run.h5", paths=True) as run, torch.no_grad():
        model(batch)
    assert run.samples == 4 and run.paths == paths == effpath.extract(run)
    torch.testing.assert_close(run["first"][1].output, model.first(graphs[1].x, graphs[1].edge_index))
    paths.save(tmp_path / "paths.h5")
    assert effpath.load(tmp_path / "paths.h5") == paths


def test_graphs_as_plain_tensors_in_any_order():
    def forward(m, x, graph):
        return m.head(x.new_zeros(3, 8).index_add(0, graph, m.node(x).relu()))

    model = Lambda(forward, node=nn.Linear(4, 8), head=nn.Linear(8, 1)).double()
    single = Lambda(
        lambda m, x: m.head(m.node(x).relu().sum(0, keepdim=True)), **dict(model.named_children())
    )
    x, graph = torch.randn(9, 4).double(), torch.tensor([2, 0, 1, 1, 0, 1, 2, 1, 2])
    expected = [effpath.extract(single, x[graph == k])[0] for k in range(3)]
    assert_same_synapses(effpath.extract(model, (x, graph)), expected)
    assert_same_synapses(effpath.extract(model, (x, graph), scores=lambda out: out[:, 0]), expected)


def test_an_edge_between_two_graphs_is_refused(pyg):
    batch = pyg.data.Batch.from_data_list([random_graph(pyg, 5), random_graph(pyg, 4)])
    batch.edge_index = torch.cat([batch.edge_index, torch.tensor([[0], [6]])], 1)
    with pytest.raises(effpath.UnsupportedError, match=r"first.*mixes the samples"):
        effpath.extract(graph_classifier(pyg, "GCNConv"), batch)


def routed(m, x):
    gates, mixed = m.router(x).softmax(1), x.new_zeros(len(x), 8)
    for k, expert in enumerate(m.experts):
        (rows,) = torch.where(gates.argmax(1) == k)
        mixed.index_add_(0, rows, expert(x[rows]) * gates[rows, k, None])
    return m.head(mixed)


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_a_routed_sample_has_the_path_of_its_own_expert(batch_size):
    experts = nn.ModuleList(nn.Linear(4, 8) for _ in range(4))
    model, x = (
        Lambda(routed, router=nn.Linear(4, 4), experts=experts, head=nn.Linear(8, 2)),
        torch.randn(7, 4),
    )
    model.router.bias.data[3] = -100  # an expert that gets nothing
    paths = effpath.extract(model, x, batch_size=batch_size)
    for path, row, k in zip(paths, x, model.router(x).argmax(1).tolist()):
        only = Lambda(
            lambda m, x, k=k: m.head(m.experts[k](x) * m.router(x).softmax(1)[:, k, None]),
            **dict(model.named_children()),
        )
        (expected,) = effpath.extract(only, row[None])
        assert pairs(path, f"experts.{k}") == pairs(expected, f"experts.{k}") != []
        assert path.size() == expected.size()
    assert effpath.ClassPaths.from_paths(paths, units=("weight",)).samples.sum() == 7


def mixtral(experts):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=30, num_hidden_layers=2, num_local_experts=4, initializer_range=0.3, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts).eval()


def test_grouped_experts_against_a_loop_over_them_and_against_each_sample_alone():
    grouped, looped, ids = mixtral("grouped_mm"), mixtral("eager"), torch.randint(30, (3, 5))
    paths, others = (effpath.extract(each, ids, task="next-token", theta=0.8) for each in (grouped, looped))
    alone = effpath.extract(grouped, ids, task="next-token", theta=0.8, batch_size=1)
    owner = "model.layers.0.mlp.experts"
    for path, other, single in zip(paths, others, alone):
        np.testing.assert_allclose(path.input_map(), other.input_map(), atol=1e-5)
        assert path.jaccard(single, unit="weight") == 1 and not path.size(
            layer="model.layers.0.mlp.gate.linear"
        )
        size = grouped.model.layers[0].mlp.experts.gate_up_proj[0].numel()
        by_expert = [
            k * size + weight
            for k in range(4)
            if f"{owner}.gate_up_proj[{k}].linear" in other.layers
            for weight in other.weights(f"{owner}.gate_up_proj[{k}].linear")
        ]
        assert path.weights(f"{owner}.grouped_mm").tolist() == by_expert != []
