"""A detector with a reference: its features against plain hooks and SciPy, its files, and its refusals."""

import copy
from functools import cache

import h5py
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import effpath
from effpath.analysis.detection.neighbours import Neighbours
from tests.analysis.detection import digits
from tests.analysis.test_detector import KINDS


@cache
def _unfitted():
    data = digits()
    loader = DataLoader(TensorDataset(data.known, data.labels), batch_size=100)
    detector = effpath.Detector(data.model, data.classes, reference=loader)
    return detector, [detector.features(x) for x in data.fit]


def fitted(kind="linear"):
    detector, features = _unfitted()
    detector = copy.copy(detector)
    detector.classifier = "forest" if kind == "forest" else "linear"
    return detector.fit(*features[: 1 if kind == "clean only" else 2])


def columns(detector, x, start):
    return detector.features(x)[:, [name.startswith(start) for name in detector.feature_names]]


def test_a_reference_detects_better_than_paths_alone():
    data = digits()
    x, truth = torch.cat([data.clean, data.attacked]), [0] * len(data.clean) + [1] * len(data.attacked)
    alone = effpath.Detector(data.model, data.classes).fit(*data.fit)
    assert roc_auc_score(truth, fitted().suspicion(x)) > roc_auc_score(truth, alone.suspicion(x)) > 0.8


def test_margin_and_effects_are_those_of_plain_autograd_without_the_sample_itself():
    data, detector = digits(), fitted()
    x = torch.cat([data.known[:2], data.attacked[:4]])
    stand_in = data.model[:3](data.known).mean((0, 2, 3), keepdim=True)

    def effects(images):
        hidden = data.model[:3](images).requires_grad_()
        logits = data.model[3:](hidden).sort(descending=True)
        (logits.values[:, 0] - logits.values[:, 1:].logsumexp(1)).sum().backward()
        return (hidden.grad * (hidden - stand_in)).detach(), logits.values.detach(), logits.indices

    known, (found, logits, order) = effects(data.known)[0].sum((2, 3)), effects(x)
    expected = []
    for i, (channels, places) in enumerate(zip(found.sum((2, 3)), found.sum(1))):
        others = (data.known != x[i]).flatten(1).any(1)
        circuits = [known[others & (data.labels == each)].mean(0) for each in order[i, :2]]
        cosines = [torch.cosine_similarity(channels, each, 0) for each in circuits]
        size, by_place = channels.norm(), places.norm()
        spread = places.abs().sum() / by_place
        expected.append([size.log(), channels.sum(), channels.sum() / size, *cosines, by_place.log(), spread])
    np.testing.assert_allclose(columns(detector, x, "2: effects"), expected, rtol=1e-3, atol=1e-4)
    margin = logits[:, 0] - logits[:, 1]
    np.testing.assert_allclose(
        columns(detector, x, "6: margin"), np.c_[margin, (margin + 0.01).log()], atol=1e-4
    )


def test_neighbours_are_the_nearest_by_the_angle_after_whitening_and_never_the_sample_itself():
    data = digits()
    x = torch.cat([data.known[:2], data.attacked[:4]])
    known, judged, labels = (
        data.model(data.known).double().numpy(),
        data.model(x).numpy(),
        data.labels.numpy(),
    )
    means = np.stack([known[labels == each].mean(0) for each in range(10)])
    covariance = np.cov(known - means[labels], rowvar=False, bias=True)
    precision = np.linalg.inv(covariance + 1e-3 * covariance.trace() / 10 * np.eye(10))
    lengths = cdist(known.mean(0)[None], np.r_[judged, known], "mahalanobis", VI=precision)[0]
    cosines = (
        (judged - known.mean(0)) @ precision @ (known - known.mean(0)).T / np.outer(lengths[:6], lengths[6:])
    )
    cosines[[0, 1], [0, 1]] = -1
    expected = []
    for row, logits, far in zip(cosines, judged, cdist(judged, means, "mahalanobis", VI=precision) ** 2):
        first, second = np.argsort(-logits)[:2]
        nearest = [
            np.sort(row[who])[-5:].mean() for who in (labels == first, labels == second, labels != first)
        ]
        expected.append([*nearest, np.log(far[first]), far[second] - far[first]])
    np.testing.assert_allclose(columns(fitted(), x, "6: neighbours")[:, :5], expected, rtol=1e-3, atol=2e-3)


