"""A small trained network's paths, with names that try to be markup and formulas."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import effpath
from effpath.analysis.faithfulness.measure import faithfulness
from effpath.analysis.groups.differences import differences
from effpath.analysis.groups.outliers import outliers
from effpath.effects.circuits import circuits

SCRIPT = "<script>window.ran=1</script>"
NAMES = [SCRIPT, "=1+1", "<b>$x$</b>", "crane", "crane", "never seen"]
SHOWN = [*NAMES[:3], "crane (3)", "crane (4)"]
LAYERS = ["0", "2", "6"]
MISLABELLED = 7


@cache
def digits():
    """Five of the model's six classes have data. One held-out sample has a wrong label."""
    torch.manual_seed(0)
    data = load_digits(n_class=5)
    order = torch.randperm(len(data.target))
    x, y = torch.tensor(data.images / 16).float()[order, None], torch.tensor(data.target)[order]
    features = nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 12, 3), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(48, 6))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[:200]), y[:200]).backward()
        optimiser.step()
    with pytest.warns(UserWarning, match="1 of 6 classes"):
        classes = effpath.profile(model.eval(), [(x[:200], y[:200])], class_names=NAMES, progress=False)
    noisy = (x + 0.5 * torch.randn_like(x)).clamp(0, 1)
    y[200 + MISLABELLED] = (y[200 + MISLABELLED] + 1) % 5

    def ranks(images, rows):
        thumbnails, ids = (255 * images[rows, 0]).byte(), [f"<i>{i}" for i in range(len(x))][rows]
        found = effpath.extract(model, images[rows], rank=(1, 2))
        return [each.annotate(labels=y[rows], ids=ids, thumbnails=thumbnails) for each in found]

    given = dict(zip(("paths", "runner_up"), ranks(x, slice(200, 220))))
    given |= dict(zip(("other", "other_runner_up"), ranks(noisy, slice(220, 236))))
    given["detector"] = effpath.Detector(model, classes).fit(x[300:340], noisy[340:380]).calibrate(x[380:420])
    counted = effpath.extract(model, x[:200])
    counted = counted[counted.predicted == y[:200].numpy()]
    found = circuits(model, x[200:210], reference=x[:50], edges=False)
    extras = {
        "circuits": found,
        "class_circuits": found.mean("predicted"),
        "opposite": effpath.extract(model, x[200:210], direction=-1),
        "faithfulness": faithfulness(model, x[200:210], found, shares=(0.1, 0.5)),
        "differences": differences(given["paths"], given["other"]),
        "outliers": outliers(given["paths"]),
    }
    named = {"model": model, "x": x, "y": y, "classes": classes, "counted": counted}
    return SimpleNamespace(given=given, extras=extras, **named, **given, **extras)


def units(path, layer, unit):
    """A path's units as a Python set."""
    if unit == "synapse":
        found = path.synapses(layer)
        return set(zip(found.source.tolist(), found.target.tolist()))
    return set(getattr(path, f"{unit}s")(layer).tolist())


@cache
def class_units(group, layer, unit):
    return set().union(*(units(path, layer, unit) for path in digits().counted if path.target == group))
