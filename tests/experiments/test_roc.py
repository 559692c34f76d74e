import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from experiments.roc import Scores, advantage, detection


def test_figures_match_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    clean = Scores(rng.normal(size=200).round(1), np.arange(200))
    attacks = [Scores(rng.normal(shift, size=n).round(1), np.arange(n)) for shift, n in [(1, 150), (2, 90)]]
    expected = []
    for attack in attacks:
        truth, values = [0] * 200 + [1] * len(attack.values), np.r_[clean.values, attack.values]
        false, true, _ = roc_curve(truth, values, drop_intermediate=False)
        expected.append([roc_auc_score(truth, values), true[false <= 0.05].max()])
    found = detection(clean, attacks)
    assert [found.auc.value, found.true_positives.value] == pytest.approx(np.mean(expected, 0))


def test_interval_is_as_wide_as_the_spread_over_fresh_samples():
    rng = np.random.default_rng(0)
    truth = np.repeat([0, 1], 200)

    def sample():  # an image and its attack share most of their score
        shared = rng.normal(size=200)
        return shared + rng.normal(0, 0.5, 200), shared + rng.normal(1, 0.5, 200)

    spread = np.ptp(np.percentile([roc_auc_score(truth, np.r_[sample()]) for _ in range(300)], [2.5, 97.5]))
    clean, attack = (Scores(values, np.arange(200)) for values in sample())
    auc = detection(clean, [attack]).auc
    assert auc.high - auc.low == pytest.approx(spread, rel=0.2)


def test_an_advantage_is_paired_so_a_detector_has_none_over_its_own_ranking():
    rng = np.random.default_rng(0)
    clean, attack = (Scores(rng.normal(shift, size=100), np.arange(100)) for shift in (0, 1))
    rescaled = [each._replace(values=np.exp(each.values)) for each in (clean, attack)]
    assert advantage((clean, [attack]), (rescaled[0], rescaled[1:])) == (0, 0, 0)
    auc = roc_auc_score(np.repeat([0, 1], 100), np.r_[clean.values, attack.values])
    assert advantage((clean, [attack]), (clean, [clean])).value == pytest.approx(auc - 0.5)
