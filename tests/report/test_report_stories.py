"""A sample's story against networkx and against planted inputs, and the words for every task."""

import base64
import io
from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import effpath
from effpath.effects.circuits import circuits
from effpath.paths.unit_layers import UnitId, unit_layers
from effpath.report import pictures
from effpath.report.content import Content
from effpath.report.graph_layout import NODE
from effpath.report.samples import rows_with_stories
from effpath.report.show import show
from effpath.report.stories import path_story, ranked
from effpath.report.unit_flows import UnitFlows
from effpath.report.units import ShownUnits
from tests.helpers import Lambda, golden
from tests.report.digits import SCRIPT, digits
from tests.report.parsing import Parsed


def story_of(path, circuit=None, opposite=None, classes=None):
    return path_story(path, ShownUnits([path.layer_table], [], Content(classes)), circuit, opposite)


@pytest.fixture(scope="module")
def residual():
    model, x, _ = golden("residual")
    return effpath.extract(model, x[:1], against="rest")[0]


def test_the_flow_between_units_is_that_of_walking_the_graph_of_neurons(residual):
    flows, graph = UnitFlows(residual), residual.to_networkx(level="neuron")
    group = ranked({name: flows.through[name] for name in residual.weighted_layers[:-1]}, 8)
    order = list(nx.topological_sort(graph))[::-1]
    last_seen = {node: np.zeros(len(group) + 1) for node in order}
    last_seen[order[0]][-1] = 1
    expected = np.zeros((len(group), len(group) + 1))
    for node in order:
        unit, here = UnitId(graph.nodes[node]["layer"], graph.nodes[node]["channel"]), last_seen[node]
        if unit in group:
            expected[group.index(unit)] += here
            here = here.sum() * np.eye(len(group) + 1)[group.index(unit)]
        terms = {source: abs(term) + 1e-300 for source, _, term in graph.in_edges(node, "contribution")}
        for source, term in terms.items():
            last_seen[source] += here * term / sum(terms.values())
    assert np.count_nonzero(expected[:, :-1]) > 3
    np.testing.assert_allclose(flows.between([group[:3], group])[1], expected, atol=1e-5)
    assert [flows.share(unit) for unit in group] == pytest.approx(expected.sum(1), abs=1e-5)


def test_the_first_graph_is_small_and_each_runs_forward_without_nodes_that_touch(residual):
    graphs = story_of(residual).graphs
    assert [len(each.nodes) - 2 for each in graphs.values()][:2] == [10, 20]
    assert len(graphs[10].edges) <= 36
    for drawing in graphs.values():
        places = sorted((x, y) for _, x, y in drawing.nodes)
        assert all(a[0] + NODE < b[0] or a[1] + NODE < b[1] for a, b in pairwise(places))
        assert all(0 < x < drawing.width and 0 < y < drawing.height for x, y in places)
        edges = [(edge.source, edge.reader) for edge, _, _ in drawing.edges]
        assert all(drawing.nodes[a][1] < drawing.nodes[b][1] for a, b in edges)
        assert len(nx.ancestors(nx.DiGraph(edges), len(places) - 1)) == len(places) - 1


def test_a_circuit_chooses_the_decisive_units_and_no_sample_is_its_own_example():
    d = digits()
    story = story_of(d.paths[0], d.circuits[0], classes=d.classes)
    table = d.circuits[0].table("units")
    rising = sorted(zip(table["effect"], zip(table["layer"], table["index"])))
    favour = [each for each in rising[::-1] if each[0] > 0][:8]
    assert [(each.value, each.name.id) for each in story.decisive] == (favour + rising)[:10]
    peers = [path for path in d.counted if path.target == d.paths[0].target]
    for each in story.decisive:
        layer, number = each.name.id
        assert each.usual == pytest.approx(np.mean([number in path.channels(layer) for path in peers]))

    units, unit = (
        ShownUnits([], [], Content(d.classes)),
        story.decisive[0].name.id,
    )
    first, second = (row[0] for row in units.rows(unit)[:2])
    assert units.excerpts(unit, 1, without=first)[0].picture == units.picture(second)