def test_the_residual_is_the_distance_from_the_references_subspace():
    rng = np.random.default_rng(0)
    values = np.pad(rng.normal(size=(12, 3)), [(0, 0), (0, 5)]).astype(np.float32)
    neighbours = Neighbours.fit(values, np.arange(12) % 2)
    judged = torch.tensor([[9.0, 9, 9, 0, 3, 0, 4, 0]])
    found = neighbours.measures(judged, torch.tensor([[0, 1]]), torch.ones(1, 3, 12, dtype=torch.bool))
    assert found[0, -1] == pytest.approx(np.log(5))


@pytest.mark.parametrize("kind", KINDS)
def test_the_account_adds_up_to_the_classifiers_score_and_names_the_disturbed_layer(kind):
    detector = fitted(kind)
    clean = _unfitted()[1][0]
    odd = clean + 5 * clean.std(0) * [name.startswith("2:") for name in detector.feature_names]
    account = detector.fit(clean[:100], None if kind == "clean only" else odd[:100]).explain(odd[100:])
    assert account.layers == ["0", "2", "6"] and (account.values.argmax(1) == 1).all()
    scaling, scorer = detector.fitted_parts()
    whole = scorer.offset + scorer.terms(scaling(detector._evidence(odd[100:])[0])).sum(1)
    np.testing.assert_allclose(account.baseline + account.values.sum(1), whole)


