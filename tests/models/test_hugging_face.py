"""Small Hugging Face models, built from their configurations."""

import numpy as np
import pytest
import torch

import effpath
from tests.helpers import assert_same_synapses, lively, weighted_synapses

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
EXTRAS = {
    "bert": {"intermediate_size": 24},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 2},
    "llama": {"intermediate_size": 24, "num_key_value_heads": 2},
}
LENGTHS = [7, 3, 5]


def build(family, attention, kind="AutoModelForSequenceClassification"):
    torch.manual_seed(0)
    settings = SIZES | EXTRAS[family] | {"pad_token_id": 0, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **settings)
    return lively(getattr(transformers, kind).from_config(config, attn_implementation=attention)).double()


def sentences():
    mask = (torch.arange(7) < torch.tensor(LENGTHS)[:, None]).long()
    return {"input_ids": torch.randint(3, 50, (3, 7)) * mask, "attention_mask": mask}


@pytest.mark.parametrize("family", EXTRAS)
def test_fused_and_eager_attention_agree(family):
    x = sentences()
    fused, eager = (effpath.extract(build(family, each), x, theta=0.9) for each in ("sdpa", "eager"))
    assert weighted_synapses(fused) == weighted_synapses(eager)
    assert any(path.input_map().nonzero()[0].size > 1 for path in fused), "no path goes through attention"


@pytest.mark.parametrize("family", EXTRAS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_changes_nothing(family, attention):
    model, x = build(family, attention), sentences()
    for i, (path, length) in enumerate(zip(effpath.extract(model, x, theta=0.9), LENGTHS)):
        (alone,) = effpath.extract(model, {k: each[i : i + 1, :length] for k, each in x.items()}, theta=0.9)
        assert weighted_synapses([alone]) == weighted_synapses([path])
        assert path.jaccard(alone, unit="weight") == 1
        assert path.input_map()[:length].any() and not path.input_map()[length:].any()


def test_a_token_position_of_a_language_model():
    model, ids = build("gpt2", "sdpa", "AutoModelForCausalLM"), torch.randint(3, 50, (2, 6))
    paths = effpath.extract(model, ids, scores=lambda out: out.logits[:, 3], theta=0.9)
    prefixes = effpath.extract(model, ids[:, :4], scores=lambda out: out.logits[:, -1], theta=0.9)
    assert_same_synapses(paths, prefixes)
    np.testing.assert_allclose(paths.logits, model(ids).logits[:, 3].amax(1).detach())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_layers_name_their_axes_and_say_which_a_path_can_enter(attention):
    layers = effpath.extract(build("bert", attention), sentences())[0].layer_table
    heads = next(layer for layer in layers if layer.kind in ("attention", "mix"))
    assert dict(zip(heads.axes, heads.output.shape)) == {"head": 4, "position": 7, "channel": 4}
    own = "bert.encoder.layer.0.attention.self"
    assert layers.named(f"{own}.value").axes == ("position", "channel")
    assert f"{own}.value" in layers.enterable and f"{own}.query" not in layers.enterable
