from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch

import effpath
from tests.helpers import golden

LEVELS = ["neuron", "channel", "layer"]


@pytest.fixture(scope="module", params=["residual", "branches"])
def paths(request):
    model, x, _ = golden(request.param)
    return effpath.extract(model, x[:3], target=4)


@pytest.mark.parametrize("level", LEVELS)
def test_graphs_run_from_input_to_logit_and_load_again(paths, level, tmp_path):
    for path, strength in ((paths[0], "contribution"), (effpath.ClassPaths.from_paths(paths)[4], "count")):
        graph, logit = path.to_networkx(level=level), "fc" if level == "layer" else "fc:4"
        assert nx.is_directed_acyclic_graph(graph) and nx.ancestors(graph, logit) == set(graph) - {logit}
        assert any(layer == "input" for _, layer in graph.nodes(data="layer"))
        assert all({"layer", "position", "activation"} <= data.keys() for _, data in graph.nodes(data=True))
        for write, read in ((nx.write_graphml, nx.read_graphml), (nx.write_gexf, nx.read_gexf)):
            write(graph, tmp_path / "graph")
            loaded = read(tmp_path / "graph")
            assert dict(loaded.nodes(data="position")) == dict(graph.nodes(data="position"))
            assert nx.get_edge_attributes(loaded, strength) == nx.get_edge_attributes(graph, strength) != {}


@pytest.mark.parametrize("level", LEVELS)
def test_class_edges_count_the_samples_that_have_them(paths, level):
    graphs = [path.to_networkx(level=level) for path in paths]
    graph = effpath.ClassPaths.from_paths(paths)[4].to_networkx(level=level)
    assert nx.get_edge_attributes(graph, "count") == Counter(edge for each in graphs for edge in each.edges)
    if level == "neuron":
        for node, mean in graph.nodes(data="activation"):
            assert mean == pytest.approx(
                np.mean([g.nodes[node]["activation"] for g in graphs if node in g]), abs=1e-5
            )


def test_coarser_graphs_sum_the_finer(paths):
    fine, coarse = (paths[0].to_networkx(level=level) for level in LEVELS[:2])
    expected = Counter()
    for *ends, contribution in fine.edges(data="contribution"):
        expected[tuple(f"{fine.nodes[n]['layer']}:{fine.nodes[n]['channel']}" for n in ends)] += contribution
    assert nx.get_edge_attributes(coarse, "contribution") == pytest.approx(dict(expected), abs=1e-4)


def test_nodes_hold_the_models_own_values():
    model, x, _ = golden("lenet")
    graph, values = effpath.extract(model, x[:1])[0].to_networkx(level="neuron"), model.conv1(x[:1])[0]
    nodes = [data for _, data in graph.nodes(data=True) if data["layer"] == "conv1"]
    assert nodes and all(values[tuple(map(int, n["position"].split(",")))] == n["activation"] for n in nodes)


def test_a_large_graph_is_refused_and_a_threshold_prunes_it(paths):
    with pytest.raises(ValueError, match='more than 50 edges.*level="channel".*threshold='):
        paths[0].to_networkx(level="neuron", max_edges=50)
    whole, pruned = (paths[0].to_networkx(level="neuron", threshold=t) for t in (0, 0.1))
    strong = whole.edge_subgraph((u, v) for u, v, c in whole.edges(data="contribution") if abs(c) >= 0.1)
    assert set(pruned) == nx.ancestors(strong, "fc:4") | {"fc:4"} != set(whole)


def test_the_graph_of_a_recurrent_layer_follows_every_time_step():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = torch.nn.LSTM(3, 6, batch_first=True), torch.nn.Linear(6, 2)

        def forward(self, x):
            return self.head(self.rnn(x)[0][:, -1])

    torch.manual_seed(0)
    (path,) = effpath.extract(Recurrent(), torch.randn(1, 6, 3), theta=0.9)
    expected = {
        (f"{layer.sources[operand].name}:{source}", f"{layer.name}:{target}")
        for layer in path.layer_table
        for found in [path.synapses(layer.name)]
        for source, target, operand in zip(found.source, found.target, found.operand)
    }
    graph = path.to_networkx(level="neuron")
    assert set(graph.edges) == expected and nx.is_directed_acyclic_graph(graph)
