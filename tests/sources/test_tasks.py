"""Regression and several labels, on a model of the user's own."""

from pathlib import Path

import numpy as np
import pytest
import torch

import effpath
from effpath.sources.data import load_data
from effpath.sources.models import load_model
from tests.cli.running import refusal, run

X = np.array([[3.0, 1], [-1, 2], [-2, -3]])
WEIGHT = np.array([[1.0, 0], [0, 1], [1, -1]])
ROWS = [[1, 1, 0], [0, 1, 0], [0, 0, 0]]
LINE = "--model line.py:build --weights line.pt --class-names names.txt"


@pytest.fixture(autouse=True)
def line(scratch_folder):
    Path("line.py").write_text("from torch import nn\ndef build(): return nn.Linear(2, 3, bias=False)")
    Path("names.txt").write_text("sea\nblue sky\nsand")
    torch.save({"weight": torch.tensor(WEIGHT)}, "line.pt")
    np.savez("rows.npz", x=X, y=np.array(ROWS, bool))


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("t.csv", "a,b,labels\n3,1,sea;Blue sky\n-1,2,blue_sky\n-2,-3,", None),
        ("t.csv", 'a,b,tags\n3,1,"sea, blue sky"\n-1,2,blue sky\n-2,-3,', None),
        ("t.csv", "a,b,labels\n3,1,sea blue_sky\n-1,2,blue_sky\n-2,-3,", None),
        ("t.csv", "a,b,labels\n3,1,\"['sea', 'blue sky']\"\n-1,2,['blue sky']\n-2,-3,[]", None),
        ("t.csv", "a,b,labels\n3,1,0 1\n-1,2,1\n-2,-3,", None),
        ("t.csv", "sand,a,b,Blue sky,sea\n0,3,1,1,TRUE\n0,-1,2,1,0\n0,-2,-3,0,0", None),
        ("t.csv", "a,b,p,q,r\n3,1,1,1,0\n-1,2,0,1,0\n-2,-3,0,0,0", "p,q,r"),
        ("t.jsonl", "\n".join(f'{{"x": {x}, "labels": {y}}}' for x, y in zip(X.tolist(), ROWS)), None),
        (
            "t.jsonl",
            "\n".join(f'{{"x": {x}, "y": {y}}}' for x, y in zip(X.tolist(), [[0, 1], [1], []])),
            None,
        ),
        ("rows.npz", None, None),
    ],
)
def test_several_labels_in_every_usual_form(name, content, labels):
    if content:
        Path(name).write_text(content)
    model = load_model("line.py:build", class_names=Path("names.txt"), task="multi-label")
    batch = load_data(Path(name), model, labels=labels).samples.whole()
    assert (batch.x.tolist(), batch.labels.tolist()) == (X.tolist(), ROWS)


def test_a_row_of_another_width_is_not_read_as_classes():
    np.savez("short.npz", x=X, y=np.array(ROWS)[:, :2])
    assert "each of the model's 3" in refusal(f"profile {LINE} --task multi-label --data short.npz -o c.h5")


def test_each_label_counts_where_it_is_given_and_predicted():
    given, outputs = f"{LINE} --task multi-label --data rows.npz", X @ WEIGHT.T
    run(f"record {given} --gradients -o run.h5")
    with effpath.load("run.h5") as recording:
        np.testing.assert_allclose(recording[""].grad_output, 1 / (1 + np.exp(-outputs)) - ROWS, atol=1e-6)
    for command in [f"profile {given} -o c.h5", "profile --data run.h5 -o c.h5", f"report {given} -o r.html"]:
        figures = run(f"{command} --force")
        assert [(row["name"], row["counted"]) for row in figures["classes"]] == [("sea", 1), ("blue sky", 2)]
        assert (figures["accuracy"], figures["recall"]) == (None, 1)


def test_a_regression_explains_each_output_and_takes_no_target_for_a_feature():
    Path("t.csv").write_text("a,sea,b,blue sky,sand\n" + "".join(f"{a},0.5,{b},1.5,2.5\n" for a, b in X))
    given = f"{LINE} --task regression --data t.csv"
    assert run(f"extract {given} -o p.h5")["accuracy"] is None
    assert effpath.load("p.h5").scores.tolist() == (X @ WEIGHT.T).ravel().tolist()
    for command in [f"profile {given} -o c.h5", "profile --data p.h5 -o c.h5", f"report {given} -o r.html"]:
        assert [row["counted"] for row in run(f"{command} --force")["classes"]] == [3, 3, 3]
    assert run(f"report {given} --brief -o brief.html")["samples_scored"] == len(X)


def test_a_second_table_is_read_in_the_column_order_of_the_first():
    Path("first.csv").write_text("a,b\n" + "".join(f"{a},{b}\n" for a, b in X))
    Path("second.csv").write_text("b,a\n" + "".join(f"{b},{a}\n" for a, b in X))
    np.save("x.npy", X)
    expected = run(f"differences first.csv x.npy {LINE} --unit weight")
    assert run(f"differences first.csv second.csv {LINE} --unit weight") == expected
    np.save("x.npy", X[:, ::-1])
    assert run(f"differences first.csv x.npy {LINE} --unit weight") != expected
