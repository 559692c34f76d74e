"""Submodules that are called without the model's own ``forward``, as ``generate()`` and adapters do."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import effpath
from tests.helpers import Lambda, assert_same_synapses, has_hooks


def autoencoder():
    encoder = Lambda(lambda m, x: m.fc(x).relu(), fc=nn.Linear(4, 6))
    return Lambda(lambda m, x: m.decoder(m.encoder(x)), encoder=encoder, decoder=nn.Linear(6, 3))


def test_a_part_is_a_batch_with_the_models_names_and_gradients(tmp_path):
    model, x = autoencoder(), torch.randn(5, 4)
    with effpath.record(model, tmp_path / "run.h5", gradients=True) as run:
        model.encoder(x).square().sum().backward()
        run.annotate(labels=range(5))
    for each in (run, effpath.load(tmp_path / "run.h5")):
        assert each.names == ["encoder", "encoder.fc", "encoder.relu"] and each.batches[0].part == "encoder"
        assert each.samples == 5 and each.labels.tolist() == [0, 1, 2, 3, 4]
        assert each["encoder.fc"][2].output.equal(model.encoder.fc(x)[2])
        assert_close(each["encoder.relu"].grad_output, 2 * model.encoder(x))
        with pytest.raises(effpath.NotRecordedError, match="only calls of parts"):
            effpath.extract(each)


def test_a_part_does_not_disturb_the_models_samples():
    model, x = autoencoder(), torch.randn(5, 4)
    model.loss = nn.CrossEntropyLoss()
    with effpath.record(model, paths=True, gradients=True, against="rest") as run:
        out = model(x)
        model.decoder(torch.ones(2, 6))
        model.loss(out, torch.zeros(5, dtype=torch.long)).backward()
        run.annotate(labels=[0] * 5)
        assert run["decoder"].live_output is out
    assert [batch.part for batch in run.batches] == [None, "decoder", "loss"]
    assert run.samples == 5 and run["decoder"].output.equal(out)
    assert run.batches[1].names == ["decoder"] and run.batches[1]["decoder"].input.equal(torch.ones(2, 6))
    assert run["loss"].grad_input[0].equal(run["decoder"].grad_output)
    assert run.paths == effpath.extract(run, against="rest") and run.paths.labels.tolist() == [0] * 5


def test_calling_forward_records_each_layer_and_says_why_there_are_no_paths():
    model, x = autoencoder(), torch.randn(5, 4)
    with effpath.record(model, paths=True) as run:
        out = model.forward(x)
    assert run.samples == 5 and run["encoder"].input.equal(x) and run["decoder"].output.equal(out)
    with pytest.raises(effpath.NotRecordedError, match=r"not model.forward\(x\)"):
        run.paths  # noqa: B018


def test_parts_without_a_chosen_layer_and_effpaths_own_passes_make_no_batch():
    model, x = autoencoder(), torch.randn(5, 4)
    with effpath.record(model, layers="decoder") as run:
        hidden = model.encoder(x)
        effpath.extract(model.decoder, hidden, against="rest")
        model(x)
    assert len(run.batches) == 1


def test_a_network_that_the_model_only_wraps_stands_for_it():
    inner, x = autoencoder(), torch.randn(5, 4)
    adapter = Lambda(lambda m, x: m.base.forward(x), base=Lambda(lambda m, x: m.model(x), model=inner))
    with effpath.record(adapter, paths=True, against="rest") as run:
        adapter(x)
        inner(x)
    assert run.samples == 10 and run["base.model.decoder"].output.equal(inner(x).repeat(2, 1))
    assert_same_synapses(run.paths[5:], effpath.extract(inner, x, against="rest"))
    assert run.paths == effpath.extract(run, against="rest")


def test_an_intervention_reaches_a_part():
    model, x = autoencoder(), torch.randn(5, 4)
    with effpath.intervene(model, "encoder.fc", output=torch.neg):
        found = model.encoder(x)
    assert found.equal(model.encoder.fc(x).neg().relu())


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_part_that_fails_leaves_nothing_behind(fault):
    def fail(*_):
        raise fault

    model, x = autoencoder(), torch.randn(5, 4)
    model.broken = Lambda(fail)
    with effpath.record(model) as run:
        with pytest.raises(fault):
            model.broken(x)
        model.encoder(x)
    assert [batch.part for batch in run.batches] == ["encoder"] and not has_hooks(model)


def test_generate_records_the_encoder_and_each_step():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    tokens = torch.randint(2, 20, (2, 5))
    options = {
        "min_new_tokens": 3,
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.eval().generate(tokens, **options)
    with effpath.record(model) as run:
        assert model.generate(tokens, **options).sequences.equal(expected.sequences)
    assert [(batch.part, batch.samples) for batch in run.batches] == [("encoder", 2), *[(None, 2)] * 3]
    assert_close(run["encoder.final_layer_norm"].output, model.encoder(tokens).last_hidden_state)
    assert_close(run["lm_head"].output[:, -1], torch.cat(expected.logits))


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_a_path_for_each_new_token(beams, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, pad_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(1, 20, (2, 5))
    question = {"task": "next-token", "against": "rest"}
    with effpath.record(model, tmp_path / "run.h5", paths=True, **question) as run:
        text = model.generate(tokens, max_new_tokens=3, num_beams=beams)
    assert text.equal(model.generate(tokens, max_new_tokens=3, num_beams=beams))
    assert len(run.paths) == run.samples == 3 * 2 * beams and run.paths == effpath.extract(run, **question)
    if beams == 1:
        assert [path.target for path in run.paths] == text[:, 5:].T.flatten().tolist()
