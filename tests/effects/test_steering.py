"""Steering, against plain hooks and against generating with no cache."""

import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import effpath
from tests.effects.models import STYLES, convnet, hooked, images, outputs, tokens, transformer
from tests.helpers import has_hooks

SIZES = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GATE = "model.layers.0.mlp.mul"


def lively(model):
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    return model.double().eval()


def llama(attention="sdpa"):
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, **SIZES
    )
    return lively(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def gpt2():
    return lively(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, **SIZES))
    )


def opt():
    config = transformers.OPTConfig(
        hidden_size=16,
        ffn_dim=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        word_embed_proj_dim=16,
        **SIZES,
    )
    return lively(transformers.OPTForCausalLM(config))


def t5():
    config = transformers.T5Config(
        d_model=16, d_ff=24, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0, **SIZES
    )
    return lively(transformers.T5ForConditionalGeneration(config))


def table(layers, position, stand_in=3.0, **attrs):
    rows = [(layer, unit, each, stand_in) for layer in layers for unit in range(2) for each in position]
    found = pd.DataFrame(rows, columns=["layer", "unit", "position", "stand_in"])
    found.attrs = attrs
    return found


def generated(model, ids, mask=None, **options):
    """The logits of each new token."""
    mask = torch.ones_like(ids) if mask is None else mask
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=3,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(out.logits, 1)


def scaled_input(module, positions):
    """A plain hook that steers units 0 and 1 of what a layer reads, with a stand-in of 3 and a scale of -2."""

    def hook(_, args):
        values = args[0].clone()
        for place in range(values.shape[1]):
            if positions is None or place in positions:
                values[:, place, :2] = 3 - 2 * (values[:, place, :2] - 3)
        return (values,)

    return module.register_forward_pre_hook(hook)


CASES = {
    "llama": (llama, {GATE: "model.layers.0.mlp.down_proj"}),
    "gpt2": (gpt2, {"transformer.h.0.mlp.act": "transformer.h.0.mlp.c_proj"}),
    "t5": (
        t5,
        {
            "encoder.block.0.layer.1.DenseReluDense.act": "encoder.block.0.layer.1.DenseReluDense.wo",
            "decoder.block.0.layer.2.DenseReluDense.act": "decoder.block.0.layer.2.DenseReluDense.wo",
        },
    ),
}


@pytest.mark.parametrize(("positions", "beams"), [("own", 1), ("own", 2), ("all", 1)])
@pytest.mark.parametrize("family", CASES)
def test_generating_with_and_without_a_cache_agrees_with_plain_hooks(family, positions, beams):
    build, readers = CASES[family]
    model, ids = build(), torch.randint(2, 40, (2, 4))
    places = [0, 2] if family == "t5" else [0, 2, 5]  # the last is a generated token
    plain = generated(model, ids, num_beams=beams)
    hooks = [
        scaled_input(model.get_submodule(n), places if positions == "own" else None) for n in readers.values()
    ]
    expected = generated(model, ids, num_beams=beams, use_cache=False)
    for hook in hooks:
        hook.remove()
    with effpath.steer(model, table(readers, places), scale=-2, positions=positions):
        for cache in (True, False):
            torch.testing.assert_close(generated(model, ids, num_beams=beams, use_cache=cache), expected)
    assert not expected.allclose(plain) and not has_hooks(model)
    torch.testing.assert_close(generated(model, ids, num_beams=beams), plain)


@pytest.mark.parametrize(("build", "layer"), [(llama, GATE), (opt, "model.decoder.layers.0.activation_fn")])
def test_left_padding_and_beams_leave_each_prompt_its_own_units(build, layer):
    model, ids = build(), torch.randint(2, 40, (2, 5))
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    each, alone = [table([layer], [1, 3], padding=0), table([layer], [4], -2.0, padding=0)], []
    for units, row, real in zip(each, ids, mask.bool()):
        with effpath.steer(model, units, scale=0):
            alone.append(generated(model, row[real][None], num_beams=2))
    with effpath.steer(model, each, scale=0):
        torch.testing.assert_close(
            generated(model, ids, mask, num_beams=2), torch.cat(alone), atol=1e-4, rtol=0
        )
    with pytest.warns(UserWarning, match="padding"), effpath.steer(model, table([layer], [1]), scale=0):
        model(ids, mask)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_circuits_heads_are_steered_with_and_without_a_cache(attention):
    model, ids = llama(attention), torch.randint(2, 40, (1, 4))
    circuit = effpath.circuits(model, ids, task="next-token", edges=False)[0]
    layer = next(each.name for each in circuit.units if each.kind == "head")
    factors = torch.tensor([1.0, 3.0]).repeat_interleave(8)
    with model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, args: (args[0] * factors,)
    ):
        expected = generated(model, ids)
    with effpath.steer(model, {layer: [1]}, scale=3):
        for cache in (True, False):
            torch.testing.assert_close(generated(model, ids, use_cache=cache), expected)


