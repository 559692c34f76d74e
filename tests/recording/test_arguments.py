"""Arguments that could be read in two ways get the meaning that was meant, or a refusal."""

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda


@pytest.fixture
def model():
    blocks = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
    return Lambda(lambda m, x: m.head(m.blocks[1](m.blocks[0](x)) + x), blocks=blocks, head=nn.Linear(3, 2))


def test_samples_are_chosen_by_masks_and_numbers(model):
    x, mask = torch.randn(4, 3), torch.tensor([False, True, False, True])
    with effpath.record(model) as run:
        model(x)
    call = run["blocks.0"]
    for chosen in (mask, mask.numpy(), mask.tolist(), torch.tensor([1, 3]), range(1, 4, 2), [1, -1]):
        assert call[chosen].input.equal(x[mask])
    assert call[mask][torch.tensor(1)].input.equal(x[3])
    for unclear in (True, 1.5, "1", [0.0, 1.0], [[0, 1]], mask.to(torch.uint8), None):
        with pytest.raises(TypeError, match="mask"):
            call[unclear]
    for outside in (4, mask[:3], np.zeros(4, bool)):
        with pytest.raises(IndexError):
            call[outside]


def test_a_module_list_stands_for_its_members_and_a_string_for_one_layer(model):
    with effpath.record(model, layers=model.blocks) as run:
        model(torch.randn(4, 3))
    assert run.names == ["blocks.0", "blocks.1"] and "blocks.0#1" in run
    long = nn.Sequential(*(nn.Identity() for _ in range(11)))
    with effpath.record(long, layers="10") as run:
        long(torch.randn(4, 3))
    assert run.names == ["10"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"file": ["head"]}, "file's name"),
        ({"file": torch.ones(2, 3)}, "file's name"),
        ({"gradients": ["head"]}, "True or False"),
        ({"paths": "paths.h5"}, "True or False"),
        ({"layers": 0}, "A layer is a name"),
        ({"layers": [True, False]}, "A layer is a name"),
        ({"against": "rest"}, "Add paths=True"),
        ({"paths": True, "rank": 2, "target": 0}, "not both"),
    ],
)
def test_record_refuses_what_it_would_misread(model, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message), effpath.record(model, **arguments):
        pass


def test_a_layers_name_in_the_files_place_gets_a_warning(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="layers='head'"), effpath.record(model, "head"):
        pass


@pytest.mark.parametrize(
    "replacement", [lambda pair: pair[0], lambda pair: pair[:1], lambda pair: {"other": 1}]
)
def test_an_intervention_keeps_the_form_of_several_inputs(model, replacement):
    with pytest.raises(ValueError, match="a tuple of 2"), effpath.intervene(model, "add", input=replacement):
        model(torch.randn(2, 3))


def test_an_intervention_on_keywords():
    model = Lambda(lambda m, x: m.pair(x, b=x), pair=Lambda(lambda m, a, b: a - b))
    x = torch.randn(2, 3)
    with effpath.intervene(model, "pair", input=lambda given: given.update(b=0 * x) or given):
        assert model(x).equal(x)
    with pytest.raises(ValueError, match="keys"), effpath.intervene(model, "pair", input=lambda _: {"a": x}):
        model(x)


def test_an_intervention_does_not_round_to_tokens():
    model = nn.Sequential(nn.Embedding(3, 2))
    with pytest.raises(ValueError, match="int64"), effpath.intervene(model, "0", input=torch.rand(2)):
        model(torch.tensor([1, 2]))
