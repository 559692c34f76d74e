import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.analysis.detection.holdout import SampleFeatures, fit_on_half


@pytest.mark.filterwarnings("ignore:.*classes have no")
def test_the_false_positive_rate_is_that_of_new_samples():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2, bias=False)), torch.randn(2000, 8)
    classes = effpath.profile(model, [(x[:300], model(x[:300]).argmax(1))], against="rest", progress=False)
    detector, random = effpath.Detector(model, classes), np.random.default_rng(0)
    features, rates = detector.features(x[300:]), []
    for _ in range(100):
        clean, new = np.split(random.permutation(features), [78])
        figures = fit_on_half(detector, SampleFeatures(clean, range(78), [0] * 78), None, 0.1)
        rates.append(detector.flag(new).mean())
    low, high = figures["false_positive_90%_interval"]
    assert np.mean(rates) == pytest.approx(figures["false_positive_rate"], abs=0.012)  # in-sample: 3 of 39
    assert 0.8 < np.mean([low < rate < high for rate in rates]) < 0.98
