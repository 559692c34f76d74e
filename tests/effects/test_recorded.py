"""Circuits from recordings equal those from the running model, or are refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import effpath
from tests.effects.models import convnet, images, tokens, transformer
from tests.helpers import Lambda


def recorded(model, batches, loss, file=None):
    with effpath.record(model, file, gradients=loss is not None) as run:
        for x, labels in batches:
            output = model(x)
            if loss is not None:
                loss(output, labels).backward()
            run.annotate(labels=labels)
    return run


@pytest.mark.parametrize("kind", ["convnet", "fused", "matmul"])
def test_a_training_loss_gives_each_labels_circuit(kind, tmp_path):
    model, make = (convnet(), images) if kind == "convnet" else (transformer(kind), tokens)
    batches = [(make(size), torch.randint(4, (size,))) for size in (3, 2)]
    others = [(make(len(x)), labels) for x, labels in batches]
    recorded(model, batches, F.cross_entropy, tmp_path / "run.h5").close()
    with effpath.load(tmp_path / "run.h5") as run:
        for name, offline, live in (
            ("reference", run, batches),
            ("baseline", recorded(model, others, None), others),
        ):
            found = effpath.circuits(run, target="label", **{name: offline})
            expected = effpath.circuits(model, batches, target="label", **{name: live})
            np.testing.assert_allclose(found.array, expected.array, atol=1e-10)
            assert found[4].nodes == expected[4].nodes and found[4].key == expected[4].key
            assert found.labels.tolist() == expected.labels.tolist()


def test_a_logit_at_one_token_and_chosen_layers():
    net, x = transformer(), tokens()
    model = Lambda(lambda m, ids: m.net.head(m.net.blocks(m.net.embed(ids))), net=net)
    options = {"scores": lambda out: out[:, -1], "target": 2, "against": None, "layers": "*.mlp.1"}
    run = recorded(model, [(x, None)], lambda out, _: -3 * out[:, -1, 2].sum())
    found, expected = effpath.circuits(run, **options), effpath.circuits(model, x, **options)
    assert found.layers == expected.layers
    np.testing.assert_allclose(found.array, expected.array, atol=1e-10)
    with pytest.raises(effpath.NotRecordedError, match="other tokens"):
        effpath.circuits(recorded(model, [(x, None)], lambda out, _: out[:, :, 2].sum()), **options)


def test_what_a_recording_cannot_give_is_refused():
    model, batches = convnet(), [(images(), torch.tensor([0, 1, 2]))]
    run = recorded(model, batches, F.cross_entropy)
    with pytest.raises(effpath.NotRecordedError, match="something else for sample 1"):
        effpath.circuits(run, target=0)
    with pytest.raises(effpath.NotRecordedError, match="need the model"):
        effpath.circuits(run, target="label", edges=True)
    with pytest.raises(effpath.NotRecordedError, match="gradients=True"):
        effpath.circuits(recorded(model, batches, None))
