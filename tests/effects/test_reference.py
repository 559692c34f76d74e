"""Means as stand-ins, against plain hooks: by position, and with attention sinks kept apart."""

import numpy as np
import pytest
import torch
import transformers

import effpath

SIZES = dict(vocab_size=30, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
MLP, MARKER = "model.layers.0.mlp.down_proj", 2


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.3)).eval()


def output_of(model, layer, x):
    seen = []
    with model.get_submodule(layer).register_forward_hook(lambda _, __, output: seen.append(output)):
        model(**x)
    return seen[0].detach()


def logits_with(model, layer, x, values):
    with model.get_submodule(layer).register_forward_hook(lambda _, __, output: values.expand_as(output)):
        return model(**x).logits.detach()


def left_padded(ids):
    ids = torch.stack([torch.nn.functional.pad(row, (i % 3, 2 - i % 3)) for i, row in enumerate(ids)])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("by_position", [False, True])
def test_a_first_token_has_its_own_mean_wherever_padding_puts_it(by_position, tmp_path):
    model, data, x = llama(), torch.randint(3, 30, (7, 5)), {"input_ids": torch.randint(3, 30, (2, 5))}
    values = output_of(model, MLP, {"input_ids": data})
    expected = values.mean(0)
    if not by_position:
        expected[1:] = expected[1:].mean(0)
    reference = effpath.means(model, left_padded(data), by_position=by_position, batch_size=3)
    found = effpath.circuits(model, x, reference=reference, task="next-token", edges=False)
    found.save(tmp_path / "circuits.h5")
    for each in (reference, effpath.load(tmp_path / "circuits.h5").reference):
        patched = effpath.patch(model, x, {MLP: range(16)}, reference=each, task="next-token")
        torch.testing.assert_close(patched, logits_with(model, MLP, x, expected)[:, -1], atol=1e-4, rtol=0)
    padded = effpath.circuits(model, left_padded(x["input_ids"]), reference=reference, task="next-token")
    np.testing.assert_allclose(padded.array, found.array, atol=1e-3)


@pytest.mark.parametrize("massive", [False, True])
def test_a_marker_is_kept_apart_only_where_it_is_massive(massive):
    config = transformers.BertConfig(**SIZES, initializer_range=0.3)
    model, ids = transformers.BertForSequenceClassification(config).eval(), torch.randint(3, 30, (6, 7))
    ids[range(6), [1, 2, 3, 4, 5, 6]] = MARKER
    marked, x, layer = ids == MARKER, {"input_ids": ids}, "bert.encoder.layer.0.output.dense"
    scale = 1 + 50 * massive * marked[..., None]
    model.bert.encoder.layer[0].intermediate.register_forward_hook(lambda _, __, output: output * scale)
    values = output_of(model, layer, x)
    expected = values.mean((0, 1))
    if massive:
        expected = torch.where(marked[..., None], values[marked].mean(0), values[~marked].mean(0))
    patched = effpath.patch(model, x, {layer: range(16)}, reference=x)
    torch.testing.assert_close(patched, logits_with(model, layer, x, expected), atol=1e-4, rtol=0)
    assert ("token 2 kept apart" in repr(effpath.means(model, x))) == massive


def test_means_by_position_serve_one_template():
    model, ids = llama(), torch.randint(3, 30, (4, 6))
    with pytest.raises(effpath.MismatchError, match="means for 5 positions, and a sample has 6"):
        effpath.circuits(
            model, ids, task="next-token", reference=effpath.means(model, ids[:, :5], by_position=True)
        )
    with pytest.warns(UserWarning, match="from 5 to 6 positions"):
        effpath.means(model, iter([ids, ids[:, :5]]), by_position=True)


def test_a_reference_of_padding_alone_is_refused():
    ids = torch.randint(3, 30, (2, 4))
    with pytest.raises(ValueError, match="padding alone"):
        effpath.means(llama(), {"input_ids": ids, "attention_mask": 0 * ids})


def test_a_reference_runs_in_parts_of_batch_size():
    model, ids, sizes = llama(), torch.randint(3, 30, (20, 4)), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    effpath.circuits(model, ids[:3], reference=ids, batch_size=3, task="next-token", edges=False)
    assert max(sizes) == 3 and sum(sizes) == 23