def summed(x, **options):
    """The path to a logit that is the sum of the input."""
    linear = nn.Linear(x[0].numel(), 3, bias=False)
    nn.init.ones_(linear.weight)
    paths = effpath.extract(nn.Sequential(nn.Flatten(), linear), x, theta=1, target=0, **options)
    return paths.annotate(thumbnails=np.full((1, 10, 14), 90, np.uint8) if x.ndim == 4 else None)[0]


def pixels(found):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(found.image.split(",")[1])))).astype(int)


def test_the_map_shows_evidence_for_in_red_and_against_in_blue():
    x = torch.zeros(1, 3, 5, 7)
    x[0, 1, 1, 4], x[0, 0, 3, 2] = 3, -1
    story = story_of(summed(x), opposite=summed(x, direction=-1))
    red, _, blue, opacity = np.moveaxis(pixels(story.maps[0][1]), 2, 0)
    assert np.argwhere((opacity > 0) & (red > blue)).tolist() == [[1, 4]]
    assert np.argwhere((opacity > 0) & (red < blue)).tolist() == [[3, 2]]
    assert opacity[3, 2] < opacity[1, 4] / 2
    assert story.question.caution is None


def test_a_negative_logits_map_is_blue_and_says_that_it_is_evidence_against():
    x = torch.zeros(1, 3, 5, 7)
    x[0, 1, 1, 4] = -3
    story = story_of(summed(x))
    red, _, blue, _ = pixels(story.maps[0][1])[1, 4]
    assert blue > red
    assert story.question.title == "What lowered class 0?"
    assert "evidence against class 0" in story.question.caution


def test_the_map_of_a_table_row_lists_its_features():
    assert story_of(summed(torch.tensor([[1.0, 0, 3]]))).maps[0][1].features == [
        (2, 0.75, 1),
        (0, 0.25, 0.33),
    ]


def test_the_map_of_a_sentence_shades_its_words_and_hides_padding():
    embed = nn.Embedding.from_pretrained(torch.tensor([[0.0, 0], [1, 0], [1, 2]]))
    model = Lambda(lambda m, x: m.head(m.embed(x).sum(1)), embed=embed, head=nn.Linear(2, 2))
    nn.init.ones_(model.head.weight)
    paths = effpath.extract(model, torch.tensor([[2, 1, 0, 0, 0]]), theta=1, target=0, direction=1)
    story = story_of(paths.annotate(tokens=[["un", "##fun", "!", "[PAD]", ""]])[0])
    assert story.maps[0][1].tokens == [(" un", 0.75, 1), ("fun", 0.25, 0.33), ("!", 0, 0)]
    assert story.text == "unfun!"
    assert pictures.text(["<s>", "It", "'s", "Ġun", "fun", "</s>", "<pad>"]) == "It's unfun"


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (["In", "ĠZ", "Ã¼", "rich", "Ċ"], "In Zürich↵"),
        (["Z", "Ã¼", "rich"], "Zürich"),
        (["æĿ", "±", "äº¬"], "東京"),
        (["In", " Z", "ü", "rich"], "In Zürich"),
        (["▁Z", "<0xC3>", "<0xBC>", "rich"], "Zürich"),
        (["[CLS]", "zü", "##rich", "été", "[SEP]"], "zürich été"),
    ],
)
def test_stored_tokens_read_as_their_text(tokens, text):
    assert pictures.text(tokens) == text


def test_a_unit_with_no_position_looks_where_its_part_of_the_path_ends():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2, bias=False), nn.ReLU(), nn.Linear(2, 3, bias=False))
    model[1].weight.data = torch.eye(16)[[5, 14]] * torch.tensor([[2.0], [1]])
    nn.init.ones_(model[3].weight)
    paths = effpath.extract(model, torch.ones(1, 4, 4), theta=1, target=0)
    story = story_of(paths.annotate(thumbnails=np.zeros((1, 4, 4), np.uint8))[0])
    assert [(each.name.id, round(each.value, 3)) for each in story.decisive] == [
        (("1", 0), 0.667),
        (("1", 1), 0.333),
    ]
    assert [np.flatnonzero(pixels(each.where)[..., 1] == 0).tolist() for each in story.decisive] == [
        [5],
        [14],
    ]


