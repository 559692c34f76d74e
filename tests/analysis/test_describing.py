"""Descriptions of units, against plain hooks and a logit lens written by hand."""

import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import effpath
from tests.effects.models import outputs
from tests.helpers import has_hooks
from tests.sources.tiny import gpt2

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}


def lively(model):
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.4)
    return model.eval()


def llama():
    return lively(transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=24, **SIZES)))


def read_by(model, name, x):
    """What a module is given."""
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(**x)
    return seen[0].detach()


def texts(samples=12):
    ids = torch.randint(3, 50, (samples, 7))
    return {"input_ids": ids, "attention_mask": (torch.arange(7) < torch.randint(3, 8, (samples, 1))).long()}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("batch_size", [None, 5])
def test_examples_are_the_strongest_tokens_but_for_sinks_and_padding(sign, batch_size):
    model, x = llama(), texts()
    units = pd.DataFrame({"layer": "model.layers.1.mlp.mul", "unit": [7, 2], "value": sign * 1.0})
    found = effpath.describe(model, units, x, examples=3, batch_size=batch_size)
    values = sign * read_by(model, "model.layers.1.mlp.down_proj", x) * x["attention_mask"][..., None]
    values[:, 0] = 0
    for unit, description in zip([7, 2], found):
        peaks, places = values[..., unit].max(1)
        rows = peaks.topk(3).indices
        assert (description.kind, description.unit, description.sign) == ("neuron", unit, sign)
        assert [(each.id, each.place) for each in description.examples] == [(r, places[r]) for r in rows]
        assert [each.strength for each in description.examples] == pytest.approx(
            peaks[rows].tolist(), rel=1e-4
        )
        assert description.fires_on == [str(int(x["input_ids"][r, places[r]])) for r in rows]
    assert found.samples == 12 and found["model.layers.1.mlp.mul", 2] is found[1] and not has_hooks(model)
    effpath.patch(model, x, found.table(), task="next-token")


def lens_of_llama(model):
    layer = model.model.layers[0]
    return "model.layers.0.mlp.mul", model.model.norm.weight * layer.mlp.down_proj.weight[:, 5]


def lens_of_gpt2(model):
    written = model.transformer.h[0].mlp.c_proj.weight[5]
    return "transformer.h.0.mlp.act", model.transformer.ln_f.weight * (written - written.mean())


def lens_of_gemma(model):
    layer = model.model.layers[0]
    written = (1 + layer.post_feedforward_layernorm.weight) * layer.mlp.down_proj.weight[:, 5]
    return "model.layers.0.mlp.mul", (1 + model.model.norm.weight) * written


FAMILIES = {
    "llama": (llama, lens_of_llama),
    "gpt2": (lambda: lively(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))), lens_of_gpt2),
    "gemma": (
        lambda: lively(
            transformers.Gemma3ForCausalLM(
                transformers.Gemma3TextConfig(
                    intermediate_size=24, head_dim=8, num_key_value_heads=1, **SIZES
                )
            )
        ),
        lens_of_gemma,
    ),
}


