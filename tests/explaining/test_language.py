"""``explain`` on prompts, with tiny language models whose tokens are bytes."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.core.messages import InputError
from effpath.explaining.language.own_texts import OwnTexts
from tests.cli.running import run
from tests.sources.tiny import SIZES, byte_tokenizer, saved, transformers

pytestmark = [
    pytest.mark.usefixtures("scratch_folder"),
    pytest.mark.filterwarnings("ignore:The answer .* joins"),
]

CHAT = [{"role": "user", "content": "hi you"}]
EVERY_NEURON = effpath.Relevance(10_000)


def llama(**settings):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 2, "vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0}
    saved(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings)), byte_tokenizer())
    return effpath.load_model("hf:model")


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=257, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    saved(transformers.T5ForConditionalGeneration(config), byte_tokenizer())
    return effpath.load_model("hf:model")


def ids(model, text):
    return model.tokenizer.inner.encode(text)


def log_probabilities(model, prompt, answer):
    """Of each token of the answer, from transformers' own forward pass."""
    prompt, answer = ids(model, prompt), torch.tensor([ids(model, answer)])
    with torch.no_grad():
        if model.module.config.is_encoder_decoder:
            logits = model.module(torch.tensor([prompt]), labels=answer).logits
        else:
            logits = model.module(torch.tensor([prompt + answer[0].tolist()])).logits[:, len(prompt) - 1 : -1]
    return logits.log_softmax(2).gather(2, answer[:, :, None]).flatten().numpy()


def brief(model, prompt, **options):
    return effpath.explain(model, prompt, brief=True, progress=False, **options)


def by_neuron(path):
    return path.table().set_index(["layer", "unit", "position"])["effect"]


@pytest.mark.parametrize("make", [llama, t5])
def test_an_answer_has_a_path_for_each_token_and_one_that_is_their_sum(make):
    model = make()
    why = brief(model, "ab cd", target=" xy", select=EVERY_NEURON)
    (answer,), (*tokens, whole) = why.answers, why.paths
    expected = log_probabilities(model, "ab cd", " xy")
    assert (answer.tokens, list(answer.rows), answer.whole) == ([" ", "x", "y"], [0, 1, 2], 3)
    np.testing.assert_allclose(answer.probabilities, np.exp(expected), rtol=1e-4)
    assert whole.score == pytest.approx(expected.sum(), abs=1e-4)

    slopes = 1 - np.exp(expected)  # of a log probability by its log odds
    assert len(whole.input_layers) == 1 + (make is t5)
    for layer in whole.input_layers:
        summed = sum(slope * path.input_effects(layer) for slope, path in zip(slopes, tokens))
        np.testing.assert_allclose(whole.input_effects(layer), summed, atol=1e-4)
        assert np.abs(summed).max() > 0.01
    found = by_neuron(whole)
    summed = sum(
        slope * by_neuron(path).reindex(found.index, fill_value=0) for slope, path in zip(slopes, tokens)
    )
    np.testing.assert_allclose(found, summed, atol=1e-4)
    assert not tokens[0].input_effects(whole.input_layers[-1])[tokens[0].position + 1 :].any()


def test_stand_ins_are_means_of_seeded_texts_and_the_sink_keeps_its_values():
    model, state = llama(), torch.get_rng_state()
    (path,) = (why := brief(model, "ab cd", select=EVERY_NEURON)).paths
    assert torch.equal(state, torch.get_rng_state()) and "wrote itself" in why.method
    assert path == brief(model, "ab cd", select=EVERY_NEURON).paths[0]

    seen, texts = [], OwnTexts(model).batch()
    model.module.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model.module(**texts)
    table = path.table().query("layer.str.contains('layers.1')")
    np.testing.assert_allclose(
        table["stand_in"], seen[0][:, 1:].mean((0, 1)).detach()[table["unit"].tolist()], atol=1e-5
    )
    assert len({tuple(row) for row in texts["input_ids"].tolist()}) > 8
    assert path.table().query("position == 0")["effect"].abs().sum() < 1e-4 < abs(path.input_effects()[0])


