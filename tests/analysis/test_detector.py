import copy

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import mannwhitneyu
from sklearn.covariance import LedoitWolf
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

import effpath
from effpath.analysis.detection.scorers import Forest
from tests.analysis.detection import digits

KINDS = ["linear", "forest", "clean only"]


def fitted(kind="linear", classes=None, **options):
    data = digits()
    classifier = "forest" if kind == "forest" else "linear"
    detector = effpath.Detector(data.model, classes or data.classes, classifier=classifier, **options)
    return detector.fit(data.fit[0]) if kind == "clean only" else detector.fit(*data.fit)


@pytest.mark.parametrize("kind", KINDS)
def test_attacks_score_above_clean_images_and_more_so_by_the_counts(kind):
    data = digits()
    counts, overlap = (
        mannwhitneyu(detector.suspicion(data.attacked), detector.suspicion(data.clean), alternative="greater")
        for detector in (fitted(kind), fitted(kind, measure="overlap"))
    )
    assert counts.pvalue < overlap.pvalue < 1e-4


@pytest.mark.parametrize("kind", ["linear", "clean only"])
def test_the_papers_detector_is_scikit_learn_on_the_overlaps(kind):
    data = digits()

    def overlaps(x):
        ranks = effpath.extract(data.model, x, theta=0.7, rank=(1, 2))
        return np.hstack([data.classes.similarity(paths).values for paths in ranks])

    clean, attacked, judged = map(overlaps, (*data.fit, data.attacked))
    if kind == "linear":
        scale = StandardScaler().fit(np.r_[clean, attacked]).transform
        model = LogisticRegression(class_weight="balanced", tol=1e-8)
        model.fit(scale(np.r_[clean, attacked]), [0] * len(clean) + [1] * len(attacked))
        expected = model.decision_function(scale(judged))
    else:
        scale = StandardScaler().fit(clean).transform
        precision = LedoitWolf().fit(scale(clean)).precision_
        expected = cdist(scale(judged), np.zeros((1, 6)), "mahalanobis", VI=precision)[:, 0]
    np.testing.assert_allclose(fitted(kind, measure="overlap").suspicion(data.attacked), expected, 0.02, 0.02)


def test_the_forests_arrays_vote_as_scikit_learn_does_and_credit_the_telling_feature():
    rng = np.random.default_rng(0)
    features, judged = rng.normal(size=(2, 200, 4))
    attacked = features[:, 2] + rng.normal(0, 0.3, 200) > 0.5
    reference = RandomForestClassifier(class_weight="balanced", random_state=3).fit(features, attacked)
    forest = Forest.fit(features, attacked, seed=3)
    terms = forest.terms(judged)
    np.testing.assert_allclose(forest.offset + terms.sum(1), reference.predict_proba(judged)[:, 1], atol=1e-9)
    assert np.abs(terms).mean(0).argmax() == 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_account_names_the_layer_that_was_disturbed(kind):
    data = digits()
    detector = effpath.Detector(
        data.model, data.classes, classifier="forest" if kind == "forest" else "linear"
    )
    clean = detector.features(data.clean)
    odd = clean + 5 * clean.std(0) * [name.startswith("2,") for name in detector.feature_names]
    detector.fit(clean[:100], None if kind == "clean only" else odd[:100])
    account = detector.explain(odd[100:])
    assert {account.layers[i] for i in account.values.argmax(1)} == {"2"}


@pytest.mark.parametrize("kind", KINDS)
def test_scores_do_not_depend_on_batch_companions(kind):
    data, detector = digits(), fitted(kind)
    x = torch.cat([data.known[:2], data.clean[:2], data.attacked[:2]])
    alone = [detector.suspicion(sample[None])[0] for sample in x]
    np.testing.assert_allclose(detector.suspicion(x), alone, atol=1e-4)


def test_every_form_of_the_samples_gives_the_same_scores(tmp_path):
    data, detector = digits(), fitted()
    x = data.attacked[:12]
    first = effpath.extract(data.model, x, theta=0.7, batch_size=5)
    second = effpath.extract(data.model, x, theta=0.7, rank=2, batch_size=7)
    (first + second).save(tmp_path / "paths.h5")
    loader = DataLoader(TensorDataset(x, torch.zeros(12)), batch_size=5)
    with effpath.record(data.model) as run:
        data.model(x)
    forms = [run, (x,), {"input": x}, loader, list(loader), iter(x.split(5)), detector.features(x)]
    forms += [(first, second), (list(second), list(first)), effpath.load(tmp_path / "paths.h5")]
    for form in forms:
        np.testing.assert_allclose(detector.suspicion(form), detector.suspicion(x), atol=1e-4)
    assert detector.suspicion(first[:0]).shape == (0,)


def test_rank_one_paths_are_enough_without_the_runner_up():
    data, detector = digits(), fitted(runner_up=False)
    paths = effpath.extract(data.model, data.attacked, theta=0.7)
    np.testing.assert_allclose(detector.suspicion(paths), detector.suspicion(data.attacked))
    with pytest.raises(ValueError, match="runner_up=False"):
        fitted().suspicion(paths)


