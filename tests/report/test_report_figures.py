import html
from itertools import product

import networkx as nx
import numpy as np
import pytest

import effpath
from effpath.report import routes
from effpath.report.figures.matrix import Clustering
from effpath.report.figures.style import labels, layer_labels
from effpath.report.matrices import extreme_pairs
from tests.helpers import golden
from tests.report.digits import LAYERS, SHOWN, class_units, digits


@pytest.fixture(scope="module")
def figures():
    return effpath.report_figures(digits().classes, **digits().given, unit="weight", layer="2")


def test_every_documented_figure_is_there(figures):
    assert set(figures) == set(effpath.report_figures.__doc__.split("Args:")[0].split('"')[1::2])


def test_the_matrix_has_each_pair_under_its_names(figures):
    heatmap = figures["class_matrix"].data[0]
    assert not any(mark in tick for tick in heatmap.x for mark in "<>$")
    groups = [[name[:25] for name in SHOWN].index(html.unescape(tick)[:25]) for tick in heatmap.x]
    for (i, a), (j, b) in product(enumerate(groups), repeat=2):
        x, y = class_units(a, "2", "weight"), class_units(b, "2", "weight")
        assert heatmap.z[i, j] == pytest.approx(np.nan if a == b else len(x & y) / len(x | y), nan_ok=True)


def test_boxes_hold_the_quartiles_of_each_set(figures):
    for box, paths in zip(figures["similarity"].data[:2], (digits().paths, digits().other), strict=True):
        values = digits().classes.similarity(paths, unit="weight").values
        assert list(box.x) == LAYERS
        np.testing.assert_allclose(
            [box.q1, box.median, box.q3], np.quantile(values, [0.25, 0.5, 0.75], 0), atol=1e-5
        )


def test_a_boxs_hover_names_its_percentiles(figures):
    box, _, hover, _ = figures["similarity"].data
    values = digits().classes.similarity(digits().paths, unit="weight").values
    assert (box.hoverinfo, box.name) == ("skip", "clean (20 samples)")
    assert "5th to 95th percentile %{customdata[0]:.3f} to %{customdata[4]:.3f}" in hover.hovertemplate
    np.testing.assert_allclose(hover.customdata[:, [0, 4]].T, np.percentile(values, [5, 95], 0), atol=1e-5)


def test_tied_pairs_are_not_ranked():
    matrix = np.zeros((4, 4))
    matrix[0, 1:] = 0.5, 0.25, 0.25
    most, least = extreme_pairs(matrix, "abcd")
    assert most == [("a and b", 0.5, 1), ("tied: a and c; a and d", 0.25, 2)]
    assert least == [("3 pairs, tied", 0, 3)]
    assert extreme_pairs(np.ones((4, 4)), "abcd") == ([("6 pairs, tied", 1, 6)], [])
    assert extreme_pairs(np.full((4, 4), np.nan), "abcd") == ([], [])


def test_clustering_brings_planted_families_together():
    family = np.random.default_rng(0).permutation(np.arange(12) % 3)
    order = Clustering(np.where(family[:, None] == family, 0.8, 0.1)).order
    assert np.count_nonzero(np.diff(family[order])) == 2


def test_shortened_labels_stay_distinct():
    assert len(set(labels(["x" * 40 + "a", "x" * 40 + "b"]))) == 2
    names = [f"model.encoder.stack.layer.{i}.attention.value" for i in range(3)]
    assert layer_labels([*names, "head"]) == [*(f"stack.layer.{i}.attention.value" for i in range(3)), "head"]


def channel_edges(path, layer):
    graph = path.to_networkx(level="channel")
    ends = [(graph.nodes[u], graph.nodes[v]) for u, v in graph.edges]
    return {(u["channel"], v["channel"]) for u, v in ends if v["layer"] == layer}


@pytest.mark.parametrize("counted", [False, True])
def test_an_edges_support_is_the_share_of_the_other_samples_that_have_it(counted):
    path = digits().counted[0] if counted else digits().other[0]
    others = [channel_edges(p, "2") for p in digits().counted[int(counted) :] if p.target == path.target]
    (found,) = routes.routes([path], digits().classes)
    assert [row.name for row in found.rows] == ["input", *LAYERS]
    edges = found.edges.where(found.edges.target_row == 2)
    expected = {edge: np.mean([edge in each for each in others]) for edge in channel_edges(path, "2")}
    assert dict(zip(zip(edges.source, edges.target), edges.support)) == pytest.approx(expected)
    assert edges.flow.sum() == pytest.approx(1)


def test_the_drawn_edges_are_whole_routes_and_include_the_strongest(monkeypatch):
    monkeypatch.setattr(routes, "MOST_EDGES", 40)
    model, x, _ = golden("residual")
    paths = effpath.extract(model, x, theta=0.9)
    (found,) = routes.routes([paths[0]], effpath.ClassPaths.from_paths(paths))
    assert len(found.drawn) < len(found.edges.flow) / 4
    assert set(np.argsort(-found.edges.flow, kind="stable")[:3]) <= set(found.drawn)
    whole, drawn = (
        nx.DiGraph(list(zip(zip(each.source_row, each.source), zip(each.target_row, each.target))))
        for each in (found.edges, found.edges.where(found.drawn))
    )
    logit = (len(found.rows) - 1, paths[0].target)
    assert nx.ancestors(drawn, logit) | {logit} == set(drawn)
    assert all(whole.in_degree(node) == 0 for node in drawn if drawn.in_degree(node) == 0)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"layer": "conv"}, KeyError, "no layer 'conv'"),
        ({"unit": "edge"}, ValueError, "unit must be"),
        ({"measure": "jaccard"}, ValueError, "measure must be"),
    ],
)
def test_wrong_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        effpath.report_figures(digits().classes, **options)
