"""Modules and samples that are passed from Python."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import effpath
from effpath.core.messages import InputError
from effpath.sources.data import memory

X = torch.arange(20.0).reshape(10, 2) / 8
Y = torch.arange(10) % 3
NAMES = ("3", "2", "1")
FRAME = pd.DataFrame(X.numpy(), columns=["x", "y"])
FORMS = {
    "tensors": lambda: (X, Y),
    "arrays": lambda: (X.double().numpy(), Y.numpy()),
    "one-hot": lambda: (X, torch.eye(3)[Y]),
    "names": lambda: (X, [NAMES[each] for each in Y]),
    "keywords": lambda: {"input": X, "labels": Y},
    "frame": lambda: FRAME.set_axis(["a", 7], axis=1).assign(label=[NAMES[each] for each in Y]),
    "frame and series": lambda: (FRAME, pd.Series(Y.numpy())),
    "one batch": lambda: [X, Y],
    "data set": lambda: TensorDataset(X, Y),
    "list of samples": lambda: list(zip(X, Y)),
    "loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=3),
    "generator": lambda: (({"input": x}, y) for x, y in zip(X.split(7), Y.split(7))),
}


def joined(data):
    xs, labels, _ = zip(*data)
    return torch.cat([x["input"] if isinstance(x, dict) else x for x in xs]), torch.cat(labels)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batches(form):
    data = effpath.load_data(
        FORMS[form](), effpath.load_model(nn.Linear(2, 3), class_names=NAMES), batch_size=4
    )
    assert (len(data), len(list(data)), data.class_names) == (3, 3, NAMES)
    torch.testing.assert_close(joined(data), (X, Y))
    assert "10 samples" in repr(data)


def test_functions_take_a_loaded_model_and_its_data():
    module = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 3))
    loaded, y = effpath.load_model(module), module.eval()(X).argmax(1)
    module.train()
    data = effpath.load_data((X, y), loaded, batch_size=4)
    assert effpath.load_model(loaded) is loaded and effpath.load_data(data, loaded) is data
    assert loaded.module is module and torch.equal(loaded(X), loaded(X))
    assert effpath.extract(loaded, X, against="rest").targets.tolist() == y.tolist()
    with pytest.warns(UserWarning, match="no correctly predicted"):
        assert (
            effpath.profile(loaded, data, against="rest").samples.tolist() == y.bincount(minlength=3).tolist()
        )
    assert all(each.training for each in module.modules())


def test_other_weights_and_types_go_to_a_copy():
    module, other = nn.Linear(2, 3), nn.Linear(2, 3)
    before = module.weight.clone()
    torch.save(other.state_dict(), "w.pt")
    loaded = effpath.load_model(module, weights="w.pt", dtype="float64")
    torch.testing.assert_close(loaded.module.weight, other.weight.double())
    torch.testing.assert_close(module.weight, before)
    assert effpath.load_data(X.numpy(), loaded).samples.whole().x.dtype == torch.float64
    assert (
        effpath.load_data(X, effpath.load_model(module, dtype="bfloat16")).samples.whole().x.dtype
        == torch.bfloat16
    )


def test_a_picture_is_the_same_from_a_file_and_from_pillow():
    pixels, turned = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save("a.png", exif=turned)
    loaded = effpath.load_model(nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten()), mean=0.5, std=[0.25] * 3)
    with Image.open("a.png") as image:
        for given in (
            "a.png",
            Path("a.png"),
            ["a.png"],
            image,
            [Image.fromarray(pixels)],
            pixels[None],
            pixels,
        ):
            ((x, labels, about),) = effpath.load_data(given, loaded)
            np.testing.assert_allclose(x[0].movedim(0, -1), (pixels / 255 - 0.5) / 0.25, atol=1e-6)
            assert labels is None and (about["thumbnails"][0] == pixels).all()


class Pair(nn.Linear):
    def forward(self, first, second, scale=1):
        return super().forward(first - second) * scale


def test_several_inputs_are_not_taken_for_labels():
    model = Pair(2, 3)
    for given, scale in [
        ((X, X.flip(0)), 1),
        (((X, X.flip(0)), Y), 1),
        (dict(first=X, second=X.flip(0), scale=2), 2),
    ]:
        ((x, _, _),) = effpath.load_data(given, model)
        torch.testing.assert_close(model(**x), model(X, X.flip(0), scale))


def test_a_loader_is_drawn_from_or_refused_when_it_is_too_large(monkeypatch):
    x = torch.arange(300.0)[:, None]
    loader = [(part, part[:, 0] // 100, {"ids": [f"n{int(each)}" for each in part]}) for part in x.split(50)]
    monkeypatch.setattr(memory, "MAX_BYTES", 200)
    batch = effpath.load_data(loader, nn.Linear(1, 3), limit=30).samples.whole()
    assert batch.ids == [f"n{int(each)}" for each in batch.x] and len(set(batch.ids)) == 30
    assert batch.labels.tolist() == (batch.x[:, 0] // 100).tolist() and set(batch.labels.tolist()) == {
        0,
        1,
        2,
    }
    drawn = effpath.load_data(TensorDataset(x), nn.Linear(1, 3), limit=30).samples.whole()
    assert drawn.ids == [str(int(each)) for each in drawn.x] and drawn.x.max() > 200
    with pytest.raises(InputError, match="limit="):
        effpath.load_data(loader, nn.Linear(1, 3))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("photos", "no file or folder 'photos'"),
        ([], "no samples"),
        (X[:0], "no samples"),
        ((X, Y[:3]), "10 samples and 3 labels"),
        (["a text"], "no tokenizer"),
        (pd.DataFrame({"a": [1, None], "b": [2, 3]}, index=["p", "q"]), "row q: '' in column 'a'"),
    ],
)
def test_mistakes_name_their_cause(data, message):
    with pytest.raises(InputError, match=message):
        effpath.load_data(data, nn.Linear(2, 3))
