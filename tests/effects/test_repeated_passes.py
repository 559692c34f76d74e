"""A pass that repeats an earlier one is not traced, and gives what a traced pass gives."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.capture import known_passes
from effpath.effects.passes import Pass
from tests.helpers import Lambda, golden, has_hooks
from tests.relevance.families import build

pytestmark = pytest.mark.filterwarnings("ignore:.*attention sink")


@pytest.fixture(autouse=True)
def taped_at_once(monkeypatch):
    monkeypatch.setattr(known_passes, "_UNLOGGED", 0)


@pytest.fixture
def traced(monkeypatch):
    """A list that grows with each traced pass."""
    passes, trace = [], Pass._trace
    monkeypatch.setattr(Pass, "_trace", lambda *args: passes.append(trace(*args)))
    return passes


def answers(model, x, **options):
    options |= {"target": 1, "against": 2}
    paths = effpath.extract(model, x, select=effpath.Relevance(30, rule="attnlrp", synapses=5), **options)
    circuits = effpath.circuits(model, x, edges=False, steps=2, **options)
    edges = [sorted(each.to_networkx(level="neuron").edges(data="contribution")) for each in paths]
    return (
        [each.table().to_dict("list") for each in paths],
        edges,
        paths.positions.tolist(),
        circuits.array.tolist(),
    )


def prompts(pads):
    ids, mask = torch.randint(3, 40, (2, 5)), torch.ones(2, 5, dtype=torch.long)
    mask[1, -pads:] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_other_prompts_with_other_padding(family, traced):
    model, reference = build(family, biases=True), prompts(3)
    fresh, x = copy.deepcopy(model), prompts(2)
    answers(model, prompts(1), task="next-token", reference=prompts(1))
    traced.clear()
    repeated = answers(model, x, task="next-token", reference=reference)
    assert not traced and not has_hooks(model)
    assert repeated == answers(fresh, x, task="next-token", reference=reference) and traced


def test_values_that_the_model_overwrites(traced):
    layers = nn.Linear(4, 6), nn.SiLU(inplace=True), nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 3)
    for model, shape in (
        (nn.Sequential(*layers), (3, 4)),
        (golden("residual")[0], golden("residual")[1][:2].shape),
    ):
        fresh, (first, x, other) = copy.deepcopy(model), torch.randn(3, *shape)
        answers(model, first, baseline=x)
        traced.clear()
        repeated = answers(model, x, baseline=other)
        assert not traced and repeated == answers(fresh, x, baseline=other)


def test_control_flow_that_depends_on_the_data():
    def forward(m, x):
        return m.out(m.left(x).tanh() if x.sum() > 0 else m.right(x).tanh())

    model, x = (
        Lambda(forward, left=nn.Linear(4, 5), right=nn.Linear(4, 5), out=nn.Linear(5, 3)),
        torch.rand(2, 4),
    )
    for sign, layer in ((1, "left"), (-1, "right"), (-1, "right"), (1, "left")):
        assert answers(model, sign * x) == answers(copy.deepcopy(model), sign * x)
        assert effpath.circuits(model, sign * x, edges=False).layers == [layer]


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model[0].weight.data.mul_(-2),
        lambda model: model[2].weight.data.mul_(-2),
        lambda model: model.__setitem__(1, nn.ELU()),
        lambda model: setattr(model[1], "approximate", "tanh"),
    ],
)
def test_a_model_that_is_edited_between_calls(edit):
    model, x = nn.Sequential(nn.Linear(4, 2), nn.GELU(), nn.Linear(2, 40)), torch.randn(2, 4)
    before = answers(model, x)
    edit(model)
    assert before != answers(model, x) == answers(copy.deepcopy(model), x)


def test_a_closing_softmax_is_still_looked_behind():
    model, x = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3), nn.Softmax(1)), torch.randn(2, 4)
    for _ in range(2):
        effpath.circuits(model, x, task="regression", target=0, edges=False)
        found = effpath.circuits(model, x, target=0, against=None, edges=False)
        np.testing.assert_allclose(found.scores, model[:3](x)[:, 0].detach(), rtol=1e-5)


def test_only_the_last_token_is_scored_where_that_is_the_one_explained():
    model, lengths = build("llama"), []
    model.lm_head.register_forward_hook(lambda *call: lengths.append(call[2].shape[1]))
    x = prompts(2)
    for asked in ({"input_ids": x["input_ids"]}, x):
        (path, last) = effpath.extract(model, asked, select=effpath.Relevance(), task="next-token", target=1)
        assert path.position == 4 and last.position == (2 if asked is x else 4)
    assert lengths == [1, 5] and path.logit == pytest.approx(model(**x).logits[0, 4, 1].item())


@pytest.mark.parametrize("pictures", [True, False])
def test_describing_many_like_batches(pictures):
    if pictures:
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
        x, units = torch.randn(8, 3, 8, 8), {"0": [0, 2]}
    else:
        model, batches = build("gpt2", biases=True), [prompts(pads) for pads in (1, 3, 2, 1)]
        x = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
        units = effpath.extract(model, batches[0], select=effpath.Relevance(), task="next-token")[0].top(3)

    def examples(batch_size):
        found = effpath.describe(model, units, x, tokens=0, batch_size=batch_size)
        return [example for each in found for example in each.examples]

    whole, in_parts = examples(8), examples(2)
    assert whole
    assert [(each.id, each.place, each.tokens) for each in in_parts] == [
        (each.id, each.place, each.tokens) for each in whole
    ]
    assert [each.strength for each in in_parts] == pytest.approx([each.strength for each in whole], abs=1e-5)