def test_a_recurrent_models_flow_is_followed_through_every_step():
    parts = {"embed": nn.Embedding(9, 6), "rnn": nn.GRU(6, 5, batch_first=True), "head": nn.Linear(5, 3)}
    model = Lambda(lambda m, x: m.head(m.rnn(m.embed(x))[0][:, -1]), **parts)
    paths = effpath.extract(model, torch.randint(9, (1, 5)), against="rest", theta=0.95)
    path = paths.annotate(tokens=[list("abcde")])[0]
    flows = UnitFlows(path)
    group = [UnitId("rnn.ih_l0", number) for number in path.channels("rnn.ih_l0").tolist()]
    assert np.count_nonzero(sum(flows.origins(group)).sum(1)) > 2
    np.testing.assert_allclose(sum(flows.origins(group)).sum(1), path.input_map(), atol=1e-5)
    assert all(edge.source < edge.reader for edge, _, _ in story_of(path).graphs[10].edges)


def test_of_two_classes_each_keeps_its_colour():
    x = torch.zeros(1, 3, 5, 7)
    x[0, 1, 1, 4] = 3
    model = nn.Sequential(nn.Flatten(), nn.Linear(105, 2, bias=False))
    model[1].weight.data = torch.tensor([[0.0], [1]]).repeat(1, 105)
    for target, direction in ((1, 1), (0, -1)):  # the one pixel speaks for class 1 in both
        (path,) = effpath.extract(model, x, target=target, against="rest", direction=direction)
        red, _, blue, _ = pixels(story_of(path).maps[0][1])[1, 4]
        assert red > blue


def test_a_special_token_does_not_pale_the_words():
    shaded = pictures.shaded_words(
        np.array([9.0, 1, 0.25, 0.25, 0]), [pictures.Marker("<s>"), " Z", "", "ü", "</s>"]
    )
    assert shaded == [("<s>", 9, 1), (" Z", 1, 1), ("ü", 0.5, 0.5)]


@pytest.mark.parametrize("select", [effpath.LastLayers(1), effpath.Cumulative(0.9)])
@pytest.mark.filterwarnings("ignore:On a transformer")
def test_swins_windows_are_not_drawn_as_a_picture(select):
    """Only the top right window differs from the baseline, and four windows of four tokens look like a square."""
    transformers = pytest.importorskip("transformers")
    sizes = {
        "image_size": 16,
        "patch_size": 4,
        "window_size": 2,
        "embed_dim": 8,
        "depths": [1],
        "num_heads": [2],
    }
    model = transformers.SwinForImageClassification(transformers.SwinConfig(**sizes, initializer_range=0.3))
    x = (baseline := torch.randn(1, 3, 16, 16)).clone()
    x[..., :8, 8:] = torch.randn(3, 8, 8)
    paths = effpath.extract(model, x, target=1, against=0, select=select)
    (path,) = paths.annotate(thumbnails=torch.zeros(1, 16, 16, 3, dtype=torch.uint8))
    (circuit,) = circuits(model, x, target=1, against=0, baseline=baseline, by_position=True, edges=False)
    for name, layer in unit_layers(path.layer_table).items():
        assert layer.over_picture(1) is None or ".attention." not in name
    shown = [each for each in story_of(path, circuit).decisive if each.where]
    for each in shown:
        layer, number = each.name.id
        if layer not in path.weighted_layers or number not in path.channels(layer):
            veil = pixels(each.where)[..., 1]
            assert veil[:, : veil.shape[1] // 2].min() > 190


def tagger():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 8), layer, nn.Linear(8, 3)).eval(), torch.randint(9, (6, 4))


