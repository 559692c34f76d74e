"""``Detector``: an adversarial input reaches its class by an unusual path."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch import Tensor, nn

from effpath.analysis.detector_features import Features
from effpath.analysis.detector_inputs import path_batches
from effpath.analysis.detector_scorers import Forest, Gaussian, Linear, Scaling, Scorer
from effpath.core.errors import MismatchError, NotRecordedError
from effpath.paths.classes import ClassPaths
from effpath.walk.request import Request

if TYPE_CHECKING:
    from effpath.store.files import IfExists

_CHOICES = {
    "measure": ("counts", "overlap"),
    "unit": ("synapse", "weight"),
    "classifier": ("linear", "forest"),
}
_PENALTY = {"counts": 10.0, "overlap": 1.0}  # the counts give twenty times as many features to overfit


@dataclass(frozen=True, eq=False)
class Explanation:
    """Where each sample's suspicion comes from. It equals ``baseline + values.sum(1)``."""

    values: np.ndarray
    """[sample, layer]: what each weighted layer adds. Above 0, the layer speaks for an attack."""
    baseline: np.ndarray
    """[sample]: the part that no layer accounts for."""
    layers: list[str]

    def __repr__(self) -> str:
        return f"<Explanation: {len(self.values):,} samples, {len(self.layers)} layers>"


