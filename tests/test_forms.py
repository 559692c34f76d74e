"""Every function takes every form of input, and every table of units goes into every function that edits."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import effpath

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ["ant", "bee", "cat"]

with torch.random.fork_rng():
    torch.manual_seed(0)
    MODEL = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 3)).eval()
    X = 3 * torch.randn(30, 4)
MODEL[4].bias.data -= MODEL(X).mean(0).detach()
Y = MODEL(X).argmax(1)
FRAME = pd.DataFrame(X.numpy(), columns=list("abcd"))

UNLABELLED = {
    "array": lambda: X.double().numpy(),
    "numbers": X.tolist,
    "tuple": lambda: (X,),
    "list": lambda: [X],
    "mapping": lambda: {"input": X},
    "frame": lambda: FRAME,
    "loader": lambda: DataLoader(X, 8),
    "generator": lambda: (each.numpy() for each in X.split(7)),
    "frames": lambda: [FRAME[:11], None, FRAME[11:]],
}
LABELLED = {
    "pair": lambda: (X, Y),
    "pair of arrays": lambda: (X.double().numpy(), Y.numpy()),
    "frame and series": lambda: (FRAME, pd.Series(Y.numpy(), index=range(30, 0, -1))),
    "frame with labels": lambda: FRAME.assign(label=Y.numpy()),
    "mapping with labels": lambda: {"input": X, "labels": Y},
    "loader of pairs": lambda: DataLoader(TensorDataset(X, Y), 8),
    "loader of mappings": lambda: [{"input": x, "label": y} for x, y in zip(X.split(9), Y.split(9))],
    "loaded data": lambda: effpath.load_data((X, Y), effpath.load_model(MODEL), batch_size=8),
}
FORMS = UNLABELLED | LABELLED


@cache
def paths():
    return effpath.extract(MODEL, X, against="rest")


@cache
def circuits():
    return effpath.circuits(MODEL, X, edges=False)


@cache
def detector():
    return effpath.Detector(MODEL, effpath.ClassPaths.from_paths(effpath.extract(MODEL, X))).fit(X)


def sizes(found):
    return [[each.size(), each.score] for each in found]


def thresholds(x, variant):
    """A threshold lies on one of the terms, so the paths that it gives are compared on other samples."""
    return sizes(effpath.extract(MODEL, 0.9 * X, select=effpath.calibrate(MODEL, x, variant=variant)))


def steered(x):
    with effpath.steer(MODEL, {"0": [1, 2]}, scale=0, reference=x):
        return MODEL(X).detach()


def repair(form):
    units = effpath.importance(circuits(), [0]).head(4)
    return effpath.choose_repair(
        MODEL, form(), form(), units, target=0, until=float((Y == 0).sum() - 1) / 30
    )[["unit", "fooled", "changed"]]


FUNCTIONS = {
    "extract": lambda form: sizes(effpath.extract(MODEL, form(), target=Y.flip(0))),
    "relevance": lambda form: [
        each.input_effects()
        for each in effpath.extract(MODEL, form(), select=effpath.Relevance(), reference=form())
    ],
    "circuits": lambda form: (
        effpath.circuits(MODEL, form(), reference=form(), edges=False, batch_size=5).array
    ),
    "means": lambda form: effpath.means(MODEL, form()).means["2"],
    "patch": lambda form: effpath.patch(
        MODEL, form(), [each.top(2) for each in circuits()], reference=form()
    ),
    "ablate": lambda form: effpath.ablate(MODEL, form(), paths()),
    "ablate weights": lambda form: effpath.ablate(MODEL, form(), paths()[0], unit="weight"),
    "faithfulness": lambda form: effpath.faithfulness(MODEL, form(), circuits(), shares=[0.2]).replaced[
        "ranked"
    ],
    "calibrate": lambda form: thresholds(form(), effpath.Absolute) + thresholds(form(), effpath.Forward),
    "unsupported_ops": lambda form: len(
        effpath.unsupported_ops(MODEL, form(), scores=lambda out: torch.linalg.qr(out.repeat(2, 1))[0])
    ),
    "switch_off": lambda form: effpath.switch_off(MODEL, form(), {"0": [1]}, reference=form())(X).detach(),
    "choose_repair": repair,
    "steer": lambda form: steered(form()),
    "describe": lambda form: [
        each.strength for each in effpath.describe(MODEL, {"0": [1]}, form())[0].examples
    ],
    "Detector": lambda form: detector().suspicion(form()),
}
NEEDING_LABELS = {
    "profile": lambda form: effpath.profile(MODEL, form(), progress=False).density(),
    "extract to labels": lambda form: sizes(effpath.extract(MODEL, form(), target="label", batch_size=5)),
    "circuits to labels": lambda form: effpath.circuits(MODEL, form(), target="label", edges=False).array,
}


@pytest.mark.parametrize("name", [*FUNCTIONS, *NEEDING_LABELS])
def test_every_form_of_input_gives_what_a_tensor_gives(name):
    function, plain = (FUNCTIONS[name], X) if name in FUNCTIONS else (NEEDING_LABELS[name], [(X, Y)])
    expected = np.array(function(lambda: plain), float)
    assert expected.any()
    for form, make in (FORMS if name in FUNCTIONS else LABELLED).items():
        np.testing.assert_allclose(np.array(function(make), float), expected, atol=1e-4, err_msg=form)


@pytest.mark.parametrize("explain", [effpath.extract, effpath.circuits])
def test_results_take_labels_ids_and_names_from_their_input(explain):
    ids = [f"row {i}" for i in range(30)]
    frame = FRAME.assign(label=[NAMES[each] for each in Y]).set_axis(ids)
    found = explain(MODEL, frame, target="bee", against="cat", class_names=NAMES, batch_size=7)
    assert (list(found.ids), found.labels.tolist(), list(found.class_names)) == (ids, Y.tolist(), NAMES)
    np.testing.assert_allclose(found.scores, (MODEL(X)[:, 1] - MODEL(X)[:, 2]).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (FRAME.assign(b="text"), {}, "Column 'b' of the data frame holds more than numbers"),
        (X, {"target": "bea", "class_names": NAMES}, "'bea' is no class's name. The nearest are 'bee'"),
        (X, {"target": "bee"}, "names are not known"),
        ((X, Y[1:]), {"target": "label", "batch_size": 7}, "give one each"),
        (iter([]), {}, "loader is empty"),
    ],
)
def test_bad_input_is_named(x, options, words):
    with pytest.raises(ValueError, match=words):
        effpath.extract(MODEL, x, **options)


def test_a_baseline_out_of_step_is_refused():
    frame = FRAME.set_axis(range(1, 31))
    with pytest.raises(effpath.MismatchError, match="Sample 4 would get 3 as its baseline"):
        effpath.circuits(MODEL, frame.drop(3), baseline=frame.drop(20))
    with pytest.raises(effpath.MismatchError, match="goes on after"):
        effpath.circuits(MODEL, DataLoader(X[:10], 5), baseline=DataLoader(X, 5))


def halves(found):
    return found[(Y == 0).numpy()], found[(Y != 0).numpy()]


TABLES = {
    "circuit": lambda: circuits()[0].top(3).table(),
    "importance": lambda: effpath.importance(circuits(), [0]).head(3),
    "differences of circuits": lambda: effpath.differences(*halves(circuits())).head(3),
    "differences of paths": lambda: effpath.differences(*halves(paths()), layers=["0", "2"]).head(3),
    "relevance path": lambda: effpath.extract(MODEL, X, select=effpath.Relevance())[0].top(3),
    "describe": lambda: effpath.describe(MODEL, {"0": [1, 5], "2": [3]}, X).table(),
    "choose_repair": lambda: effpath.choose_repair(
        MODEL, X, X, effpath.importance(circuits(), [0]).head(3), target=0
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_table_of_units_goes_into_every_function_that_edits(name):
    table, hidden = TABLES[name](), X
    rows = list(zip(table["layer"], table["unit"]))
    for number, layer in enumerate(MODEL):
        hidden = layer(hidden).detach()
        hidden[:, [unit for at, unit in rows if at == str(number)]] = 0
    assert rows and not torch.allclose(hidden, MODEL(X))
    torch.testing.assert_close(effpath.patch(MODEL, X, table), hidden)
    torch.testing.assert_close(effpath.switch_off(MODEL, X, table)(X), hidden)
    for target in range(3):
        chosen = effpath.choose_repair(MODEL, X, X, table, target=target, until=0)
        assert set(zip(chosen["layer"], chosen["unit"])) <= set(rows)
        if len(chosen):
            fooled = effpath.patch(MODEL, X, chosen).argmax(1) == target
            assert chosen["fooled"].iloc[-1] == pytest.approx(fooled.double().mean().item())
