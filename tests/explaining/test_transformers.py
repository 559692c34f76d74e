"""Relevance paths through ``explain`` and the commands, on a tiny text classifier."""

from pathlib import Path

import networkx as nx
import pytest
import torch

import effpath
from tests.cli.running import refusal, run
from tests.sources.tiny import gpt2

pytestmark = pytest.mark.filterwarnings("ignore:.*(near tie|guessing gives|have no correctly predicted)")
TEXTS = ["good", "bad film", "so so", "a fine day", "no", "yes!"]
GIVEN = "--model hf:model --data texts.csv"


@pytest.fixture
def loaded(scratch_folder):
    torch.manual_seed(0)
    gpt2("GPT2ForSequenceClassification", id2label={0: "neg", 1: "pos"})
    Path("texts.csv").write_text("\n".join(["text", *TEXTS]))
    return effpath.load_model("hf:model")


def effects(paths):
    return [path.table()["effect"].sort_values().tolist() for path in paths]


def near(paths):
    return [pytest.approx(each, abs=1e-4) for each in effects(paths)]


def test_a_transformer_is_explained_by_relevance_unless_told_otherwise(loaded):
    found = effpath.explain(loaded, "bad film", target="neg", against="pos")
    data = effpath.load_data("bad film", loaded)
    assert effects(found.paths) == near(
        effpath.extract(loaded, data, select=effpath.Relevance(), target=0, against=1)
    )
    assert found.paths[0].size(unit="synapse") > 0 and not found.content.notes
    assert "Relevance paths" in found.method and "zero" in found.method and "neurons are" in found.verdict
    assert found.method.split(":")[0] in found._repr_html_()
    assert "walk" in effpath.explain(loaded, "bad film", theta=0.5, brief=True).method


def test_a_report_tells_stories_by_relevance_and_leaves_the_walk_beside_it(loaded):
    figures = run(f"report {GIVEN} --batch-size 4 -o r.html")
    assert "Relevance paths" in figures["method"] and "mean over 6 samples" in figures["method"]
    with effpath.load("r.classes.h5") as classes:
        assert (classes.select, classes.units) == (effpath.Cumulative(0.5), ("weight", "channel"))


@pytest.mark.parametrize("stories", [40, 3])
def test_the_paths_of_many_samples_are_relevance_paths_in_their_order(loaded, monkeypatch, stories):
    monkeypatch.setattr("effpath.report.samples.MOST_STORIES", stories)
    data = effpath.load_data("texts.csv", loaded, batch_size=4)
    expected = effpath.extract(loaded, data, select=effpath.Relevance(), against="rest", reference=data)
    found = effpath.explain(loaded, data, brief=True)
    assert (found.paths.ids, effects(found.paths)) == (expected.ids, near(expected))


def test_the_commands_take_relevance_and_its_options(loaded):
    data, options = effpath.load_data("texts.csv", loaded), "--neurons 9 --rule relp --against rest"
    select = effpath.Relevance(9, rule="relp", synapses=True)
    expected = effpath.extract(loaded, data, select=select, against="rest", reference=data)
    run(f"extract {GIVEN} {options} --synapses all --reference texts.csv -o p.h5")
    assert effects(effpath.load("p.h5")) == near(expected)
    described = run("info p.h5")
    assert (described["stand_in"], described["paths"][0]["neurons"] >= 9) == ("mean", True)
    run(f"export p.h5 --sample '{expected.ids[0]}' -o g.graphml")
    assert nx.read_graphml("g.graphml").size() == expected[0].to_networkx(level="neuron").size() > 0

    assert run(f"outliers {GIVEN} --select relevance --target pos")["compared"] == 6
    assert "their --reference" in refusal("differences p.h5 texts.csv --model hf:model")
    same = run("differences p.h5 texts.csv --model hf:model --reference texts.csv")
    assert {row["difference"] for row in same["units"]} <= {0}
    assert "Relevance(neurons=9" in run(f"report {GIVEN} {options} -o r.html")["selection"]
    assert "--select relevance" in refusal(f"extract {GIVEN} --reference texts.csv -o q.h5")
    assert "are for --select walk" in refusal(f"extract {GIVEN} --theta 0.9 --neurons 9 -o q.h5")