def test_a_chat_answer_is_generated_and_its_template_has_no_effect():
    model = llama()
    model.module.generation_config.update(do_sample=True, repetition_penalty=5.0)
    why = brief(model, CHAT, generate=3)
    written = ids(model, "user: hi you\nA:\n")
    for _ in range(3):
        written.append(int(model.module(torch.tensor([written])).logits[0, -1].argmax()))
    assert why.paths.targets[:3].tolist() == written[-3:]
    assert model.generate(CHAT, 3) == "".join(why.answers[0].tokens)
    effects = np.abs(why.paths[0].input_effects())
    assert (effects > 1e-5).nonzero()[0].tolist() == list(range(len("user: "), len("user: hi you")))
    assert why.paths[0].table().query("position < 6")["effect"].abs().sum() < 1e-4


@pytest.mark.parametrize(
    "setting", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"]
)
def test_a_checkpoints_banned_tokens_do_not_change_the_likeliest_one(setting):
    model = llama()
    best = int(model.module(torch.tensor([ids(model, "ab")])).logits[0, -1].argmax())
    banned = {"bad_words_ids": [[best]], "sequence_bias": [[[best], -1e4]]}.get(setting, [best])
    setattr(model.module.generation_config, setting, banned)
    assert model.generate("ab", 1) == model.tokenizer.text([best])


def test_a_control_token_that_the_tokenizer_would_read_as_text_is_refused():
    model = llama()
    inner = model.tokenizer.inner
    if not hasattr(inner, "sanitize_control_tokens"):
        pytest.skip("this version of transformers has no such setting")
    inner.chat_template = "{% for each in messages %}{{ each.content }}{{ eos_token }}{% endfor %}"
    inner.sanitize_control_tokens = True
    assert model.tokenizer.encode(CHAT) == inner.apply_chat_template(CHAT)["input_ids"]
    with pytest.raises(ValueError, match="spells a control token"):
        model.tokenizer.encode([{"role": "user", "content": f"a{inner.eos_token}b"}])


def test_each_prompt_has_its_own_answer_and_rival():
    model = llama()
    why = brief(model, ["ab", "cde"], target=["xyz", "q"], against=["xw", "r"])
    assert [("".join(each.tokens), each.whole) for each in why.answers] == [("xyz", 3), ("q", None)]
    assert [path.against for path in why.paths] == ["rest", *ids(model, "w"), "rest", None, *ids(model, "r")]
    one, other = (log_probabilities(model, "ab", each)[1] for each in ("xy", "xw"))
    assert why.paths[1].score == pytest.approx(one - other, abs=1e-4)
    assert why.answers[0].probabilities[1] == pytest.approx(np.exp(one), rel=1e-4)
    assert brief(model, (["ab", "cde"], ["xyz", "q"])).paths.targets.tolist() == why.paths.targets.tolist()


def test_a_baseline_of_another_length_is_aligned_or_refused():
    model = llama()
    with pytest.warns(UserWarning, match="baseline reads"):
        why = brief(model, "a bc d", baseline="a xyz d", target=" e")
    assert why.paths[1].input_effects().nonzero()[0].tolist() == [2, 3]
    assert re.search("the baseline 'a [xyz]{2} d'", why.method)
    with pytest.raises(InputError, match=r"prompt's 5 are \['a', ' ', 'b'.*baseline's 6"):
        brief(model, "a b c", baseline="x b yz")


@pytest.mark.filterwarnings("ignore:At the prompt's length", "ignore:.*correct")
def test_a_report_on_many_prompts_aligns_their_baselines():
    model = llama()
    prompts, others = ["a bc d", "e f g"] * 5, ["a x d", "e yz g"] * 5
    many, few = (brief(model, prompts[:n], baseline=others[:n], target="q").paths for n in (10, 2))
    for one, other in zip(many, few):
        np.testing.assert_allclose(one.input_effects()[:5], other.input_effects()[:5], atol=1e-4)


