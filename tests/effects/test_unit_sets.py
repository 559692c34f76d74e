"""Every form of units goes into every function that takes units, and neurons are patched at their positions."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import effpath
from tests.effects.models import hooked, outputs

ACT = "model.layers.0.mlp.act_fn"


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def llama():
    config = transformers.LlamaConfig(
        vocab_size=30, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.4)
    return model


def neurons(layer, unit, position, stand_in=0.0, **attrs):
    table = pd.DataFrame(
        {"layer": layer, "kind": "neuron", "unit": unit, "position": position, "stand_in": stand_in}
    )
    table.attrs = attrs
    return table


FORMS = {
    "circuit": lambda m, x: effpath.circuits(m, x)[0].top(3),
    "nodes": lambda m, x: effpath.circuits(m, x)[0].top(3).table(),
    "frame": lambda m, x: pd.DataFrame(effpath.circuits(m, x)[0].table("units")).head(3),
    "importance": lambda m, x: effpath.importance(effpath.circuits(m, x)).head(3),
    "differences": lambda m, x: effpath.differences(*(effpath.circuits(m, e) for e in (x, -x))).head(3),
    "path": lambda m, x: effpath.extract(m, x, against="rest")[0],
    "mapping": lambda m, x: {"0": [2, 9]},
    "float mask": lambda m, x: {"0": (torch.arange(16) % 7 == 2).float()},
    "whole mask": lambda m, x: {"0": (np.arange(16) % 7 == 2).astype(int)},
    "csv": lambda m, x: pd.read_csv(io.StringIO("layer,unit\n0,2\n0,9\n")),
    "neurons": lambda m, x: neurons("1", [2, 9], 0),
}


@pytest.mark.filterwarnings("ignore:.*(still get the target|other weights)")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_units_goes_into_every_function(form):
    model, x = mlp(), torch.randn(12, 8)
    units = FORMS[form](model, x)
    if form == "circuit":
        index = units.indices()["0"]
    elif form == "path":
        index = units.channels("0")
    else:
        index = np.array(units["unit"]) if "unit" in units else np.array([2, 9])
    expected = hooked(model, x, {"0": lambda out: out.index_fill(1, torch.tensor(index), 0)})
    assert not expected.allclose(model(x))
    torch.testing.assert_close(effpath.patch(model, x, units), expected)
    torch.testing.assert_close(effpath.switch_off(model, x, units)(x), expected)
    target = int(model(x).argmax(1).mode().values)
    model[2].weight.data[target, index] += 3
    chosen = effpath.choose_repair(model, x, torch.randn(12, 8), units, target=target)
    assert len(chosen) and set(chosen["unit"]) <= set(index)


def test_a_layer_that_was_read_as_a_number_is_not_guessed():
    model, x = nn.Sequential(nn.Sequential(*(nn.Linear(8, 8) for _ in range(11)))), torch.randn(2, 8)
    with pytest.raises(ValueError, match=r"'0\.1' or '0\.10'.*dtype"):
        effpath.switch_off(model, x, pd.read_csv(io.StringIO("layer,unit\n0.10,3\n")))
    edited = effpath.switch_off(model, x, pd.read_csv(io.StringIO("layer,unit\n0.2,3\n")))
    assert not edited[0][2].weight[3].any()
    with pytest.raises(ValueError, match="its mask has 5"):
        effpath.patch(model, x, {"0.1": [0.0, 1, 1, 0, 0]})


def test_zero_is_not_taken_for_a_baseline():
    model, x = mlp(), torch.randn(4, 8)
    top = effpath.circuits(model, x, baseline=x.flip(0))[0].top(3)
    for units in (top, top.table()):
        with pytest.warns(UserWarning, match="baseline"):
            effpath.switch_off(model, x, units)
        with pytest.raises(ValueError, match="baseline"):
            effpath.patch(model, x, units)
    with pytest.raises(ValueError, match="baseline"):
        effpath.patch(model, x, neurons("1", [2], 0, 0.5), keep=True)


@pytest.mark.parametrize("keep", [False, True])
def test_neurons_are_replaced_at_their_positions(keep):
    model, x, other = llama(), torch.randint(30, (2, 5)), torch.randint(30, (2, 5))
    later = ACT.replace("0", "1")
    found = {"task": "next-token", "layers": (ACT, later)}
    each = [neurons(ACT, [3, 7], [1, 4], **found), neurons(later, [5], [2], **found)]
    each[0].attrs["position"], each[1].attrs["position"] = 4, 2
    masks = {name: torch.zeros(2, 5, 24, dtype=torch.bool) for name in (ACT, later)}
    masks[ACT][0, [1, 4], [3, 7]] = masks[later][1, 2, 5] = True
    theirs = outputs(model, other, masks)[0]
    edits = {name: lambda out, n=name: out.where(masks[n] == keep, theirs[n]) for name in masks}
    expected = hooked(model, x, edits).logits[[0, 1], [4, 2]]
    torch.testing.assert_close(effpath.patch(model, x, each, keep=keep, baseline=other), expected)


def test_a_table_brings_its_own_stand_ins():
    model, x = llama(), torch.randint(30, (1, 5))

    def edit(out):
        out = out.clone()
        out[0, 1, 3], out[0, :, 7] = 2.0, -1.0
        return out

    table = neurons(ACT, [3, 7], [1, None], [2.0, -1.0])
    expected = hooked(model, x, {ACT: edit}).logits
    torch.testing.assert_close(effpath.patch(model, x, table, task="next-token"), expected[:, -1])
    torch.testing.assert_close(effpath.patch(model, x, table, task="next-token", positions=2), expected[:, 2])
    with pytest.raises(effpath.MismatchError, match="has 5 positions"):
        effpath.patch(model, x, neurons(ACT, [3], [5]), task="next-token")


def test_a_next_token_circuit_gives_the_scores_after_each_prompt():
    model, ids = llama(), torch.randint(3, 30, (2, 5))
    x = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
    found, early = (effpath.circuits(model, x, task="next-token", positions=each) for each in (None, 1))
    with torch.no_grad():
        logits = model(**x).logits
    last = logits[[0, 1], [4, 2]]
    torch.testing.assert_close(effpath.patch(model, x, found.mean().top(0)), last)
    torch.testing.assert_close(effpath.patch(model, x, [each.top(0) for each in early]), logits[:, 1])
    with pytest.warns(UserWarning, match="after position 4"):
        torch.testing.assert_close(effpath.patch(model, x, found[0].top(0)), last)


@pytest.mark.parametrize("layer", ["dense_h_to_4h", "dense_h_to_4h.matmul", "act"])
@pytest.mark.parametrize("mean", [False, True])
def test_a_bias_that_is_added_apart_is_switched_off_too(layer, mean):
    config = transformers.FalconConfig(
        vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, bias=True
    )
    model, x = transformers.FalconForCausalLM(config).eval(), torch.randint(30, (2, 5))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.4)
    name = f"transformer.h.0.mlp.{layer}"
    module = name.removesuffix(".matmul")
    level = outputs(model, x, [module])[0][module][:, 1:, 3].mean().item() * mean
    expected = hooked(model, x, {module: lambda out: out.index_fill(2, torch.tensor(3), level)}).logits
    edited = effpath.switch_off(model, x, {name: [3]}, reference=x if mean else None)
    torch.testing.assert_close(edited(x).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_relevance_paths_channels_are_switched_off_before_a_pool_or_in_their_reader():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2d(4, 3, 3), nn.Flatten()).eval()
    x = torch.randn(2, 1, 12, 12)
    model[1].bias.data += 1
    table = (
        effpath.extract(model, x, select=effpath.Relevance(neurons=999))[0].table().groupby("layer").head(1)
    )
    edits = {
        n: lambda out, u=u: out.index_fill(1, torch.tensor(u), 0)
        for n, u in zip(table["layer"], table["unit"])
    }
    assert set(edits) == {"2", "5"}
    torch.testing.assert_close(effpath.switch_off(model, x, table)(x), hooked(model, x, edits))
    with pytest.raises(effpath.UnsupportedError, match="name those"):
        effpath.switch_off(model, x, table, reference=x)
