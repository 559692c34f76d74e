"""The models that turn a detector's features into one score.

scikit-learn fits them. What is kept is plain arrays, so a file needs no pickle and outlives scikit-learn's
versions. Each score is an ``offset`` plus one term per feature, which ``Detector.explain`` adds up by layer.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Scaling:
    """Centres features on the clean samples' mean. A missing one (NaN) is put at that mean."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, adversarial: np.ndarray) -> Scaling:
        from sklearn.preprocessing import StandardScaler  # scikit-learn takes a second to import

        centre = np.ma.masked_invalid(features[~adversarial]).mean(0).filled(0)
        return cls(centre, StandardScaler().fit(np.where(np.isnan(features), centre, features)).scale_)

    def accepts(self, width: int) -> bool:
        """Whether arrays from a file are sound, and fit this many features."""
        return self.centre.shape == self.scale.shape == (width,) and bool((self.scale > 0).all())

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return np.nan_to_num((features - self.centre) / self.scale)


@dataclass(frozen=True, eq=False)
class Linear:
    """Logistic regression. The score is the log odds of an attack, were both kinds equally common."""

    weights: np.ndarray
    offset: float

    @classmethod
    def fit(cls, features: np.ndarray, adversarial: np.ndarray, *, penalties: np.ndarray) -> Linear:
        """Each feature's weight has its own L2 penalty."""
        from sklearn.linear_model import LogisticRegression

        least = penalties.min()
        shrink = np.sqrt(least / penalties)
        fitted = LogisticRegression(C=1 / least, class_weight="balanced", max_iter=2000)
        fitted.fit(features * shrink, adversarial)
        return cls(fitted.coef_[0] * shrink, float(fitted.intercept_[0]))

    def accepts(self, width: int) -> bool:
        return self.weights.shape == (width,) and np.ndim(self.offset) == 0

    def terms(self, features: np.ndarray) -> np.ndarray:
        return features * self.weights


@dataclass(frozen=True, eq=False)
class Forest:
    """A random forest, with all trees' nodes in one table. The score is the trees' mean vote, in 0..1."""

    roots: np.ndarray
    feature: np.ndarray  # negative at a leaf
    threshold: np.ndarray
    children: np.ndarray  # [node, 2]
    vote: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, adversarial: np.ndarray, *, seed: int) -> Forest:
        from sklearn.ensemble import RandomForestClassifier

        fitted = RandomForestClassifier(class_weight="balanced", random_state=seed).fit(features, adversarial)
        trees = [estimator.tree_ for estimator in fitted.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        return cls(
            roots,
            np.concatenate([tree.feature for tree in trees]),
            np.concatenate([tree.threshold for tree in trees]),
            np.concatenate([np.c_[t.children_left, t.children_right] + r for t, r in zip(trees, roots)]),
            np.concatenate([tree.value[:, 0, 1] for tree in trees]),
        )

    def accepts(self, width: int) -> bool:
        nodes, splits = len(self.vote), np.flatnonzero(self.feature >= 0)
        return bool(
            self.vote.shape == self.feature.shape == self.threshold.shape == (nodes,)
            and self.children.shape == (nodes, 2)
            and all(each.dtype.kind == "i" for each in (self.roots, self.feature, self.children))
            and self.roots.ndim == 1
            and 0 <= self.roots.min() <= self.roots.max() < nodes
            and self.feature.max() < width
            and (self.children[splits] < nodes).all()
            and (self.children[splits] > splits[:, None]).all()  # or a descent might never end
        )

    @property
    def offset(self) -> float:
        return float(self.vote[self.roots].mean())

    def terms(self, features: np.ndarray) -> np.ndarray:
        """Each split's change to the vote is credited to the feature that it tests."""
        rounded = features.astype(np.float32)  # as the trees saw them
        terms = np.zeros(features.shape)
        samples = np.arange(len(features)).repeat(len(self.roots))
        nodes = np.tile(self.roots, len(features))
        while (splits := self.feature[nodes] >= 0).any():
            samples, nodes = samples[splits], nodes[splits]
            tested = samples, self.feature[nodes]
            below = self.children[nodes, (rounded[tested] > self.threshold[nodes]).astype(int)]
            np.add.at(terms, tested, self.vote[below] - self.vote[nodes])
            nodes = below
        return terms / len(self.roots)


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Fitted on clean samples alone. The score is the Mahalanobis distance from their mean."""

    precision: np.ndarray
    offset = 0.0

    @classmethod
    def fit(cls, features: np.ndarray) -> Gaussian:
        from sklearn.covariance import ledoit_wolf

        covariance, _ = ledoit_wolf(features, assume_centered=True)
        # Shrinkage alone leaves the covariance singular for two samples, or for identical ones.
        return cls(np.linalg.inv(covariance + 1e-3 * np.eye(len(covariance))))

    def accepts(self, width: int) -> bool:
        return self.precision.shape == (width, width)

    def terms(self, features: np.ndarray) -> np.ndarray:
        squared = features * (features @ self.precision)
        return squared / np.sqrt(squared.sum(1, keepdims=True).clip(min=1e-12))


Scorer = Linear | Forest | Gaussian
