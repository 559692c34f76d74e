"""Notices a model that does no better than guessing, which usually means that it is fed wrongly."""

import math
from dataclasses import dataclass

import numpy as np

from effpath.core.messages import warn
from effpath.paths.batch import STANDING_ALONE
from effpath.paths.sample import SamplePaths


def near_chance(correct: int, samples: int, classes: int) -> bool:
    """Whether accuracy is within a tenth of the way from guessing to perfect, or within guessing's noise.

    A handful of samples cannot tell, and neither can a score in the upper half of that range.
    """
    if samples < 10:
        return False
    chance = 1 / classes
    noise = 2 * math.sqrt(chance * (1 - chance) / samples)
    return correct / samples < chance + min(max(noise, (1 - chance) / 10), (1 - chance) / 2)


@dataclass
class Accuracy:
    """Of samples, or of tokens. There is none where the outputs do not compete."""

    classes: int = 2
    task: str = "classification"
    labelled: int = 0
    correct: int = 0

    @staticmethod
    def of(paths: SamplePaths) -> "Accuracy":
        (accuracy := Accuracy()).add_paths(paths)
        return accuracy

    def add(self, predicted: np.ndarray, labels: np.ndarray) -> None:
        """A negative label stands for none."""
        if self.task not in STANDING_ALONE:
            self.labelled += int((labels >= 0).sum())
            self.correct += int((predicted == labels)[labels >= 0].sum())

    def add_paths(self, paths: SamplePaths) -> None:
        for batch in paths.batches:
            self.classes, self.task = batch.origin.classes, batch.origin.task
            self.add(batch.samples.predicted, batch.samples.label)

    @property
    def share(self) -> float | None:
        return self.correct / self.labelled if self.labelled else None

    def checked(self) -> float | None:
        """The share, after a warning if it is near chance."""
        if self.task in ("classification", "tokens") and near_chance(
            self.correct, self.labelled, self.classes
        ):
            warn(
                f"accuracy is {self.share:.1%} on {self.labelled:,} {'words' if self.task == 'tokens' else 'samples'}, "
                f"and guessing gives {1 / self.classes:.1%}. "
                "The labels or the preprocessing are probably wrong: check the mapping above, weights=, "
                "resize=, mean= and std=."
            )
        return self.share