@pytest.mark.filterwarnings("ignore:.*(no correctly predicted|negative logit)")
@pytest.mark.parametrize(
    ("task", "options", "said"),
    [
        ("regression", {}, ["each output stands for a class", "Its value is", "raises out "]),
        ("multi-label", {}, ["A sample has a path for each of its labels", "What raised out "]),
        (
            "tokens",
            {"against": "rest", "theta": 0.95},
            ["any other class at “w2” (position 2)?", "through each head", "heads read"],
        ),
    ],
)
def test_other_tasks_are_told_in_their_own_terms(task, options, said, tmp_path):
    model, x = tagger()
    if task != "tokens":
        model = Lambda(lambda m, x: m.inner(x).mean(1), inner=model)
    scores, names = model(x).detach(), ["out a", "out b", "out c"]
    labels = {"regression": scores, "multi-label": (scores > 0).long(), "tokens": scores.argmax(-1)}[task]
    classes = effpath.profile(model, [(x, labels)], task=task, class_names=names, progress=False, **options)
    paths = effpath.extract(model, x, task=task, **options)
    paths = paths.annotate(tokens=[["w0", "w1", "w2", "w3"]] * len(paths))
    effpath.write_report(classes, tmp_path / "r.html", paths=paths)
    text = Parsed(tmp_path / "r.html").text
    assert [each for each in said if each not in text] == []
    assert ("predicted out" in text) == (task == "tokens")


def test_a_report_tells_the_stories_of_the_rows_that_it_names_and_of_those_with_circuits(tmp_path):
    d = digits()
    paths = d.counted[:90].annotate(labels=d.counted[:90].targets)
    (rows,) = rows_with_stories(Content(d.classes, paths))
    extra = next(row for row in range(90) if row not in rows)
    circuit = circuits(d.model, d.x[paths[extra].id][None], edges=False)
    effpath.write_report(d.classes, tmp_path / "r.html", paths=paths, circuits=circuit)
    told = Parsed(tmp_path / "r.html").templates["story"]
    assert told[0] == f"0-{extra}"
    assert sorted(int(key[2:]) for key in told[1:]) == rows


def test_show_gives_a_map_and_a_graph_with_no_script_and_names_as_text(tmp_path):
    d = digits()
    path = next(each for each in d.paths[:10] if each.target == 0)
    view = show(path, classes=d.classes, circuit=d.circuits[list(d.paths).index(path)], units=5)
    view.save(tmp_path / "view.html")
    parsed = Parsed(tmp_path / "view.html")
    assert parsed.figures == ["sample", "map", "units", "graph"]
    assert "script" not in parsed.tags
    assert f"What raised {SCRIPT}?" in parsed.text
    assert {link[1:] for link in parsed.links if link.startswith("#p")} <= parsed.ids
    assert view._repr_html_() in (tmp_path / "view.html").read_text("utf-8")


def test_show_draws_a_circuits_heads_and_edges(tmp_path):
    model, x = tagger()
    circuit = circuits(model, x, scores=lambda out: out[:, 0], edges=True).mean()
    show(circuit).save(tmp_path / "view.html")
    parsed = Parsed(tmp_path / "view.html")
    assert parsed.figures == ["units", "heads", "graph"]
    assert "first-order estimate" in parsed.text
    assert "rest on one gradient" in parsed.text
    assert "into its value" in parsed.text


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda d: show(d.paths), TypeError, r"as in paths\[0\]"),
        (lambda d: show(d.paths[0], circuit=d.circuits), TypeError, "one Circuit"),
        (lambda d: show(d.paths[0], circuit=d.circuits[1]), effpath.MismatchError, "same sample"),
        (
            lambda d: show(
                effpath.extract(d.model, d.x[:1], target=0, against=1)[0],
                circuit=circuits(d.model, d.x[:1], target=0, against=2)[0],
            ),
            effpath.MismatchError,
            r"contrast \(1 against 2\)",
        ),
        (lambda d: show(d.paths[0], opposite=d.paths[0]), effpath.MismatchError, "direction=-1"),
        (
            lambda d: show(summed(torch.ones(1, 3)), classes=d.classes),
            effpath.MismatchError,
            "other model weights",
        ),
        (lambda d: show(d.paths[0], units=0), ValueError, "from 1 to 200"),
    ],
)
def test_show_names_a_mistake(call, error, words):
    with pytest.raises(error, match=words):
        call(digits())