def test_the_page_describes_steers_and_tests():
    model = llama()
    why = effpath.explain(model, ["ab <i>", "é 北"], progress=False)
    assert not why.content.notes and "of 2" in why.verdict and "deletion test" in why.verdict
    assert all(
        why.content.descriptions.get(row.layer, row.unit).examples for row in why.paths[0].top(3).itertuples()
    )

    steering, x = why.steering[0], torch.tensor([ids(model, "ab <i>")])
    before = model.module(x).logits[0, -1].softmax(0)
    for number, layer in enumerate(model.module.model.layers):
        rows = why.paths[0].top(steering.neurons).query(f"layer.str.contains('layers.{number}')")

        def reversed_(_, args, rows=rows):
            for row in rows.itertuples():
                args[0][0, row.position, row.unit] = 2 * row.stand_in - args[0][0, row.position, row.unit]

        layer.mlp.down_proj.register_forward_pre_hook(reversed_)
    with torch.no_grad():
        after = model.module(x).logits[0, -1].softmax(0)
    for listed, chances in ((steering.before, before), (steering.after, after)):
        assert [p for _, p in listed] == pytest.approx(chances.topk(5).values.tolist(), abs=1e-5)
    assert before.argmax() != after.argmax()
    why.save("why.html")
    assert "wrote itself" in (page := Path("why.html").read_text()) and "ab <i>" not in page


@pytest.mark.parametrize(
    ("make", "options"),
    [(llama, "--system be --generate 2 --dtype bfloat16"), (t5, "--target xy --against xz")],
)
def test_the_command(make, options):
    make()
    found = run(f"explain --model hf:model abcdefghijk {options} -o why.html")
    text = "system: be\nuser: " * (make is llama) + "abcdefghijk"
    assert [each["token"] for each in found["tokens"]] == [
        repr(text[each["position"]]) for each in found["tokens"]
    ]
    assert len(found["tokens"]) == 8 and all(each["token"][1] in "abcdefghijk" for each in found["tokens"])
    assert len(found["paths"]) == 3 and len(found["steering"]) == 5 and found["neurons"][0]["fires_on"]
    assert "deletion test" in found["verdict"] and "The report has no" not in Path("why.html").read_text()


def test_positions_given_texts_and_the_limits_of_length():
    model = llama(max_position_embeddings=12)
    why = brief(model, "abcd", positions=[1, -1], target="x", reference=["some", "other texts"])
    assert why.paths.positions.tolist() == [1, 3] and "2 given texts" in why.method
    with pytest.warns(UserWarning, match="start of a longer text is cut off"):
        why = effpath.explain(model, "abcdefghijklmnop", target="xy", progress=False)
    assert "".join(why.paths[0].tokens) == "ghijklmnopxy" and not why.content.notes
    why = effpath.explain(model, "a", progress=False)
    assert len(why.paths[0].table()) and ["no deletion test" in each for each in why.content.notes] == [True]


def test_a_module_without_generate():
    class Plain(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids, attention_mask).logits

    model = llama()
    plain = effpath.load_model(Plain(model.module), tokenizer=byte_tokenizer(), task="next-token")
    one, other = (brief(each, "abc", generate=2).paths for each in (model, plain))
    assert one.targets.tolist() == other.targets.tolist()
    np.testing.assert_allclose(one[2].input_effects(), other[2].input_effects(), atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("ab", {"target": "x", "against": "xy"}, "no token that differs"),
        ("ab", {"target": "x", "generate": 2}, "not both"),
        ("ab", {"generate": 0}, "1 or more"),
        ("ab", {"generate": 1000}, "may have 256 tokens"),
        ("ab", {"target": 300}, "257 tokens"),
        ("ab", {"target": ""}, "no tokens"),
        ("ab", {"baseline": "ab"}, "the prompt itself"),
        ("ab", {"target": "xy", "positions": 0}, "one token"),
        ("ab", {"generate": 2, "theta": 0.5}, "no theta="),
        (["ab", "c"], {"target": ["x", "y", "z"]}, "3 answers for 2 prompts"),
        ("", {}, "empty|no tokens|no text"),
    ],
)
def test_refusals(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        brief(llama(), prompt, **options)
