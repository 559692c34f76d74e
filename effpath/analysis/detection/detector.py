"""``Detector``: an adversarial input reaches its class by an unusual path."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from effpath.analysis.detection.features import Features
from effpath.analysis.detection.files import OPTIONS, StoredDetector, read_detector, write_detector
from effpath.analysis.detection.inputs import input_batches, is_stored, path_batches
from effpath.analysis.detection.pooled_pass import small_parts
from effpath.analysis.detection.reference import MARGINS, CleanReference
from effpath.analysis.detection.scorers import Forest, Gaussian, Linear, Scaling, Scorer
from effpath.capture.batches import InputBatch
from effpath.capture.running import evaluating
from effpath.core.errors import MismatchError, NotRecordedError
from effpath.core.fingerprints import model_fingerprint
from effpath.core.models import Model
from effpath.paths.classes import ClassPaths
from effpath.paths.compatibility import mismatches
from effpath.store.files import IfExists
from effpath.store.reading import Reader, require
from effpath.walk.request import Request

_CHOICES = {
    "measure": ("counts", "overlap"),
    "unit": ("synapse", "weight"),
    "classifier": ("linear", "forest"),
}
_PENALTY = {"counts": 10.0, "overlap": 1.0}  # the counts give twenty times as many features to overfit
_PENALTY_OF_MARGIN, _PENALTY_WITH_REFERENCE = 1.0, 30.0
_PATHS_BESIDE_REFERENCE = 30.0  # times their own penalty: paths' features are many, and each says less


@dataclass(frozen=True, eq=False)
class Explanation:
    """Where each sample's suspicion comes from. It equals ``baseline + values.sum(1)``."""

    values: np.ndarray
    """[sample, layer]: what each layer adds. Above 0, the layer speaks for an attack."""
    baseline: np.ndarray
    """[sample]: the part that no layer accounts for."""
    layers: list[str]

    def __repr__(self) -> str:
        return f"<Explanation: {len(self.values):,} samples, {len(self.layers)} layers>"


