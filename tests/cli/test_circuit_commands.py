"""``circuit``, and the commands that compare groups of paths or circuits."""

import csv
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import effpath
from tests.cli.running import NAMES, invoke, refusal, run

pytestmark = pytest.mark.usefixtures("files")
DATA = "MODEL --data data.npz --batch-size 50"


def effects(model, x, target, against, stand_in):
    """The first layer's gradient × (value − stand-in), from plain autograd."""
    value = model[0](x).detach().requires_grad_()
    logits, rows = model[1:](value), range(len(x))
    (gradient,) = torch.autograd.grad((logits[rows, target] - logits[rows, against]).sum(), value)
    return (gradient * (value - stand_in)).sum((2, 3)).detach().numpy()


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def noise():
    return torch.tensor(np.load("noise.npy")[:, None]) / 255


@pytest.mark.parametrize("option", ["", "--zero", "--reference noise.npy", "--baseline flipped.npy"])
def test_circuit_takes_each_kind_of_stand_in(task, option):
    model, x, y, pixels = task
    np.save("flipped.npy", pixels[::-1])
    means = [model[0](each).mean((0, 2, 3), keepdim=True) for each in (x, noise())]
    stand_in = {"": means[0], "--zero": 0, "--reference": means[1], "--baseline": model[0](x.flip(0))}
    run(f"circuit {DATA} --target 0 --against plain {option} -o c.h5")
    found = effpath.load("c.h5")
    expected = effects(model, x, 0, 2, stand_in[option.partition(" ")[0]])
    np.testing.assert_allclose(found.effects("0"), expected, atol=1e-4)
    assert (found.ids[7], found.labels.tolist(), found.class_names) == ("7", y.tolist(), tuple(NAMES))


def test_circuits_from_a_recording_are_those_of_the_model(task):
    model, x, y, _ = task
    run(f"record {DATA} --gradients -o run.h5")
    run("circuit --data run.h5 -o c.h5")
    expected = effpath.circuits(model, x, target=y, reference=x)
    np.testing.assert_allclose(effpath.load("c.h5").array, expected.array, rtol=1e-2, atol=1e-3)


def test_class_circuits_are_exported_with_their_edges_and_described(task):
    model, x, y, _ = task
    figures = run(
        f"circuit {DATA} --by-class --target 0 --against 2 --zero --edges 3 --faithfulness 8 -o c.h5"
    )
    expected = effects(model, x, 0, 2, 0)[y == 1].mean(0)
    strongest = [f"0:{unit}" for unit in np.argsort(-abs(expected))]
    assert figures["predictions_changed"][0]["units"] == 1
    assert run("info c.h5")["classes"][1] | {"score": 0, "explains": ""} == {
        "class": NAMES[1],
        "samples": int((y == 1).sum()),
        "explains": "",
        "score": 0,
        "strongest": strongest,
    }
    for suffix, read in [("graphml", nx.read_graphml), ("gexf", nx.read_gexf)]:
        run(f"export c.h5 --class 1 --top 3 -o g.{suffix}")
        found = {source: effect for source, _, effect in read(f"g.{suffix}").edges(data="effect")}
        assert found == pytest.approx({node: expected[int(node[2:])] for node in strongest[:3]}, abs=1e-4)
    run(f"circuit {DATA} --limit 1 -o one.h5")
    run("export one.h5 -o edges.csv")
    assert {(row["target"], row["port"]) for row in rows_of("edges.csv")} == {("score", "input")}


@pytest.mark.parametrize("kind", ["", "--circuits"])
def test_differences_between_two_sets_and_within_one(task, kind):
    model, x, y, _ = task

    def explained(inputs, reference=x):
        if kind:
            return effpath.circuits(model, inputs, reference=reference)
        return effpath.extract(model, inputs, against="rest")

    def same(figures, expected):
        found = {row["unit"]: row["difference"] for row in figures["units"]}
        return found == pytest.approx(dict(zip(expected["unit"], expected["difference"])), abs=1e-4)

    found, given = explained(x), f"MODEL {kind} --batch-size 120"
    figures = run(f"differences data.npz noise.npy {given} --csv d.csv")
    assert same(figures, effpath.differences(explained(x, noise()), explained(noise(), noise())))
    if kind:
        own = run(f"differences data.npz noise.npy {given} --reference data.npz")
        assert same(own, effpath.differences(found, explained(noise())))
    assert [float(row["p"]) for row in rows_of("d.csv")] == [row["p"] for row in figures["units"]]
    wrong = found.predicted != y.numpy()
    assert same(
        run(f"differences data.npz --split wrong {given}"), effpath.differences(found[wrong], found[~wrong])
    )

    found.save("stored.h5")
    assert run("outliers --data stored.h5 --against rest")["compared"] == 120
    assert "another contrast" in refusal("outliers --data stored.h5 --against none")
    assert same(
        run(f"differences stored.h5 noise.npy {given}"), effpath.differences(found, explained(noise()))
    )
    (effpath.extract if kind else effpath.circuits)(model, x, against="rest").save("unlike.h5")
    assert "two of a kind" in refusal("differences stored.h5 unlike.h5")


