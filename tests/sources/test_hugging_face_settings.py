"""Tiny Hugging Face models, each with a setting that the commands have to obey."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import effpath
from effpath.sources.data import load_data
from effpath.sources.data.labels import find_class
from effpath.sources.models import load_model
from tests.cli.running import invoke, refusal, run

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "ann", "##a", "rome", "a", "b"]
TEXTS = ["good", "bad bad good bad good"]
TAGS = ["O", "B-PER", "B-LOC"]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
CONFIGS = {
    "Bert": SIZES,
    "Roberta": SIZES | {"pad_token_id": 0, "max_position_embeddings": 12},
    "FNet": SIZES | {"pad_token_id": 0},
    "XLNet": {"d_model": 8, "n_layer": 1, "n_head": 1, "d_inner": 8},
    "GPT2": {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": None, "eos_token_id": None},
}


def saved(family="Bert", head="ForSequenceClassification", side="right", **settings):
    Path("model").mkdir()
    Path("model/vocab.txt").write_text("\n".join(WORDS))
    tokenizer = transformers.BertTokenizer.from_pretrained("model", padding_side=side)
    settings = CONFIGS[family] | {"vocab_size": len(WORDS), "initializer_range": 0.5} | settings
    model = getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**settings)).eval()
    tokenizer.save_pretrained("model")
    model.save_pretrained("model")
    Path("texts.csv").write_text("\n".join(["text", *TEXTS]))
    return model, lambda text: tokenizer(text, return_tensors="pt")


@pytest.mark.parametrize(
    ("family", "side", "settings"),
    [
        ("Bert", "left", {}),
        ("XLNet", "left", {}),
        ("XLNet", "right", {}),
        ("GPT2", "left", {}),
        ("GPT2", "right", {"pad_token_id": 4}),
    ],
)
def test_a_text_is_scored_alike_whatever_shares_its_batch(family, side, settings):
    model, encoded = saved(family, side=side, **settings)
    found = load_model("hf:model")
    x = load_data(Path("texts.csv"), found).samples.whole().x
    torch.testing.assert_close(found.scores(x), torch.cat([model(**encoded(text)).logits for text in TEXTS]))
    assert list(filter(None, found.preprocessing.tokens(x)[0])) == ["[CLS]", "good", "[SEP]"]


@pytest.mark.parametrize(("family", "length"), [("Roberta", 11), ("XLNet", 32)])
def test_a_text_is_cut_to_what_the_model_takes(family, length):
    saved(family)
    found = load_model("hf:model")
    with pytest.warns(UserWarning, match="the end of a longer text is cut") if length < 32 else nullcontext():
        x = found.preprocessing.stack([found.preprocessing(("good " * 30,))])
    assert (x["input_ids"].shape, found.scores(x).shape) == ((1, length), (1, 2))


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"label2id": {"yes": 1, "no": 0}}, ("no", "yes")),
        ({"id2label": {1: "no", 2: "yes"}}, ("no", "yes")),
        ({"id2label": {0: "toxic"}}, ("not toxic", "toxic")),
    ],
)
def test_class_names_come_from_either_mapping(settings, names):
    saved()
    config = json.loads(Path("model/config.json").read_text())
    if len(settings.get("id2label", "ab")) == 1:
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**config | settings))
        model.save_pretrained("model")
    Path("model/config.json").write_text(json.dumps(config | settings))
    assert load_data(Path("texts.csv"), load_model("hf:model")).class_names == names


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"do_normalize": False}),
        ("ViT", {"do_rescale": False, "image_mean": [1, 2, 3]}),
        ("MobileViT", {}),
    ],
)
def test_resizing_keeps_a_processor_s_own_scaling_and_colour_order(kind, settings):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    (processor := getattr(transformers, f"{kind}ImageProcessor")(**settings)).save_pretrained("model")
    picture = Image.new("RGB", (40, 40), (200, 90, 10))
    preprocessing = load_model("hf:model", resize=(8, 8)).preprocessing
    x, expected = preprocessing(picture), processor(picture, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(x[:, 0, 0], expected[0, :, 99, 99].float(), rtol=1e-3, atol=1e-3)
    assert preprocessing.thumbnails(x[None])[0, 0, 0].tolist() == [200, 90, 10]


@pytest.mark.parametrize(
    ("problem_type", "outputs", "task"),
    [
        ("regression", 1, "regression"),
        (None, 1, "regression"),
        ("multi_label_classification", 4, "multi-label"),
    ],
)
def test_a_model_s_problem_type_is_its_task(problem_type, outputs, task):
    model, encoded = saved(problem_type=problem_type, num_labels=outputs)
    assert f"task is {task}" in invoke("extract --model hf:model --data texts.csv -o p.h5").stderr
    logits = torch.cat([model(**encoded(text)).logits for text in TEXTS]).detach()
    expected = logits.flatten() if task == "regression" else logits[logits > 0]
    assert effpath.load("p.h5").logits == pytest.approx(expected.numpy(), abs=1e-4)
    assert run("extract --model hf:model --data texts.csv --task classification -o c.h5")["paths"] == 2


def test_a_number_is_first_of_all_a_class_s_name():
    names = tuple("12345")
    with pytest.warns(UserWarning, match="write '#1'"):
        assert find_class("1", names) == 0
    assert [find_class(each, names) for each in ("#1", 1, "5", "0")] == [1, 1, 4, 0]


def test_weights_that_save_pretrained_wrote_fit_their_own_model():
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8)
    transformers.ViTForImageClassification(config).save_pretrained("model")
    (tuned := transformers.ViTForImageClassification(config)).save_pretrained("tuned")
    for weights in ("tuned/model.safetensors", "tuned"):
        with pytest.warns(UserWarning, match="no image processor"):
            found = load_model("hf:model", weights=weights)
        torch.testing.assert_close(found.module.state_dict(), tuned.state_dict())


def test_a_tagger_whose_scores_change_with_padding_gets_a_warning():
    saved("FNet", "ForTokenClassification")
    with pytest.warns(UserWarning, match="padding changes"):
        load_model("hf:model")


def test_a_tag_falls_on_a_word_s_space_where_that_is_a_token():
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "▁", "▁in", "Oslo"]
    tokenizer = transformers.DebertaV2Tokenizer(vocab=[(token, -1.0) for token in tokens], unk_id=3)
    config = transformers.BertConfig(**SIZES, vocab_size=8, id2label={0: "O", 1: "B-LOC"})
    found = load_model(transformers.BertForTokenClassification(config), tokenizer=tokenizer)
    owners = tokenizer(["in", "Oslo"], is_split_into_words=True).word_ids()
    ((_, labels, _),) = load_data({"text": ["in Oslo"], "tags": [["O", "B-LOC"]]}, found)
    assert (labels[0] >= 0).nonzero()[:, 0].tolist() == [owners.index(0), owners.index(1)]


TAGGED = {
    "t.conll": "-DOCSTART- -X- O\n\nAnna NNP B-PER\ngood JJ O\n\n\nRome NNP B-LOC\n",
    "t.tsv": "Anna\tB-PER\r\ngood\tO\r\n\r\nRome\tb-loc",
    "t.jsonl": '{"tokens": ["Anna", "good"], "pos_tags": [7, 7], "ner_tags": [1, 0]}\n'
    '{"tokens": ["Rome", " "], "pos_tags": [7, 7], "ner_tags": [2, -100]}',
    "lists.csv": "tokens,tags\n\"['Anna', 'good']\",['B-PER' 'O']\n['Rome'],['B-LOC']",
    "spaced.tsv": "text\tlabels\nAnna good\tB-PER O\nRome\tB-LOC",
}


def test_tags_in_every_usual_file_fall_on_each_word_s_first_token():
    saved(head="ForTokenClassification", side="left", id2label=dict(enumerate(TAGS)))
    found = load_model("hf:model")
    for name, content in TAGGED.items():
        Path(name).write_text(content)
        batch = load_data(Path(name), found).samples.whole()
        assert batch.x["input_ids"].tolist() == [[2, 7, 8, 5, 3], [2, 9, 3, 0, 0]], name
        assert batch.labels.tolist() == [[-100, 1, -100, 0, -100], [-100, 2, -100, -100, -100]], name
    Path("bad.csv").write_text("text,tags\ngood,O\nAnna good,B-PER")
    assert "line 3 has 2 words and 1 tags" in refusal("extract --model hf:model --data bad.csv -o p.h5")


def test_a_tagger_gets_a_path_for_each_word_and_class_paths_by_tag():
    model, encoded = saved(head="ForTokenClassification", id2label=dict(enumerate(TAGS)))
    logits = model(**encoded("Anna good Rome")).logits[0, [1, 3, 4]].detach()
    tags = logits.argmax(1).tolist()
    tags[0] = (tags[0] + 1) % 3
    Path("t.conll").write_text(
        "".join(f"{w} {TAGS[tag]}\n" for w, tag in zip(["Anna", "good", "Rome"], tags))
    )
    given = "--model hf:model --data t.conll"
    figures, paths = run(f"extract {given} --against rest -o p.h5"), effpath.load("p.h5")
    assert (figures["samples"], figures["accuracy"]) == (1, pytest.approx(2 / 3))
    assert (paths.positions.tolist(), paths.labels.tolist()) == ([1, 3, 4], tags)
    assert paths.logits == pytest.approx(logits.amax(1).numpy(), abs=1e-4)
    assert "--position" in refusal("export p.h5 -o g.csv")
    assert run("export p.h5 --position 3 -o g.csv")["edges"] == paths[1].to_networkx(level="channel").size()

    assert run(f"record {given} --paths --gradients -o run.h5")["accuracy"] == pytest.approx(2 / 3)
    for command in [f"profile {given} -o c.h5", "profile --data run.h5 -o c.h5", f"report {given} -o c.html"]:
        counted = {row["class"]: row["counted"] for row in run(f"{command} --force")["classes"]}
        assert counted == {tag: tags[1:].count(tag) for tag in tags}


def test_a_report_finds_the_circuits_of_texts_from_batches_of_several_lengths():
    saved()
    Path("t.csv").write_text("\n".join(["text", *TEXTS, "bad", "good bad", "rome"]))
    run("report --model hf:model --data t.csv --batch-size 2 -o r.html")
    assert Path("r_numbers/faithfulness.csv").exists()


def test_a_language_model_explains_its_next_token():
    model, encoded = saved("GPT2", "LMHeadModel")
    run("extract --model hf:model --data texts.csv --target good --against bad -o p.h5")
    logits = torch.stack([model(**encoded(text)).logits[0, -1] for text in TEXTS]).detach()
    np.testing.assert_allclose(effpath.load("p.h5").scores, logits[:, 5] - logits[:, 6], atol=1e-4)


@pytest.mark.slow
def test_a_pretrained_tagger():
    # The tags are model-labelled.
    Path("t.conll").write_text("Wolfgang B-PER\nlives O\nin O\nBerlin B-LOC\n")
    figures = run("extract --model hf:dslim/bert-base-NER --data t.conll --last-layers 2 -o p.h5")
    assert (figures["accuracy"], figures["paths"]) == (1, 4)