@pytest.mark.parametrize(("style", "groups"), STYLES)
def test_a_scale_of_zero_is_patching(style, groups):
    model, x = transformer(style, groups), tokens()
    top = effpath.circuits(model, x, reference=tokens(), edges=False).mean().top(3, kind="head")
    with effpath.steer(model, top, scale=0):
        found = model(x)
    torch.testing.assert_close(found, effpath.patch(model, x, top))
    assert not found.allclose(model(x))


def test_channels_are_scaled_about_their_means_and_gradients_pass():
    model, x, other = convnet(), images().requires_grad_(), images()
    mean = outputs(model, other, ["first"])[0]["first"].mean((0, 2, 3), keepdim=True)
    mask = (torch.arange(8) == 3)[:, None, None]
    expected = hooked(model, x, {"first": lambda out: torch.where(mask, mean + 4 * (out - mean), out)})
    with effpath.steer(model, {"first": [3]}, scale=4, reference=other):
        found = model(x)
    torch.testing.assert_close(found, expected)
    assert found.requires_grad


def test_what_cannot_be_steered_is_said():
    model, ids = llama(), torch.randint(2, 40, (3, 4))
    with (
        pytest.raises(KeyError, match="Nearest"),
        effpath.steer(model, {"model.layer.0.mlp.mul": [1]}, scale=0),
    ):
        pass
    with pytest.warns(UserWarning, match="did not run"), effpath.steer(model, {f"{GATE}#2": [1]}, scale=0):
        model(ids)
    with pytest.warns(UserWarning, match="position 9"), effpath.steer(model, table([GATE], [9]), scale=0):
        model(ids)
    with pytest.raises(ValueError, match="2 sets"), effpath.steer(model, [{GATE: [1]}] * 2, scale=0):
        model(ids)
    paired = effpath.circuits(model, ids, task="next-token", baseline=ids.flip(0), edges=False)[0].top(2)
    with pytest.raises(ValueError, match="baseline"), effpath.steer(model, paired, scale=0):
        pass
    assert not has_hooks(model)


def test_a_recurrent_state_tells_the_position_too():
    config = transformers.MambaConfig(hidden_size=16, num_hidden_layers=1, state_size=4, **SIZES)
    model, ids = transformers.MambaForCausalLM(config).eval(), torch.randint(2, 40, (1, 4))
    with effpath.steer(model, table(["backbone.layers.0.mixer.in_proj"], [0]), scale=0):
        torch.testing.assert_close(generated(model, ids), generated(model, ids, use_cache=False))


def test_a_cache_that_hides_the_position_is_refused():
    model, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.ReLU()), torch.randint(9, (1, 4))
    with effpath.steer(model, table(["2"], [0]), scale=0):
        model(ids)
        with pytest.raises(effpath.UnsupportedError, match="cache off"):
            model(ids[:, -1:])


def test_a_relevance_path_steers_its_prompt_however_either_is_padded():
    model, ids = llama(), torch.randint(2, 40, (2, 6))
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    options = {"select": effpath.Relevance(neurons=20), "task": "next-token"}
    alone = effpath.extract(model, ids[:1, 2:], **options)[0]
    padded = effpath.extract(model, {"input_ids": ids, "attention_mask": mask}, **options)[0]
    expected = effpath.patch(model, ids[:1, 2:], alone.top(5)).float()
    assert not expected.allclose(generated(model, ids[:1, 2:])[:, 0], atol=0.01)
    for path in (alone, padded):
        for x in ({"input_ids": ids, "attention_mask": mask}, ids[:1, 2:]):
            torch.testing.assert_close(
                effpath.patch(model, x, path.top(5))[:1].float(), expected, atol=1e-4, rtol=0
            )
        with effpath.steer(model, path.top(5), scale=0):
            static = generated(model, ids, mask, cache_implementation="static")
            for found in (generated(model, ids, mask)[:1], static[:1], generated(model, ids[:1, 2:])):
                torch.testing.assert_close(found[:, 0], expected, atol=1e-4, rtol=0)


def test_a_sink_keeps_its_own_mean_with_a_cache_too():
    model, ids, others = llama(), torch.randint(2, 40, (2, 4)), torch.randint(2, 40, (6, 5))
    units = {GATE: [0, 1, 2]}
    with effpath.steer(model, units, scale=0, reference=others):
        found = generated(model, ids)
        torch.testing.assert_close(generated(model, ids, use_cache=False), found)
    expected = effpath.patch(model, ids, units, reference=others, task="next-token")
    torch.testing.assert_close(found[:, 0], expected.float())


def test_extract_sees_the_steered_model_although_it_knows_the_plain_one():
    model, x = convnet(), images()
    plain = [effpath.extract(model, x, target=0).logits for _ in range(3)][-1]
    with effpath.steer(model, {"first": [1, 3]}, scale=-3):
        expected, found = model(x)[:, 0].tolist(), effpath.extract(model, x, target=0).logits
    assert found == pytest.approx(expected, abs=1e-5) and found != pytest.approx(plain, abs=1e-5)