def test_the_threshold_gives_the_false_positive_rate_on_fresh_samples():
    detector = fitted()
    features, rng = detector.features(digits().clean), np.random.default_rng(0)
    rates = []
    for _ in range(300):
        held_out, fresh = np.split(rng.permutation(features), [29])
        rates.append(detector.calibrate(held_out, false_positive_rate=0.1).flag(fresh).mean())
    assert np.mean(rates) == pytest.approx(0.1, abs=0.01)
    assert detector.fit(features).threshold is None


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_layer_is_left_out(kind):
    detector, black = fitted(kind), torch.zeros(1, 1, 8, 8)
    assert effpath.extract(digits().model, black, theta=0.7)[0].size(layer="0") == 0
    assert np.isfinite(detector.features(black)).all() and np.isfinite(detector.suspicion(black)).all()
    if kind != "forest":  # a tree must still take one side of a split: that of the clean mean
        overlap = fitted(kind, measure="overlap").explain(black)
        assert overlap.values[0, 0] == 0 and overlap.values[0, 2] != 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_prediction_with_no_class_path_is_the_most_suspicious(kind):
    data = digits()
    labels = data.labels.where(data.labels != 4, 5)[data.labels != 3]  # 3 is never seen, and 4 never right
    with pytest.warns(UserWarning):
        classes = effpath.profile(data.model, [(data.known[data.labels != 3], labels)], theta=0.7)
    detector = fitted(kind, classes)
    orphans = np.isin(data.model(data.clean).argmax(1), [3, 4])
    scores = detector.suspicion(data.clean)
    assert orphans.any() and scores[orphans].min() == detector.NO_CLASS_PATH > scores[~orphans].max()
    assert np.isfinite(detector.features(data.clean)).all()
    assert detector.calibrate(data.clean[~orphans]).flag(data.clean[orphans]).all()
    with pytest.raises(ValueError, match="Profile those classes"):
        detector.calibrate(data.clean)


def test_mistakes_are_named():
    data, detector = digits(), fitted()
    fresh = effpath.Detector(data.model, data.classes)
    first, second = effpath.extract(data.model, data.clean[:4], theta=0.7, rank=(1, 2))
    other = copy.deepcopy(data.model)
    other[0].bias += 1
    by_name, by_weight = (effpath.ClassPaths.from_paths(first, g, units=["weight"]) for g in ("abcd", None))
    for message, mistake in {
        "not fitted": lambda: fresh.suspicion(data.clean),
        "no threshold": lambda: detector.flag(data.clean),
        "at least 2 adversarial": lambda: fresh.fit(data.clean, data.attacked[:1]),
        "at least 99 clean": lambda: detector.calibrate(data.clean[:98], false_positive_rate=0.01),
        "between 0 and 1": lambda: detector.calibrate(data.clean, false_positive_rate=5),
        "input as a tensor": lambda: effpath.Detector(None, data.classes).features(data.clean.numpy()),
        "different orders": lambda: detector.suspicion((first, second[::-1])),
        "differ in selection": lambda: detector.suspicion(
            effpath.extract(data.model, data.clean, rank=(1, 2))
        ),
        "differ in model weights": lambda: effpath.Detector(other, data.classes).features(data.clean),
        "Set detector.model": lambda: effpath.Detector(None, data.classes).features(data.clean),
        "'linear' or 'forest'": lambda: effpath.Detector(data.model, data.classes, classifier="svm"),
        "by class index": lambda: effpath.Detector(data.model, by_name, unit="weight"),
        "keep weight counts only": lambda: effpath.Detector(data.model, by_weight),
    }.items():
        with pytest.raises((ValueError, effpath.NotRecordedError), match=message):
            mistake()


@pytest.mark.parametrize("against", ["rest", "runner-up"])
def test_inputs_are_extracted_with_the_contrast_of_the_class_paths(against):
    data = digits()
    classes = effpath.profile(data.model, [(data.known[:100], data.labels[:100])], against=against)
    detector, x = effpath.Detector(data.model, classes, measure="overlap"), data.attacked[:8]
    ranks = effpath.extract(data.model, x, rank=(1, 2), against=against)
    for rank, paths in enumerate(ranks, 1):
        overlaps = [f"rank {rank}: synapse overlap" in name for name in detector.feature_names]
        np.testing.assert_allclose(detector.features(x)[:, overlaps], classes.similarity(paths).values)
    with pytest.warns(UserWarning, match=f"contrast.*against='{against}'"):
        detector.features(effpath.extract(data.model, x, rank=(1, 2)))


def test_class_paths_of_other_questions_are_refused():
    data = digits()
    x, y = data.known[:100], data.labels[:100]
    chosen = effpath.ClassPaths.from_paths(effpath.extract(data.model, x, against=(y + 1) % 10))
    with pytest.raises(ValueError, match="chosen for each sample"):
        effpath.Detector(data.model, chosen)
    with pytest.raises(ValueError, match="task='multi-label'"):
        effpath.Detector(data.model, effpath.profile(data.model, [(x, torch.eye(10)[y])], task="multi-label"))


@pytest.mark.parametrize(
    "option",
    [
        {"runner_up": "no"},
        {"seed": 0.5},
        {"batch_size": True},
        {"scores": 0},
        {"unit": ["weight"]},
        {"shared": 0.5},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_kind_is_named_at_once(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        effpath.Detector(digits().model, digits().classes, **option)


def test_a_loaders_labels_and_empty_batches_are_passed_over_and_a_files_name_is_refused():
    detector, x = fitted(), digits().clean[:4]
    loader = ({"input": x, "labels": torch.zeros(4)}, None)
    np.testing.assert_array_equal(detector.suspicion(iter(loader)), detector.suspicion(x))
    with pytest.raises(TypeError, match=r"effpath\.load\('paths.h5'\)"):
        detector.suspicion("paths.h5")