@pytest.mark.parametrize("kind", ["", "--circuits"])
def test_outliers_lists_the_most_unlike_and_differences_takes_that_list(task, kind):
    model, x, y, _ = task
    explain = partial(effpath.circuits, reference=x) if kind else partial(effpath.extract, against="rest")
    expected = effpath.outliers(explain(model, x, target=y))
    figures = run(f"outliers {DATA} {kind} --target label --clusters 2 --top 12 --csv suspects.csv")
    listed = {int(row["id"]): row["unlikeness"] for row in figures["samples"]}
    assert listed == pytest.approx(
        {row: expected[row] for row in np.argsort(-expected, kind="stable")[:12]}, abs=1e-4, rel=1e-5
    )
    assert {row["cluster"] for row in rows_of("suspects.csv")} <= {"0", "1"}
    label = int(y[expected.argmax()])
    divided = run(f"differences data.npz MODEL {kind} --target label --class {label} --split suspects.csv")
    inside = int((y[list(listed)] == label).sum())
    assert (divided["first"], divided["second"]) == (inside, 40 - inside)


def switched_off(model, channels):
    state = {name: each.clone() for name, each in model.state_dict().items()}
    state["0.weight"][channels], state["0.bias"][channels] = 0, 0
    return state


def test_repair_takes_the_units_that_the_first_group_uses_more(task):
    model, x, y, _ = task
    Path("d.csv").write_text(
        "layer,kind,unit,difference\n0,channel,0,-0.9\n0,channel,2.0,0.8\n0,channel,1,0.1"
    )
    figures = run(f"repair {DATA} --units d.csv --top 1 --off 0:3 --other noise.npy -o new.safetensors")
    expected = switched_off(model, [2, 3])
    torch.testing.assert_close(safetensors.torch.load_file("new.safetensors"), expected)
    clean, noisy = (torch.func.functional_call(model, expected, each).argmax(1) for each in (x, noise()))
    assert (figures["accuracy_before"], figures["accuracy_after"]) == (0.9, (clean == y).numpy().mean())
    assert figures["other_predictions_changed"] == (noisy != model(noise()).argmax(1)).numpy().mean()


@pytest.mark.filterwarnings("ignore:.*still get the target")
def test_repair_can_choose_the_units_that_undo_a_class(task):
    model, x, y, _ = task
    np.save("marked.npy", np.load("data.npz")["x"][y == 0][:20])
    Path("d.csv").write_text("layer,unit\n" + "".join(f"0,{unit}\n" for unit in range(4)))
    figures = run(f"repair {DATA} --units d.csv --other marked.npy --undo 0 -o new.pt")
    units = pd.DataFrame({"layer": "0", "unit": range(4)})
    expected = effpath.choose_repair(model, x[y == 0][:20], x, units, target=0)["unit"].tolist()
    assert 0 < len(expected) < 4 and figures["switched_off"] == [f"0:{unit}" for unit in expected]
    torch.testing.assert_close(torch.load("new.pt"), switched_off(model, expected))
    assert "needs --other" in refusal(f"repair {DATA} --units d.csv --undo 0 -o other.pt")


def test_prune_drops_what_the_kept_classes_need_least(task):
    model, x, y, _ = task
    figures = run(f"prune {DATA} --keep 0 --keep plain --share 0.5 --csv i.csv -o new.pt")
    need = sum(abs(effpath.circuits(model, x[y == k], target=k).effects("0")).mean(0) for k in (0, 2))
    assert [int(row["unit"]) for row in rows_of("i.csv")] == np.argsort(-need).tolist()
    torch.testing.assert_close(torch.load("new.pt"), state := switched_off(model, np.argsort(need)[:2]))
    chosen = 2 * torch.func.functional_call(model, state, x)[:, ::2].argmax(1)
    assert figures["accuracy_after"] == (chosen == y)[y != 1].numpy().mean()


def test_a_detector_with_a_reference_scores_as_the_library_does(task):
    model, x, y, _ = task
    effpath.profile(model, [(x, y)], progress=False).save("c.h5")
    given = "MODEL --batch-size 120"
    run(f"detect {given} --classes c.h5 --reference data.npz --clean data.npz -o d.h5")
    assert run("info d.h5")["reference_samples"] == 108
    rows = run(f"detect {given} --detector d.h5 --data noise.npy")["samples"]
    with effpath.load("d.h5") as detector:
        detector.model = model
        expected = detector.suspicion(noise())
    assert [row["suspicion"] for row in rows] == pytest.approx([expected[int(row["id"])] for row in rows])
    assert "has a reference" in refusal(f"report {DATA} --detector d.h5 -o r.html")