def assert_lens(description, logits):
    expected = ((logits - logits.mean()) / logits.std()).detach()
    for tokens, largest in ((description.promotes, True), (description.suppresses, False)):
        top = expected.topk(4, largest=largest)
        assert [each.id for each in tokens] == top.indices.tolist()
        assert [each.weight for each in tokens] == pytest.approx(top.values.tolist(), abs=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lens_is_the_unembedding_of_what_a_neuron_writes(family):
    build, by_hand = FAMILIES[family]
    model = build()
    layer, written = by_hand(model)
    found = effpath.describe(model, {layer: [1, 2, 3, 5]}, torch.randint(3, 50, (1, 5)), tokens=4)[layer, 5]
    assert_lens(found, found.sign * model.lm_head.weight @ written)


def test_a_heads_lens_is_that_of_its_strongest_example():
    model, x = llama(), texts()
    layer = "model.layers.0.self_attn.scaled_dot_product_attention"
    (found,) = effpath.describe(model, {layer: [1]}, x, tokens=4, batch_size=5)
    read = read_by(model, "model.layers.0.self_attn.o_proj", x)[..., 8:] * x["attention_mask"][..., None]
    read[:, 0] = 0
    row, place = divmod(int(read.norm(dim=2).argmax()), 7)
    assert (found.kind, found.examples[0].id, found.examples[0].place) == ("head", row, place)
    written = model.model.layers[0].self_attn.o_proj.weight[:, 8:] @ read[row, place]
    assert_lens(found, model.lm_head.weight @ (model.model.norm.weight * written))


def test_an_encoders_neuron_has_the_sources_tokens_and_no_lens():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_ff=24, d_kv=8, num_layers=1, num_heads=2)
    model = lively(transformers.T5ForConditionalGeneration(config))
    x = {"input_ids": torch.randint(3, 20, (6, 5)), "decoder_input_ids": torch.randint(30, 50, (6, 5))}
    layers = ("encoder.block.0.layer.1.DenseReluDense.act", "decoder.block.0.layer.2.DenseReluDense.act")
    encoder, decoder = effpath.describe(model, {name: [3] for name in layers}, x)
    assert max(map(int, encoder.fires_on)) < 20 and min(map(int, decoder.fires_on)) >= 30
    assert not encoder.promotes and len(decoder.promotes) == 10


def test_a_channel_is_read_after_its_batch_norm_and_shown_where_it_fired():
    layers = (
        nn.Conv2d(1, 2, 3, padding=1),
        nn.BatchNorm2d(2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    model, x = nn.Sequential(*layers, nn.Linear(2, 3)).eval(), torch.rand(9, 1, 16, 16)
    model[1].weight.data[1], model[1].bias.data[1] = -1, 2
    loader = [
        (part, torch.full((3,), 2), {"ids": [f"<{n}{i}>" for i in range(3)]})
        for n, part in enumerate(x.split(3))
    ]
    found = effpath.describe(model, {"0": [1]}, loader, examples=2)
    row, y, across = map(
        int, torch.unravel_index(outputs(model, x, ["1"])[0]["1"][:, 1].argmax(), (9, 16, 16))
    )
    best = found[0].examples[0]
    assert (best.id, best.label, best.place, found[0].promotes) == (
        f"<{row // 3}{row % 3}>",
        2,
        y * 16 + across,
        (),
    )
    assert best.box[0] <= (across + 0.5) / 16 <= best.box[2] < best.box[0] + 0.5
    assert best.picture[y, across] == round(255 * x[row, 0, y, across].item())
    assert found._repr_html_().count("<img") == 2 and best.id not in found._repr_html_()


def test_mistakes_are_named():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), torch.randn(5, 4)
    for units, data, options, words in [
        ({"1": [6]}, x, {}, "outside"),
        ({"1": []}, x, {}, "no unit"),
        ({"1": [0]}, x, {"examples": 0}, "examples"),
        ({"0": [0]}, x / 0, {}, "NaN"),
    ]:
        with pytest.raises(ValueError, match=words):
            effpath.describe(model, units, data, **options)
    model[0].bias.data[0] = -99
    assert "never fires" in repr(effpath.describe(model, {"1": [0]}, x)[0])


def test_texts_go_in_as_strings_and_tokens_come_out_readable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = gpt2()
    prompts, layer = ["a <b> c", "Zürich<|endoftext|>", "xyz"], "transformer.h.0.mlp.act"
    found = effpath.describe(effpath.load_model("hf:model"), {layer: range(32)}, prompts, examples=3)
    alone = [outputs(model, torch.tensor([tokenizer.encode(each)]), [layer])[0][layer][0] for each in prompts]
    peaks = torch.stack([alone[0][1:].amax(0), alone[1][1:-1].amax(0), alone[2][1:].amax(0)]).amax(0)
    strengths = [each.examples[0].strength if each.examples else 0 for each in found]
    assert strengths == pytest.approx(peaks.clamp(min=0).tolist(), abs=1e-5)
    assert {"".join(example.tokens) for each in found for example in each.examples} == set(prompts)
    best = found[0].promotes[0]
    assert best.text == effpath.load_model("hf:model").class_names[best.id]
    assert "&lt;" in found._repr_html_() and "<b> c" not in found._repr_html_()
