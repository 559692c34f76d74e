"""Text reaches a language model as its tokenizer and chat template give it."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import effpath
from effpath.core.messages import InputError
from effpath.sources.data.labels import find_class
from tests.cli.running import run
from tests.sources.tiny import SIZES, byte_tokenizer, gpt2, llama, saved, transformers

CHAT = [{"role": "user", "content": "user"}]


def ids_of(data, model="hf:model"):
    x = effpath.load_data(data, model).samples.whole().x
    return [row[mask == 1].tolist() for row, mask in zip(x["input_ids"], x["attention_mask"])]


def in_every_form(**columns):
    frame = pd.DataFrame(columns)
    frame.to_csv("t.csv", index=False)
    frame.to_json("t.jsonl", orient="records", lines=True)
    return ["t.csv", "t.jsonl", frame, columns]


def test_a_prompt_keeps_the_white_space_at_its_ends():
    prompts, (_, tokenizer), loaded = ["ab:\n", " ab", "ab: "], gpt2(), effpath.load_model("hf:model")
    for data in [*in_every_form(prompt=prompts), prompts]:
        assert ids_of(data, loaded) == tokenizer(prompts)["input_ids"]
    Path("t.csv").write_text('id, prompt\n1, " ab"\n2, cd ')
    assert ids_of("t.csv", loaded) == tokenizer([" ab", "cd"])["input_ids"]
    Path("t.txt").write_text("one, two\n\nthree\n")
    assert ids_of("t.txt", loaded) == tokenizer(["one, two", "three"])["input_ids"]


def test_messages_go_through_the_template():
    (_, tokenizer), loaded = gpt2(), effpath.load_model("hf:model")
    for data in [*in_every_form(messages=[CHAT]), CHAT, [CHAT]]:
        assert ids_of(data, loaded) == [tokenizer.encode("user: user\nA:\n")]
    assert loaded.tokenizer.markers(CHAT) == [True] * 6 + [False] * 4 + [True] * 4
    assert ids_of([*CHAT, {"role": "assistant", "content": "b"}], loaded) == [
        tokenizer.encode("user: user\nassistant: b")
    ]
    with pytest.warns(UserWarning, match="the role 'User'"), pytest.raises(InputError, match="no 'content'"):
        ids_of([{"role": "User", "content": "a"}, {"role": "user", "text": "b"}], loaded)
    Path("t.jsonl").write_text(json.dumps({"messages": [{"from": "human", "value": "hi"}]}))
    with pytest.raises(InputError, match="line 1 has a list in place of a text"):
        ids_of("t.jsonl", loaded)


def test_a_prompt_has_one_start_token_and_a_long_one_keeps_its_end():
    llama(max_position_embeddings=4)
    loaded = effpath.load_model("hf:model")
    assert ids_of(["a M", "<s> a M", [{"role": "user", "content": " a M"}]], loaded) == [[1, 9, 7]] * 3
    with pytest.warns(UserWarning, match="the start of a longer text is cut"):
        assert ids_of("a a a a J M", loaded) == [[1, 9, 8, 7]]


def test_a_missing_file_is_no_prompt():
    gpt2()
    loaded = effpath.load_model("hf:model")
    for name in ("prompts.jsonl", "my data.CSV", "data/prompts", "./prompts", "~/prompts", r"C:\My data"):
        with pytest.raises(InputError, match="no file or folder.*in a list"):
            ids_of(name, loaded)
    for text in ("model", "Hello.", "1/2 + 1/2 =", "// comment", "It is 3.14", "long " * 100):
        assert len(ids_of(text, loaded)[0]) == len(text)


def test_sentencepiece_tokens_are_found_and_read():
    llama()
    loaded = effpath.load_model("hf:model")
    tokenizer = loaded.tokenizer
    assert [find_class(text, loaded.class_names) for text in (" M", "M", "\n")] == [7, 4, 13]
    assert [tokenizer.continuation("a J", text) for text in (" M", "\nM", " Ma J")] == [
        [7],
        [13, 4],
        [7, 6, 8],
    ]
    assert tokenizer.readable(tokenizer.encode("Jü M")) == ["<s>", " J", "", "ü", " M"]
    with pytest.warns(UserWarning, match="As a new word it is ' M'"):
        assert tokenizer.continuation("a J", "M") == [4]
    with pytest.raises(InputError, match="no tokens for the answer"):
        tokenizer.continuation("a", "")


def test_byte_level_tokens_spell_their_text():
    gpt2()
    ((_, _, about),) = effpath.load_data(["é 北", "a"], "hf:model")
    assert about["tokens"] == [["", "é", " ", "", "", "北"], ["a", "", "", "", "", ""]]


def test_each_prompt_has_its_own_answer():
    (model, tokenizer), loaded = gpt2(), effpath.load_model("hf:model")
    prompts, answers = ["ab", "wxy"], [" cd", "z"]
    for given in [*in_every_form(text=prompts, answer=answers), (prompts, answers)]:
        data = effpath.load_data(given, loaded)
        assert (data.answers, ids_of(data)) == (answers, tokenizer(prompts)["input_ids"])
        ((x, labels, _),) = data.answered()
        assert ids_of(data.answered()) == tokenizer(["ab cd", "wxyz"])["input_ids"]
        assert labels[labels >= 0].tolist() == tokenizer.encode(" cdz")
        assert (labels >= 0).nonzero().tolist() == [[0, 2], [0, 3], [0, 4], [1, 3]]
    ((_, again, _),) = effpath.load_data({**x, "labels": labels}, model)
    assert torch.equal(again, labels)


def test_the_commands_explain_each_prompt_s_own_answer():
    model, tokenizer = gpt2()
    in_every_form(text=["ab", "wxy"], label=["c", "z"])
    expected = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in ("ab", "wxy")]
    c, z, rival = tokenizer.encode("czq")
    for command in ("extract", "circuit"):
        run(f"{command} --model hf:model --data t.csv --target label --against q -o {command}.h5")
        found = effpath.load(f"{command}.h5")
        assert found.targets.tolist() == [c, z]
        assert found.scores == pytest.approx(
            [(each[own] - each[rival]).item() for each, own in zip(expected, (c, z))], abs=1e-4
        )


def test_a_baseline_gets_the_prompt_s_length_or_is_refused(recwarn):
    (_, tokenizer), loaded = gpt2(), effpath.load_model("hf:model")
    assert tokenizer.decode(loaded.aligned("1 ab 2", "3 ba 2")) == "3 ba 2"
    assert tokenizer.decode(loaded.aligned("1 abc 2", "1 xy 2")) in [f"1 {each}xy 2" for each in "xy \n"]
    assert tokenizer.decode(loaded.aligned("1 ab 2", "1 xyz 2")) in ("1 xy 2", "1 xz 2", "1 yz 2")
    assert tokenizer.decode(loaded.aligned("12ab", "12!ab")) == "1!ab"
    assert len(loaded.aligned("In France it", "In Germany it")) == 12
    with pytest.raises(
        InputError, match=r"more than one place.*\['a', '-', 'n', '-', 'b'\].*'-', 'y', 'z'\]"
    ):
        loaded.aligned("a-n-b", "x-n-yz")


def test_the_model_chooses_the_filling_that_keeps_its_prediction():
    class Bag(torch.nn.Module):
        """Predicts from the sum of its tokens, in which a line break and a "y" count for nothing."""

        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(257, 257)
            self.table.weight.data[tokenizer.encode("\ny")] = 0

        def forward(self, input_ids, attention_mask):
            return self.table(input_ids).cumsum(1)

    tokenizer = byte_tokenizer()
    loaded = effpath.load_model(Bag(), tokenizer=tokenizer, task="next-token")
    assert tokenizer.decode(loaded.aligned("1abcd2", "1xz2")) == "1\n\nxz2"
    with pytest.warns(UserWarning, match="the baseline reads '1xz2'. A baseline"):
        assert tokenizer.decode(loaded.aligned("1ab2", "1xyz2")) == "1xz2"


def test_a_module_finds_its_tokenizer_and_stays_as_it_was():
    model, tokenizer = gpt2("GPT2ForSequenceClassification", id2label={0: "no", 1: "yes"})
    texts, module = ["abc<|endoftext|>", "a"], type(model).from_pretrained("model").train()
    expected = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])
    for loaded in (effpath.load_model(module), effpath.load_model(model, tokenizer=tokenizer)):
        ((x, _, _),) = effpath.load_data(texts, loaded)
        torch.testing.assert_close(loaded.scores(x), expected)
        assert loaded.class_names == ("no", "yes")
    assert (module.training, module.config.pad_token_id, module.config.use_cache) == (True, None, True)
    model.save_pretrained("bare")
    with pytest.raises(InputError, match="no tokenizer was found"):
        effpath.load_data(texts, "hf:bare")


def test_an_encoder_decoder_gets_its_decoder_s_tokens():
    config = transformers.T5Config(
        vocab_size=257, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    model, tokenizer = saved(transformers.T5ForConditionalGeneration(config), byte_tokenizer())
    loaded = effpath.load_model("hf:model")
    data = effpath.load_data((["ab", "wxyz"], ["cde", "f"]), loaded)
    ((x, labels, _),) = data
    assert (loaded.task, x["decoder_input_ids"].tolist(), labels) == ("next-token", [[0], [0]], None)
    ((x, labels, _),) = data.answered()
    own = model(**tokenizer("wxyz", return_tensors="pt"), labels=torch.tensor([tokenizer.encode("f")]))
    torch.testing.assert_close(loaded.scores(x)[1, :1], own.logits[0])
    assert labels.tolist() == [[-100, *tokenizer.encode("cde")], [-100, *tokenizer.encode("f"), -100, -100]]


def test_the_text_side_of_a_multimodal_checkpoint():
    text = SIZES | {"vocab_size": 257, "head_dim": 8, "num_key_value_heads": 1}
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model, tokenizer = saved(transformers.Gemma3ForConditionalGeneration(config), byte_tokenizer())
    loaded = effpath.load_model("hf:model")
    ((x, _, _),) = effpath.load_data("hi", loaded)
    torch.testing.assert_close(loaded.scores(x), model(**tokenizer("hi", return_tensors="pt")).logits)


@pytest.mark.parametrize("kind", ["CAUSAL_LM", "SEQ_CLS"])
def test_a_lora_adapter_is_merged_into_its_base(kind):
    peft, (_, tokenizer) = pytest.importorskip("peft"), llama()
    auto = (
        transformers.AutoModelForCausalLM
        if kind == "CAUSAL_LM"
        else transformers.AutoModelForSequenceClassification
    )
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, task_type=kind)
    tuned = peft.get_peft_model(auto.from_pretrained("model", num_labels=3), config).eval()
    tuned.save_pretrained("adapter")
    for loaded in (effpath.load_model("hf:adapter"), effpath.load_model(tuned)):
        ((x, _, _),) = effpath.load_data("a M", loaded)
        expected = tuned(**tokenizer("a M", return_tensors="pt")).logits
        torch.testing.assert_close(loaded.scores(x), expected, atol=1e-4, rtol=1e-4)


def test_a_model_is_loaded_in_the_type_that_is_asked_for():
    model, tokenizer = llama()
    saved(model.bfloat16(), tokenizer)
    types = [effpath.load_model("hf:model", dtype=each).module.dtype for each in (None, "auto", "float16")]
    assert types == [torch.float32, torch.bfloat16, torch.float16]
