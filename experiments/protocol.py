"""What the detection experiments share: the data, the split by source image, and the competing detectors."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
from effpath.core.selection import Selection
from experiments import fashion
from experiments.attacks import ATTACKS, Examples, batches, correct, successful
from experiments.baselines import Baselines
from experiments.roc import Scores

NETWORKS = {"lenet": fashion.lenet, "residual": fashion.residual}
CLEAN = "clean"
FIT_SHARE = 0.1

#: By name, the options of each path detector. The first is the default one.
DETECTORS: dict[str, dict[str, str]] = {
    "Default": {},
    "Default, forest": {"classifier": "forest"},
    "Paper, synapses, linear": {"measure": "overlap"},
    "Paper, synapses, forest": {"measure": "overlap", "classifier": "forest"},
    "Paper, weights, linear": {"measure": "overlap", "unit": "weight"},
    "Paper, weights, forest": {"measure": "overlap", "unit": "weight", "classifier": "forest"},
}


def parser(description: str | None, data: Path | None = fashion.FOLDER) -> argparse.ArgumentParser:
    """The options that every experiment takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--quick", action="store_true", help="a few images and steps, to check that it runs")
    options.add_argument("--data", type=Path, default=data, required=data is None, help="the data's folder")
    options.add_argument("--out", type=Path, default=Path("experiments/out"), help="folder for the results")
    return options


def fashion_parser(description: str | None, networks: Sequence[str]) -> argparse.ArgumentParser:
    options = parser(description)
    options.add_argument("--networks", nargs="+", choices=NETWORKS, default=networks)
    options.add_argument(
        "--split", choices=["validation", "test"], default="test", help="choose settings on validation only"
    )
    return options


@dataclass(frozen=True)
class Trial:
    """A model, the training images that give its class paths, and the images to judge: clean and attacked."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    sets: dict[str, Examples]

    @property
    def attacks(self) -> list[str]:
        return [name for name in self.sets if name != CLEAN]

    @cached_property
    def fit_sources(self) -> np.ndarray:
        """The source images that detectors are fitted on, with their attacks. All others evaluate."""
        sources = np.random.default_rng(0).permutation(self.sets[CLEAN].sources)
        return sources[: max(2, round(FIT_SHARE * len(sources)))]

    def fits(self, name: str) -> np.ndarray:
        return np.isin(self.sets[name].sources, self.fit_sources)

    def profile(self, select: Selection, count: int | None = None) -> effpath.ClassPaths:
        """The class paths of the first `count` training images."""
        loader = [(self.images[rows], self.labels[rows]) for rows in batches(self.images[:count])]
        return effpath.profile(self.model, loader, select=select, units=("synapse", "weight"), progress=False)


def fashion_trial(network: str, options: argparse.Namespace, attacks: Iterable[str] = ATTACKS) -> Trial:
    """Profile the start of the training set; judge its end (validation) or the start of the test set."""
    profiled, judged, effort = (300, 60, 0.1) if options.quick else (20_000, 2_000, 1.0)
    model = NETWORKS[network]().requires_grad_(False)
    images, labels = fashion.load("train", options.data)
    if options.split == "validation":
        clean = correct(model, images[-judged:], labels[-judged:])
    else:
        clean = correct(model, *(part[:judged] for part in fashion.load("test", options.data)))
    attacked = {name: successful(model, clean, ATTACKS[name], effort=effort) for name in attacks}
    return Trial(model, images[:profiled], labels[:profiled], {CLEAN: clean} | attacked)


class Contest:
    """Path detectors and baselines on one trial. Features are computed once, for any number of fits."""

    def __init__(
        self,
        trial: Trial,
        classes: effpath.ClassPaths,
        detectors: Mapping[str, Mapping[str, str]],
        *,
        baselines: bool = True,
    ) -> None:
        self.trial = trial
        self.detectors = {name: effpath.Detector(trial.model, classes, **o) for name, o in detectors.items()}
        others = Baselines(trial.model, trial.images, trial.labels) if baselines else None
        self.features: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for name, examples in trial.sets.items():
            parts = [self._measure(examples.images[r], classes, others) for r in batches(examples.images)]
            for method in parts[0]:
                self.features[method][name] = np.concatenate([part[method] for part in parts])

    @property
    def methods(self) -> list[str]:
        return list(self.features)

    def scores(self, method: str, fit_on: Sequence[str]) -> dict[str, Scores]:
        """Fit on the fitting part of the clean set and of the `fit_on` sets, pooled; score the other part."""
        features, trial = self.features[method], self.trial
        clean, *attacked = (features[name][trial.fits(name)] for name in (CLEAN, *fit_on))
        adversarial = np.concatenate(attacked) if attacked else None
        if method in self.detectors:
            score = self.detectors[method].fit(clean, adversarial).suspicion
        else:
            linear = make_pipeline(
                StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000)
            )
            rows = np.concatenate([clean, adversarial])
            score = linear.fit(rows, np.arange(len(rows)) >= len(clean)).decision_function
        return {
            name: Scores(score(features[name])[~trial.fits(name)], examples.sources[~trial.fits(name)])
            for name, examples in trial.sets.items()
        }

    def _measure(
        self, images: Tensor, classes: effpath.ClassPaths, baselines: Baselines | None
    ) -> dict[str, np.ndarray]:
        paths = effpath.extract(self.trial.model, images, select=classes.select, rank=(1, 2))
        # Detectors that differ in their classifier alone have the same features.
        kinds = {(d.measure, d.unit): d for d in self.detectors.values()}
        shared = {kind: detector.features(paths) for kind, detector in kinds.items()}
        features = {name: shared[d.measure, d.unit] for name, d in self.detectors.items()}
        with torch.no_grad():
            return features | (baselines.features(images) if baselines else {})
