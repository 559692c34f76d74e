"""Speech, detection, translation and language models, tiny and random, through record, extract and circuits."""

import numpy as np
import pytest
import torch

import effpath
from tests.helpers import weighted_synapses

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*negative logit")

BOTH_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
ONE_SIDE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokens():
    return torch.randint(3, 20, (2, 4))


def whisper():
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=20, num_mel_bins=6, d_model=16, max_source_positions=5, init_std=0.5, **BOTH_SIDES, **ids
    )
    x = {"input_features": torch.randn(2, 6, 10).double(), "decoder_input_ids": tokens()}
    return transformers.WhisperForConditionalGeneration(config), x


def wav2vec2():
    front = {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (3, 2)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=8, **ONE_SIDE, **front, **positions)
    return transformers.Wav2Vec2ForCTC(config), {"input_values": torch.randn(2, 60).double()}


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=3, num_labels=4, init_std=0.5, **BOTH_SIDES
    )
    return transformers.DetrForObjectDetection(config), {"pixel_values": torch.randn(2, 3, 24, 24).double()}


def t5():
    config = transformers.T5Config(vocab_size=20, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config), {
        "input_ids": tokens(),
        "decoder_input_ids": tokens(),
    }


def llama():
    config = transformers.LlamaConfig(vocab_size=20, num_key_value_heads=1, initializer_range=0.5, **ONE_SIDE)
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens()}


def mixtral():
    config = transformers.MixtralConfig(
        vocab_size=20, num_key_value_heads=1, num_local_experts=4, initializer_range=0.5, **ONE_SIDE
    )
    return transformers.MixtralForCausalLM(config), {"input_ids": tokens()}


def last(output):
    return output.logits[:, -1]


@pytest.mark.parametrize("family", [whisper, wav2vec2, detr, t5, llama, mixtral])
def test_record_extract_and_circuits(family):
    model, x = family()
    model = model.eval() if family is mixtral else model.eval().double()  # grouped products have no doubles
    assert not effpath.unsupported_ops(model, x, scores=last)

    paths = effpath.extract(model, x, scores=last, theta=0.9)
    assert weighted_synapses(paths) == weighted_synapses(
        effpath.extract(model, x, scores=last, theta=0.9, batch_size=1)
    )
    np.testing.assert_allclose(paths.logits, last(model(**x)).amax(1).detach(), rtol=1e-5)
    assert all(path.input_map().any() for path in paths)

    with effpath.record(model, gradients=True, paths=True, scores=last, theta=0.9) as run:
        last(model(**x)).sum().backward()
    assert run.samples == 2 and weighted_synapses(run.paths) == weighted_synapses(paths)
    head = next(
        name for name in paths[0].weighted_layers if name.endswith(("head", "proj_out", "classifier"))
    )
    torch.testing.assert_close(run[head].grad_parameters["weight"], model.get_submodule(head).weight.grad)

    together, apart = (effpath.circuits(model, x, scores=last, batch_size=size) for size in (2, 1))
    for circuit, alone in zip(together, apart):
        assert np.abs(circuit.heads()).sum() > 0
        np.testing.assert_allclose(circuit.heads(), alone.heads(), rtol=1e-3, atol=1e-6)
