"""The protocol of the detection experiment: the images, the split by source image, and the competing detectors."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import effpath
from effpath.core.fingerprints import model_fingerprint
from experiments import cifar, fashion
from experiments.attacks import ATTACKS, BATCH, SIZES, Examples, correct, harmless, successful
from experiments.baselines import Baselines
from experiments.caching import cached
from experiments.roc import Scores

NETWORKS = ("resnet20", "plain", "lenet")
CLEAN, MISTAKEN = "Clean", "Clean, misclassified"
NEGATIVES = (CLEAN, *(f"Noise {size}" for size in SIZES))
WITH_REFERENCE, PATHS, PAPER = "With reference", "Paths alone", "The paper's overlap"
PROFILED = 10_000
FIT_SHARE = 0.2
#: Two parts of the test set that share no image. Settings are chosen on one, and figures come from the other.
SPLITS = {"report": slice(0, 2000), "tune": slice(3500, 5000)}


@dataclass(frozen=True)
class Trial:
    """A model, the training images that are profiled, and the sets of images to judge."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    sets: dict[str, Examples]

    @staticmethod
    def of(options: argparse.Namespace) -> "Trial":
        if options.network == "lenet":
            model, data, folder = fashion.lenet(), fashion, options.fashion
        elif options.network == "plain":
            model = cifar.trained(cifar.PlainNetwork, options.cifar, epochs=4)
            data, folder = cifar, options.cifar
        else:
            model, data, folder = cifar.resnet20(options.cifar, options.weights), cifar, options.cifar
        model.requires_grad_(False)
        profiled, judged = (300, 120) if options.quick else (PROFILED, options.judged)
        images, labels = (part[SPLITS[options.split]][:judged] for part in data.load("test", folder))

        clean = correct(model, images, labels)
        wrong = np.setdiff1d(np.arange(len(images)), clean.sources)
        sets = {CLEAN: clean, MISTAKEN: Examples(images[wrong], wrong)}
        sets |= {f"Noise {name}": harmless(model, clean, size) for name, size in SIZES.items()}
        sets |= {name: successful(model, clean, attack) for name, attack in ATTACKS.items()}
        return Trial(model, *(part[:profiled].clone() for part in data.load("train", folder)), sets)

    @cached_property
    def fit_sources(self) -> np.ndarray:
        """The source images that detectors are fitted on, with all their copies. The others evaluate."""
        sources = np.random.default_rng(0).permutation(self.sets[CLEAN].sources)
        return sources[: round(FIT_SHARE * len(sources))]

    def fits(self, name: str) -> np.ndarray:
        return np.isin(self.sets[name].sources, self.fit_sources)

    def detector(self, theta: float, against: str | None, folder: Path) -> effpath.Detector:
        """The detector whose class paths and reference are the profiled images. `folder` keeps it for later runs."""
        file = folder / f"detector-{model_fingerprint(self.model)}-{len(self.images)}-{theta}-{against}.h5"
        if not file.exists():
            loader = list(zip(self.images.split(BATCH), self.labels.split(BATCH)))
            classes = effpath.profile(
                self.model, loader, theta=theta, against=against, units=["synapse"], progress=False
            )
            # Only a fitted detector can be saved. Each contest fits it anew.
            effpath.Detector(self.model, classes, reference=loader).fit(loader[:1]).save(file)
        detector = effpath.load(file)
        detector.model = self.model
        return detector


class Contest:
    """Detectors and baselines on one trial. Features are computed once, for any number of fits."""

    def __init__(self, trial: Trial, detector: effpath.Detector) -> None:
        self.trial, model, classes = trial, trial.model, detector.classes
        self.detectors = {
            WITH_REFERENCE: detector,
            PATHS: effpath.Detector(model, classes),
            PAPER: effpath.Detector(model, classes, measure="overlap"),
        }
        self.features: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for name, examples in trial.sets.items():
            self.add(name, examples)

    def add(self, name: str, examples: Examples) -> None:
        """Measure one more set of images."""
        self.trial.sets[name] = examples
        detector = self.detectors[WITH_REFERENCE]
        origin = detector.classes.header.origin
        settings = f"{origin.select} {origin.against} {origin.fingerprint} {detector.feature_names}"
        found = cached(lambda: self._measure(examples.images), settings, examples.images, self.trial.labels)
        for method, features in found.items():
            self.features[method][name] = features.numpy()

    def scores(self, method: str, fit_on: Sequence[str], used: np.ndarray | bool = True) -> dict[str, Scores]:
        """Fit on the negatives and the `fit_on` attacks, pooled, of the fitting part. Score the other part.

        `used` says which features count. The others are set to 0.
        """
        trial, features = self.trial, {name: rows * used for name, rows in self.features[method].items()}

        def fitting(names: Sequence[str]) -> np.ndarray:
            return np.concatenate([features[name][trial.fits(name)] for name in names])

        negatives, attacked = fitting(NEGATIVES), fitting(fit_on) if fit_on else None
        if method in self.detectors:
            score = self.detectors[method].fit(negatives, attacked).suspicion
        else:
            linear = make_pipeline(
                StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000)
            )
            rows = np.concatenate([negatives, attacked])
            score = linear.fit(rows, np.arange(len(rows)) >= len(negatives)).decision_function
        return {
            name: Scores(score(features[name])[~trial.fits(name)], examples.sources[~trial.fits(name)])
            for name, examples in trial.sets.items()
        }

    @cached_property
    def _baselines(self) -> Baselines:
        return Baselines(self.trial.model, self.trial.images, self.trial.labels)

    def _measure(self, images: Tensor) -> dict[str, Tensor]:
        # The features of paths alone are the last ones of the detector with a reference.
        full = self.detectors[WITH_REFERENCE].features(images)
        plain = [self._baselines.features(batch) for batch in images.split(BATCH)]
        found = {
            WITH_REFERENCE: full,
            PATHS: full[:, -len(self.detectors[PATHS].feature_names) :],
            PAPER: self.detectors[PAPER].features(images),
            **{method: np.concatenate([part[method] for part in plain]) for method in plain[0]},
        }
        return {method: torch.tensor(features) for method, features in found.items()}


def against_negatives(scores: dict[str, Scores], attacks: Sequence[str]) -> tuple[Scores, list[Scores]]:
    """The clean and the noisy images as one set, and the attacks that are to be told from it."""
    negatives = Scores(*map(np.concatenate, zip(*(scores[name] for name in NEGATIVES))))
    return negatives, [scores[name] for name in attacks]
