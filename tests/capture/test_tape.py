"""A pass that a tape serves must give the paths of a copy of the model that was never run."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import effpath
from effpath.capture import known_passes
from effpath.core.errors import NonFiniteError
from effpath.extraction import live
from tests.helpers import Lambda, has_hooks, lively

UNLOGGED = known_passes._UNLOGGED


@pytest.fixture(autouse=True)
def taped_at_once(monkeypatch):
    monkeypatch.setattr(known_passes, "_UNLOGGED", 0)


@pytest.fixture
def extract(monkeypatch):
    """Compares with an unused copy of the model, and says whether the model itself had to be traced."""
    traced, plain = [], live.traced
    monkeypatch.setattr(
        live, "traced", lambda model, *more, **k: traced.append(id(model)) or plain(model, *more, **k)
    )

    def compared(model, x, **options):
        unused, random = copy.deepcopy(model), torch.get_rng_state()
        expected = effpath.extract(unused, x, **options)
        torch.set_rng_state(random)
        traced.clear()
        found = effpath.extract(model, x, **options)
        assert found == expected and any(path.size() for path in found) and not has_hooks(model)
        for mine, theirs in zip(found.batches, expected.batches, strict=True):
            assert mine.layers.to_json() == theirs.layers.to_json() and mine.origin == theirs.origin
            np.testing.assert_array_equal(mine.samples.score, theirs.samples.score)
        return "traced" if id(model) in traced else "taped"

    return compared


def mlp(function=lambda m, h: h.relu(), **parts):
    return Lambda(lambda m, x: m.b(function(m, m.a(x))), a=nn.Linear(6, 12), b=nn.Linear(12, 3), **parts)


def rows():
    return torch.randn(4, 6)


def tokens():
    mask = torch.arange(7) < torch.tensor([[7], [torch.randint(2, 7, ())]])
    return {"input_ids": torch.randint(1, 50, (2, 7)), "attention_mask": mask.long()}


def hugging_face(kind, task, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, **sizes, **settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


def in_place(m, h):
    before = m.c(h)
    h += before
    h.mul_(m.scale).relu_()
    return F.silu(m.c(h), inplace=True) + before


MODELS = {
    "in place": lambda: (mlp(in_place, c=nn.Linear(12, 12), scale=nn.Parameter(torch.randn(12))), rows, {}),
    "masks": lambda: (mlp(lambda m, h: h.masked_fill(h < 0, 0) * (h < 1) - torch.arange(12)), rows, {}),
    "norm": lambda: (mlp(lambda m, h: F.normalize(h).roll(1, 1)), rows, {"against": "rest"}),
    "last layers": lambda: (mlp(), rows, {"select": effpath.LastLayers(1)}),
    "hidden start": lambda: (mlp(), rows, {"start": "a"}),
    "scores": lambda: (mlp(), rows, {"scores": lambda out: out[:, 1:].softmax(1)}),
    "resnet": lambda: (
        lively(torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5)),
        lambda: torch.randn(2, 3, 32, 32),
        {"theta": 0.2},
    ),
    "torch's transformer": lambda: (
        nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), nn.Flatten(), nn.Linear(18, 3)),
        lambda: torch.randn(2, 3, 6),
        {},
    ),
    "llama": lambda: (
        hugging_face("llama", "CausalLM", num_key_value_heads=1),
        tokens,
        {"task": "next-token"},
    ),
    "gpt2": lambda: (hugging_face("gpt2", "CausalLM"), tokens, {"task": "tokens", "against": "rest"}),
    "bert": lambda: (hugging_face("bert", "SequenceClassification", attn_implementation="eager"), tokens, {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_later_passes_are_not_traced_and_give_the_same_paths(name, extract):
    model, inputs, options = MODELS[name]()
    assert [extract(model, inputs(), **options) for _ in range(3)] == ["traced", "taped", "taped"]
    for weight in (*model.parameters(), *model.buffers()):
        if weight.is_floating_point():
            weight.data.mul_(torch.rand_like(weight) + 0.5)
    assert extract(model, inputs(), **options) == "taped"


def test_a_tape_is_made_once_a_kind_of_pass_comes_again(extract, monkeypatch):
    monkeypatch.setattr(known_passes, "_UNLOGGED", UNLOGGED)
    model = mlp()
    assert [extract(model, rows()) for _ in range(3)] == ["traced", "traced", "taped"]


def test_each_shape_and_selection_has_a_tape_of_its_own(extract):
    model = mlp()
    jobs = [(4, {}), (5, {}), (4, {"theta": 0.9})]
    found = [extract(model, torch.randn(count, 6), **options) for count, options in jobs * 2]
    assert found == ["traced"] * 3 + ["taped"] * 3
    assert extract(model, rows(), rank=2, against="rest") == "taped"


BRANCHES = {
    "another op": lambda m, h, up: h.relu() if up else h.tanh(),
    "one more op": lambda m, h, up: h.relu() if up else h.relu().neg(),
    "another number": lambda m, h, up: h * (2 if up else -2),
    "another operand": lambda m, h, up: (h.relu(), h.tanh())[int(up)] * 2,
    "another weight": lambda m, h, up: F.linear(h, (m.c if up else m.d).weight),
    "another module of the same kind": lambda m, h, up: (m.one if up else m.other)(h),
    "a number in a tensor": lambda m, h, up: h * torch.tensor([2.0, -2.0])[int(up)] / torch.ones(()),
    "a number from the input": lambda m, h, up: h / (up.float() * 4 - 2),
    "a fill from the input": lambda m, h, up: h * h.new_full((12,), up.float() * 4 - 2),
    "an index from the input": lambda m, h, up: torch.stack([h, -h])[up.long()],
    "indices from the input": lambda m, h, up: h[:, (torch.arange(12) + up.long()) % 12],
    "a bound from NumPy": lambda m, h, up: h.clamp(min=torch.tensor(np.full(12, float(up), np.float32))),
    "a bound from the input": lambda m, h, up: h.clamp(min=torch.zeros(12) + float(up) / 9),
    "a write": lambda m, h, up: (h.relu_() if up else h.relu(), h)[1],
    "noise": lambda m, h, up: h * torch.randn(12) if up else h * torch.rand(12),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_control_flow_that_depends_on_the_input(branch, extract):
    parts = {"c": nn.Linear(12, 12), "d": nn.Linear(12, 12), "one": nn.ReLU(), "other": nn.ReLU()}
    model = mlp(**parts)
    model.function = lambda m, x: m.b(BRANCHES[branch](m, m.a(x), x.sum() > 0))
    found = [extract(model, rows() + side) for side in (1, 1, -1, -1, 1)]
    assert found[2] == found[4] == "traced"
    assert found[1] == found[3] == "taped" or "NumPy" in branch


def test_a_loop_whose_length_depends_on_the_input(extract):
    def loop(m, x):
        h = m.a(x)
        for _ in range(int(x[0, 0])):
            h = m.c(h).tanh()
        return m.b(h)

    model, x = mlp(c=nn.Linear(12, 12)), rows()
    model.function = loop
    found = [extract(model, x.index_fill(1, torch.tensor(0), turns)) for turns in (2, 2, 3, 1, 1)]
    assert found == ["traced", "taped", "traced", "traced", "taped"]


def rename(model):
    model.renamed = model.c
    del model.c
    model.settings["layer"] = "renamed"


EDITS = {
    "weights replaced through .data": lambda m: setattr(m.c.weight, "data", torch.randn(12, 12).T),
    "weights untied": lambda m: setattr(m.d.weight, "data", torch.randn(12, 12)),
    "a new parameter": lambda m: setattr(m.c, "weight", nn.Parameter(torch.randn(12, 12))),
    "a module swapped": lambda m: setattr(m, "act", nn.Tanh()),
    "a module renamed": rename,
    "an attribute": lambda m: setattr(m.act, "negative_slope", 0.0),
    "a setting inside an attribute": lambda m: m.settings.update(scale=-1),
    "a scalar buffer": lambda m: m.gain.data.fill_(-3),
    "another output": lambda m: m.settings.update(output=1),
    "a hook": lambda m: m.c.register_forward_hook(lambda _, args, out: out.flip(1)),
    "another type": lambda m: m.double(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_model_that_is_edited_between_calls(edit, extract, monkeypatch):
    def forward(m, x):
        h = m.d(m.act(getattr(m, m.settings["layer"])(m.a(x))))
        out = m.b(h * m.settings["scale"] * m.gain)
        return (out, -out)[m.settings["output"]]

    model = mlp(c=nn.Linear(12, 12), d=nn.Linear(12, 12), act=nn.LeakyReLU(0.3))
    model.function, model.settings = forward, {"layer": "c", "scale": 1, "output": 0}
    model.d.weight.data = model.c.weight.data
    model.register_buffer("gain", torch.tensor(2.0))
    assert [extract(model, rows()), extract(model, rows())] == ["traced", "taped"]
    EDITS[edit](model)
    monkeypatch.setattr(f"{__name__}.has_hooks", lambda _: False)
    assert extract(model, rows().to(model.a.weight)) == "traced"


def test_scores_may_pick_another_output(extract):
    model = Lambda(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(6, 3), b=nn.Linear(6, 3))
    found = [extract(model, rows(), scores=lambda out, i=i: out[i]) for i in (0, 0, 1, 1)]
    assert found == ["traced", "taped"] * 2


@pytest.mark.parametrize("state", ["attribute", "buffer", "hook"])
def test_a_model_that_would_notice_a_second_run_runs_once(state):
    def forward(m, x):
        if state == "attribute":
            m.calls = m.calls + 1
        elif state == "buffer":
            m.calls.add_(1)
        return m.a(x).relu() if x.sum() > 0 else m.a(x)

    model = Lambda(forward, a=nn.Linear(6, 3))
    model.register_buffer("calls", torch.zeros(2))
    if state == "hook":
        model.register_forward_hook(lambda m, *_: (m.calls.numpy().__iadd__(1), None)[1])
    for side in (1, 1, -1, 1):
        effpath.extract(model, rows() + side)
    assert model.calls.tolist() == [4, 4]


def test_a_model_that_never_repeats_itself_is_soon_run_once():
    calls = []
    model = mlp(lambda m, h: h * (calls.append(None) or len(calls)))
    for _ in range(10):
        effpath.extract(model, rows())
    assert len(calls) == 10 + 3


def test_nan_is_named_in_a_taped_pass_too(extract):
    model = mlp()
    extract(model, rows())
    model.a.weight.data[0, 0] = torch.nan
    with pytest.raises(NonFiniteError, match="'a'"):
        effpath.extract(model, rows())


def test_a_tape_keeps_neither_activations_nor_the_model():
    seen = []
    model = mlp(lambda m, h: seen.append(weakref.ref(h.untyped_storage())) or h.relu() * h.tanh())
    gc.disable()
    try:
        for _ in range(2):
            effpath.extract(model, rows())
        assert [each() for each in seen] == [None, None]
    finally:
        gc.enable()
    gone = weakref.ref(model), weakref.ref(model.a.weight.untyped_storage())
    del model
    gc.collect()
    assert [each() for each in gone] == [None, None]