class Detector:
    """Scores inputs by how unlike their class's paths their own are (Qiu et al., 2019).

    Every method takes its samples as any of: the model's input; a loader of inputs or of ``(x, label)``; a
    recording; the paths from ``extract(..., rank=(1, 2))``; or a NumPy array from ``features``.

    Args:
        model: The model that ``classes`` came from, or ``None`` to work on stored paths only.
        classes: Its class paths. ModelInputs are extracted with their settings.
        measure: ``"counts"`` for likelihoods, rarity and size, or ``"overlap"`` for the paper's similarity.
        unit: What is compared. Only weights compare across input shapes.
        classifier: What ``fit`` uses when it has adversarial samples: logistic regression or a random forest.
        runner_up: Whether to use the rank-2 path and class as well as those of the prediction.
        scores: Picks the tensor [sample, class] out of the model's output, as for ``extract``.
        batch_size: The most samples for one forward pass.
        seed: The forest's seed.
    """

    NO_CLASS_PATH = 1e6
    """The suspicion of a sample whose predicted class has no class path, since nothing vouches for it."""

    def __init__(
        self,
        model: nn.Module | None,
        classes: ClassPaths,
        *,
        measure: Literal["counts", "overlap"] = "counts",
        unit: Literal["synapse", "weight"] = "synapse",
        classifier: Literal["linear", "forest"] = "linear",
        runner_up: bool = True,
        scores: Callable[[Any], Tensor] | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        for name, choice in {"measure": measure, "unit": unit, "classifier": classifier}.items():
            if choice not in _CHOICES[name]:
                raise ValueError(f"{name} must be {' or '.join(map(repr, _CHOICES[name]))}, not {choice!r}.")
        _check_classes(classes, unit)
        self.model, self.classes, self.scores, self.batch_size = model, classes, scores, batch_size
        self.measure, self.unit, self.classifier = measure, unit, classifier
        self.runner_up, self.seed = bool(runner_up), int(seed)
        self.threshold: float | None = None
        """The suspicion above which ``flag`` raises an alarm. ``calibrate`` sets it."""
        self._features = Features(classes.counts, measure, unit, (1, 2) if runner_up else (1,))
        self._fitted: tuple[Scaling, Scorer] | None = None

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of ``features``."""
        return list(self._features.names)

    def features(self, x: Any) -> np.ndarray:
        """A finite array [sample, feature]. It needs no fit, and every method takes it in place of ``x``."""
        width = len(self._features.names)
        if isinstance(x, np.ndarray):
            if x.shape[1:] != (width,) or not np.isfinite(x).all():
                raise ValueError(
                    f"A NumPy array must come from features(): finite, and [samples, {width}]. "
                    f"This one is {list(x.shape)}. Pass the model's input as a tensor."
                )
            return x
        origin, parts = self.classes.header.origin, [np.empty((0, width))]
        request = Request(
            origin.select, self._features.ranks, None, origin.direction, self.scores, origin.start
        )
        for paths in path_batches(x, self.model, request, self.batch_size):
            if differences := [each for batch in paths for each in origin.differences(batch.origin)]:
                raise MismatchError(
                    f"The class paths and these samples differ in {differences[0]}. "
                    "Use the model that was profiled, and extract with select=classes.select."
                )
            parts.append(self._features(paths))
        return np.concatenate(parts)

    def fit(self, clean: Any, adversarial: Any = None) -> Detector:
        """Learn to tell the two apart or, from ``clean`` alone, how far a sample lies from clean ones.

        Samples whose predicted class has no class path are passed over. Any threshold is forgotten.
        """
        evidence = self._examples(clean, "clean")
        attacked = np.zeros(len(evidence), bool)
        if adversarial is not None:
            evidence = np.concatenate([evidence, self._examples(adversarial, "adversarial")])
            attacked = np.arange(len(evidence)) >= len(attacked)
        scaling = Scaling.fit(evidence, attacked)
        if adversarial is None:
            self._fitted = scaling, Gaussian.fit(scaling(evidence))
        elif self.classifier == "forest":
            self._fitted = scaling, Forest.fit(scaling(evidence), attacked, seed=self.seed)
        else:
            self._fitted = scaling, Linear.fit(scaling(evidence), attacked, penalty=_PENALTY[self.measure])
        self.threshold = None
        return self

    def suspicion(self, x: Any) -> np.ndarray:
        """One finite number for each sample. Higher is more suspicious."""
        account = self.explain(x)
        return account.baseline + account.values.sum(1)

    def explain(self, x: Any) -> Explanation:
        """Each sample's suspicion, split exactly among the weighted layers."""
        scaling, scorer = self.fitted_parts()
        features, layers = self.features(x), list(self._features.layers)
        terms = scorer.terms(scaling(self._features.evidence(features)))
        by_layer = terms.reshape(len(terms), len(layers), terms.shape[1] // len(layers)).sum(2)
        known = self._features.known(features)
        return Explanation(
            by_layer * known[:, None], np.where(known, scorer.offset, self.NO_CLASS_PATH), layers
        )

    def calibrate(self, clean: Any, *, false_positive_rate: float = 0.05) -> Detector:
        """Set ``threshold`` from clean samples that ``fit`` has not seen.

        It is their split-conformal quantile, so on average at most that share of like samples lies above it.
        """
        if not 0 < false_positive_rate < 1:
            raise ValueError(f"false_positive_rate must lie between 0 and 1, not {false_positive_rate!r}.")
        scores = np.sort(self.suspicion(clean))
        above = math.floor((len(scores) + 1) * false_positive_rate + 1e-9)
        if above < 1:
            raise ValueError(
                f"A false-positive rate of {false_positive_rate} needs at least "
                f"{math.ceil(1 / false_positive_rate - 1 - 1e-9)} clean samples, and there are {len(scores)}."
            )
        if scores[-above] >= self.NO_CLASS_PATH:
            raise ValueError(
                f"{(scores >= self.NO_CLASS_PATH).sum()} of the {len(scores)} clean samples are predicted as "
                "classes with no class path, so always flagged. Profile those classes, or raise the rate."
            )
        self.threshold = float(scores[-above])
        return self

    def flag(self, x: Any) -> np.ndarray:
        """Whether each sample's suspicion is above ``threshold``."""
        if self.threshold is None:
            raise ValueError("This detector has no threshold. Call calibrate(clean) after fit.")
        return self.suspicion(x) > self.threshold

    def save(self, file: str | os.PathLike[str], *, if_exists: IfExists = "error") -> None:
        """Write the fitted detector and its class paths to HDF5. The model and ``scores`` stay out."""
        from effpath.analysis.detector_files import save_detector

        save_detector(self, file, if_exists)

    def close(self) -> None:
        """Close the file that the class paths are read from, if there is one."""
        self.classes.close()

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "not fitted" if self._fitted is None else type(self._fitted[1]).__name__.lower()
        threshold = "" if self.threshold is None else f", threshold {self.threshold:.3g}"
        layers = len(self._features.layers)
        return f"<Detector: {self.unit} {self.measure} in {layers} layers, {state}{threshold}>"

    def fitted_parts(self) -> tuple[Scaling, Scorer]:
        if self._fitted is None:
            raise ValueError("This detector is not fitted. Call fit(clean, adversarial) or fit(clean).")
        return self._fitted

    def _examples(self, x: Any, kind: str) -> np.ndarray:
        features = self.features(x)
        usable = features[self._features.known(features)]
        if len(usable) < 2:
            raise ValueError(
                f"fit needs at least 2 {kind} samples whose predicted class has a class path, and got "
                f"{len(usable)} among {len(features)}. Pass more samples, or profile more classes."
            )
        return self._features.evidence(usable)


def _check_classes(classes: ClassPaths, unit: str) -> None:
    if not isinstance(classes, ClassPaths):
        raise TypeError(f"classes must be the ClassPaths from effpath.profile, not {type(classes).__name__}.")
    if unit not in classes.units:
        raise NotRecordedError(
            f"These class paths keep {', '.join(classes.units)} counts only. Profile with {unit!r} among "
            "units=, or give the detector another unit=."
        )
    if not any(isinstance(group, int) and samples for group, samples in zip(classes, classes.samples)):
        raise ValueError(
            "A detector needs paths counted by class index, as effpath.profile gives. These have none."
        )
    if not classes.weighted_layers:
        raise ValueError(
            "A detector compares linear layers and convolutions, and these paths pass through none."
        )
