"""The story of a relevance path, against the path's own table and graph, and against ``patch``."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.report.content import Content
from effpath.report.findings import Findings
from effpath.report.neuron_graph import layer_names, neurons_drawn
from effpath.report.page import render
from effpath.report.positions import Positions
from effpath.report.relevance_stories import drawn_tables, measured_for, relevance_story
from effpath.report.units import ShownUnits
from effpath.report.write import save
from tests.helpers import Lambda
from tests.report.parsing import Parsed
from tests.report.tiny_transformer import VOCABULARY, answered, classifier, language_model


def story_of(content):
    units = ShownUnits([content.paths[0].layer_table], [], content)
    return relevance_story(measured_for(Findings(content), (0, 0), 1), units)


def test_each_neuron_stands_over_its_token_and_above_earlier_layers():
    content = answered()
    path, found, table = content.paths[0], story_of(content).attribution, drawn_tables(content)[0, 0]
    columns = {each.position.label: each for each in found.graph.columns if each.position}
    for (x, _, _), position in zip(found.graph.nodes, table.position):
        column = columns[path.tokens[position]]
        assert abs(x - column.x) < column.width / 2
    depths, heights = table.layer.map(path.weighted_layers.index), [y for _, y, _ in found.graph.nodes]
    assert all(a > b for a, low in zip(heights, depths) for b, high in zip(heights, depths) if low < high)
    points = np.array(found.graph.nodes)
    gaps = np.linalg.norm(points[:, None, :2] - points[:, :2], axis=-1) + 99 * np.eye(len(points))
    assert (gaps >= points[:, None, 2] + points[:, 2]).all()


def test_a_neurons_synapses_are_its_strongest_in_the_paths_graph_and_its_loss_is_that_of_patch():
    content, model = answered(), language_model()
    path, table = content.paths[0], drawn_tables(content)[0, 0]
    graph, x = path.to_networkx(level="neuron"), torch.tensor([[0, 1, 3, 4, 6, 7]])
    for number, neuron in list(enumerate(story_of(content).attribution.neurons))[::6]:
        (node,) = (
            name for name, effect in graph.nodes("effect") if effect == pytest.approx(neuron.effect, 1e-6)
        )
        for shown, edges in ((neuron.sources, graph.in_edges), (neuron.targets, graph.out_edges)):
            strongest = sorted((value for _, _, value in edges(node, "contribution")), key=abs, reverse=True)
            sizeable = [each for each in strongest[:4] if abs(each) > abs(neuron.effect) / 200]
            assert [each.contribution for each in shown] == pytest.approx(sizeable)
        assert neuron.targets
        logits = effpath.patch(model, x, table.iloc[[number]])[0]
        after = logits[6] - logits[torch.arange(12) != 6].logsumexp(0)
        assert neuron.lost == pytest.approx(path.score - float(after), abs=1e-4)


def test_the_map_has_the_effects_of_the_tokens_that_the_model_has_read():
    content = answered()
    words, effects, _ = zip(*story_of(content).maps[0][1].tokens)
    assert words[-3:] == ("<b>", " w3", " w4")
    assert effects[-3:] == pytest.approx(content.paths[0].input_effects()[1:4], abs=1e-4)


def test_a_neuron_below_its_stand_in_promotes_what_it_otherwise_suppresses():
    content = answered()
    units, found = ShownUnits([], [], content), content.descriptions[0]
    up, down = ([each.text for each in side] for side in (found.promotes, found.suppresses))
    assert up and units.lens((found.layer, found.unit), 1.0) == (up, down)
    assert units.lens((found.layer, found.unit), -1.0) == (down, up)


def test_special_tokens_take_at_most_half_of_the_graph_and_come_last():
    embed = nn.Embedding.from_pretrained(torch.tensor([[100.0], [1]]))
    parts = {"embed": embed, "up": nn.Linear(1, 20, bias=False), "head": nn.Linear(20, 2)}
    nn.init.ones_(parts["up"].weight)
    model = Lambda(lambda m, x: m.head(m.up(m.embed(x)).relu().sum(1)), **parts)
    paths = effpath.extract(model, torch.tensor([[0, 1]]), select=effpath.Relevance(40), against="rest")
    (path,) = paths.annotate(tokens=[["system", " word"]])
    assert path.table().position[:20].tolist() == [0] * 20
    drawn = neurons_drawn(path, Positions(path, markers=[True, False]), 2)
    assert drawn.position.tolist() == [1, 0]
    assert drawn.effect.tolist() == path.table().groupby("position").effect.first()[[1, 0]].tolist()


def test_a_pictures_neurons_are_shown_at_their_own_part_of_it(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 4, 4, 4, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    model[0].weight.data.abs_()
    x = torch.zeros(1, 1, 16, 16)
    x[..., 4:8, 12:] = 1
    paths = effpath.extract(model, x, select=effpath.Relevance(synapses=True), against="rest")
    paths = paths.annotate(thumbnails=(255 * x[:, 0]).byte())
    neurons = story_of(Content(paths=paths)).attribution.neurons
    assert [each.position.box for each in neurons] == [(75, 25, 25)] * 4
    assert [each.sources[0].text for each in neurons] == ["input at row 1, column 3"] * 4
    effpath.show(paths[0], units=3).save(tmp_path / "view.html")
    parsed = Parsed(tmp_path / "view.html")
    assert parsed.figures == ["sample", "map", "graph", "neurons"]
    assert (parsed.tags.count("circle"), parsed.tags.count("script")) == (3, 0)


def test_an_answers_page_has_a_story_for_each_token_and_keeps_tokens_as_text(tmp_path):
    save(render(answered()), tmp_path / "r.html")
    parsed = Parsed(tmp_path / "r.html")
    assert parsed.templates["story"] == ["0-1", "0-0"]
    for words in (
        "Why “\xa0w6” rather than any other token after “w4”",
        "<b> w2",
        "Promotes",
        "Really replaced",
    ):
        assert words in parsed.text
    assert "units" not in parsed.ids


@pytest.mark.filterwarnings("ignore:Against stand-ins of zero")
def test_a_whole_answers_path_is_not_named_after_a_token(tmp_path):
    def log_probability(logits):
        return logits.log_softmax(-1)[:, [3, 4], [6, 7]].sum(1, keepdim=True)

    x = torch.tensor([[0, 1, 3, 4, 6, 7]])
    whole = effpath.extract(
        language_model(), x, select=effpath.Relevance(), scores=log_probability, task="regression"
    )
    content = replace(
        answered(), paths=answered().paths + whole, answers=[answered().answers[0]._replace(whole=2)]
    )
    save(render(content), tmp_path / "r.html")
    text = Parsed(tmp_path / "r.html").text
    assert "Why this whole answer?" in text and "path to the answer" in text and "for “<s>”" not in text


@pytest.mark.parametrize("beside", [False, True])
def test_a_report_takes_relevance_paths_as_its_paths_or_beside_the_papers(beside, tmp_path):
    model, x = classifier(), torch.randint(12, (6, 5))
    asked = {"target": [0, 1] * 3, "against": "rest"}
    tokens = [[VOCABULARY[each] for each in row] for row in x]
    relevance, walked = (
        effpath.extract(model, x, select=select, **asked).annotate(tokens=tokens)
        for select in (effpath.Relevance(20), None)
    )
    given = {"paths": walked, "relevance": relevance[:4]} if beside else {"paths": relevance}
    classes = effpath.ClassPaths.from_paths(given["paths"], asked["target"])
    effpath.write_report(classes, tmp_path / "r.html", circuits=effpath.circuits(model, x, **asked), **given)
    parsed = Parsed(tmp_path / "r.html")
    assert parsed.figures.count("neurons") == (4 if beside else 6)
    assert parsed.text.count("often has the wrong sign") == (2 if beside else 0)
    assert "The attention heads" in parsed.text and "matrix" in parsed.ids
    assert ("path" in effpath.report_figures(classes, paths=given["paths"])) == beside


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["model.layers.0.mlp.mul", "model.layers.11.mlp.mul"], ["layer 0", "layer 11"]),
        (["encoder.block.0.layer.1.mul", "decoder.block.0.layer.2.mul"], ["encoder 0", "decoder 0"]),
        (["layer1.0.act1", "layer1.0.act2"], ["layer1.0.act1", "layer1.0.act2"]),
    ],
)
def test_layers_get_short_distinct_names(names, short):
    assert list(layer_names(names).values()) == short
