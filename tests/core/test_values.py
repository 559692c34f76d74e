"""Classes, selections and cells, as users give them and as files keep them."""

import csv
import io
import json

import numpy as np
import pytest
import torch

import effpath
from effpath.core import selection
from effpath.core.class_indices import by_name, by_position, class_indices
from effpath.core.spreadsheets import as_written, write_csv


@pytest.mark.parametrize("given", [2, np.uint8(2), [2, 2], torch.tensor([[2.0], [2.0]])])
def test_a_class_for_each_sample(given):
    assert class_indices(given, "target", 2, 3).tolist() == [2, 2]


@pytest.mark.parametrize("given", [3, -1, 1.5, float("nan"), [0, 1, 2], "cat"])
def test_a_bad_class_is_refused_by_its_argument_s_name(given):
    with pytest.raises(ValueError, match="target"):
        class_indices(given, "target", 2, 3)


def test_classes_by_name():
    assert by_name(["dog", 0], "target", ["cat", "dog"]).tolist() == [1, 0]
    with pytest.raises(ValueError, match="all named"):
        by_name("crane", "target", ["crane", "crane"])


def test_a_next_token_is_the_label_of_the_position_before():
    assert by_position(torch.tensor([[5, 6, 7]]), "next-token").tolist() == [[6, 7, -100]]


def test_a_selection_survives_json_with_its_order_of_patterns():
    layers = {"a.*": effpath.Absolute(1), "*": effpath.Forward(2), "a.b": effpath.Cumulative(0.3)}
    select = effpath.LastLayers(2, effpath.Hybrid(layers))
    back = selection.from_json(json.loads(json.dumps(select.to_json())))
    assert back == select and back.depth == 2
    assert [back.at(name) for name in ("a.c", "z", "a.b")] == list(layers.values())


def test_text_that_looks_like_a_formula_stays_text():
    write_csv(file := io.StringIO(), ["=a"], [["-1"], [-1], ["'kept"], [float("nan")]])
    cells = [cell for (cell,) in csv.reader(file.getvalue().splitlines())]
    assert cells == ["'=a", "'-1", "-1", "'kept", ""]
    assert list(map(as_written, cells)) == ["=a", "-1", "-1", "'kept", ""]
