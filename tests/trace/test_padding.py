"""Padding changes nothing, however its mask is passed and whatever the model does to its tokens."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import effpath

SIZES = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
BOTH = pytest.mark.parametrize("explain", [effpath.extract, effpath.circuits], ids=["extract", "circuits"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def language_model(family="llama", **more):
    config = transformers.AutoConfig.for_model(family, **SIZES, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def t5(**more):
    config = transformers.T5Config(
        vocab_size=30, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, **more
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def padded(tensor, count=9):
    return nn.functional.pad(tensor, (0, count))


def last(output):
    return output.logits[:, -1].detach()


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.head, self.batch_first = nn.Embedding(30, 16), nn.Linear(16, 3), batch_first
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first)

    def forward(self, ids, src_key_padding_mask):
        words = self.embed(ids if self.batch_first else ids.T)
        return self.head(self.layer(words, None, src_key_padding_mask).select(int(self.batch_first), 0))


class Prompted(nn.Module):
    """Puts three learned tokens first."""

    def __init__(self):
        super().__init__()
        self.inner, self.prompt = language_model(), nn.Parameter(torch.randn(1, 3, 16))

    def forward(self, input_ids, attention_mask):
        words = self.inner.model.embed_tokens(input_ids)
        return self.inner(
            inputs_embeds=torch.cat([self.prompt.expand(len(words), -1, -1), words], 1),
            attention_mask=nn.functional.pad(attention_mask, (3, 0), value=1),
        )


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.head = nn.Embedding(30, 8), nn.Conv1d(8, 8, 3, stride=2), nn.Linear(8, 3)

    def forward(self, ids, attention_mask):
        return self.head(self.conv(self.embed(ids).transpose(1, 2))[..., :2].relu().sum(2))


def classifier(family, **more):
    config = transformers.AutoConfig.for_model(family, **SIZES, **more)
    return transformers.AutoModelForSequenceClassification.from_config(config)


MODELS = {
    "bert": lambda: classifier("bert"),
    "longformer": lambda: classifier("longformer", attention_window=4),
    "torch": lambda: Encoder(True),
    "time first": lambda: Encoder(False),
    "convolution": Convolving,
    "soft prompt": Prompted,
    "eager": lambda: language_model(attn_implementation="eager", num_key_value_heads=1),
    "experts": lambda: language_model("mixtral", num_local_experts=3, num_key_value_heads=2),
    "eager experts": lambda: language_model(
        "mixtral", num_local_experts=3, num_key_value_heads=2, experts_implementation="eager"
    ),
    "mamba": lambda: language_model("mamba", state_size=4),
}


@pytest.mark.filterwarnings("error:effpath cannot tell")
@pytest.mark.parametrize("kind", MODELS)
def test_padding_a_reference_changes_no_effect(kind):
    model, ids = MODELS[kind]().eval(), torch.randint(3, 30, (3, 6))
    task = "classification" if kind in list(MODELS)[:5] else "next-token"

    def given(ids):
        mask = ids == 0 if isinstance(model, Encoder) else (ids > 0).long()
        return {"input_ids": ids, "attention_mask": mask} if kind == "mamba" else (ids, mask)

    expected, found = (
        effpath.circuits(model, given(ids), reference=given(each), edges=False, task=task).array
        for each in (ids, padded(ids))
    )
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_encoders_mask_stays_off_a_decoder_of_the_same_length(attention):
    model, ids = t5(attn_implementation=attention), torch.randint(3, 30, (2, 4))
    short = {"input_ids": ids[:, :2], "decoder_input_ids": ids}
    equal = short | {"input_ids": padded(ids[:, :2], 2), "attention_mask": padded(ids[:, :2] > 0, 2)}
    expected, found = (
        effpath.circuits(model, short, reference=each, edges=False, task="next-token").array
        for each in (short, equal)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


@BOTH
def test_each_side_of_an_encoder_decoder_has_its_own_last_token(explain):
    model, ids = t5(), torch.randint(3, 30, (3, 6))
    source, answer = (torch.arange(6) < torch.tensor(each)[:, None] for each in ([6, 4, 2], [3, 6, 5]))
    x = {"input_ids": ids * source, "attention_mask": source.long(), "decoder_input_ids": ids.flip(1)}
    assert [each.position for each in explain(model, x, task="next-token")] == [5, 5, 5]
    x["decoder_attention_mask"] = answer.long()
    found, logits = explain(model, x, task="next-token", target=7, against=8), model(**x).logits.detach()
    assert [each.position for each in found] == [2, 5, 4]
    np.testing.assert_allclose(
        found.scores, (logits[..., 7] - logits[..., 8])[range(3), [2, 5, 4]], atol=1e-4
    )


def test_a_mask_counts_by_position_and_in_a_recording():
    model, ids = language_model(use_cache=False), padded(torch.randint(3, 30, (2, 6)))
    with effpath.record(model) as run:
        model(ids, (ids > 0).long())
    for source in ((model, (ids, (ids > 0).long())), (run,)):
        assert effpath.extract(*source, task="next-token").positions.tolist() == [5, 5]


@BOTH
def test_the_next_token_follows_the_last_real_one_behind_a_soft_prompt(explain):
    model, mask = Prompted(), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    ids = torch.randint(3, 30, (2, 5)) * mask
    found, alone = (
        explain(model, (ids, mask), task="next-token", target=7, against=8),
        last(model(ids[1:, :3], mask[1:, :3])),
    )
    assert [each.position for each in found] == [7, 5]
    assert found[1].score == pytest.approx((alone[0, 7] - alone[0, 8]).item(), abs=1e-4)


@pytest.mark.parametrize("cache", [False, True])
def test_paths_from_generate_know_their_positions(cache):
    model, x = language_model(), torch.randint(3, 30, (1, 5))
    with effpath.record(model, layers=[], paths=True, task="next-token", against="rest") as run:
        model.generate(
            x, attention_mask=torch.ones_like(x), max_new_tokens=3, min_new_tokens=3, use_cache=cache
        )
    assert [path.position for path in run.paths] == [4, 5, 6]


@BOTH
def test_left_padding_that_shifts_learned_positions_gets_a_warning(explain):
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    x, model = {"input_ids": torch.randint(3, 30, (2, 5)), "attention_mask": mask}, language_model("gpt2")
    with pytest.warns(UserWarning, match="Padding on the left"):
        explain(model, x, task="next-token", against="rest")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Padding on the left")
        explain(model, x | {"position_ids": (mask.cumsum(1) - 1).clamp(0)}, task="next-token", against="rest")
        explain(language_model(), x, task="next-token", against="rest")


def test_a_mask_of_unknown_meaning_gets_a_warning():
    class Unclear(Encoder):
        def forward(self, ids, mask):
            return super().forward(ids, mask)

    ids = padded(torch.randint(3, 30, (3, 6)))
    with pytest.warns(UserWarning, match="cannot tell which tokens 'mask' marks"):
        effpath.circuits(Unclear(True), (ids, ids == 0), reference=(ids, ids == 0))


def test_what_ends_at_a_decoders_tokens_is_not_on_the_sources_map():
    ids = torch.randint(3, 30, (2, 6))
    source = padded(ids[:, :3], 3)
    x = {"input_ids": source, "attention_mask": (source > 0).long(), "decoder_input_ids": ids}
    found = effpath.extract(t5(), x, task="next-token", against="rest", theta=0.9)[1].input_map()
    assert found[:3].sum() > 0 and found[3:].tolist() == [0, 0, 0]
