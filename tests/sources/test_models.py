import argparse
import os
import sys
from collections import defaultdict, deque
from datetime import UTC, datetime, timedelta
from functools import partial, wraps
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from effpath.core.messages import InputError
from effpath.sources.models import load_model
from effpath.sources.models.names import read_names

SOURCE = """
from torch import nn
from widths import HIDDEN

def build():
    return nn.Sequential(nn.Linear(4, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 3))

def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model

def not_a_model():
    return {}
"""


@pytest.fixture
def state():
    Path("nets").mkdir()
    Path("nets/net.py").write_text(SOURCE)
    Path("nets/widths.py").write_text("HIDDEN = 5")
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3)).state_dict()


@pytest.fixture
def photo():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (250, 300, 3), dtype=np.uint8))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def doubled(state):
    return {key: value * 2 for key, value in state.items()}


CHECKPOINTS = {
    "plain": lambda state: state,
    "data parallel": lambda state: prefixed("module.", state),
    "compiled": lambda state: prefixed("module._orig_mod.", state),
    "wrapped": lambda state: {
        "optimizer": {"state": {0: {"step": torch.ones(())}}},
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.9),
        "net": prefixed("module.", state),
    },
    "plain values": lambda state: {
        "model": state,
        "numpy": [
            np.int32(3),
            np.bool_(True),
            np.str_("a"),
            np.arange(3.0),
            np.random.RandomState(0).get_state(),
        ],
        "places": {Path("runs"): PureWindowsPath("C:/runs")},
        "when": (datetime.now(UTC), timedelta(1), range(3), {1, 2}),
        "history": defaultdict(list, loss=deque([0.5, 0.25], 2)),
    },
    "lightning with settings": lambda state: {
        "state_dict": prefixed("model.", state),
        "hyper_parameters": SimpleNamespace(data=Path("data")),
    },
    "lightning": lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(3)}},
    "beside an average": lambda state: {"model_ema": doubled(state), "model": state},
}


@pytest.mark.parametrize("kind", [*CHECKPOINTS, "safetensors"])
def test_checkpoints_give_the_saved_weights(state, kind):
    if kind == "safetensors":
        safetensors.torch.save_file(prefixed("module.", state), file := Path("w.SafeTensors"))
    else:
        torch.save(CHECKPOINTS[kind](state), file := Path("w.pt"))
    with torch.serialization.safe_globals([defaultdict]):  # as torch.distributed has it
        module = load_model("nets/net.py:build", weights=file).module
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert not module.training


def test_tied_weights_are_saved_once(state):
    saved = load_model("nets/net.py:tied").module
    safetensors.torch.save_model(saved, "w.safetensors")
    loaded = load_model("nets/net.py:tied", weights=Path("w.safetensors")).module
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())


def test_a_module_in_the_current_folder_and_a_warning_without_weights(state, monkeypatch):
    monkeypatch.chdir("nets")
    with pytest.warns(UserWarning, match="weights are random"):
        assert len(load_model("net:build").module) == 4


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_code_in_a_checkpoint_is_not_run(state):
    torch.save({"model": state, "extra": MakesAFolder()}, "w.pt")
    with pytest.raises(InputError, match=r"pickled \w+.mkdir.*state_dict"):
        load_model("nets/net.py:build", weights=Path("w.pt"))
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if k != "3.bias"}, "lacks '3.bias'"),
        (lambda state: state | {"4.bias": torch.ones(1)}, "the model has no '4.bias'"),
        (lambda state: state | {"3.bias": torch.ones(7)}, "size mismatch for 3.bias"),
        (lambda state: {"epoch": 3}, "holds no state dict"),
        (lambda state: nn.Linear(1, 1), "pickled torch.nn.modules.linear.Linear"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(state, change, message):
    torch.save(change(state), "w.pt")
    with pytest.raises(InputError, match=message):
        load_model("nets/net.py:build", weights=Path("w.pt"))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet18", {}, "timm:NAME"),
        ("missing.py:build", {}, "no file missing.py"),
        ("no_such_package.net:build", {}, "No module named 'no_such_package'"),
        ("nets/net.py:biuld", {}, "It defines 'build', 'tied'"),
        ("nets/net.py:not_a_model", {}, "returned a dict"),
        ("torch.nn:Linear", {}, "takes no arguments"),
        ("nets/net.py:build", {"weights": Path("nets/widths.py")}, "is not a checkpoint"),
        ("nets/net.py:build", {"device": "cuda:99"}, 'device="cpu"'),
        ("nets/net.py:build", {"preprocess": "net:build", "mean": (1.0,)}, "one or the others"),
    ],
)
def test_mistakes_name_their_cause(state, model, options, message):
    with pytest.raises(InputError, match=message):
        load_model(model, **options)