@pytest.mark.parametrize("brief", ["", "--brief"])
def test_a_report_gathers_circuits_and_groups_unless_it_is_brief(monkeypatch, brief):
    given = {}
    monkeypatch.setattr(effpath.Explanation, "save", lambda self, *_, **__: given.update(vars(self.content)))
    assert "Warning" not in invoke(f"report {DATA} --other noise.npy {brief} -o r.html").stderr
    extras = {"opposite", "circuits", "class_circuits", "faithfulness", "outliers", "differences"}
    assert {name for name in extras if given[name] is not None} == (set() if brief else extras)
    assert given["examples"] == (not brief)
    if not brief:
        assert [(key, each.target) for key, each in given["class_circuits"].items()] == [
            (k, k) for k in range(3)
        ]
        scores = {path.batch.samples.key[path.row]: path.score for path in given["paths"] + given["other"]}
        assert [each.score for each in given["circuits"]] == pytest.approx(
            [scores[each.key] for each in given["circuits"]], abs=1e-4
        )


def test_differences_finds_a_channel_that_only_the_trigger_drives(task):
    state, clean = torch.load("net.pt"), task[1].numpy()
    state["0.weight"][1], state["0.bias"][1] = 1, -10  # silent on pixels up to 1
    state["3.weight"][:, 16:32] = torch.tensor([[0.0], [0], [5]])
    torch.save(state, "net.pt")
    np.save("clean.npy", clean)
    np.save("marked.npy", np.full_like(clean, 2))
    top = run("differences marked.npy clean.npy MODEL --circuits --target 2 --against 0")["units"][0]
    assert (top["unit"], top["difference"]) == (
        1,
        pytest.approx(5 * 16 * (8 + 10 - 9 * clean.mean()), rel=0.1),
    )


def test_pairs_that_unreadable_rows_have_shifted_are_refused(task):
    for name, row in (("first", 3), ("second", 80)):
        np.save(name, np.where(np.arange(120)[:, None, None, None] == row, np.nan, task[1].numpy()))
    assert "pair 3 has the ids" in refusal("differences first.npy second.npy MODEL --circuits --paired")


def test_split_matches_ids_in_any_unicode_form_and_names_those_that_no_sample_has(task):
    ids = [f"cafe\u0301 {number}" for number in range(5)] + ["-1"]
    effpath.circuits(task[0], task[1][:6]).annotate(ids=ids).save("c.h5")
    Path("ids.csv").write_text("id\ncaf\u00e9 1\n'-1\n002\n", encoding="utf-8")
    assert run("differences c.h5 --split ids.csv")["first"] == 2
    assert "no sample has: '002'." in invoke("differences c.h5 --split ids.csv").stderr


def test_prune_ranks_by_first_paths_of_its_own_weights(task):
    for name, ranks in (("one", "--rank 1"), ("two", "--rank 1 --rank 2")):
        run(f"extract {DATA} --against rest {ranks} -o {name}.h5")
        run(f"prune {DATA} --classes {name}.h5 --share 0.3 -o {name}.pt --csv {name}.csv")
    assert rows_of("one.csv") == rows_of("two.csv")
    torch.save(switched_off(task[0], [0]), "net.pt")
    assert "other model weights" in refusal(f"prune {DATA} --classes one.h5 --share 0.3 -o p.pt")


def test_prune_for_one_class_measures_its_recall(task):
    _, x, y, _ = task
    figures = run(f"prune {DATA} --keep 1 --share 0.75 -o p.pt")
    said = torch.func.functional_call(task[0], torch.load("p.pt"), x[y == 1]).argmax(1)
    assert figures["accuracy_after"] == (said == 1).numpy().mean() < 1


def test_circuit_reads_a_confident_models_recording(task):
    model = task[0]
    state = model.state_dict()
    torch.save(state | {name: 6 * state[name] for name in ("3.weight", "3.bias")}, "net.pt")
    run(f"record {DATA} --gradients -o run.h5")
    run("circuit --data run.h5 --zero -o stored.h5")
    run(f"circuit {DATA} --target label --zero -o live.h5")
    assert effpath.load("live.h5").scores.max() > 17, "1 - p rounds to 0 in float32"
    np.testing.assert_allclose(effpath.load("stored.h5").array, effpath.load("live.h5").array, atol=1e-2)
    assert "--against none" in refusal("circuit --data run.h5 --against none -o c.h5")


def test_repair_reads_a_layer_name_as_differences_writes_it():
    Path("odd.py").write_text(
        "from collections import OrderedDict\nfrom torch import nn\ndef build():\n"
        "    layers = {'flat': nn.Flatten(), '-fc': nn.Linear(36, 5), 'out': nn.Linear(5, 3)}\n"
        "    return nn.Sequential(OrderedDict(layers))"
    )
    Path("units.csv").write_text("layer,unit\n'-fc,3\n")
    run("repair --model odd.py:build --data data.npz --units units.csv -o r.pt")
    assert torch.load("r.pt")["-fc.weight"].any(1).tolist() == [True, True, True, False, True]