class Detector:
    """Scores inputs by how unlike their class's paths their own are (Qiu et al., 2019).

    With ``reference`` it also weighs the margin, each layer's effects and its nearest clean neighbours. That
    detects far better, and needs the model and its inputs.

    Every method takes its samples as any of: the model's input; a loader of inputs or of ``(x, label)``; a
    recording; the paths from ``extract(..., rank=(1, 2))``; or a NumPy array from ``features``.

    Args:
        model: The model that ``classes`` came from, or ``None`` to work on stored paths only.
        classes: Its class paths. Inputs are extracted with their selection and their contrast.
        reference: A loader of clean ``(x, labels)``, such as the one that was profiled. It is read twice.
        measure: ``"counts"`` for likelihoods, rarity and size, or ``"overlap"`` for the paper's similarity.
        unit: What is compared. Only weights compare across input shapes.
        classifier: What ``fit`` uses when it has adversarial samples: logistic regression or a random forest.
        runner_up: Whether to use the rank-2 path and its class path as well as those of the prediction.
        scores, shared: As for ``extract``.
        batch_size: The most samples for one forward pass.
        seed: The forest's seed.
    """

    NO_CLASS_PATH = 1e6
    """The suspicion of a sample whose predicted class has no class path, since nothing vouches for it."""

    def __init__(
        self,
        model: Model | None,
        classes: ClassPaths,
        *,
        reference: Iterable[Any] | None = None,
        measure: Literal["counts", "overlap"] = "counts",
        unit: Literal["synapse", "weight"] = "synapse",
        classifier: Literal["linear", "forest"] = "linear",
        runner_up: bool = True,
        scores: Callable[[Any], Tensor] | None = None,
        shared: int | str | Iterable[int | str] | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        for name, choice in {"measure": measure, "unit": unit, "classifier": classifier}.items():
            if not isinstance(choice, str) or choice not in _CHOICES[name]:
                raise ValueError(f"{name} must be {' or '.join(map(repr, _CHOICES[name]))}, not {choice!r}.")
        _check_options(model, runner_up, batch_size, seed)
        _check_classes(classes, unit)
        self.model, self.classes, self.scores, self.batch_size = model, classes, scores, batch_size
        self.measure, self.unit, self.classifier = measure, unit, classifier
        self.runner_up, self.seed = bool(runner_up), int(seed)
        self.threshold: float | None = None
        """The suspicion above which ``flag`` raises an alarm. ``calibrate`` sets it."""
        self._features = Features(classes.counts, measure, unit, (1, 2) if runner_up else (1,))
        self._fitted: tuple[Scaling, Scorer] | None = None
        self.shared = Request.of(scores=scores, shared=shared).shared
        self.reference = None if reference is None else self._learn(reference)
        """What was kept of ``reference``. Its ``len`` counts the samples. If ``None``, stored paths can be scored."""

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of ``features``."""
        return [*(f"{layer}: {measure}" for layer, measure in self._reference_columns), *self._features.names]

    def features(self, x: Any) -> np.ndarray:
        """A finite array [sample, feature]. It needs no fit, and every method takes it in place of ``x``.

        So an input of just that width must be a tensor, and no NumPy array.
        """
        width = len(self._reference_columns) + len(self._features.names)
        if isinstance(x, np.ndarray) and (self.model is None or x.shape[1:] == (width,)):
            if x.shape[1:] != (width,) or not np.isfinite(x).all():
                raise ValueError(
                    f"A NumPy array must come from features(): finite, and [samples, {width}]. "
                    f"This one is {list(x.shape)}. Pass the model's input as a tensor."
                )
            return x
        with nullcontext() if self.model is None or is_stored(x) else evaluating(self.model) as model:
            reference = self.reference
            parts = (
                self._path_features(x, model)
                if reference is None
                else self._all_features(x, model, reference)
            )
            return np.concatenate([np.empty((0, width)), *parts])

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
            self._fitted = scaling, Linear.fit(scaling(evidence), attacked, penalties=self._penalties())
        self.threshold = None
        return self

    def suspicion(self, x: Any) -> np.ndarray:
        """One finite number for each sample. Higher is more suspicious."""
        account = self.explain(x)
        return account.baseline + account.values.sum(1)

    def explain(self, x: Any) -> Explanation:
        """Each sample's suspicion, split exactly among the layers."""
        scaling, scorer = self.fitted_parts()
        evidence, known = self._evidence(x)
        owners = self._evidence_layers
        layers = list(dict.fromkeys([*self._features.layers, *owners]))
        by_layer = scorer.terms(scaling(evidence)) @ (np.array(owners)[:, None] == np.array(layers))
        return Explanation(
            by_layer * known[:, None], np.where(known, scorer.offset, self.NO_CLASS_PATH), layers
        )

    def calibrate(self, clean: Any, *, false_positive_rate: float = 0.05) -> Detector:
        """Set ``threshold`` from clean samples that ``fit`` has not seen.

        It is their split-conformal quantile, so on average at most that share of like samples lies above it.
        """
        if not isinstance(false_positive_rate, Real) or not 0 < false_positive_rate < 1:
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
        """Write the fitted detector, its class paths and its reference to HDF5. The model and ``scores`` stay out."""
        options = {name: getattr(self, name) for name in OPTIONS}
        stored = StoredDetector(
            options, self.feature_names, self.classes, self.reference, *self.fitted_parts(), self.threshold
        )
        write_detector(stored, file, if_exists)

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
        kept = f", a reference of {len(self.reference):,} samples" if self.reference else ""
        return f"<Detector: {self.unit} {self.measure} in {layers} layers{kept}, {state}{threshold}>"

    def fitted_parts(self) -> tuple[Scaling, Scorer]:
        if self._fitted is None:
            raise ValueError("This detector is not fitted. Call fit(clean, adversarial) or fit(clean).")
        return self._fitted

    def _examples(self, x: Any, kind: str) -> np.ndarray:
        evidence, known = self._evidence(x)
        usable = evidence[known]
        if len(usable) < 2:
            raise ValueError(
                f"fit needs at least 2 {kind} samples whose predicted class has a class path, and got "
                f"{len(usable)} among {len(evidence)}. Pass more samples, or profile more classes."
            )
        return usable

    @property
    def _reference_columns(self) -> list[tuple[str, str]]:
        return self.reference.columns(self._features.layers[-1]) if self.reference else []

    @property
    def _evidence_layers(self) -> list[str]:
        return [*(layer for layer, _ in self._reference_columns), *self._features.evidence_layers]

    def _evidence(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """The columns for a classifier, and which samples' predicted class has a class path."""
        of_reference, of_paths = np.hsplit(self.features(x), [len(self._reference_columns)])
        evidence = np.hstack([CleanReference.evidence(of_reference), self._features.evidence(of_paths)])
        return evidence, self._features.known(of_paths)

    def _penalties(self) -> np.ndarray:
        of_paths = _PENALTY[self.measure] * (_PATHS_BESIDE_REFERENCE if self.reference else 1)
        of_reference = [
            _PENALTY_OF_MARGIN if measure in MARGINS else _PENALTY_WITH_REFERENCE
            for _, measure in self._reference_columns
        ]
        return np.array(of_reference + [of_paths] * len(self._features.used))

    def _request(self) -> Request:
        origin = self.classes.header.origin
        request = Request.of(
            select=origin.select,
            rank=self._features.ranks,
            against=origin.against,
            direction=origin.direction,
            start=origin.start,
            scores=self.scores,
            shared=self.shared,
        )
        return replace(request, old_contrast=origin.old_contrast)

    def _path_features(self, x: Any, model: nn.Module | None) -> Iterator[np.ndarray]:
        origin, contrasts, rules = self.classes.header.origin, set(), set()
        for paths in path_batches(x, model, self._request(), self.batch_size):
            for batch in paths:
                contrasts.add(batch.origin.against)
                rules.add(batch.origin.old_contrast)
                if differences := mismatches(origin, batch.origin, ignore=["against"]):
                    raise MismatchError(
                        f"The class paths and these samples differ in {differences[0]}. "
                        "Use the model that was profiled, and extract with select=classes.select."
                    )
            yield self._features(paths)
        if others := contrasts - {origin.against}:
            warnings.warn(
                f"The class paths have the contrast {origin.against!r} and these paths have {others.pop()!r}, so "
                f"their scores cannot be compared with those of other inputs. Extract with against={origin.against!r}.",
                stacklevel=3,
            )
        elif rules - {origin.old_contrast}:
            warnings.warn(
                "Either the class paths or these paths were stored in format version 2, where a lost contrast kept "
                "one term, so these scores cannot be compared with those of other inputs. Pass the model's "
                "inputs, or profile and fit again.",
                stacklevel=3,
            )

    def _all_features(
        self, x: Any, model: nn.Module | None, reference: CleanReference
    ) -> Iterator[np.ndarray]:
        if is_stored(x):
            raise NotRecordedError(
                "A detector with a reference needs each input's effects and neighbours, which stored paths and "
                "recordings lack. Pass the model's inputs, or fit a detector without reference=."
            )
        if model is None:
            raise ValueError("A detector with a reference runs inputs through the model. Set detector.model.")
        request = self._request()
        for inputs in input_batches(x, model):
            of_paths = np.concatenate(list(self._path_features(inputs, model)))
            parts = small_parts(model, InputBatch(inputs), len(of_paths), request, self.batch_size)
            of_reference = np.concatenate([reference.features(model, part.inputs, request) for part in parts])
            yield np.hstack([of_reference, of_paths])

    def _learn(self, loader: Iterable[Any]) -> CleanReference:
        origin = self.classes.header.origin
        if self.model is None:
            raise ValueError("reference= needs the model, to run its inputs through.")
        if origin.start is not None:
            raise ValueError(
                f"reference= needs class scores, and these paths start at layer {origin.start!r}."
            )
        with evaluating(self.model) as model:
            if model_fingerprint(model) != origin.fingerprint:
                raise MismatchError(
                    "The class paths and this model differ in model weights. Use the model that was profiled."
                )
            found = CleanReference.of(model, loader, self._request(), origin, self.batch_size)
        counted = (group for group, samples in zip(self.classes, self.classes.samples) if samples)
        if lacking := sorted(
            {group for group in counted if isinstance(group, int)} - set(found.classes.tolist())
        ):
            warnings.warn(
                f"reference has no correctly predicted sample of class {origin.class_name(lacking[0])!r}"
                + f" or of {len(lacking) - 1} more" * (len(lacking) > 1)
                + ". Inputs predicted as such a class are judged without its circuit and its neighbours.",
                stacklevel=3,
            )
        return found


def _check_options(model: Any, runner_up: Any, batch_size: Any, seed: Any) -> None:
    def whole(number: Any, least: int) -> bool:
        return isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= least

    if model is not None and not isinstance(model, Model):
        raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}.")
    if not isinstance(runner_up, Integral | np.bool_) or runner_up not in (False, True):
        raise TypeError(f"runner_up must be True or False, not {type(runner_up).__name__}.")
    if batch_size is not None and not whole(batch_size, 1):
        raise ValueError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")
    if not whole(seed, 0):
        raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")


def _check_classes(classes: ClassPaths, unit: str) -> None:
    if not isinstance(classes, ClassPaths):
        raise TypeError(f"classes must be the ClassPaths from effpath.profile, not {type(classes).__name__}.")
    origin = classes.header.origin
    if origin.task != "classification":
        raise ValueError(
            f"A detector judges the one class that each input is given, and these class paths are of "
            f"task={origin.task!r}. Profile a classifier of whole inputs."
        )
    if origin.against == "chosen":
        raise ValueError(
            "These class paths are against a class chosen for each sample, which a detector cannot choose for "
            'new inputs. Profile with against="rest" or "runner-up", or with no contrast.'
        )
    if classes.header.layers.by_relevance:
        raise ValueError(
            "A detector needs class paths of the paper's walk, and these were selected by relevance."
        )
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


def load_detector(reader: Reader) -> Detector:
    stored = read_detector(reader)
    detector = Detector(None, stored.classes, **stored.options)
    detector.reference, detector.threshold = stored.reference, stored.threshold
    require(stored.feature_names == detector.feature_names, "its features do not match its options")
    detector._fitted, width = (stored.scaling, stored.scorer), len(detector._evidence_layers)
    require(
        all(each.accepts(width) for each in detector._fitted), "its fitted arrays do not match its features"
    )
    return detector
