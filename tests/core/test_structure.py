"""Nested arguments and outputs, and the tensors in plain objects."""

import json
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from effpath.core import structure
from effpath.core.inputs import all_tensors, copied, input_tensors

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    note: str


def nested():
    a, b, c, d = torch.arange(4.0).split(1)
    return {"pair": Pair(a, [b, None]), 3: (Output(c, "text"), d, 7)}


def test_tensors_come_in_order_with_their_keys():
    assert torch.cat(structure.tensors(nested())).tolist() == [0, 1, 2, 3]
    keys = [path for path, _ in structure.named_tensors(nested())]
    assert keys == [("pair", 0), ("pair", 1, 0), (3, 0, "logits"), (3, 1)]


def test_a_mapped_copy_keeps_its_types_and_leaves_the_original():
    mapped = structure.map_tensors(torch.neg, given := nested())
    assert mapped["pair"].second[0] == -1 and given["pair"].second[0] == 1
    assert mapped[3][0] == Output(torch.tensor([-2.0]), "text") and mapped[3][2] == 7


def test_a_tensor_that_occurs_twice_is_mapped_once():
    x = torch.ones(2)
    first, (second,) = structure.map_once(torch.clone, (x, [x]))
    assert first is second is not x


def test_json_gives_fields_by_name_and_position():
    text = json.dumps(structure.to_json(nested(), int))
    back = structure.from_json(json.loads(text), lambda number: f"tensor {number}")
    assert back["pair"].first == back["pair"][0] == "tensor 0"
    assert back[3] == ({"logits": "tensor 2", "note": "text"}, "tensor 3", 7)


def test_tensors_in_an_object_are_the_input_only_where_there_are_no_others():
    graph, ids = SimpleNamespace(edges=torch.zeros(2, 3).long(), x=torch.ones(4)), torch.zeros(1)
    assert [each.shape for each in input_tensors([graph])] == [(4,), (2, 3)]
    assert [id(each) for each in input_tensors([ids, graph])] == [id(ids)]
    assert len(all_tensors([ids, graph])) == 3
    (other,) = copied([graph], torch.neg)
    assert other.x.tolist() == [-1] * 4 and graph.x.tolist() == [1] * 4