def test_scores_depend_on_neither_batches_nor_the_kind_of_loader():
    data, detector = digits(), fitted()
    x = torch.cat([data.known[:2], data.attacked[:4]])
    once = ({"input": x, "labels": y.tolist()} for x, y in zip(data.known.split(250), data.labels.split(250)))
    other = effpath.Detector(data.model, data.classes, reference=once, batch_size=50)
    assert other.feature_names == detector.feature_names and len(other.reference) == len(data.known)
    np.testing.assert_allclose(other.features(x), detector.features(x), rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(detector.suspicion(iter(x.split(1))), detector.suspicion(x), atol=1e-3)


def test_a_reference_may_name_its_classes_as_the_profiled_loader_did():
    data, names = digits(), list("abcdefghij")
    loader = [(data.known, [names[each] for each in data.labels])]
    classes = effpath.profile(data.model, loader, class_names=names, units=["weight"])
    reference = effpath.Detector(data.model, classes, reference=loader, unit="weight").reference
    assert reference.classes[reference.groups].tolist() == data.labels.tolist()


class Bags(nn.Module):
    """Takes a list with one bag of rows for each sample."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(3, 8), nn.Linear(8, 2, bias=False)

    def forward(self, bags: list):
        return self.out(self.hidden(torch.stack([each.mean(0) for each in bags])).tanh())


def test_batch_size_limits_every_pass_over_a_list_of_samples():
    torch.manual_seed(0)
    model, bags, sizes = Bags().eval(), [9 * torch.randn(rows, 3) for rows in [2, 4] * 15], []
    loader = [((bags,), model(bags).argmax(1))]
    classes = effpath.profile(model, loader, units=["weight"])
    whole = effpath.Detector(model, classes, reference=loader, unit="weight").features((bags,))
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    cut = effpath.Detector(model, classes, reference=loader, unit="weight", batch_size=10).features((bags,))
    assert max(sizes) == 10
    np.testing.assert_allclose(cut, whole, rtol=2e-3, atol=2e-3)


def test_a_loaded_detector_keeps_its_reference(tmp_path):
    data, detector = digits(), fitted()
    x = torch.cat([data.known[:2], data.attacked[:4]])
    detector.save(tmp_path / "detector.h5")
    with effpath.load(tmp_path / "detector.h5") as loaded:
        with pytest.raises(ValueError, match=r"Set detector\.model"):
            loaded.suspicion(x)
        loaded.model = data.model
        np.testing.assert_array_equal(loaded.suspicion(x), detector.suspicion(x))
        assert repr(loaded) == repr(detector) and f"{len(data.known)} samples" in repr(loaded)


@pytest.mark.parametrize(
    ("dataset", "damage"),
    [
        ("groups", lambda groups: groups + 1),
        ("circuits/0", lambda effects: effects[:, 1:]),
        ("neighbours/1/directions", lambda directions: directions[1:]),
        ("neighbours/1/whitening", lambda whitening: whitening * np.nan),
    ],
)
def test_a_damaged_reference_is_reported(dataset, damage, tmp_path):
    fitted().save(tmp_path / "detector.h5")
    with h5py.File(tmp_path / "detector.h5", "r+") as file:
        file["reference"][dataset] = damage(file["reference"].pop(dataset)[()])
    with pytest.raises(effpath.FileFormatError, match="damaged"):
        effpath.load(tmp_path / "detector.h5")


def test_a_class_that_the_reference_lacks_is_named_and_left_out():
    data = digits()
    labels = data.labels.where(data.labels != 4, 5)  # no 4 is predicted as its label says
    with pytest.warns(UserWarning, match="no correctly predicted sample of class '4'"):
        detector = effpath.Detector(data.model, data.classes, reference=[(data.known, labels)])
    fours = data.known[data.labels == 4][:3]
    assert len(detector.reference) == (data.labels != 4).sum()
    assert not columns(detector, fours, "2: neighbours' similarity, predicted").any()
    assert not columns(detector, fours, "2: effects' cosine, predicted").any()
    assert columns(detector, fours, "2: neighbours' similarity, other").all()


class Reader(nn.Module):
    """Attention over padded tokens, and one logit."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 1, bias=False)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids)
        return self.head((x + self.attention(x, x, x, key_padding_mask=attention_mask == 0)[0])[:, 0])


def test_padding_changes_no_feature_of_a_transformer_with_one_logit():
    torch.manual_seed(0)
    model, ids = Reader().eval(), torch.randint(20, (60, 6))
    mask = (torch.arange(6) < torch.randint(3, 7, (60, 1))).long()
    loader = [{"input_ids": ids, "attention_mask": mask, "labels": (model(ids, mask)[:, 0] > 0).long()}]
    classes = effpath.profile(model, loader, units=["weight"])
    detector = effpath.Detector(model, classes, reference=loader, unit="weight")
    short = torch.randint(20, (4, 3))
    padded = {"input_ids": short.repeat(1, 2), "attention_mask": (torch.arange(6) < 3).long().expand(4, 6)}
    plain = detector.features({"input_ids": short, "attention_mask": torch.ones_like(short)})
    np.testing.assert_allclose(detector.features(padded), plain, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(
        plain[:, 0], model(short, torch.ones_like(short)).detach().abs()[:, 0], atol=1e-5
    )
    account = detector.fit(loader).explain(padded)
    assert set(detector.reference.circuits) <= set(account.layers) and np.isfinite(account.values).all()


def test_mistakes_are_named():
    data, detector = digits(), fitted()
    x, y = data.known[:40], data.labels[:40]
    other = copy.deepcopy(data.model)
    other[0].bias += 1

    def made(reference, model=data.model):
        return lambda: effpath.Detector(model, data.classes, reference=reference)

    for message, mistake in [
        (r"must yield \(x, labels\)", made(x)),
        (r"must yield \(x, labels\)", made(DataLoader(x, 8))),
        ("loader is empty", made([])),
        ("39 labels for 40 samples", made([(x, y[1:])])),
        ("outside the 10 classes", made([(x, y + 1)])),
        ("predicts 0 of the 40", made([(x, (y + 1) % 10)])),
        ("NaN or infinity", made([(x / 0, y)])),
        ("needs the model", made([(x, y)], None)),
        ("differ in model weights", made([(x, y)], other)),
        ("stored paths", lambda: detector.suspicion(effpath.extract(data.model, x, theta=0.7, rank=(1, 2)))),
    ]:
        with pytest.raises((ValueError, TypeError, effpath.EffpathError), match=message):
            mistake()


class Prompted(nn.Module):
    """Scores each input against prompts that all samples share."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(3, 8), nn.Linear(8, 5)

    def forward(self, x, prompts):
        return self.out(self.hidden(x).relu()) @ prompts.T


@pytest.mark.filterwarnings("ignore:.*no correctly predicted")
def test_a_shared_input_is_not_cut_though_it_has_as_many_rows_as_the_batch(tmp_path):
    torch.manual_seed(0)
    model, x, prompts = Prompted().eval(), 5 * torch.randn(40, 3), torch.randn(4, 5)
    loader = [((x, prompts), model(x, prompts).argmax(1))]
    classes = effpath.profile(model, loader, shared=1)
    whole, cut = (
        effpath.Detector(model, classes, reference=loader, shared=1, batch_size=n) for n in (None, 3)
    )
    judged = torch.randn(4, 3), prompts
    np.testing.assert_allclose(cut.features(judged), whole.features(judged), rtol=1e-3, atol=1e-3)
    cut.fit(loader).save(tmp_path / "detector.h5")
    with effpath.load(tmp_path / "detector.h5") as loaded:
        assert loaded.shared == (1,)