@pytest.mark.parametrize(("prefix", "package"), [("timm",) * 2, ("torchvision",) * 2, ("hf", "transformers")])
def test_a_missing_library_is_named_with_its_install_command(monkeypatch, prefix, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install {package}$"):
        load_model(f"{prefix}:anything")


def test_torchvision_by_name(monkeypatch, photo):
    models = pytest.importorskip("torchvision.models")
    published, expected = models.SqueezeNet1_1_Weights.DEFAULT, models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", "cache")  # with the file in its cache, torchvision downloads nothing
    Path("cache/hub/checkpoints").mkdir(parents=True)
    torch.save(expected.state_dict(), f"cache/hub/checkpoints/{Path(published.url).name}")
    found = load_model("torchvision:squeezenet1_1")
    assert torch.equal(found(found.preprocessing(photo)[None]), expected(published.transforms()(photo)[None]))
    assert found.class_names[309] == "bee"
    with pytest.raises(InputError, match="'resnet18'"):
        load_model("torchvision:resnet_18")


def test_a_fine_tuned_torchvision_model_gets_the_checkpoint_s_classes(photo):
    models = pytest.importorskip("torchvision.models")
    saved = models.squeezenet1_1(num_classes=2)
    torch.save(saved.state_dict(), "w.pt")
    found = load_model("torchvision:squeezenet1_1", weights=Path("w.pt"), resize=(40, 50))
    torch.testing.assert_close(found.module.state_dict(), saved.state_dict())
    assert found.class_names is None
    white = found.preprocessing(Image.new("L", (9, 9), 255))
    assert white.shape == (3, 40, 50)
    assert white[:, 0, 0].tolist() == pytest.approx([0.515 / 0.229, 0.544 / 0.224, 0.594 / 0.225])


@pytest.mark.parametrize("heads", [True, False])
def test_a_fine_tuned_model_loads_whatever_became_of_its_auxiliary_heads(heads):
    saved = pytest.importorskip("torchvision.models").googlenet(aux_logits=heads, init_weights=False)
    saved.fc = nn.Linear(saved.fc.in_features, 3)
    torch.save(saved.state_dict(), "w.pt")
    found = load_model("torchvision:googlenet", weights=Path("w.pt"))
    torch.testing.assert_close(found.module.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_vision_transformer_gets_pictures_of_the_size_that_it_was_tuned_on(monkeypatch, photo):
    models = pytest.importorskip("torchvision.models")
    tiny = partial(
        models.VisionTransformer,
        image_size=224,
        patch_size=16,
        num_layers=1,
        num_heads=1,
        hidden_dim=4,
        mlp_dim=4,
    )
    monkeypatch.setitem(
        models._api.BUILTIN_MODELS, "vit_b_16", wraps(models.vit_b_16)(lambda **given: tiny(**given))
    )
    torch.save(tiny(image_size=64, num_classes=3).state_dict(), "w.pt")
    found = load_model("torchvision:vit_b_16", weights=Path("w.pt"))
    x = found.preprocessing(photo)[None]
    assert (x.shape, found(x).shape) == ((1, 3, 64, 64), (1, 3))


@pytest.mark.parametrize(
    "content",
    [
        "cat\r\n\r\nsea lion\r\n",
        "0 cat\n1 sea lion",
        "1,sea lion\n0,cat",
        '["cat", "sea lion"]',
        '{"1": "sea lion", "0": "cat"}',
        '{"sea lion": 2, "cat": 1}',
        '{"id2label": {"0": "cat", "1": "sea lion"}}',
        "{0: 'cat',\n 1: 'sea lion'}",
        '{"0": ["n02121620", "cat"], "1": ["n02077923", "sea lion"]}',
        "n02121620 cat\nn02077923 sea lion",
    ],
)
def test_class_names_in_every_usual_form(content):
    Path("names").write_text(content)
    ids = ("n02121620", "n02077923") if "n02" in content else None
    assert read_names(Path("names")) == (("cat", "sea lion"), ids)


@pytest.mark.parametrize(
    "names", [("0 stars", "1 star", "2 stars"), ("0", "1"), ("0.5", "1.5"), ("[a]", "[b]")]
)
def test_names_that_only_look_like_such_a_form_stay_whole(names):
    Path("names").write_text("\n".join(names))
    assert read_names(Path("names"))[0] == names


@pytest.mark.parametrize(
    ("name", "content"), [("n.json", "cat\ndog"), ("n.txt", '```json\n["a"]\n```'), ("n.txt", '[\n"a",\n"b"')]
)
def test_json_that_does_not_parse_is_not_read_by_lines(name, content):
    Path(name).write_text(content)
    with pytest.raises(InputError, match="does not parse"):
        read_names(name)


@pytest.mark.slow
def test_timm_by_name_and_fine_tuned(photo):
    import timm

    found = load_model("timm:resnet18.a1_in1k")
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(expected))
    assert torch.equal(found(found.preprocessing(photo)[None]), expected(transform(photo)[None]))
    assert (found.class_names[309], found.class_ids[309]) == ("bee", "n02206856")

    expected.reset_classifier(2)
    torch.save({"state_dict": expected.state_dict()}, "w.pt")
    tuned = load_model("timm:resnet18", weights=Path("w.pt"))
    assert torch.equal(tuned.module.fc.weight, expected.fc.weight)
    assert tuned.class_names is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        ("image-classification", "microsoft/resnet-50"),
    ],
)
def test_hugging_face_agrees_with_its_pipeline(task, name, photo):
    import transformers

    text = task.startswith("text")
    samples = [("A dull film.",), ("Warm, funny and far too short.",)] if text else [photo]
    expected = transformers.pipeline(task, model=name, device="cpu")(samples[0][0] if text else photo)[0]
    found = load_model(f"hf:{name}")
    scores = found(found.preprocessing.stack([found.preprocessing(sample) for sample in samples])).logits[0]
    assert found.class_names[scores.argmax()] == expected["label"]
    assert scores.softmax(0).max().item() == pytest.approx(expected["score"], abs=1e-4)


@pytest.mark.slow
def test_a_hugging_face_model_without_a_classifier_is_refused():
    import transformers

    transformers.DistilBertConfig(architectures=["DistilBertForMaskedLM"]).save_pretrained("base")
    with pytest.raises(InputError, match="is a DistilBertForMaskedLM, not a text or image classifier"):
        load_model("hf:base")
